import html.parser
import inspect

import jax
import jax.numpy as jnp
import jax.random as jr
import numpy as np
import pytest
from jax import lax

import shardwise as sw

X = jax.ShapeDtypeStruct((4096,), np.float32)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return next(f"{__file__}:{n} " for n, x in enumerate(lines, first) if text in x)


def two_loops(x):
    def costly(x, _):
        y = jnp.sin(x * jnp.arange(64))
        return x + y[3] / 2, y.sum()

    x = lax.fori_loop(0, 10, lambda _, x: jnp.exp(-x), x)
    x, ys = lax.scan(costly, x, length=1000)
    return x + ys.max()


def uneven(x):
    step = lambda x: x + sum(jnp.exp(-x / k) for k in range(1, 12))
    return lax.while_loop(lambda x: x < 100, step, x)


@pytest.mark.parametrize(
    "mapped", [sw.ensemble(two_loops), sw.jit(jax.vmap(two_loops))], ids=["map", "jit"]
)
def test_it_names_the_loop_and_the_line_that_take_the_time(mapped):
    report = mapped.explain(X)
    (loop,), line = report.loops, report.hotspots[0]
    assert (loop.primitive, loop.trips) == ("scan", 1000) and loop.share > 0.99
    assert loop.source.startswith(line_of(two_loops, "length=1000"))
    assert line.primitive == "sin" and line.share > 0.8
    assert line.source.startswith(line_of(two_loops, "jnp.sin"))
    assert f"`sin` at {line.source}" in str(report)
    assert f"[{report.regions[0].mode}" in str(report)


def test_work_that_is_shared_or_invariant_counts_as_often_as_it_is_done():
    def member(x, table):
        def step(y, _):
            shared = jnp.sin(table).sum()
            invariant = jnp.cos(x * table[:32]).sum()
            return jnp.tanh(y * shared + invariant), None

        return lax.scan(step, x, length=1000)[0]

    report = sw.ensemble(member, (0, None)).explain(X, np.ones(1000, np.float32))
    assert report.hotspots[0].source.startswith(line_of(member, "tanh"))


def test_a_function_of_jaxs_counts_for_the_line_that_calls_it():
    def member(key):
        first = jr.gamma(key, 2.0, (3,))
        again = lambda y, _: (y + jr.gamma(jr.key(y.astype(int)[0]), 2.0, (3,)), None)
        return lax.scan(again, first, length=100)[0]

    report = sw.ensemble(member).explain(jr.split(jr.key(0), 64))
    assert report.hotspots[0].source.startswith(line_of(member, "again ="))


def test_a_sum_of_half_floats_is_cheaper_than_a_loop_of_sines():
    def member(x):
        half = x.astype(jnp.float16) + 1
        return half, lax.fori_loop(0, 10, lambda _, x: jnp.sin(x), x)

    report = sw.ensemble(member).explain(jax.ShapeDtypeStruct((4096, 64), "f"))
    assert report.hotspots[0].primitive == "sin" and report.hotspots[0].share > 0.8


def test_a_print_in_a_branch_is_taken_to_be_rare():
    def member(x):
        lax.cond(x < 0, lambda: jax.debug.print("{}", x), lambda: None)
        return lax.fori_loop(0, 1000, lambda _, x: jnp.sin(x), x)

    assert sw.ensemble(member).explain(X).hotspots[0].primitive == "sin"


def test_a_callback_takes_the_time_and_is_where_bits_may_differ():
    def member(x):
        y = lax.fori_loop(0, 100, lambda _, x: jnp.sin(x), x)
        jax.debug.callback(print, y)
        return jnp.sinh(y.astype(jnp.float16))

    report = sw.ensemble(member).explain(X)
    assert report.hotspots[0].source.startswith(line_of(member, "callback"))
    assert line_of(member, "float16") in str(report).splitlines()[-1]
    assert (report.regions[-1].mode, report.regions[-1].assembly) == (None, None)


@pytest.mark.parametrize(
    ("member", "shape", "mode"),
    [
        (jnp.sin, (4096,), "across"),
        (uneven, (10**6,), "refill"),
        (jnp.sin, (1, 999), "within"),
    ],
)
def test_the_mode_and_the_assembly_are_the_calls(
    member, shape, mode, tmp_path, monkeypatch
):
    mapped, x = sw.ensemble(lambda x: 3 * member(x)), jax.ShapeDtypeStruct(shape, "f")
    (region,) = mapped.explain(x).regions
    assert region.mode == mode
    monkeypatch.setenv("SHARDWISE_DUMP", str(tmp_path))
    jax.jit(mapped).lower(x)
    (dumped,) = tmp_path.glob(f"*{mode}-x{region.width}.s")
    assert dumped.read_text().strip() == region.assembly.strip()


def test_a_report_is_read_under_the_precision_that_made_it():
    with jax.enable_x64():
        report = sw.ensemble(jnp.sin, backend="lanes").explain(np.ones(8))
    assert ".f64" in report.on("cuda").regions[0].assembly
    assert report.regions[0].mode and report.hotspots[0].primitive == "sin"


def test_the_plan_for_a_gpu_needs_none():
    report = sw.ensemble(uneven, backend="lanes").explain(X).on("cuda")
    (region,) = report.regions
    assert (region.backend, region.mode) == ("lanes", "refill")
    assert ".entry" in region.assembly and "cuda device" in str(report)
    assert ".entry" not in report.on("cpu").regions[0].assembly
    (region,) = sw.ensemble(uneven).explain(X).on("cuda").regions
    assert region.backend == "xla" and 'backend="lanes"' in region.reason
    with pytest.raises(ValueError, match="`platform` must be"):
        report.on("nvidia")


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(text)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("wrap", [sw.ensemble, sw.jit])
def test_names_stay_text_in_a_notebook(wrap):
    name = "<img src=x onerror='a&b'>.py"
    member = eval(compile("lambda x: jnp.sin(x)", name, "eval"))
    page = Page(wrap(member).explain(X)._repr_html_())
    assert page.tags <= {"div", "table", "tbody", "tr", "th", "td", "span"}
    assert f"`sin` at {name}:1 (<lambda>)" in page.text
