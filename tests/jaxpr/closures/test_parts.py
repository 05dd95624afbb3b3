"""What the closure walker says that an object holds."""

import collections
import dataclasses
import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np

from shardwise._jaxpr.closures import Place, parts_of
from shardwise._jaxpr.closures.parts import with_parts

RATE = 2


def make(offset):
    def f(x, power=1, *, sign=1):
        return sign * (RATE * x**power + offset)

    return f


def at(place, value):
    return {part.name: part.value for part in parts_of(value) if part.place is place}


def test_function_holds_what_python_says_that_it_reads():
    f = make(5)
    expected = inspect.getclosurevars(f)
    assert at(Place.CELL, f) == expected.nonlocals == {"offset": 5}
    assert at(Place.GLOBAL, f) == expected.globals == {"RATE": 2}
    assert at(Place.DEFAULT, f) == {0: 1, "sign": 1}


def test_globals_of_a_library_and_unassigned_cells_are_left_out():
    f = lambda: later
    assert parts_of(f) == []
    later = inspect.getsource
    assert inspect.getclosurevars(later).globals
    assert at(Place.GLOBAL, later) == {}


def test_copy_of_a_function_computes_with_its_new_parts():
    f = make(5)
    copy = with_parts(f, [part._replace(value=part.value + 1) for part in parts_of(f)])
    assert (copy(10), f(10), RATE) == (2 * (3 * 10**2 + 6), 25, 2)


@dataclasses.dataclass(frozen=True, slots=True)
class Scale:
    factor: int

    def apply(self, x):
        return self.factor * x


def test_callables_hold_what_they_call_and_add():
    f, scale = make(0), Scale(3)
    values = lambda x: [part.value for part in parts_of(x)]
    assert values(scale.apply) == [Scale.apply, scale]
    assert values(functools.partial(f, 1, sign=-1)) == [f, (1,), {"sign": -1}]
    assert values(jax.jit(f)) == [f]


def test_objects_hold_their_attributes_and_items():
    scale, item = Scale(3), object()
    (part,) = parts_of(scale)
    assert with_parts(scale, [part._replace(value=4)]) == Scale(4)
    for holder in ([item], {item: 1}, collections.deque([item]), np.array([item])):
        assert item in at(Place.INSIDE, holder).values()
    assert parts_of(Scale) == parts_of(np) == parts_of(jnp.ones(2)) == []
