"""Sorts the outputs of chains into ArviZ's groups, by the first part of their names."""

import importlib
import importlib.metadata
from collections.abc import Mapping, Sequence

import xarray

from ..serialise import names

# These hold the problem, so they have neither chains nor draws.
OF_DATA = frozenset({"observed_data", "constant_data", "predictions_constant_data"})
_SAMPLED = (
    *("posterior", "posterior_predictive", "predictions"),
    *("sample_stats", "log_likelihood", "log_prior"),
)
_GROUPS = OF_DATA | {
    *_SAMPLED,
    *(f"warmup_{group}" for group in _SAMPLED),
    *("prior", "prior_predictive", "sample_stats_prior"),
    *("unconstrained_posterior", "unconstrained_prior"),
}


def sorted_into_groups(labels: Sequence[str]) -> dict[str, dict[str, int]]:
    """For each group, its variables' names and positions. Empty if there are no groups.

    A lone array called `prior`, among outputs of other names, is just a parameter.
    """
    parts = [label.partition(".")[::2] for label in labels]
    is_nested = any(first in _GROUPS and rest for first, rest in parts)
    if not is_nested and not _GROUPS.issuperset(labels):
        return {}
    found: dict[str, list[tuple[str, int]]] = {}
    for position, (label, (group, rest)) in enumerate(zip(labels, parts)):
        if group not in _GROUPS:
            group, rest = "posterior", label
        elif not rest or rest.partition(".")[0].isdigit():
            rest = label
        # In a tree, a slash would make a path.
        found.setdefault(group, []).append((rest.replace("/", "."), position))
    return {
        group: dict(
            zip(
                names.apart_from((name for name, _ in own), "chain", "draw"),
                (position for _, position in own),
            )
        )
        for group, own in found.items()
    }


def joined(groups: Mapping[str, xarray.Dataset]) -> xarray.DataTree:
    """The groups as the installed ArviZ reads them.

    Python 3.11 has only ArviZ 0, whose functions take its `InferenceData` and no tree.
    """
    tree = xarray.DataTree.from_dict(groups)
    installed = importlib.metadata.distributions(name="arviz")
    if any(package.version.startswith("0.") for package in installed):
        return importlib.import_module("arviz").from_datatree(tree)
    return tree
