"""Where a chain starts, and whether it can ever move from there.

NumPyro checks that only outside a trace. Without the check, a chain repeats its random
start, and many such chains look like a wide posterior.
"""

from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.sa import SAState

from shardwise._jaxpr.types import PyTree

from .kernels import model_of

# Energies that differ by less than this, and by a few roundings, are the same one.
_SAME_ENERGY = 1e-2


class Start(NamedTuple):
    """What NumPyro gives a chain. With a `state` it goes on from there."""

    key: Array
    state: PyTree
    params: PyTree


def _with_energy(state: PyTree) -> Iterator[PyTree]:
    """The states, of a kernel or of its inner ones, that hold a potential energy."""
    has_energy = lambda x: getattr(x, "potential_energy", None) is not None
    return filter(has_energy, jax.tree.leaves(state, has_energy))


def _refreshed(
    kernel: MCMCKernel, state: PyTree, args: tuple[object, ...], kwargs: PyTree
) -> PyTree:
    """A state's energy is of the data that made it. With others, it may never move."""
    inherited = getattr(MCMCKernel, "refresh", None)
    if getattr(type(kernel), "refresh", None) is inherited:
        return state
    new = kernel.refresh(state, args, kwargs)
    same = jnp.asarray(True)
    for a, b in zip(_with_energy(state), _with_energy(new)):
        energies = a.potential_energy, b.potential_energy
        rounding = 64 * jnp.finfo(jnp.result_type(*energies)).eps
        same &= jnp.isclose(*energies, rtol=rounding, atol=_SAME_ENERGY).all()
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(same, a, b), state, new)


def first_state(
    kernel: MCMCKernel,
    start: Start,
    num_warmup: int,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> PyTree:
    """Initialise `kernel`, and give the state from which the chain draws."""
    key, state, params = start
    if state is not None and params is None and model_of(kernel) is None:
        params = attrgetter(kernel.sample_field)(state)
    new = kernel.init(key, num_warmup, params, model_args=args, model_kwargs=kwargs)
    return new if state is None else _refreshed(kernel, state, args, kwargs)


def _can_move(state: PyTree) -> Array:
    if isinstance(state, SAState):  # It replaces the worst of its points.
        return jnp.isfinite(state.adapt_state.pes).any()
    values = jax.tree.leaves([state.potential_energy, getattr(state, "z_grad", None)])
    return jnp.stack([jnp.isfinite(x).all() for x in values]).all()


def is_valid(kernel: MCMCKernel, state: PyTree) -> Array | None:
    """Whether the chain can move. None if the state does not tell."""
    potential = getattr(kernel, "_potential_fn", None)
    if kernel.is_ensemble_kernel and potential is not None:
        # The other walkers draw one in from outside the support, but not from a NaN.
        energies = jax.vmap(potential)(attrgetter(kernel.sample_field)(state))
        return jnp.isfinite(energies).any() & ~jnp.isnan(energies).any()
    checks = list(map(_can_move, _with_energy(state)))
    return jnp.stack(checks).all() if checks else None
