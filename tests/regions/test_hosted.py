"""Kernels make a member's callbacks by themselves, as that member would alone."""

import gc
import logging
import threading
import weakref
from collections import defaultdict
from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback
from support.compiling import unoptimised as unoptimised
from support.ensembles import assert_close, assert_same_bits, mesh_of

import shardwise as sw
from shardwise import _compiler
from shardwise._compiler.cpu import launch

FLOAT = jax.ShapeDtypeStruct((), np.float32)
X = np.arange(5, dtype=np.float32)


class Diary:
    """What each member has told the host, in its order."""

    def __init__(self):
        self.pages = defaultdict(list)

    def note(self, member, *values):
        self.pages[int(member)].append(tuple(np.asarray(x).tolist() for x in values))

    def log(self, member, *values):
        jax.debug.callback(self.note, member, *values)

    def take(self):
        pages, self.pages = self.pages, defaultdict(list)
        return dict(pages)


@pytest.fixture
def modes(monkeypatch):
    """The mode of each kernel that is compiled."""
    seen, choose = [], launch.choose

    def noting(*args, **kwargs):
        seen.append((laid := choose(*args, **kwargs)).program.mode)
        return laid

    monkeypatch.setattr(launch, "choose", noting)
    return seen


def stirred(x):
    """Enough work for a loop around it to be worth refilling or flattening."""
    for _ in range(4):
        x = jnp.sin(x) + jnp.cos(x)
    return x


def orbit(diary, k):
    """One `while`, with calls before it, in its test, in a branch, and after it."""

    def more(state):
        diary.log(k, -1, state[0])
        return state[0] < k % 7

    def step(state):
        trip, x = state
        lax.cond(trip % 3 == 1, lambda: diary.log(k, trip), lambda: None)
        return trip + 1, stirred(x)

    diary.log(k, -2)
    trips, x = lax.while_loop(more, step, (0, k * 1.0))
    diary.log(k, -3, trips)
    return x


def orbit_by_hand(k):
    page = [(-2,)]
    for trip in range(k % 7):
        page += [(-1, trip), *[(trip,)] * (trip % 3 == 1)]
    return [*page, (-1, k % 7), (-3, k % 7)]


def orbits(diary, k):
    return lax.scan(lambda x, _: (x + orbit(diary, k), None), 0.0, length=2)[0]


@pytest.mark.parametrize(
    ("member", "count", "layout", "mode"),
    [
        (orbit, 11, {"width": 8, "threads": 2, "nested": False}, "across"),
        (orbit, 75, {"width": 8, "threads": 2}, "refill"),
        (orbits, 11, {"width": 4, "nested": True}, "nested"),
        (orbit, 3, {"width": 2, "packed": True}, "across"),
        (orbit, 3, {"width": 1, "threads": 2, "split": True}, "within"),
    ],
    ids=["across", "refill", "nested", "packed", "within"],
)
def test_each_member_makes_its_own_calls_in_its_order(
    member, count, layout, mode, modes
):
    diary, ids = Diary(), np.arange(count, dtype=np.int32)
    with _compiler.settings(**layout):
        sw.ensemble(partial(member, diary), backend="lanes")(ids)
    times = 2 if member is orbits else 1
    assert diary.take() == {k: times * orbit_by_hand(k) for k in range(count)}
    assert modes == [mode]


@pytest.mark.parametrize("layout", [{"width": 4}, {"width": 1, "split": True}], ids=str)
def test_no_pass_moves_merges_or_drops_a_call(layout):
    diary = Diary()

    def member(k, xs):
        def stage(i, rows):  # It is unrolled, and its calls do not depend on `i`.
            diary.log(k, 0)
            diary.log(k, 0)
            return rows.at[i].set(rows[i - 1] + 1)

        def step(rows, _):
            return lax.fori_loop(0, 2, stage, rows), None

        lax.scan(step, xs[:16], length=2)  # Nothing reads its result.
        # Its trips could be lanes or threads.
        return lax.map(lambda x: (diary.log(k, x), 2 * x)[1], xs)

    xs = np.arange(1, 41, dtype=np.float32)
    with _compiler.settings(**layout):
        assert_close(sw.ensemble(member, (0, None))(X, xs), np.tile(2 * xs, (5, 1)))
    page = [(0,)] * 8 + [(x,) for x in xs]
    assert diary.take() == dict.fromkeys(range(5), page)


