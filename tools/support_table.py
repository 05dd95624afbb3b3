"""List the primitives that run on lanes, from the compiler's own tables.

    python tools/support_table.py

rewrites `docs/supported.md`. A test fails when the page is out of date.
"""

import textwrap
from collections import defaultdict
from pathlib import Path

from shardwise._compiler import math
from shardwise._compiler.graph import definitions, keys
from shardwise._compiler.math import advice, fourier
from shardwise._compiler.rules import RULES
from shardwise._generators import BLOCK_FUNCTIONS

TARGET = Path(__file__).parents[1] / "docs/supported.md"
# The compiler's own nodes, which no user's program contains.
INTERNAL = {"draw", "guard", "member_index", "multiply_add", "roll", "scalar"}
# Each family, and the modules that define its primitives.
FAMILIES = {
    "Arithmetic, logic and conversion": "elementwise conversions bits",
    "Exponentials, logarithms and powers": "exponential logarithm power",
    "Trigonometry": "trigonometric inverse_trigonometric",
    "Special functions": "error_function gamma zeta incomplete bessel",
    "Shapes": "shapes",
    "Indexing": "indexing",
    "Reductions and running totals": "reductions",
    "Sorting": "sorting",
    "Linear algebra": "products lu triangular tridiagonal householder eigh svd",
    "Convolution, pooling and FFT": "windows fourier",
    "Random numbers": "keys",
    "Control flow": "control",
    "Calls, which are inlined": "calls",
    "Annotations, which have no effect on lanes": "identities",
}

PAGE = """\
# What runs on lanes

A member runs on lanes when every JAX primitive in it does. With `backend="auto"` the
other parts stay with XLA, and `explain` names each with its reason and your source
line. Derivatives are made of the same primitives. [Accuracy](accuracy.md) gives the
errors of the math functions.

`python tools/support_table.py` writes this page from the compiler's rule tables.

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
| Host callbacks, `jax.debug.print` | They call Python. |
| `float16`, `bfloat16` and smaller floats | Lanes have no arithmetic for them. |
| `rbg` and `unsafe_rbg` keys | Under `vmap`, their draws depend on the whole batch. |
| `eig`, `schur`, `hessenberg`, `tridiagonal` | They have no rule. |
| A `custom_vmap` function, unless `backend="lanes"` | It has its own rule for vmap. |
| A dot algorithm in another type than the operands' | It changes the rounding. |
| `accuracy=lax.Tolerance(...)` | Lanes cannot vouch for it. |
| A parameter, or a value of one, that no rule knows | It may change the result. |
| An FFT whose length has a prime factor above {prime} | It has no rule. |

XLA is faster past the sizes below, which are those of one member. `backend="auto"`
leaves such an operation to XLA, and `backend="lanes"` compiles it all the same. The
same goes for large matrix products.

| Operation | Largest on lanes |
| --- | --- |
{sizes}
| Any of these | {entries:,} entries in a matrix |
| `triangular_solve` | Size {triangular}, or any size with {sides} right-hand sides |
| `conv_general_dilated` | {pairs} pairs of input and output channels in a group |
| `fft` | {points:,} points |
"""


def home(function):
    """The name of the module that defines a rule or a definition."""
    return getattr(function, "func", function).__module__.rpartition(".")[2]


def primitives_by_family():
    homes = {name: home(f) for name, f in (math.ELEMENTWISE | math.COMPOUND).items()}
    homes |= {name: home(rule.function) for name, rule in RULES.items()}
    homes |= dict.fromkeys(BLOCK_FUNCTIONS, "keys")
    homes |= dict.fromkeys(keys.ARRAY_DEFINITIONS.keys() - {"raw_bits"}, "keys")
    homes |= dict.fromkeys(definitions.CALLS, "calls")
    homes |= dict.fromkeys(definitions.IDENTITIES, "identities")
    family_of = {m: title for title, names in FAMILIES.items() for m in names.split()}
    families = {title: [] for title in FAMILIES}
    for name in homes.keys() - INTERNAL:
        # A new module has a row of its own until it is given a family above.
        title = family_of.get(homes[name]) or (
            homes[name].replace("_", " ").capitalize()
        )
        families.setdefault(title, []).append(name)
    return families


def listed(names):
    return ", ".join(f"`{name}`" for name in sorted(names))


def page():
    """The text of the page."""
    by_size = defaultdict(list)
    for name, size in advice.LARGEST_MATRIX.items():
        by_size[size].append(name)
    families = primitives_by_family()
    titles = [*FAMILIES, *sorted(families.keys() - FAMILIES.keys())]
    return PAGE.format(
        families="\n".join(f"| {t} | {listed(families[t])} |" for t in titles),
        complex=textwrap.fill(listed(math.COMPLEX | math.COMPLEX_COMPOUND), 88),
        prime=fourier.LARGEST_PRIME,
        sizes="\n".join(
            f"| {listed(names)} | {size} on the shorter side |"
            for size, names in by_size.items()
        ),
        entries=advice.MOST_ENTRIES,
        triangular=advice.LARGEST_TRIANGLE,
        sides=advice.FEW_SIDES,
        pairs=advice.MOST_CHANNEL_PAIRS,
        points=advice.MOST_FFT_POINTS,
    )


if __name__ == "__main__":
    TARGET.write_text(page(), encoding="utf-8")
