"""Compares random members on lanes with `jax.vmap`, and across layouts."""

import traceback
from itertools import product

import jax
import numpy as np
from jax.extend import core
from support.grid.assembler import assemble
from support.grid.cases import assert_gpu_has_the_cpus_bits, assert_same_bytes, code_of
from support.lanes import assert_same_bits, on_lanes, plain, under_vmap

from .programs import random_case

# This many consecutive seeds share an XLA compilation, and an x64 setting.
_BATCH = 10


def batches(seeds):
    """A range of seeds, cut into those that can be checked together."""
    starts = range(seeds.start // _BATCH * _BATCH, seeds.stop, _BATCH)
    return [range(max(s, seeds.start), min(s + _BATCH, seeds.stop)) for s in starts]


def _precision(seed):
    return jax.enable_x64(seed // _BATCH % 3 == 2)


def describe(seed, kind):
    with _precision(seed):
        case, _ = random_case(seed, kind)
    return f"{case.members} members, mapped {case.mapped}, {case.layouts}\n{case.jaxpr}"


def _compare_complex(found, expected, label):
    x, y = (np.ascontiguousarray(z).view(z.real.dtype) for z in (found, expected))
    np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-6, err_msg=label, strict=True)
    zeros = (x == 0) & (y == 0)
    np.testing.assert_array_equal(np.signbit(x[zeros]), np.signbit(y[zeros]), label)


def _compare_to_largest(found, expected):
    """Sums cancel, so errors are measured against the largest element."""
    rounding = np.finfo(found.dtype).eps if found.dtype.kind == "f" else 0
    allowed = 200 * rounding * max(np.abs(expected).max(), 1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=allowed)


def _compare(layouts, expected, inexact, kind):
    for k, (x, y) in enumerate(zip(layouts[0], expected, strict=True)):
        if kind == "moves":  # Even a NaN keeps its bits.
            for found in layouts:
                raw = (z.view(f"u{z.itemsize}") for z in (found[k], y))
                np.testing.assert_array_equal(*raw, f"result {k}", strict=True)
        elif kind == "complex":
            _compare_complex(x, y, f"result {k}")
        elif inexact and k == len(expected) - 1:
            np.testing.assert_allclose(x, y, rtol=1e-4, strict=True)
        else:
            np.testing.assert_array_equal(x, y, f"result {k}", strict=True)


def _one_at_a_time(case):
    member, results = core.jaxpr_as_fun(case.jaxpr), []
    for k in range(case.members):
        args = [x[k] if mapped else x for x, mapped in zip(case.args, case.mapped)]
        results.append(plain(member(*args)))
    return [np.stack(column) for column in zip(*results)]


def _check(seeds, layouts, kind):
    cases, inexact = zip(*(random_case(seed, kind) for seed in seeds))
    for case in cases:
        case.layouts += layouts
    results = on_lanes(*cases)
    for first, *others in results:
        for other in others:
            assert_same_bits(other, first, "between layouts:")
    if kind == "constants":  # XLA rounds these in another order.
        return
    if kind == "tiles":
        for ((found,), *_), reference in zip(results, inexact):
            _compare_to_largest(found, reference())
        return
    # XLA's quick settings also choose other complex functions.
    references = under_vmap(*cases, quickly=kind != "complex")
    rows = zip(seeds, cases, results, references, inexact)
    for seed, case, found, expected, rounded in rows:
        try:
            _compare(found, expected, rounded, kind)
        except AssertionError:
            # XLA miscompiles a few programs in ten thousand, so it has a second try.
            _compare(found, _one_at_a_time(case), rounded, kind)
            print(
                f"Seed {seed}: vmap differs from both lanes and eager JAX.", flush=True
            )


def _check_gpu(seeds, architectures, kind):
    cases = [random_case(seed, kind)[0] for seed in seeds]
    # Where arithmetic mixes with marked NaNs that are only moved, none is settled.
    assert_same = assert_same_bits if kind == "constants" else assert_same_bytes
    assert_gpu_has_the_cpus_bits(*cases, assert_same=assert_same)
    for case, architecture in product(cases, architectures):
        for kernel in code_of(case).kernels:
            assemble(kernel, architecture)


def disagreements(seeds, layouts=(), kind="whole"):
    """A report for each seed of a batch that fails. `layouts` add to their own."""
    return _failures(seeds, lambda seeds: _check(seeds, layouts, kind))


def gpu_disagreements(seeds, architectures=(), kind="whole"):
    """The same for GPU kernels beside lanes. `ptxas` assembles for `architectures`."""
    return _failures(seeds, lambda seeds: _check_gpu(seeds, architectures, kind))


def _failures(seeds, check):
    with _precision(seeds[0]):
        try:
            check(seeds)
        except Exception:
            if len(seeds) == 1:
                return {seeds[0]: traceback.format_exc(limit=-3)}
        else:
            return {}
    found = {}
    for seed in seeds:
        found |= _failures([seed], check)
    return found or {seeds[0]: "Its batch failed, but no seed of it fails alone."}
