import contextlib
import copy
import gc
import importlib
import io
import pickle
import sys
import weakref
from functools import partial

import arviz
import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from numpyro import infer

import shardwise as sw
from shardwise._jaxpr.interpreter import run_jaxpr
from shardwise._jaxpr.types import is_key
from shardwise._numpyro.templates import filled, template_of
from shardwise.numpyro import MCMC

KEY = jr.key(0)
Y = np.random.default_rng(0).normal(size=16)
SHORT = {"num_warmup": 3, "num_samples": 5, "thinning": 2, "progress_bar": False}


def scaled(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    scale = numpyro.sample("scale", dist.HalfNormal(2.0))
    numpyro.deterministic("ratio", mean / scale)
    numpyro.sample("y", dist.Normal(mean, scale), obs=y)


def mixture(y):
    which = numpyro.sample("which", dist.Categorical(np.array([0.2, 0.3, 0.5])))
    mean = numpyro.sample("mean", dist.Normal(1.0 * which))
    numpyro.sample("y", dist.Normal(mean), obs=y)


def subsampled(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    with numpyro.plate("rows", len(y), subsample_size=4):
        numpyro.sample("y", dist.Normal(mean), obs=numpyro.subsample(y, 0))


def located(y, centre=0.0, width=10.0):
    mean = numpyro.sample("mean", dist.Normal(centre, width))
    numpyro.sample("y", dist.Normal(mean), obs=y)


def hmc(model):
    return infer.HMC(model, trajectory_length=1.5)


def fitter(model=located, **options):
    """Fits of one size, which share their programs."""
    sizes = {"num_warmup": 300, "num_samples": 300, "num_chains": 4}
    return MCMC(hmc(model), **{**sizes, "progress_bar": False, **options})


def mean_of(mcmc):
    return np.mean(np.asarray(mcmc.get_samples(group_by_chain=True)["mean"]))


@contextlib.contextmanager
def no_compilation():
    events = []
    note = lambda event, *_, **__: events.append(event)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert not [event for event in events if "backend_compile" in event]


def assert_same_run(kernel, chains, steps, **options):
    """`steps(mcmc)` runs the chains. NumPyro's go one after another."""

    def outcome(cls, **more):
        mcmc = cls(kernel(), num_chains=chains, **SHORT, **options, **more)
        steps(mcmc)
        found = mcmc.get_samples(True), mcmc.get_extra_fields(True), mcmc.last_state
        return jax.tree.map(lambda x: jr.key_data(x) if is_key(x) else x, found)

    in_turn = lambda chain: partial(lax.map, chain)
    method = "vectorized" if kernel().is_ensemble_kernel else in_turn
    with jax.enable_x64():
        plain = jax.jit(lambda: outcome(infer.MCMC, chain_method=method)).lower()
        expected = plain.compile({"xla_backend_optimization_level": 0})()
        close = partial(assert_allclose, rtol=1e-8, atol=1e-10, strict=True)
        jax.tree.map(close, outcome(MCMC), expected)


# JAX remembers an array's precision, so the runs in float64 get copies of `Y`.


def test_nuts_draws_what_numpyro_draws():
    fields = "num_steps", "adapt_state.step_size", "z.scale", "~z.mean"
    run = lambda mcmc: mcmc.run(KEY, Y.copy(), extra_fields=fields)
    assert_same_run(partial(infer.NUTS, scaled), 3, run)


@pytest.mark.parametrize(
    ("kernel", "chains"),
    [
        (lambda: infer.DiscreteHMCGibbs(hmc(mixture)), 1),
        (lambda: infer.AIES(scaled), 4),
    ],
    ids=["gibbs", "walkers"],
)
def test_other_kernels_draw_what_numpyro_draws(kernel, chains):
    assert_same_run(kernel, chains, lambda mcmc: mcmc.run(KEY, Y.copy()))


def test_a_potential_goes_on_from_its_warm_up():
    def steps(mcmc):
        mcmc.warmup(KEY, init_params=np.eye(2, 3), collect_warmup=True)
        assert mcmc.get_samples(True)["twice"].shape == (2, 1, 3)
        # NumPyro's BarkerMH wants them again, though it does not use them.
        again = None if isinstance(mcmc, MCMC) else np.eye(2, 3)
        mcmc.run(jr.key(1), init_params=again)

    kernel = partial(infer.BarkerMH, potential_fn=lambda z: z @ z / 2)
    assert_same_run(kernel, 2, steps, postprocess_fn=lambda z: {"twice": 2 * z})


def test_new_data_are_used_without_compiling():
    y, shift = np.zeros(16), {"by": 0.0}
    series = lambda table, column: located(table[column].to_numpy())
    fitter().run(KEY, y)
    with no_compilation():
        mcmc = fitter()
        held = jax.make_jaxpr(lambda x: x + y)(0.0)  # It keeps JAX's old copy.
        y += 5
        mcmc.run(KEY, y)
        assert_allclose(mean_of(mcmc), 5, atol=0.1)
        assert not held.consts[0].any()
        mcmc.run(KEY, y=y, centre=1.0, width=0.25)
        assert_allclose(mean_of(mcmc), 3, atol=0.1)

    mcmc, table = fitter(series), pd.DataFrame({"a": y, "b": -y})
    mcmc.run(KEY, table, "a")
    with no_compilation():
        mcmc.run(KEY, table, "b")
        assert_allclose(mean_of(mcmc), -5, atol=0.1)

        mcmc = fitter(lambda data: located(data["y"][data["y"] > 0] + shift["by"]))
        for shift["by"] in 1.0, 2.0:
            mcmc.run(KEY, {"y": np.append(y, -100)})
            assert_allclose(mean_of(mcmc), 5 + shift["by"], atol=0.1)


def test_a_model_gets_its_data_in_their_own_precision():
    mcmc = fitter(lambda times, start: located(times - start))
    mcmc.run(KEY, np.full(16, 1.7e9 + 3), 1.7e9)
    assert_allclose(mean_of(mcmc), 3, atol=0.1)


def test_an_exponent_is_not_data_even_in_a_derivative():
    template, data = template_of(jax.make_jaxpr(jax.grad(lambda x: x**3.0))(0.0))
    ones = list(map(np.ones_like, data))
    assert run_jaxpr(filled(template, ones), *ones, 5.0) == [5.0**2]


def test_data_may_change_the_models_form():
    mcmc = fitter(lambda y: located(y if y[0] > 0 else y[:1]))
    for y, deviation in (np.ones(16), 0.25), (-np.ones(16), 1):
        mcmc.run(KEY, y)
        assert_allclose(np.std(mcmc.get_samples()["mean"]), deviation, rtol=0.25)


def test_a_warm_chain_follows_data_that_are_far_from_its_own():
    mcmc = fitter()
    mcmc.run(KEY, Y)
    mcmc.post_warmup_state = mcmc.last_state
    mcmc.run(KEY, Y + 15 * np.resize([1, -1], 16) + 1)
    assert_allclose(mean_of(mcmc), Y.mean() + 1, atol=0.1)
    with pytest.raises(RuntimeError, match="chains 0, 1, 2, 3"):
        mcmc.run(KEY, np.full(16, 1e30))


def test_no_valid_start_is_an_error_that_loses_nothing():
    mcmc = fitter()
    mcmc.run(KEY, Y)
    before = mean_of(mcmc)
    with pytest.raises(RuntimeError, match="Cannot find valid initial parameters"):
        mcmc.warmup(KEY, np.full(16, 1e30))
    assert mean_of(mcmc) == before
    assert_array_equal(arviz.from_numpyro(mcmc)["observed_data"]["y"], Y)
    mcmc.run(KEY, Y)
    assert mean_of(mcmc) == before


def test_a_start_that_was_given_is_checked_too():
    kernel = infer.BarkerMH(potential_fn=lambda z: z - jnp.log(z))
    mcmc = MCMC(kernel, num_chains=3, **SHORT)
    with pytest.raises(RuntimeError, match="start of chain 1"):
        mcmc.run(KEY, init_params=np.array([1.0, -1.0, 2.0]))


def test_inside_a_member_a_fit_with_no_valid_start_is_nan():
    @sw.ensemble
    def fit(y):
        mcmc = MCMC(hmc(located), num_warmup=200, num_samples=400)
        mcmc.run(KEY, y)
        return mcmc.get_samples()["mean"].mean()

    rows = np.repeat([[1.0], [np.nan], [3.0]], 16, axis=1)
    assert_allclose(fit(rows), [1, np.nan, 3], atol=0.15)


def test_without_jit_a_model_sees_values():
    seen = []
    kernel = infer.BarkerMH(potential_fn=lambda z: seen.append(bool(z > 9)) or z * z)
    mcmc = MCMC(kernel, num_warmup=0, num_samples=1, num_chains=2, progress_bar=False)
    with jax.disable_jit():
        mcmc.run(KEY, init_params=np.array([0.0, 50.0]))
    assert set(seen) == {False, True} and mcmc.get_samples(True).shape == (2, 1)


def test_a_terminal_shows_progress_by_default(monkeypatch):
    for name in "CI", "PYTEST_XDIST_WORKER":  # With either, NumPyro shows no bar.
        monkeypatch.delenv(name, raising=False)
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    with contextlib.redirect_stderr(terminal):
        MCMC(hmc(located), num_warmup=300, num_samples=300, num_chains=4).run(KEY, Y)
    assert "sample: 100%" in terminal.getvalue()


def test_a_mesh_and_an_ensemble_as_the_method_give_the_same_chains():
    mcmc = fitter(chain_method=sw.ensemble)
    mcmc.run(KEY, Y)
    mesh = jax.make_mesh((2,), ("chains",))
    spread = fitter(chain_method=partial(sw.ensemble, mesh=mesh))
    spread.run(KEY, Y)
    assert len(spread.last_state.i.devices()) == 2
    draws = pickle.loads(pickle.dumps(spread.get_samples(True)["mean"]))
    assert_array_equal(draws, mcmc.get_samples(True)["mean"])


def test_a_fit_can_be_copied_summarised_and_given_to_arviz(capsys):
    mcmc = fitter()
    mcmc.run(KEY, Y)
    mcmc.print_summary()
    assert "Number of divergences" in capsys.readouterr().out
    assert arviz.from_numpyro(mcmc)["posterior"]["mean"].shape == (4, 300)
    for other in copy.deepcopy(mcmc), pickle.loads(pickle.dumps(mcmc)):
        assert mean_of(other) == mean_of(mcmc)
        other.run(KEY, Y + 1)
        assert_allclose(mean_of(other), Y.mean() + 1, atol=0.1)


def test_a_fit_keeps_neither_tracers_nor_data():
    y = Y.astype(np.float32)
    data, kernel = weakref.ref(y), infer.HMCECS(hmc(subsampled))
    with jax.checking_leaks():
        MCMC(kernel, **SHORT).explain(KEY, y)
    mcmc = fitter()
    mcmc.run(KEY, y)
    assert mcmc.sampler.get_potential_fn((Y,))({"mean": 0.0}) > 0
    del y, mcmc
    gc.collect()
    assert data() is None


@pytest.mark.parametrize(
    "options", [{"num_chains": 0}, {"num_chains": 1.5}, {"chain_method": "lanes"}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=f"`{next(iter(options))}` must be"):
        fitter(**options)


def test_without_numpyro_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpyro", None)
    monkeypatch.delitem(sys.modules, "shardwise.numpyro")
    with pytest.raises(ImportError, match=r"shardwise\[numpyro\]"):
        importlib.import_module("shardwise.numpyro")
