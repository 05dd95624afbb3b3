"""A table of cases for the lane compiler's own rules, with XLA as the reference.

Each entry makes one member that applies many primitives, so that they share a compile.
Its results are named, and each must have the very bits that `jax.vmap` gives it.
"""

import gc
from functools import cache, partial
from itertools import product

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from support.lanes import Case

from shardwise._compiler.math.floats import fma

FLOATS = ["float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
REALS = ["bool", *INTEGERS, *FLOATS]
MEMBERS = 11
_Mode = lax.GatherScatterMode

CASES = {}


def cases(*variants):
    """Registers `make(variant)`, which returns a member and its arguments."""

    def register(make):
        for variant in variants:
            CASES[f"{make.__name__}-{variant}"] = partial(make, variant)
        return make

    return register


def build(name, layouts):
    member, *args = CASES[name]()
    return Case(member, tuple(args), layouts=layouts)


def special(dtype, subnormals=True):
    """The values of a dtype at which arithmetic is most likely to go wrong."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        info = np.finfo(dtype)
        values = [0, 0.5, 1, 1.5, 2.5, 0.5 - info.epsneg / 2, 7.3, 1 / info.eps + 1]
        values += [info.tiny, info.max, np.inf, *[info.tiny / 4] * subnormals]
        return np.array([*values, *(-float(x) for x in values), np.nan], dtype)
    info, bits = np.iinfo(dtype), 8 * dtype.itemsize
    values = [0, 1, 2, 3, 7, bits - 1, bits, bits + 1, 100, -1, -2, -7, -bits]
    values += [info.min, info.min + 1, info.max - 1, info.max, info.max // 2 + 1]
    return np.array([x % 2**bits for x in values], f"u{dtype.itemsize}").view(dtype)


def grid(*columns):
    """Every combination of the columns' values, as one array for each column."""
    return [x.ravel() for x in np.meshgrid(*columns, indexing="ij")]


def whole(shape, dtype="int32", low=-9, high=10):
    """Small whole numbers for each member: sums of them are exact in any order."""
    rng = np.random.default_rng([*shape, high])
    return rng.integers(low, high, (MEMBERS, *shape)).astype(dtype)


@cache
def primitives():
    """Every primitive that this version of JAX has, public or not, by name."""
    gc.unfreeze()  # The collector does not list frozen objects.
    return {p.name: p for p in gc.get_objects() if type(p) is core.Primitive}


def applying(names, *operands):
    """The functions of `lax` with these names, where this version of JAX has them."""
    return {n: getattr(lax, n)(*operands) for n in names.split() if hasattr(lax, n)}


_ORDER = "eq ne lt le gt ge max min "
_LOGIC = "bitwise_and bitwise_or bitwise_xor "
_SHIFTS = "shift_left shift_right_logical shift_right_arithmetic "
_INTEGER = _ORDER + _LOGIC + _SHIFTS + "add sub mul div rem mulhi"
BINARY = {
    "b": _ORDER + _LOGIC,
    "i": _INTEGER,
    "u": _INTEGER,
    "f": _ORDER + "add sub mul div rem",
}
UNARY = {
    "b": "bitwise_not",
    "i": "neg abs sign square bitwise_not clz population_count",
    "u": "neg sign square bitwise_not clz population_count",
    "f": "neg abs sign square sqrt floor ceil round is_finite",
}


@cases(*REALS)
def arithmetic(dtype):
    kind = np.dtype(dtype).kind

    def member(x, y):
        results = applying(BINARY[kind], x, y) | applying(UNARY[kind], x)
        results["select"] = lax.select(x != y, y, x)
        if kind != "b":
            results["clamp"] = lax.clamp(x, y, x.dtype.type(2))
            results |= {f"power {n}": lax.integer_pow(x, n) for n in (0, 2, 3, 4)}
        if kind == "f":
            results["reciprocal"] = lax.integer_pow(x, -1)
            results["to even"] = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
        return results

    return member, *grid(special(dtype), special(dtype))


@cases("int8", "int32", "uint32", "int64", "float32")
def constant_operands(dtype):
    numbers = np.array([0, 1, -1, 2, 8, 32, 7]).astype(dtype)
    names = "add sub mul div rem max lt eq " + _SHIFTS * (dtype != "float32")

    def member(x):
        return {f"{c}": [applying(names, x, c), applying(names, c, x)] for c in numbers}

    return member, special(dtype, subnormals=False)


@cases(*REALS)
def conversions(dtype):
    values = special(dtype)
    if values.dtype.kind == "f":
        edges = 2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64])
        edges = np.concatenate([edges, -edges]).astype(dtype)
        near = [np.nextafter(edges, edges * scale) for scale in (0, 2)]
        values = np.concatenate([values, edges, *near, edges - 1])

    def member(x):
        results = {new: lax.convert_element_type(x, new) for new in REALS}
        for new in REALS[1:] if dtype != "bool" else ():
            growth = np.dtype(new).itemsize // x.dtype.itemsize
            pieces = x + jnp.arange(1, growth + 1, dtype=dtype) if growth > 1 else x
            results[f"bits as {new}"] = lax.bitcast_convert_type(pieces, new)
        return results

    return member, values


