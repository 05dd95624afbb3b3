"""NumPyro's `MCMC`, with its chains on lanes. Importing this module needs NumPyro."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

try:
    from numpyro import infer
except ImportError as error:
    raise ImportError(
        "`shardwise.numpyro` needs `numpyro`, which could not be imported. Install the "
        'extra shardwise[numpyro]: in a clone, pip install ".[numpyro]"'
    ) from error

import jax
from jax import Array, lax
from numpyro.infer.mcmc import MCMCKernel

from ._jaxpr.types import PyTree
from ._numpyro import Fit, Method, Schedule, Start
from ._regions import Report

__all__ = ["MCMC"]

_T = TypeVar("_T")


def _all_at_once(run_chain: _T) -> _T:
    """The chain method by which NumPyro hands `_single_chain_mcmc` every chain."""
    return run_chain


class MCMC(infer.MCMC):
    """`numpyro.infer.MCMC`, in which each chain is a member of an ensemble.

    The arguments, methods and results are NumPyro's, and each chain gets the key that
    NumPyro gives it. `run` and `warmup` raise a `RuntimeError` if a chain has no valid
    initial point, and compile only if the model's computation has changed.

    Args:
        chain_method: Each of NumPyro's names means lanes. For several devices, pass
            `functools.partial(shardwise.ensemble, mesh=mesh)`.
        progress_bar: Show one bar for all chains, in a terminal or a notebook.
        progress_rate: Not used: the bar follows the clock.
        jit_model_args: Not used: new data of the same shapes never need it.
    """

    def __init__(
        self,
        sampler: MCMCKernel,
        *,
        num_warmup: int,
        num_samples: int,
        num_chains: int = 1,
        thinning: int = 1,
        postprocess_fn: Callable[[PyTree], PyTree] | None = None,
        chain_method: str | Callable[..., Callable[..., PyTree]] = "parallel",
        progress_bar: bool = True,
        progress_rate: int | None = None,
        jit_model_args: bool = False,
    ):
        if not hasattr(num_chains, "__index__") or num_chains < 1:
            raise ValueError(
                f"`num_chains` must be a positive integer, but it is {num_chains!r}."
            )
        self._method = Method.of(chain_method)
        super().__init__(
            sampler,
            num_warmup=num_warmup,
            num_samples=num_samples,
            num_chains=num_chains,
            thinning=thinning,
            postprocess_fn=postprocess_fn,
            # With any other, NumPyro may warn of its devices and turn the bar off.
            chain_method="vectorized",
            progress_bar=progress_bar,
            progress_rate=progress_rate,
        )
        # The walkers of AIES and ESS move together, so all of them are one member.
        self.chain_method = "vectorized" if sampler.is_ensemble_kernel else _all_at_once

    def run(self, rng_key: Array, *args: object, **kwargs: PyTree) -> None:
        """Run the chains, as `numpyro.infer.MCMC.run` does, and wait for them."""
        with self._undone_on_error():
            super().run(rng_key, *args, **kwargs)

    def warmup(self, rng_key: Array, *args: object, **kwargs: PyTree) -> None:
        """Adapt the chains, as `numpyro.infer.MCMC.warmup` does, and wait for them."""
        with self._undone_on_error():
            super().warmup(rng_key, *args, **kwargs)

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        # NumPyro would pair the old draws with the new data, and after a warm-up that
        # was interrupted, its next run would return zeros.
        before = vars(self) | {"_collection_params": dict(self._collection_params)}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise

    def explain(self, rng_key: Array, *args: object, **kwargs: PyTree) -> Report:
        """Report how `run` would draw, and where its time would go. Nothing runs."""
        reports: list[Report] = []

        def note(*given: PyTree, **named: PyTree) -> tuple[PyTree, PyTree]:
            reports.append(probe._fit(*given, **named).explain())
            return {}, None

        probe = copy.copy(self)
        vars(probe).update(_single_chain_mcmc=note, _method=self._method)
        probe.run(rng_key, *args, **kwargs)
        return reports[0]

    def _single_chain_mcmc(self, *given: PyTree, **named: PyTree) -> PyTree:  # pyright: ignore[reportIncompatibleMethodOverride]
        if getattr(jax.config, "jax_disable_jit", False):
            return self._in_python(*given, **named)
        return self._fit(*given, **named).run()

    def _in_python(self, init: PyTree, **named: PyTree) -> PyTree:
        """NumPyro's own chains, in turn, so that a model sees values and no tracers."""
        plain = copy.copy(self)
        if self.chain_method is _all_at_once:
            plain.chain_method = "sequential"
        chain = functools.partial(infer.MCMC._single_chain_mcmc, plain, **named)
        return lax.map(chain, init) if self._is_mapped else chain(init)

    @property
    def _is_mapped(self) -> bool:
        return self.chain_method is _all_at_once and self.num_chains > 1

    def _fit(
        self,
        init: tuple[Array, PyTree, PyTree],
        args: tuple[object, ...],
        kwargs: dict[str, object],
        collect_fields: tuple[str, ...],
        remove_sites: tuple[str, ...],
    ) -> Fit:
        phase = self._collection_params
        skipped, steps, size = phase["lower"], phase["upper"], phase["collection_size"]
        rows = (steps - skipped if size is None else size) // self.thinning
        counts = self.num_warmup, steps, skipped, self.thinning, rows
        label = phase["phase"] or "sample"
        return Fit(
            self.sampler,
            args,
            kwargs,
            self.postprocess_fn,
            Start(*init),
            Schedule(*counts, collect_fields, remove_sites),
            several=self._is_mapped,
            method=self._method._replace(
                progress=label if self.progress_bar else False
            ),
        )

    def __getstate__(self) -> dict[str, PyTree]:
        # Devices cannot be pickled, and no result depends on them.
        return super().__getstate__() | {"_method": self._method._replace(mesh=None)}