def test_values_of_every_kind_go_to_the_host_and_come_back():
    rng, heard = np.random.default_rng(0), {}
    kinds = "?", "i1", "u2", "i4", "u8", "f4", "f8", "c8", "c16"
    shapes = (), (3,), (0, 2), (5, 9)
    noise = lambda shape: rng.uniform(0, 250, (3, *shape))
    values = {
        f"{kind} {shape}": (noise(shape) * (1 + 1j * ("c" in kind))).real.astype(kind)
        for k, kind in enumerate(kinds)
        for shape in (shapes[k % 4], ())
    }
    values["c8 ()"] *= 1j
    values["i1 ()"] = np.int8([-128, -1, 127])
    values["u8 ()"] <<= np.uint64(50)

    def host(k, key, *, tree):
        assert all(isinstance(x, jax.Array) for x in tree.values())
        heard[int(k)] = np.asarray(key)
        return tree

    def member(k, key, tree):
        return io_callback(host, tree, k, key, tree=tree)

    with jax.enable_x64():
        keys = jax.random.split(jax.random.key(1), 3)
        back = sw.ensemble(member, backend="lanes")(np.arange(3), keys, values)
        assert_same_bits(back, values)
    np.testing.assert_array_equal(
        [heard[k] for k in range(3)], jax.random.key_data(keys)
    )


def test_prints_and_logs_come_only_from_members_that_reach_them(capsys, caplog):
    def warn(x):
        jax.debug.print("large")
        jax.debug.print("{x:.1f} {y}", x=x, y={"a": jnp.arange(2)}["a"], ordered=True)
        jax.debug.log("logged {}", x)

    member = lambda x: lax.cond(x < 3, lambda x: None, warn, x)
    with caplog.at_level(logging.INFO, "jax._src.debugging"):
        assert sw.ensemble(member, backend="lanes")(X) is None
    lines = capsys.readouterr().out.splitlines()
    assert sorted(lines) == ["3.0 [0 1]", "4.0 [0 1]", "large", "large"]
    assert caplog.messages == ["logged 3.0", "logged 4.0"]


def test_ordered_effects_keep_their_turn_around_an_ensemble():
    said = []

    def say(x):
        jax.debug.callback(lambda x: said.append(int(x)), x, ordered=True)
        io_callback(lambda x: said.append(int(x)), None, x, ordered=True)

    @jax.jit
    def program(x):
        say(-1)
        sw.ensemble(say)(x)
        say(-2)

    program(X)
    jax.effects_barrier()
    assert [said[:2], sorted(said[2:-2]), said[-2:]] == [
        [-1, -1],
        np.repeat(X, 2).tolist(),
        [-2, -2],
    ]


@pytest.mark.parametrize("mesh", [None, mesh_of(3)], ids=["one device", "a mesh"])
def test_a_call_on_shared_values_is_made_once_and_in_order(mesh):
    steps = []

    def member(x, start):
        def step(state, _):
            jax.debug.callback(lambda i: steps.append(int(i)), state[0])
            return (state[0] + 1, eqx.error_if(state[1], x == -1, "negative") + 1), None

        return lax.scan(step, (start, x), length=30)[0]

    xs = np.arange(100, dtype=np.float32)
    with _compiler.settings(width=4, threads=2):
        mapped = sw.ensemble(member, (0, None), (None, 0), mesh=mesh, backend="lanes")
        assert_close(mapped(xs, 2), (np.int32(32), xs + 30))
        # The others carry on for the first member.
        with pytest.raises(RuntimeError, match="member 0 raised: negative"):
            mapped(xs - 1, 2)
    assert steps == 2 * [*range(2, 32)]