@cases(*FLOATS)
def fused_products(dtype):
    add_any = primitives()["add_any"]

    def member(x, y, z):
        results = {"add": x * y + z, "sub": x * z - y, "subtracted": x - y * z}
        results["add_any"] = jax.grad(lambda a: a * y + a * z)(x), add_any.bind(x, y)
        results["the math library's"] = fma(x, y, z)
        return results | applying("fma fmuladd", x, y, z)

    values = np.array([-0.0, 0, 1, -3, 0.5, 1024, np.inf, -np.inf, np.nan], dtype)
    return member, *grid(values, values, values)


@cases(*FLOATS)
def remainders(dtype):
    """Dividends next to a multiple, on both sides of where a quotient stays exact."""
    rng, digits = np.random.default_rng(0), np.finfo(dtype).nmant
    y = (rng.normal(size=2000) * 2.0 ** rng.integers(-120, 90, 2000)).astype(dtype)
    x = y * np.round(2 ** rng.uniform(-1, digits + 3, 2000)).astype(dtype)
    return lax.rem, np.nextafter(x, x * rng.integers(0, 3, 2000).astype(dtype)), y


@cases(*FLOATS)
def total_orders(dtype):
    def member(x, y):
        return [p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)]

    return member, *grid(*[special(dtype, subnormals=False)] * 2)


@cases(*FLOATS)
def complex_parts(dtype):
    def member(x, y):
        z = lax.complex(x, y)
        results = {"z": z, "real": z.real, "imag": z.imag, "eq": z == z, "ne": z != x}
        return results | {
            "raised": x.astype(z.dtype),
            "chosen": jnp.where(x < y, z, 1j),
        }

    return member, *grid(special(dtype), special(dtype))


@cases("int32", "int8")
def many_way_select(dtype):
    def member(which, x):
        return lax.select_n(which, x[0], x[1], x[2], x[3])

    return member, np.arange(MEMBERS, dtype=dtype) % 4, whole((4, 13))


def _awkward(size, dtype):
    """Rows that hold a few special values each, or nothing else."""
    rng = np.random.default_rng(size)
    values = special(dtype)
    if values.dtype.kind == "f":
        values = np.array([0, -0.0, 1, -1, 2, np.inf, -np.inf, np.nan], dtype)
    rows = [np.full(size, x) for x in values]
    for x, y in product(values[-4:], repeat=2):
        rows.append(rng.choice(values[:4], size))
        rows[-1][rng.choice(size, 2)] = x, y
    return np.array(rows)


@cases(*(f"{t}-{n}" for t in ("float32", "int16", "uint32", "bool") for n in (5, 150)))
def reductions(variant):
    dtype, size = variant.split("-")
    names = "reduce_max reduce_min " + "reduce_sum reduce_prod " * (dtype != "bool")
    names += "reduce_and reduce_or reduce_xor" * (dtype != "float32")

    def member(x):
        results = applying(names, x, (0,)) | applying("argmax argmin", x, 0, np.int32)
        results["of nothing"] = applying(names.replace("reduce_m", ""), x[:0], (0,))
        results["by columns"] = applying(names, x.reshape(5, -1), (0,))
        for reverse in (False, True) if dtype != "bool" else ():
            running = "cumsum cumprod cummax cummin"
            results[f"reverse={reverse}"] = applying(running, x, 0, reverse)
        return results

    return member, _awkward(int(size), dtype)


