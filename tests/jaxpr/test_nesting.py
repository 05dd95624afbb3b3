import jax
import numpy as np
from jax import lax

from shardwise._jaxpr.editing import map_equations
from shardwise._jaxpr.nesting import map_children, opened


def test_a_parameter_whose_constants_are_kept_elsewhere_can_be_rewritten():
    # On JAX 0.10, Lineax's solve holds such a jaxpr.
    scale, x = np.float32([3, 4]), np.float32([5, 6])
    product = jax.make_jaxpr(lambda x: lax.mul(scale, x))(x)
    holder = product.eqns[0].replace(params={"jaxpr": product.jaxpr})

    as_sum = lambda eqn: eqn.replace(primitive=lax.add_p, params={})
    changed = map_children(holder, lambda j: map_equations(j, as_sum))["jaxpr"]
    (found,) = jax.core.eval_jaxpr(opened(changed), product.consts, x)
    np.testing.assert_array_equal(found, scale + x)
    assert map_children(holder, lambda j: j)["jaxpr"] is product.jaxpr