def test_a_last_word_for_all_comes_after_the_members_own():
    said = []

    def member(x):
        for word in (-1, x, -2):
            jax.debug.callback(lambda x: said.append(int(x)), word)

    with _compiler.settings(width=2, threads=1):
        sw.ensemble(member, backend="lanes")(X)
    jax.effects_barrier()
    assert said == [-1, *X, -2]


def test_a_member_goes_on_with_the_hosts_answer():
    asked = []

    def halve(x):
        asked.append(float(x))
        return np.float32(x) / 2

    def member(x):
        step = lambda x: jax.pure_callback(halve, FLOAT, x)
        return lax.while_loop(lambda x: x > 1, step, x)

    assert_close(
        sw.ensemble(member, backend="lanes")(X), np.float32([0, 1, 1, 0.75, 1])
    )
    assert sorted(asked) == [1.5, 2, 2, 3, 4]


def test_a_callback_gets_the_same_nan_on_any_cpu():
    heard = []
    member = lambda x: jax.debug.callback(heard.append, x - x)
    sw.ensemble(member)(np.float32([np.inf]))
    assert np.asarray(heard).tobytes() == np.float32(np.nan).tobytes()


@pytest.mark.parametrize("method", ["expand_dims", "broadcast_all"])
def test_a_batching_callback_gets_batches(method):
    sizes = []

    def scale(x, factor):
        sizes.append((len(x), len(factor)))
        return np.asarray(x) * np.asarray(factor)

    ask = lambda x: jax.pure_callback(scale, FLOAT, x, 3.0, vmap_method=method)
    xs = np.arange(100, dtype=np.float32)
    assert_close(sw.ensemble(ask)(xs), 3 * xs)
    with _compiler.settings(width=8):
        rarely = lambda x: lax.cond(x > 1, ask, jnp.negative, x)
        assert_close(
            sw.ensemble(rarely, backend="lanes")(X), np.where(X > 1, 3 * X, -X)
        )
    assert sizes == [(n, 1 if method == "expand_dims" else n) for n in (100, 3)]


def test_a_callback_that_raises_stops_its_member_and_reaches_the_caller():
    diary = Diary()

    def check(x):
        if x <= 0:
            raise LookupError(f"{x} is not positive")

    def member(x):
        jax.debug.callback(check, x)
        diary.log(x)
        return lax.while_loop(lambda x: x < 8, lambda x: 2 * x, x)

    mapped = sw.ensemble(member)
    with pytest.raises(RuntimeError, match="member 3 raised: LookupError: 0") as caught:
        mapped(3 - X)
    assert isinstance(caught.value.__cause__, LookupError)
    assert set(diary.take()) == {1, 2, 3}
    assert_close(mapped(X + 1), np.float32([8, 8, 12, 8, 10]))


def test_a_callback_may_end_the_program():
    calls = []

    def leave(x):
        calls.append(x)
        raise SystemExit(3)

    with pytest.raises(SystemExit):
        sw.ensemble(lambda x: jax.debug.callback(leave, x))(X)
    assert len(calls) == 1


def test_calls_arrive_while_the_kernel_runs_and_never_two_at_once():
    inside, calls = threading.Lock(), []

    def count(k):
        assert inside.acquire(blocking=False)
        calls.append(int(k))
        threading.Event().wait(1e-4)
        inside.release()

    def member(k):
        # It ends only once the host has heard its earlier calls.
        heard = lambda k: np.int32(calls.count(int(k)))
        more = lambda _: io_callback(heard, jax.typeof(k), k) < 3
        return lax.while_loop(
            more, lambda n: (jax.debug.callback(count, k), n + 1)[1], 0
        )

    with _compiler.settings(width=2, threads=4):
        assert sw.ensemble(member)(np.arange(40, dtype=np.int32)).tolist() == [3] * 40


