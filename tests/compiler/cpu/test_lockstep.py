import jax.numpy as jnp
import numpy as np
import pytest
from support.lanes import Case, assert_same_bits, avx2, on_lanes, plan_of

from shardwise._compiler.cpu.module import modules
from shardwise._compiler.cpu.target import host


@pytest.mark.skipif(not host().is_x86, reason="Only x86 is short of registers.")
def test_tying_a_long_chains_vectors_keeps_its_bits():
    member = lambda x: jnp.log1p(jnp.exp(jnp.sin(x)))
    x = np.linspace(-9, 9, 70, dtype=np.float32)
    tied = {"width": 32, "target": avx2()}
    case = Case(member, (x,), layouts=[tied, {"width": 1}])
    assert " asm " in modules(plan_of(case, **tied), avx2())[0]
    ((found, alone),) = on_lanes(case)
    assert_same_bits(found, alone)
    np.testing.assert_allclose(found[0], member(x), rtol=1e-6)
