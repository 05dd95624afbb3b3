"""Random programs of loops, branches and collectives, against nested vmaps.

A program maps a few registers to new ones. Under `vmap` with the mesh's axis names
it runs on one device, and shows what every shard should hold.
"""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from support.shards import assert_close, auto_mesh, mapped

REGISTERS = 4


class Generator:
    """Draws programs. `axes` are those that a collective may use at that point."""

    def __init__(self, seed, sizes):
        self.rng, self.sizes = random.Random(seed), sizes

    def block(self, axes, depth, length=2):
        steps = [self.statement(axes, depth) for _ in range(length)]

        def run(state):
            for step in steps:
                state = step(state)
            return state

        return run

    def statement(self, axes, depth):
        kinds = [self.arithmetic] + [self.collective] * bool(axes)
        if depth:
            kinds += [self.loop, self.branch, self.ragged_loop, self.call]
        return self.rng.choice(kinds)(axes, depth - 1)

    def assign(self, fn):
        target, a, b = (self.rng.randrange(REGISTERS) for _ in range(3))
        return lambda s: (*s[:target], fn(s[a], s[b]), *s[target + 1 :])

    def arithmetic(self, axes, depth):
        choices = [
            lambda a, b: jnp.sin(a) + b / 2,
            lambda a, b: jnp.tanh(a * b[::-1]),
            lambda a, b: jax.nn.softplus(a) - 0.4,
        ]
        return self.assign(self.rng.choice(choices))

    def collective(self, axes, depth):
        axis = self.rng.choice(axes)
        size = self.sizes[axis]
        ring = [(k, (k + 1) % size) for k in range(size)]
        choices = [
            lambda a, b: lax.pmean(a, axis),
            lambda a, b: lax.psum(a * b, tuple(axes)) / 8,
            lambda a, b: jnp.cos(lax.all_gather(a, axis))[-1],
            lambda a, b: lax.ppermute(a, axis, ring),
            lambda a, b: a + lax.axis_index(axis) / 4,
        ]
        return self.assign(self.rng.choice(choices))

    def predicate(self, axes):
        """A value to decide on, and the axes along which all shards agree on it."""
        agreed = [axis for axis in axes if self.rng.random() < 0.5]
        register = self.rng.randrange(REGISTERS)
        return lambda s: lax.pmax(
            lax.stop_gradient(s[register][0]), tuple(agreed)
        ), agreed

    def loop(self, axes, depth):
        body = self.block(axes, depth)
        return lambda s: lax.fori_loop(0, 3, lambda _, s: body(s), s)

    def branch(self, axes, depth):
        decide, agreed = self.predicate(axes)
        yes, no = self.block(agreed, depth), self.block(agreed, depth, 1)
        return lambda s: lax.cond(decide(s) > 0.123, yes, no, s)

    def ragged_loop(self, axes, depth):
        decide, agreed = self.predicate(axes)
        body = self.block(agreed, depth, 1)
        mix = self.assign(lambda a, b: a)

        def run(state):
            limit = 1.6 + jnp.sin(5 * decide(state))
            step = lambda c: (c[0] + 1, body(c[1]))
            start = 0, lax.stop_gradient(state)  # A while loop has no transpose.
            count, end = lax.while_loop(lambda c: c[0] < limit, step, start)
            return mix((state[0] * end[1], state[1], state[2] + count / 4, state[3]))

        return run

    def call(self, axes, depth):
        return self.rng.choice([jax.jit, jax.checkpoint])(self.block(axes, depth))


def is_accepted(fn, in_specs, out_spec, mesh, args):
    try:
        jax.eval_shape(mapped(fn, in_specs, out_spec, mesh=mesh), *args)
    except ValueError as error:
        assert "require replication" in str(error)
        return False
    return True


@pytest.mark.parametrize("seed", range(8))
def test_values_gradients_and_replication(seed):
    sizes = {"i": 4} if seed % 2 else {"i": 2, "j": 2}
    axes, mesh, shape = tuple(sizes), auto_mesh(**sizes), tuple(sizes.values())
    program = Generator(seed, sizes).block(axes, depth=2, length=3)
    rng = np.random.default_rng(seed)
    args = [rng.normal(size=(*s, 2)).astype("f4") for s in ((), shape[:1], shape)]
    in_specs = P(), P("i"), P(*axes)

    def member(w, row, cell):
        return program((w, row.reshape(2), cell.reshape(2), jnp.ones(2)))

    reference = member
    for axis in reversed(axes):
        in_axes = None, 0 if axis == "i" else None, 0
        reference = jax.vmap(reference, in_axes, axis_name=axis)

    def blocks(*args):
        return tuple(x.reshape(*[1] * len(axes), 2) for x in member(*args))

    traced_once = jax.jit(blocks)

    # Declare each register replicated wherever the check allows it.
    def tightest(k):
        def is_shared(axis):
            spec = P(*[None if a == axis else a for a in axes])
            register = lambda *args: traced_once(*args)[k]
            return is_accepted(register, in_specs, spec, mesh, args)

        return P(*[None if is_shared(axis) else axis for axis in axes])

    def with_gradient(fn):
        def loss(*args):
            outs = [jnp.broadcast_to(x, (*shape, 2)) for x in fn(*args)]
            return sum(jnp.sum(jnp.sin(x + k)) for k, x in enumerate(outs)), outs

        return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*args)

    out_specs = tuple(map(tightest, range(REGISTERS)))
    sharded = mapped(blocks, in_specs, out_specs, mesh=mesh)
    # The reference keeps every shard's value, so a false claim of replication shows.
    assert_close(with_gradient(sharded), with_gradient(reference), 1e-3)