def test_a_callback_may_run_jax_and_ensembles_that_call_back():
    inner = sw.ensemble(lambda y: jax.pure_callback(jnp.sqrt, FLOAT, y))
    ones = jnp.ones((300, 300))

    def host(x):
        return inner(jnp.stack([x, x]) ** 2).mean() * (ones @ ones).mean() / 300

    def member(x):
        x = lax.while_loop(lambda x: x < 0, jnp.abs, x)  # Its caller does not wait.
        return jax.pure_callback(host, FLOAT, x)

    with _compiler.settings(width=1, threads=4):
        program = jax.jit(lambda x: sw.ensemble(member)(x * (ones @ ones)[0, 0] / 300))
        assert_close(program(X), X, 1e-3)


def test_callbacks_live_as_long_as_their_executable():
    def build():
        diary = Diary()
        member = lambda k: diary.log(k)
        return jax.jit(sw.ensemble(member)).lower(X).compile(), weakref.ref(diary)

    (first, one), (second, other) = build(), build()
    jax.clear_caches()
    gc.collect()
    first(X[:5]), second(X + 5), jax.effects_barrier()
    assert (set(one().take()), set(other().take())) == (set(X), set(X + 5))
    del first
    jax.effects_barrier()
    gc.collect()
    assert one() is None and other() is not None


def test_a_mesh_that_xla_partitions_makes_each_call_once():
    diary, mesh = Diary(), mesh_of(2)
    rows = jax.NamedSharding(mesh, jax.P(mesh.axis_names))
    xs = jax.device_put(X[:4], rows)
    member = lambda x: (lax.cond(x > 0, diary.log, lambda _: None, x), 2 * x)[1]
    assert_close(jax.jit(lambda x: sw.ensemble(member)(x))(xs), 2 * X[:4])
    jax.effects_barrier()
    assert diary.take() == {k: [()] for k in (1, 2, 3)}


@pytest.mark.parametrize("explicit", [False, True], ids=["auto", "explicit"])
def test_devices_that_hold_the_same_members_do_not_repeat_their_calls(explicit):
    diary, mesh = Diary(), mesh_of(2, 2, explicit=explicit)
    xs = jax.device_put(X[:2], jax.NamedSharding(mesh, jax.P(mesh.axis_names[1])))
    doubled = sw.ensemble(lambda x: (diary.log(x), 2 * x)[1])(xs)
    assert_close(doubled, 2 * X[:2])
    assert doubled.sharding.is_equivalent_to(xs.sharding, 1)
    assert diary.take() == {0: [()], 1: [()]}


def test_ordered_prints_work_on_a_mesh(capsys):
    def member(x):
        jax.debug.print("{} first", x, ordered=True)
        last = partial(jax.debug.print, "{} last", ordered=True)
        lax.cond(x > 3, last, lambda _: None, x)

    sw.ensemble(member, mesh=mesh_of(4))(X)
    lines = capsys.readouterr().out.splitlines()
    assert sorted(lines) == [*(f"{x} first" for x in X), "4.0 last"]
    assert lines.index("4.0 first") < lines.index("4.0 last")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint], ids=["plain", "remat"])
def test_a_gradient_prints_once_and_keeps_its_bits(wrap):
    diary = Diary()

    def member(loud, x, w):
        def step(y, i):
            product = y * w
            if loud:
                lax.cond(i == 1, lambda: diary.log(x, i), lambda: None)
            return jnp.sin(product + x), None

        return lax.scan(wrap(step), x, jnp.arange(3))[0]

    def gradient(loud):
        mapped = sw.ensemble(partial(member, loud), (0, None))
        return jax.jit(jax.value_and_grad(lambda w: mapped(X, w).sum()))(0.7)

    assert_same_bits(gradient(True), gradient(False))
    assert diary.take() == {k: [(1,)] for k in range(5)}