@cases("float32", "int32")
def long_sums(dtype):
    def member(x):
        return x.sum(), jnp.cumsum(x), x @ x, x.reshape(7, -1).sum(1), jnp.argmax(x)

    return member, whole((7 * 701,), dtype)


@cases("float32", "float64", "int8", "bool")
def products(dtype):
    def member(a, b):
        wide = {"int8": "int32", "float32": "float64"}.get(dtype, dtype)
        return {
            "tiles and a rest": a @ b,
            "small": a[:2, :3] @ b[:3, :2],
            "short": a[:, :3] @ b[:3],
            "vector": a @ b[:, 0],
            "outer": lax.dot_general(a[0], b[0], (((), ()), ((), ()))),
            "batched": lax.dot_general(a, b[:, :5], (((1,), (0,)), ((0,), (1,)))),
            "two axes": lax.dot_general(a, b[:, :5], (((0, 1), (1, 0)), ((), ()))),
            "convolved": lax.conv(a[None], b[:10, :3].reshape(2, 5, 3), (1,), "SAME"),
            "of nothing": a[:, :0] @ b[:0],
            "widened": lax.dot(a, b, preferred_element_type=wide),
        }

    return member, whole((5, 14), dtype, 0, 3), whole((14, 7), dtype, 0, 100)


SHAPES = [(2, 3), (5, 6)]


@cases(*SHAPES)
def rearrangements(shape):
    def member(x):
        return {
            "transpose": x.T,
            "reshape": [x.T.reshape(shape), lax.reshape(x, (x.size,), (1, 0))],
            "squeeze": lax.squeeze(x[None, :, None], (0, 2)),
            "rev": [x[::-1], lax.rev(x, (0, 1))],
            "broadcast": lax.broadcast_in_dim(x[:, :1], (2, shape[0], 3), (1, 2)),
            "tile": jnp.tile(x, (2, 1, 2)),
            "slice": lax.slice(x, (1, 0), shape, (2, 2)),
            "split": lax.split(x, (1, 0, shape[1] - 1), 1),
            "unstack": jnp.unstack(x, axis=1),
            "stack": [jnp.stack([x, -x], axis) for axis in range(3)],
            "concatenate": jnp.concatenate([x, x[:, :0], x[:, :2] + 1], 1),
            "pad": lax.pad(x, x[0, 0], [(1, 0, 0), (0, 1, 0)]),
            "cropped": lax.pad(x, np.int32(7), [(-1, 2, 1), (1, -3, 2)]),
            "iota": [lax.broadcasted_iota(t, shape, 1) for t in ("uint8", "float32")],
            "barrier": lax.optimization_barrier((x + 1, x)),
            "empty": lax.empty(shape, x.dtype).at[:].set(x) + jnp.empty_like(x) * 0,
            "platform": lax.platform_dependent(x, cpu=jnp.negative, default=jnp.abs),
        }

    return member, whole(shape)


@cases("int32")
def internals(dtype):
    """Primitives that only JAX's own transformations make."""

    def member(x):
        platforms = (("tpu",), ("cpu",), None)
        results = [primitives()["platform_index"].bind(platforms=platforms)]
        if empty := primitives().get("empty2"):
            space = jax.typeof(x).memory_space
            results.append(empty.bind(dtype=x.dtype, memory_space=space) & x & ~x)
        return results

    return member, whole((), dtype)


def _positions(size, dtype):
    info = np.iinfo(dtype)
    values = [0, 1, size - 1, size, size + 1, -1, -size, -size - 1, info.min, info.max]
    values += [2**32 + 1] * (info.bits == 64)
    return np.resize(np.array([x for x in values if x >= info.min], dtype), MEMBERS)


