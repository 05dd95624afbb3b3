"""Pytrees with their own batching rule are mapped by that rule."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import sparse
from jax.interpreters import batching
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close, mesh_of

import shardwise as sw

RANDOM = np.random.default_rng(0)
DENSE = np.float32(
    RANDOM.normal(size=(2, 3, 4, 5)) * (RANDOM.random((2, 3, 4, 5)) < 0.4)
)
VECTORS = np.float32(RANDOM.normal(size=(3, 5)))


@pytest.mark.parametrize("mesh", [None, mesh_of(2)])
@pytest.mark.parametrize("kind", [sparse.BCOO, sparse.BCSR])
def test_each_member_has_its_own_sparse_matrix(kind, mesh):
    member = lambda vector, matrix: matrix @ vector / matrix.shape[0]
    matrices = kind.fromdense(DENSE[0], n_batch=1)
    expected = np.einsum("mij,mj->mi", DENSE[0], VECTORS) / 4
    assert_close(sw.ensemble(member, mesh=mesh)(VECTORS, matrix=matrices), expected)


def test_a_sparse_matrix_can_be_shared_and_returned():
    matrix = sparse.BCOO.fromdense(DENSE[0, 0])
    member = lambda m, x: (m * x, m)
    scaled, same = sw.ensemble(member, (None, 0), (0, None))(matrix, VECTORS[:, 0])
    assert_close(scaled.todense(), DENSE[0, 0] * VECTORS[:, :1, None])
    assert_close(same.todense(), DENSE[0, 0])


@pytest.mark.parametrize("debugging", [False, True])
@pytest.mark.parametrize(("in_axis", "out_axis"), [(1, 0), (0, 1)])
def test_members_can_be_on_any_batch_axis(in_axis, out_axis, debugging):
    matrices = sparse.BCOO.fromdense(DENSE, n_batch=2)
    with jax.disable_jit(debugging):
        moved = sw.ensemble(lambda m: {"m": m * 2}, in_axis, out_axis)(matrices)["m"]
    assert_close(moved.todense(), 2 * DENSE.swapaxes(0, 1))


def test_a_sparse_axis_cannot_hold_the_members():
    with pytest.raises(ValueError, match="must correspond to a batch dimension"):
        sw.ensemble(lambda m: m.data)(sparse.BCOO.fromdense(DENSE[0, 0]))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Named:
    data: jax.Array
    names: tuple = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True)
class Name:
    name: str


def to_member(convert, _, x, spec):
    names = tuple(name for name in x.names if name != spec.name)
    data = x.data * 2 if spec.name == "doubled" else x.data
    return Named(convert(data, x.names.index(spec.name)), names)


def from_member(convert, size, x, spec):
    return Named(convert(size, x.data, len(x.names)), (*x.names, spec.name))


batching.register_vmappable(Named, Name, int, to_member, from_member, None)


def test_a_registered_type_is_mapped_by_its_own_specs():
    member = lambda x: Named(jnp.cumsum(x.data), x.names)
    x = Named(VECTORS, ("rows", "columns"))
    actual = sw.ensemble(member, Name("columns"), Name("new"))(x)
    assert_close(actual, Named(VECTORS.cumsum(0), ("rows", "new")))


def test_a_rule_that_computes_is_refused():
    with pytest.raises(ValueError, match="batching rule of Named does more"):
        sw.ensemble(lambda x: x.data, Name("doubled"))(Named(VECTORS, ("doubled", "b")))
