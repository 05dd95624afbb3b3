"""Records many kernels' results on one machine, and compares their bits on another.

    python tools/same_bits.py record FILE
    python tools/same_bits.py compare FILE

It covers the table of rules, the math functions, dense routines and the fuzzer's
programs. The file holds the arguments too, since NumPy's own functions differ between
machines. Both need the same release of JAX, which decides what a member traces to.
"""

import argparse
import gc
import os
import pickle
import sys
from functools import partial
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
os.environ.update(SHARDWISE_CACHE_DIR="", JAX_PLATFORMS="cpu")

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import accuracy, fuzz, rule_cases
from support.lanes import Case, is_key, on_lanes

FLOATS = np.float32, np.float64


def function_case(function, dtype):
    """Edge values, random bits, and the arguments on which errors are measured."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    usual = np.hstack([np.atleast_2d(s(rng, 200, info)) for s in function.samplers])
    count = len(usual)
    edges = rule_cases.grid(*[rule_cases.special(dtype)] * min(count, 2))
    columns = [usual.astype(dtype), np.resize(edges, (count, len(edges[0])))]
    if count == 1:  # Series in several arguments could take very long.
        columns.append(np.frombuffer(rng.bytes(500 * info.bits // 8), dtype)[None])
    return Case(getattr(lax, function.name), tuple(np.hstack(columns)))


def dense_case(n, dtype):
    def member(a):
        square = a @ a.T + n * jnp.eye(n, dtype=dtype)
        small, linalg = square[:5, :5], jnp.linalg
        return (
            *(linalg.cholesky(square), linalg.solve(square, a[0]), *linalg.qr(a)),
            *(*linalg.eigh(small), *linalg.svd(small), jnp.fft.fft(a), jnp.sort(a[0])),
        )

    return Case(
        member, (np.random.default_rng(n).normal(size=(3, n, n)).astype(dtype),)
    )


def makers(seeds):
    """Each case's name, whether it needs 64 bits, and a function that makes it."""
    for name in rule_cases.CASES:
        yield name, True, partial(rule_cases.build, name, [{}])
    for function, dtype in product(accuracy.FUNCTIONS, FLOATS):
        if hasattr(lax, function.name):
            name = f"{function.name}-{dtype.__name__} on {function.domain}"
            yield name, dtype is np.float64, partial(function_case, function, dtype)
    for n, dtype in zip((35, 30), FLOATS):
        yield f"dense-{n}", dtype is np.float64, partial(dense_case, n, dtype)
    for seed, kind in product(range(seeds), fuzz.KINDS):
        make = partial(lambda *which: fuzz.random_case(*which)[0], seed, kind)
        yield f"{kind}-{seed}", seed % 3 == 2, make


def differences(found, expected, any_nan):
    for k, (x, y) in enumerate(zip(found, expected, strict=True)):
        if any_nan and x.dtype.kind == "f":
            x = np.where(np.isnan(x) & np.isnan(y), y, x)
        size = x.real.dtype.itemsize
        a, b = (np.ascontiguousarray(z).view(f"u{size}").ravel() for z in (x, y))
        if (wrong := np.flatnonzero(a != b)).size:
            i = wrong[0]
            yield f"result {k}, {wrong.size} words: at {i}, {a[i]:#x} for {b[i]:#x}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("action", choices=["record", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--seeds", type=int, default=10, help="of the fuzzer's")
    parser.add_argument("--only", nargs="+", default=[""], help="names that start so")
    options = parser.parse_args()
    gc.set_threshold(200_000)
    recording = options.action == "record"
    records = {} if recording else pickle.loads(options.file.read_bytes())
    count = failures = 0
    for name, x64, make in makers(options.seeds):
        if not name.startswith(tuple(options.only)):
            continue
        with jax.enable_x64(x64), np.errstate(all="ignore"):
            case = make()
            case.layouts = case.layouts[:1]
            if recording:
                args = [None if is_key(x) else np.asarray(x) for x in case.args]
                records[name] = args, on_lanes(case)[0][0]
            else:
                args, expected = records[name]
                case.args = [x if y is None else y for x, y in zip(case.args, args)]
                # These compute among marked NaNs, a limit in docs/guarantees.md.
                any_nan = name.startswith("constants-")
                lines = list(differences(on_lanes(case)[0][0], expected, any_nan))
                print(name, "differs:" if lines else "is equal", flush=True)
                print(*(f"    {line}\n" for line in lines), sep="", end="")
                failures += bool(lines)
        count += 1
    if recording:
        options.file.write_bytes(pickle.dumps(records))
    print(f"{count} cases" + ("" if recording else f", of which {failures} differ"))
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