@cases(*product(SHAPES, ["int32", "uint8"]), ((5, 6), "int64"))
def slices_at_any_position(variant):
    shape, dtype = variant

    def member(x, i, j):
        return {
            "slice": lax.dynamic_slice(x, (i, j), (2, 2)),
            "row": lax.dynamic_index_in_dim(x, i),
            "update": lax.dynamic_update_slice(x, -x[:1, :2], (i, j)),
            "update all": lax.dynamic_update_slice(x, -x, (i, j)),
        }

    i, j = (_positions(size, dtype) for size in shape)
    return member, whole(shape), i, j[::-1].copy()


@cases(*product(SHAPES, ["clip", "fill", "promise_in_bounds"]))
def gathers_and_scatters(variant):
    shape, mode = variant

    def member(x, i, j):
        rows, twice = x.at[jnp.stack([i, j])], x.at[jnp.stack([i, i, 0 * i]), j]
        numbers = lax.ScatterDimensionNumbers((0, 1), (), (0, 1))
        corner, mode_ = jnp.stack([i, j]), _Mode.from_any(mode)
        results = {
            "rows": rows.get(mode=mode),
            "elements": twice.get(mode=mode, fill_value=-7),
            "along": jnp.take_along_axis(x, (x[:, :2] / 2).astype(int), 1, mode=mode),
            "set": x.at[i].set(x[0] + 1, mode=mode),
            "apply": x.at[i, j].apply(jnp.square, mode=mode),
            "window": lax.scatter(x, corner, -x[:2, :2], numbers, mode=mode_),
        }
        for name in ("add", "subtract", "multiply", "min", "max"):
            results[name] = getattr(twice, name)(x[0, :3], mode=mode)
        return results

    i, j = (_positions(size, "int32") for size in shape)
    return member, whole(shape, "float32"), i, np.roll(j, 1)


@cases("threefry2x32", "philox4x32")
def keys(generator):
    def member(seed):
        key = jax.random.key(seed, impl=generator)
        many = jax.random.split(jax.random.fold_in(key, seed), 13)
        words = jax.random.key_data(many)
        again = jax.random.wrap_key_data(words[::-1], impl=generator)
        draws = [jax.random.bits(again[2], (3, 5), f"uint{n}") for n in (8, 32, 64)]
        return key, many, again, many == again, draws, jax.random.uniform(key, (2,))

    return member, special("uint32")


@cases("int32", "int64")
def division_in_finished_lanes(dtype):
    """A lane's divisor is 0 from the moment that it finishes, or skips a branch."""

    def member(x, n):
        step = lambda s: (s[0] - 1, s[1] + lax.div(x, s[0]) + lax.rem(x, s[0]))
        _, total = lax.while_loop(lambda s: s[0] != 0, step, (n, x))
        return total, lax.cond(n > 0, lambda: lax.div(x, n - 2), lambda: x)

    return member, *grid(special(dtype), np.arange(4, dtype=dtype))


@cases(3, 20)
def control_flow(size):
    def member(x, n):
        step = lambda total, row: (total * 3 + row, (total, row + n))
        branches = [jnp.negative, jnp.flip, lambda x: x.at[1].set(n), lambda x: x]
        return {
            "scan": lax.scan(step, x[0], x),
            "reversed": lax.scan(step, x[0], x, reverse=True),
            "no trips": lax.scan(step, x[0], x[:0]),
            "fori": lax.fori_loop(0, n, lambda i, x: x.at[i].add(x[i - 1]), x),
            "switch": lax.switch(n, branches, x),
            "cond": lax.cond(n > 1, *branches[1:3], x),
            "error_if": eqx.error_if(x, n > 100, "never"),
        }

    return member, whole((size,)), np.arange(MEMBERS, dtype="int32") - 2


@cases(*("lax", "checkpointed"))
def equinox_loop(kind):
    """It uses `unvmap_any`, `select_if_vmap`, `nonbatchable` and `maybe_set`."""

    def member(x, n):
        def step(state):
            i, total, log = state
            return i + 1, total + x[i], log.at[i // 2].set(total, pred=i % 2 == 0)

        return eqx.internal.while_loop(
            lambda state: state[0] < n,
            step,
            (0 * n, x[0], jnp.zeros_like(x)),
            max_steps=8,
            buffers=lambda state: state[2],
            kind=kind,
        )

    return member, whole((14,), "float32"), np.arange(MEMBERS, dtype="int32")
