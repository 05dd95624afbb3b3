"""Each rule gives the bits that XLA gives, at special values too."""

import jax
import numpy as np
import pytest
from support import rule_cases
from support.lanes import Case, avx2, bits, on_lanes, under_vmap

from shardwise import _compiler
from shardwise._compiler.graph.flatten import flatten
from shardwise._compiler.graph.nodes import Graph, graphs_in
from shardwise._compiler.lower.rule import RULES

LAYOUTS = [{"width": 1}, {"width": 16}, {"width": 8, "target": avx2()}]


@pytest.fixture(autouse=True)
def _wide_types():
    with jax.enable_x64(True):
        yield


def _differences(case, found, expected):
    shapes = [jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for x in case.args]
    paths = jax.tree.leaves_with_path(jax.eval_shape(case.member, *shapes))
    for (path, _), x, y in zip(paths, found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        wrong = (bits(x) != bits(y)).reshape(case.members, -1).any(axis=1)
        for k in np.flatnonzero(wrong)[:3]:
            operands = [arg[k] for arg in case.args]
            yield f"{jax.tree_util.keystr(path)} of {operands} is {x[k]}, not {y[k]}"


@pytest.mark.parametrize("name", rule_cases.CASES)
def test_rules_match_vmap(name):
    case = rule_cases.build(name, LAYOUTS)
    (layouts,), (expected,) = on_lanes(case), under_vmap(case)
    for layout, found in zip(LAYOUTS, layouts):
        wrong = list(_differences(case, found, expected))
        assert not wrong, "\n".join([f"At width {layout['width']}:", *wrong])


def _node_names(graph):
    for node in (node for inner in graphs_in(graph) for node in inner.nodes):
        yield node.name
        for value in node.params.values():
            if isinstance(value, Graph):
                yield from _node_names(value)


def test_the_table_covers_every_rule():
    covered = {"member_index"}  # vmap has no such thing, so the next test covers it.
    covered |= {"independent", "routine"}  # Only definitions bind them: `test_dense`.
    covered |= {"attend", "host_call", "observe"}  # Callbacks' own: `test_hosted`.
    for name in rule_cases.CASES:
        covered.update(_node_names(flatten(rule_cases.build(name, []).jaxpr.jaxpr)))
    possible = {*rule_cases.primitives(), "scalar", "draw", "guard", "multiply_add"}
    missing = (RULES.keys() & possible) - covered
    assert not missing


def test_member_index_counts_the_members():
    case = Case(lambda: _compiler.member_index(), (), members=37, layouts=LAYOUTS)
    for (found,) in on_lanes(case)[0]:
        np.testing.assert_array_equal(found, np.arange(37))
