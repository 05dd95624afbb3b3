"""An object that has changed never gets the trace of its former self."""

import array
import collections
import dataclasses
import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.compiling import unoptimised  # noqa: F401
from support.ensembles import assert_close, assert_same_bits, mesh_of

import shardwise as sw

X = np.float32([1, 2, 3])
RATE = 2.0


def ensemble(member, *axes, **options):
    return sw.ensemble(member, *axes, backend="xla", **options)


class Config:
    def __init__(self):
        self.rate = 2.0

    def __call__(self, x):
        return x * self.rate


class Slots:
    __slots__ = ("rate",)


class ByName(Config):
    def __hash__(self):
        return 0

    def __eq__(self, other):
        return isinstance(other, ByName)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Holder:
    value: object = dataclasses.field(metadata={"static": True})


class Module(eqx.Module):
    value: object = eqx.field(static=True)


def attribute(value, wrap=lambda x: x, read=lambda x: x.rate):
    value.rate = 2.0
    return wrap(value), read, lambda rate: setattr(value, "rate", rate)


def item(value, at):
    config = Config()
    config.inner = [{"deep": value}]
    read = lambda config: config.inner[0]["deep"][at]
    return config, read, functools.partial(value.__setitem__, at)


def of_class():
    kind = type("Kind", (type("Base", (), {"rate": 2.0}),), {})
    return kind(), lambda x: x.rate, functools.partial(setattr, kind, "rate")


def of_closure():
    rate = 2.0

    def change(new):
        nonlocal rate
        rate = new

    return lambda: rate, lambda f: f(), change


OBJECTS = {
    "attribute": lambda: attribute(Config()),
    "slot": lambda: attribute(Slots()),
    "equal to its former self": lambda: attribute(ByName()),
    "static field": lambda: attribute(Config(), Holder, lambda h: h.value.rate),
    "module's field": lambda: attribute(Config(), Module, lambda h: h.value.rate),
    "list": lambda: item([2.0], 0),
    "dict": lambda: item({"rate": 2.0}, "rate"),
    "deque": lambda: item(collections.deque([2.0]), 0),
    "array": lambda: item(np.full(3, 2.0), 1),
    "array.array": lambda: item(array.array("f", [2.0]), 0),
    "class": of_class,
    "closure": of_closure,
}


@pytest.mark.parametrize("passed", [True, False], ids=["argument", "closed over"])
@pytest.mark.parametrize("name", OBJECTS)
def test_a_changed_object_gives_the_new_result(name, passed):
    value, read, change = OBJECTS[name]()
    if passed:
        mapped = ensemble(lambda x, value: x * read(value), (0, None))
    else:
        mapped = ensemble(lambda x, _: x * read(value), (0, None))
    for rate in (2.0, 5.0, 2.0):
        change(rate)
        assert_close(mapped(X, value if passed else None).ravel(), X * rate)


@pytest.mark.parametrize("mesh", [None, mesh_of(3)])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: f.__call__, functools.partial, jax.grad]
)
def test_a_changed_member_gives_the_new_result_and_gradient(wrap, mesh):
    config = Config()
    member = wrap(config)
    mapped = ensemble(member, mesh=mesh)
    both = lambda f: (f(X), jax.grad(lambda x: f(x).sum())(X))
    for config.rate in (2.0, 5.0):
        assert_close(both(mapped), both(jax.vmap(member)))


def test_changed_globals_and_modules_give_the_new_result(monkeypatch):
    settings = types.ModuleType("settings")
    settings.shift = 0.0
    helper = lambda x: x * RATE
    mapped = ensemble(lambda x: helper(x) + settings.shift)
    assert_close(mapped(X), X * 2)
    monkeypatch.setitem(globals(), "RATE", 3.0)
    assert_close(mapped(X), X * 3)
    settings.shift = 1.0
    assert_close(mapped(X), X * 3 + 1)


@pytest.mark.parametrize("size", [3, 300])
def test_a_closed_over_array_is_read_again_on_lanes(size):
    table = np.arange(size, dtype=np.int32)
    mapped = sw.ensemble(lambda i: jnp.asarray(table)[i], backend="lanes")
    for _ in range(3):
        table[:] = np.roll(table, 1)
        assert_same_bits(mapped(np.arange(3)), table[:3])


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@pytest.mark.parametrize(
    ("wrap", "read"),
    [
        (Frozen, lambda x: x.value),
        (Holder, lambda x: x.value),
        (Module, lambda x: x.value),
        (lambda value: {value: None}, lambda x: next(iter(x))),
    ],
)
def test_values_that_are_equal_but_differ_have_their_own_traces(wrap, read):
    mapped = ensemble(lambda x, held: read(held), (0, None))
    for value in (1, 1.0, True, 0.0, -0.0):
        assert_same_bits(mapped(X, wrap(value)), jnp.full(3, value))


def test_an_empty_object_that_gains_an_attribute_gives_the_new_result():
    value = type("Empty", (), {})()
    mapped = ensemble(lambda x, held: x * getattr(held.value, "rate", 1), (0, None))
    for _ in range(2):
        assert_close(mapped(X, Module(value)), X)
    value.rate = 2.0
    assert_close(mapped(X, Module(value)), 2 * X)


def test_a_change_is_still_seen_after_many_calls_without_one():
    config = Config()
    mapped = ensemble(config)
    for config.rate in (2.0, 3.0, 5.0):
        results = [mapped(X) for _ in range(300)]
        assert_close((results[0], results[-1]), (X * config.rate,) * 2)


def test_equal_arguments_and_a_members_own_log_do_not_trace_again():
    traces = []

    def member(x, frozen, module):
        traces.append(1)
        return jax.nn.relu(x * frozen.value[1] * module.value)

    mapped = ensemble(member, (0, None, None))
    for _ in range(3):
        mapped(X, Frozen(("a", float("2"))), Module(float("3")))
        traces.append(0)
    assert sum(traces) == 1


@pytest.mark.parametrize(
    "call", [jax.debug.callback, lambda f, x: jax.experimental.io_callback(f, None, x)]
)
def test_a_change_that_leaves_the_program_alone_compiles_nothing(call, caplog):
    seen = []

    def member(x):
        call(lambda x: seen.append(float(x)), x)
        return jax.nn.relu(x)

    mapped = ensemble(member)
    run = lambda: (jax.block_until_ready(mapped(X)), jax.effects_barrier())
    run(), run()
    with jax.log_compiles():
        run()
    assert "Compiling" not in caplog.text
    assert sorted(seen) == [1] * 3 + [2] * 3 + [3] * 3
