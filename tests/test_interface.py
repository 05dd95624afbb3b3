"""The public names and signatures. A change here is a change for every user."""

import inspect
import operator
import runpy

import jax
import pytest

import shardwise as sw
from shardwise import _compat

# `...` stands for a default that is an object of JAX's.
SIGNATURES = {
    "ensemble": (
        "(member=None, in_axes=0, out_axes=0, *, axis_name=None, "
        "axis_size=None, mesh=None, backend='auto', progress=False)"
    ),
    "jit": (
        "(fun=..., /, *, in_shardings=..., out_shardings=..., static_argnums=None, "
        "static_argnames=None, donate_argnums=None, donate_argnames=None, "
        "keep_unused=False, device=None, backend=None, inline=False, "
        "compiler_options=None, progress=False)"
    ),
    "shard_map": (
        "(f=None, /, *, out_specs, in_specs=..., mesh=None, axis_names=frozenset(), "
        "check_vma=True, check_rep=None)"
    ),
    "run": (
        "(member, n, *, key=None, inputs=None, keep=True, quantiles=False, "
        "until_stderr=None, store=None, chunk=None, mesh=None, backend='auto', "
        "valid=None, on_error='raise', force=False, progress=True)"
    ),
    "sweep": (
        "(member, grid, *, key=None, replicates=None, keep=True, quantiles=False, "
        "until_stderr=None, store=None, chunk=None, mesh=None, backend='auto', "
        "valid=None, on_error='raise', force=False, progress=True)"
    ),
    "open_run": "(store)",
    "save": "(path, tree)",
    "load": "(path, *, like=None, force=False)",
    "Result.histogram": "(self, bins)",
    "Result.quantile": "(self, q)",
    "Result.to_dataframe": "(self, *, inputs=None, library=None)",
    "Result.replay": "(self, i)",
    "Result.to_xarray": "(self, *, chains=False)",
    "random.audit": "(f, /, *args, **kwargs)",
    "random.generators": "()",
    "random.register": "(name, *, key_shape, seed, split, fold_in, bits)",
}


def without_annotations(function):
    def plain(parameter):
        of_jax = type(parameter.default).__module__.startswith("jax")
        default = ... if of_jax else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = map(plain, inspect.signature(function).parameters.values())
    return str(inspect.Signature(list(parameters))).replace("Ellipsis", "...")


def public(names):
    return {name for name in names if not name.startswith("_")}


def test_the_package_has_these_names_and_no_others():
    expected = "Result ensemble jit load open_run random run save shard_map sweep"
    names = public(dir(sw)) - {"numpyro"}  # That is there once it has been imported.
    assert set(sw.__all__) == names == set(expected.split())


def test_random_adds_only_these_names_to_those_of_jax():
    added = {"Finding", "audit", "generators", "register"}
    assert set(sw.random.__all__) == public(dir(jax.random)) | added


def test_a_result_has_these_attributes():
    result = sw.run(jax.random.uniform, 2, key=jax.random.key(0))
    expected = (
        "complete converged count done failed grid histogram max mean min n outputs "
        "quantile replay reproducible stderr to_dataframe to_xarray var"
    )
    assert public(dir(result)) == set(expected.split())


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_signature_and_has_a_docstring(name):
    function = operator.attrgetter(name)(sw)
    assert without_annotations(function) == SIGNATURES[name]
    assert function.__doc__


def pretend_jax_is(monkeypatch, version):
    monkeypatch.setattr(jax, "__version__", ".".join(map(str, version)))
    monkeypatch.setattr(jax, "__version_info__", version)


def test_an_older_jax_is_refused_with_the_remedy(monkeypatch):
    pretend_jax_is(monkeypatch, (0, 9, 2))
    with pytest.raises(ImportError, match=r"JAX 0\.9\.2 is installed.\n.*pip install"):
        runpy.run_path(_compat.__file__)


def test_a_later_jax_gets_a_warning(monkeypatch):
    pretend_jax_is(monkeypatch, (0, 13, 0))
    with pytest.warns(UserWarning, match=r"supports JAX .* but JAX 0\.13\.0"):
        runpy.run_path(_compat.__file__)
