"""Matrix products, whichever way their operands lie and whatever fills the lanes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.lanes import Case, assert_same_bits, avx2, on_lanes, plan_of

from shardwise._compiler.analysis.access import scattered
from shardwise._compiler.ir import walk

SIZES = {"b": 3, "i": 21, "j": 37, "k": 50, "l": 131, "m": 1030, "s": 5}


def case_of(formula, layouts):
    """A product in a loop, of a member's transposed array and a shared one."""
    left, right = ([SIZES[c] for c in s] for s in formula.split("->")[0].split(","))
    rng = np.random.default_rng(0)
    args = rng.normal(size=(2, *left[::-1])), rng.normal(size=right)

    def member(x, y):
        step = lambda x, _: (2 * x, jnp.einsum(formula, x, y))
        return lax.scan(step, x.T, length=2)[1][1]

    return Case(member, tuple(map(np.float32, args)), (True, False), layouts=layouts)


@pytest.mark.parametrize(
    "formula",
    [
        *("k,jk->j", "l,lj->j", "m,jm->j", "m,mj->j", "ik,ks->is", "li,lj->ij"),
        *("sl,jl->sj", "bik,bjk->bij", "bk,bjk->bj", "isl,jsl->ij", "jk,jk->j"),
    ],
)
def test_a_product_has_the_same_bits_along_any_axis(formula):
    case = case_of(formula, [{"width": 2}, {"width": 1, "target": avx2()}])
    ((across, within),) = on_lanes(case)
    assert_same_bits(within, across)
    x, y = map(np.float64, case.args)
    expected = [np.einsum(formula, 2 * member.T, y) for member in x]
    np.testing.assert_allclose(within[0], expected, atol=2e-4)


def test_a_matrix_that_a_loop_rereads_is_not_gathered():
    plan = plan_of(case_of("k,jk->j", []), width=1)
    ops = list(walk(plan.program.body.ops[-1].blocks[0]))
    assert plan.spread.keys() & ops
    assert not scattered(ops, plan.uniformity.varying, plan.strides)


@pytest.mark.parametrize("size", [3, 15])
def test_a_narrower_result_is_rounded_after_the_sum(size):
    member = lambda a, b: lax.dot(a, b, preferred_element_type="float32")
    a, b = np.zeros((2, size, size)), np.ones((2, size, size))
    a[..., :3] = 1e8 + 0.75, 1.75, -1e8
    with jax.enable_x64(True):
        ((found,),) = on_lanes(Case(member, (a, b)))
    np.testing.assert_array_equal(found[0], np.float32(2.5))
