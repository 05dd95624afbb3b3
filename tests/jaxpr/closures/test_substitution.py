"""An explicitly sharded array can be indexed wherever the function keeps it."""

import functools

import equinox as eqx
import jax
import numpy as np
import pytest
from support.shards import assert_close, explicit_mesh, mapped, place, ramp

TABLE = None


def look_up(table, index):
    return table[index]


class Plain:
    def __init__(self, table):
        self.tables, self.itself = {"main": table}, self

    def get(self, index):
        return self.tables["main"][index]


class Module(eqx.Module):
    table: jax.Array

    def __call__(self, index):
        return self.table[index]


HOLDERS = {
    "global": lambda table: lambda index: (lambda: TABLE[index])(),
    "default": lambda table: lambda index, *, t=table: t[index],
    "partial": lambda table: functools.partial(look_up, table),
    "method": lambda table: Plain(table).get,
    "module": Module,
    "vmap": lambda table: jax.vmap(lambda index: table[index]),
    "jit": lambda table: jax.jit(lambda index: table[index]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_array_is_found_and_the_original_is_left_alone(name, monkeypatch):
    mesh = explicit_mesh()
    table = place(ramp(8), mesh, "i")
    monkeypatch.setitem(globals(), "TABLE", table)
    fn, indices = mapped(HOLDERS[name](table), mesh=mesh), np.array([7, 0, 3, 3])
    for _ in range(2):
        assert_close(fn(indices), ramp(8)[indices])
    assert TABLE is table
