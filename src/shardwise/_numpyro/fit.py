"""One run of NumPyro's chains."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.api_util import debug_info
from numpyro.infer.mcmc import MCMCKernel

from shardwise._compat import trace_state_clean
from shardwise._ensemble import Ensemble
from shardwise._jaxpr.conversions import Renewal
from shardwise._jaxpr.nesting import closed_over
from shardwise._jaxpr.tracing import trace
from shardwise._jaxpr.types import PyTree, is_inexact, plain_type
from shardwise._regions import Report

from .draws import Schedule, draw
from .kernels import findings, fresh, model_of
from .programs import Method, Programs, programs_of, reused_programs
from .starts import Start, first_state, is_valid

_LISTED = 8  # The most chains that an error names.


@jax.jit
def _as_row(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[None], tree)


@jax.jit
def _row(tree: PyTree, index: int) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _nan_unless(valid: Array, x: Array) -> Array:
    """An integer, such as a discrete site's, has the least of its type for NaN."""
    if not (is_inexact(x) or jnp.issubdtype(x.dtype, jnp.signedinteger)):
        return x
    blank = jnp.nan if is_inexact(x) else jnp.iinfo(x.dtype).min
    return jnp.where(valid.reshape(-1, *[1] * (x.ndim - 1)), x, blank)


class _Traced(NamedTuple):
    programs: Programs
    shared: list[Array]
    own: list[Array]
    rebuild: Callable[[list[Array]], PyTree]
    findings: dict[str, object]
    is_checked: bool


@dataclasses.dataclass(frozen=True)
class Fit:
    """Chains that are ready to run.

    Attributes:
        postprocess: The user's function of a sample, in place of the kernel's.
        several: Whether `start` has a row for each chain, and the results should.
    """

    kernel: MCMCKernel
    args: tuple[object, ...]
    kwargs: dict[str, object]
    postprocess: Callable[[PyTree], PyTree] | None
    start: Start
    schedule: Schedule
    several: bool
    method: Method

    def run(self) -> PyTree:
        """The draws and the last state. In a trace, an invalid start gives NaN."""
        traced, is_eager = self._traced(), trace_state_clean()
        valid, *begun = traced.programs.start(traced.shared, traced.own)
        if is_eager and not traced.is_checked:
            self._start_untraced(0)
        if is_eager and not np.asarray(valid).all():
            self._refuse(np.flatnonzero(~np.asarray(valid)))
        results = traced.programs.draw(traced.shared, begun)
        if is_eager:
            # The kernel may be reading the user's own arrays, which they will change.
            jax.block_until_ready(results)
            vars(self.kernel).update(traced.findings)
        else:
            results = [_nan_unless(valid, x) for x in results]
        return traced.rebuild(results if self.several else _row(results, 0))

    def explain(self) -> Report:
        (start, rest), shared, own, *_ = self._traced()
        if not isinstance(rest, Ensemble):
            raise ValueError(
                "`explain` is for chains on lanes, but `chain_method` is "
                f"{self.method.other!r}.\nLeave `chain_method` out."
            )
        return rest.explain(shared, jax.eval_shape(start, shared, own)[1:])

    def _chain(
        self, kernel: MCMCKernel, start: Start, is_eager: bool
    ) -> tuple[Array | None, PyTree]:
        data = self.args, self.kwargs
        state = first_state(kernel, start, self.schedule.warmup, *data)
        postprocess = self.postprocess or kernel.postprocess_fn(*data)
        if kernel.is_ensemble_kernel:
            postprocess = jax.vmap(postprocess)
        valid = is_valid(kernel, state)

        def sample(state: PyTree) -> PyTree:
            step = lambda state: kernel.sample(state, *data)
            if is_eager or valid is None:
                return step(state)
            # Here a bad start is not refused, and HMC from one would never end.
            return lax.cond(valid, step, lambda state: state, state)

        return valid, draw(sample, postprocess, state, self.schedule)

    def _traced(self) -> _Traced:
        own, structure = jax.tree.flatten(self.start)
        own = list(map(jnp.asarray, own)) if self.several else _as_row(own)
        self._check_rows(own)
        found, is_eager = [], trace_state_clean()

        def chain(*leaves: Array) -> list[Array]:
            kernel = fresh(self.kernel)
            valid, results = self._chain(kernel, structure.unflatten(leaves), is_eager)
            arrays, tree = jax.tree.flatten(results)
            found.extend([tree.unflatten, findings(kernel), valid is not None])
            return [jnp.asarray(True if valid is None else valid), *arrays]

        rows = [plain_type(jax.typeof(x), x.shape[1:]) for x in own]
        origin = debug_info("MCMC", chain, (), {})
        jaxpr, consts = trace(chain, rows, {}, origin)
        renewal = Renewal(self.kernel, self.args, self.kwargs, self.postprocess)
        closed = renewal.jaxpr(closed_over(jaxpr))
        shared = list(map(jnp.asarray, renewal.constants(consts)))
        if is_eager:
            programs, shared = reused_programs(closed, shared, self.method)
        else:  # The caller's own transformation compiles it, and may differentiate it.
            quiet = self.method._replace(progress=False)
            programs = programs_of(closed, len(shared), quiet)
        return _Traced(programs, shared, own, *found)

    def _check_rows(self, own: list[Array]) -> None:
        counts = {x.shape[0] if x.shape else None for x in own}
        if len(counts) > 1:
            raise ValueError(
                "The keys, `init_params` and `post_warmup_state` must each have a row "
                f"for every chain, but their first axes have the lengths {counts}.\n"
                "Pass values from a run with the same `num_chains`."
            )

    def _start_untraced(self, chain: int) -> None:
        """Let NumPyro look for a start by itself, and raise if it finds none."""
        key, state, params = _row(self.start, chain) if self.several else self.start
        if state is None and model_of(self.kernel) is not None:
            given = {"model_args": self.args, "model_kwargs": self.kwargs}
            fresh(self.kernel).init(key, self.schedule.warmup, params, **given)

    def _refuse(self, chains: np.ndarray) -> NoReturn:
        # NumPyro's own error names the site at fault, where it can.
        self._start_untraced(int(chains[0]))
        listed = ", ".join(map(str, chains[:_LISTED])) + ", ..." * (
            len(chains) > _LISTED
        )
        where = f" of chain{'s' * (len(chains) > 1)} {listed}" if self.several else ""
        raise RuntimeError(
            "Cannot find valid initial parameters: the log density or its gradient is "
            f"not finite at the start{where}.\nCheck the data for NaN and for values "
            "outside a distribution's support, and check `init_params`."
        )
