"""Recognise `equinox.error_if`: a `cond` whose second branch calls back to raise."""

from jax.extend.core import JaxprEqn

from shardwise._compat import callback_function

from .nesting import opened
from .types import AnyJaxpr


def error_callback(branch: AnyJaxpr) -> JaxprEqn | None:
    """The callback by which a branch of `equinox.error_if` raises, if it is one."""
    return next(filter(_raises, opened(branch).eqns), None)


def _raises(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "pure_callback":
        return False
    # Each `error_if` makes its own closure, so there is no one function to compare to.
    function = callback_function(eqn)
    origin = getattr(function, "__module__", None), getattr(function, "__name__", None)
    return origin == ("equinox._errors", "raises")
