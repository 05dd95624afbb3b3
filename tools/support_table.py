"""List the primitives that run on lanes, from the compiler's registry.

    python tools/support_table.py

rewrites `docs/supported.md`. A test fails when the page is out of date.
"""

import textwrap
from collections import defaultdict
from pathlib import Path

from shardwise._compiler.registry import ENTRIES, Form, Numbers

TARGET = Path(__file__).parents[1] / "docs/supported.md"
# No user's program contains these.
INTERNAL = {"independent", "member_index", "raw_bits", "routine"}
# JAX lowers these by LAPACK, so they stay with XLA until they have an entry.
BY_LAPACK = {"eig", "schur", "hessenberg", "tridiagonal"}
# Titles for the modules or folders that define primitives. A new one needs none.
FAMILIES = {
    "Arithmetic, logic and conversion": "arithmetic comparisons conversions bits",
    "Exponentials, logarithms and powers": "exponential logarithm power",
    "Trigonometry": "trigonometric inverse_trigonometric",
    "Special functions": "special",
    "Shapes": "shapes",
    "Indexing": "indexing",
    "Reductions and running totals": "reductions",
    "Sorting": "sorting",
    "Linear algebra": "products linalg",
    "Convolution, pooling and FFT": "convolution windows fourier",
    "Random numbers": "keys _generators",
    "Control flow": "control",
    "Calls, which are inlined": "calls",
    "Annotations, which have no effect on lanes": "annotations",
}

PAGE = """\
# What runs on lanes

A member runs on lanes when every JAX primitive in it does. With `backend="auto"` the
other parts stay with XLA, and `explain` names each with its reason and your source
line. Derivatives are made of the same primitives. [Accuracy](accuracy.md) gives the
errors of the math functions.

`python tools/support_table.py` writes this page from the compiler's registry.

## Types

Booleans, signed and unsigned integers of 8 to 64 bits, `float32`, `float64`,
`complex64`, `complex128` and random keys.

## Primitives

Some of these exist only in newer releases of JAX.

| Family | Primitives |
| --- | --- |
{families}

A primitive that is not listed also runs on lanes if JAX or its own library defines it
in terms of listed ones. That covers `searchsorted`, `einsum`, `custom_linear_solve`,
`random_gamma`, Lineax's solvers and Equinox's loops. `equinox.error_if` raises as
usual, and names the member.

`lax.Precision` and `lax.AccuracyMode` have no effect on lanes, where products keep
their operands' precision and each function has one implementation.

## Complex numbers

Shapes, indexing, sorting, linear algebra, convolution, FFT and control flow take
complex operands wherever JAX allows them. So do these:

{complex}

## Left to XLA

| What | Why |
| --- | --- |
| Callbacks that take batches, or serve all members | See [effects](effects.md). |
| `float16`, `bfloat16` and smaller floats | Lanes have no arithmetic for them. |
| `rbg` and `unsafe_rbg` keys | Under `vmap`, their draws depend on the whole batch. |
| {missing} | They have no rule. |
| A `custom_vmap` function, unless `backend="lanes"` | It has its own rule for vmap. |
| A dot algorithm in another type than the operands' | It changes the rounding. |
| `accuracy=lax.Tolerance(...)` | Lanes cannot vouch for it. |
| A parameter, or a value of one, that no rule knows | It may change the result. |

XLA is faster past the sizes below, which are those of one member. `backend="auto"`
leaves such an operation to XLA, and `backend="lanes"` compiles it all the same.

| Operation | Largest on lanes |
| --- | --- |
{sizes}
"""


def family(entry):
    *_, folder, module = entry.function.__module__.split(".")
    titles = {m: title for title, names in FAMILIES.items() for m in names.split()}
    own = module.replace("_", " ").capitalize()
    return titles.get(module) or titles.get(folder) or own


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def page():
    """The text of the page."""
    families = defaultdict(list, {title: [] for title in FAMILIES})
    limits, on_complex = defaultdict(list), []
    for (name, numbers), entry in sorted(ENTRIES.items(), key=lambda item: item[0][0]):
        if name in INTERNAL:
            continue
        if numbers is Numbers.COMPLEX:
            shared = entry is ENTRIES.get((name, Numbers.REAL))
            if entry.form is Form.ELEMENTWISE or not shared:
                on_complex.append(name)
            continue
        families[family(entry)].append(name)
        if entry.advice and entry.advice.limit:
            limits[entry.advice.limit].append(name)
    return PAGE.format(
        families="\n".join(f"| {k} | {listed(v)} |" for k, v in families.items()),
        complex=textwrap.fill(listed(on_complex), 88),
        missing=listed(BY_LAPACK - {name for name, _ in ENTRIES}),
        sizes="\n".join(f"| {listed(v)} | {k} |" for k, v in limits.items()),
    )


if __name__ == "__main__":
    TARGET.write_text(page(), encoding="utf-8")