def test_a_whole_programs_loop_makes_its_calls_in_a_kernel(capsys):
    def program(x):
        def step(i, x):
            lax.cond(i % 4000 == 0, lambda: jax.debug.print("at {}", i), lambda: None)
            ask = lambda: io_callback(np.negative, FLOAT, x)
            return lax.cond(i == 9999, ask, lambda: jnp.cos(x))

        jax.debug.print("start")
        x = lax.fori_loop(0, 10_000, step, x)
        jax.debug.print("end {:.3f}", x)
        return x

    jitted = sw.jit(program)
    assert_close(jitted(X[1]), np.float32(-0.7390851))
    jax.effects_barrier()
    lines = ["start", "at 0", "at 4000", "at 8000", "end -0.739"]
    assert capsys.readouterr().out.splitlines() == lines
    assert "lanes" in [region.backend for region in jitted.explain(X[1]).regions]


def pairwise(show, x):
    terms = jnp.sin(x[:, None] - x)
    rows = terms.sum(1)
    show(rows, terms.sum(0) + terms.sum())
    return rows + (terms * terms).sum(0)


def multiply_add(show, x):
    product = x * x[::-1]
    show(product, product + 1)
    return product + x


def related(show, x):
    root, power = lax.rsqrt(x * x + 1), abs(x) ** 1.7
    show(root, abs(x) ** 2.3, jnp.cos(x), jnp.exp(-abs(x)))
    return root / (x * x + 1) + power + jnp.sin(x) + jax.nn.sigmoid(x)


@pytest.mark.parametrize("work", [pairwise, multiply_add, related])
def test_a_print_changes_no_bits(work):
    def member(loud, x):
        def show(*values):
            if loud:
                say = lambda: jax.debug.callback(lambda *_: None, *values)
                lax.cond(x[0] > 1, say, lambda: None)

        return work(show, x)

    xs = np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32)
    loud, quiet = (sw.ensemble(partial(member, bit))(xs) for bit in (True, False))
    assert_same_bits(loud, quiet)


@pytest.mark.parametrize("trips", [0, 3], ids=["light", "heavy"])
def test_an_ordered_call_that_all_reach_comes_in_the_members_order(trips):
    heard = []

    def member(loud, x):
        if trips:
            x = lax.fori_loop(0, trips, lambda _, x: x + 1, x)
        product = x * x
        if loud:
            jax.debug.callback(lambda x: heard.append(float(x)), product, ordered=True)
        return product - x

    xs = np.linspace(1, 2, 100, dtype=np.float32)
    with _compiler.settings(width=4, threads=2):
        loud, quiet = (sw.ensemble(partial(member, bit))(xs) for bit in (True, False))
    jax.effects_barrier()
    assert heard == pytest.approx((xs + trips) ** 2)
    assert_same_bits(loud, quiet)


def test_a_print_sees_all_of_a_product_whose_triangle_keeps_its_bits():
    seen = []

    def member(loud, x):
        product = 2 * (x @ x.T)
        if loud:
            jax.debug.callback(seen.append, product)
        return jnp.tril(product)

    xs = np.random.default_rng(0).normal(size=(1, 24, 24)).astype(np.float32)
    assert_same_bits(*(sw.ensemble(partial(member, bit))(xs) for bit in (True, False)))
    assert_close(seen, [2 * xs[0] @ xs[0].T])


def test_a_meter_leaves_the_solver_on_lanes_and_never_goes_back(capsys):
    def member(meter, rate):
        term = diffrax.ODETerm(lambda t, y, _: -rate * y)
        arguments = (term, diffrax.Euler(), 0, 1, 1 / 64, 1.0)
        return diffrax.diffeqsolve(*arguments, progress_meter=meter).ys

    rates = np.linspace(1, 2, 200, dtype=np.float32)
    with _compiler.settings(threads=1):
        shown = sw.ensemble(
            partial(member, diffrax.TextProgressMeter()), backend="lanes"
        )
        plain = sw.ensemble(partial(member, diffrax.NoProgressMeter()))
        assert_same_bits(shown(rates), plain(rates))
    jax.effects_barrier()
    percents = [float(line[:-1]) for line in capsys.readouterr().out.splitlines()]
    assert percents == pytest.approx(np.arange(33) * 100 / 32, abs=0.01)
    report = shown.explain(rates)
    assert report.reproducible and "each time" not in str(report)
