"""Walk a jaxpr with identities in place of values, and record each use of a key.

A loop is walked for two passes, and an ensemble or a `shard_map` for its first and
last member. A key that both turns draw from does not depend on the turn. A third
pass catches a `fold_in` that undoes the one before, where the generator may allow it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from shardwise._compat import open_jaxpr, scan_counts

from .._keys import is_key
from . import rules
from .findings import Action, Finding, Kind, Ledger, Place, Repeat, stack_of
from .guards import guards
from .identities import Value, mix, sources_of
from .witnesses import Witnesses, needs_witnesses

Values = list[Value]

_SAMPLER_CODE = tuple(
    str(Path(file).parent)
    for file in (jax.random.split.__code__.co_filename, Path(__file__).parent)
)
_CONSUMERS: dict[str, Action] = {
    "random_bits": "draw",
    "raw_bits": "draw",
    "random_gamma": "draw",
    "random_poisson": "draw",
    "random_split": "split",
}
_CALLS = (
    *("jit", "closed_call", "core_call", "custom_jvp_call", "custom_vjp_call"),
    *("custom_vmap_call", "remat2", "checkpoint", "per_shard"),
)


def _avals(variables: Sequence[Any]) -> list[Any]:
    return [var.aval for var in variables]


def _is_sampler(eqn: JaxprEqn) -> bool:
    """A sampler counts as one draw, whatever it does with its key inside."""
    if eqn.primitive.name != "jit" or any(map(is_key, _avals(eqn.outvars))):
        return False
    origin = open_jaxpr(eqn.params["jaxpr"])[0].debug_info.func_src_info or ""
    return origin.partition(" at ")[2].startswith(_SAMPLER_CODE)


def _touches_keys(eqn: JaxprEqn) -> bool:
    if any(map(is_key, _avals([*eqn.invars, *eqn.outvars]))):
        return True
    inner = (e for jaxpr in jaxprs_in_params(eqn.params) for e in jaxpr.eqns)
    return any(map(_touches_keys, inner))


def _tracks_sources(eqn: JaxprEqn) -> bool:
    """Whether the walk of an equation's body tells what each result depends on."""
    if eqn.primitive.name == "while":
        return _touches_keys(eqn)
    return eqn.primitive.name == "jit" and not _is_sampler(eqn)


def _passes(eqn: JaxprEqn) -> int:
    return 3 if any(map(needs_witnesses, eqn.invars)) else 2


class Auditor:
    """One walk over one program."""

    def __init__(self) -> None:
        self._ledger = Ledger()
        self._witnesses = Witnesses()
        self._counter = itertools.count()
        # The uses of keys that reach a callback or another effect.
        self._observed = 0
        self._handlers: dict[str, Callable[[JaxprEqn, Values, Place], Values]] = {
            **dict.fromkeys(_CALLS, self._call),
            **dict.fromkeys(_CONSUMERS, self._consume),
            "axis_index": self._axis_index,
            "cond": self._cond,
            "ensemble": self._ensemble,
            "random_clone": lambda eqn, args, place: self._fresh(eqn.outvars),
            "random_fold_in": self._fold_in,
            "scan": self._scan,
            "shard_map": self._shard_map,
            "while": self._while,
        }

    def audit(self, closed: Any) -> list[Finding]:
        results = self._walk(closed, self._fresh(closed.jaxpr.invars), Place())
        return self._ledger.findings(sources_of(results) | self._observed)

    def _fresh(self, variables: Sequence[Any]) -> Values:
        return [
            Value.opaque(mix(-1, next(self._counter)), a) for a in _avals(variables)
        ]

    def _walk(self, closed: Any, args: Sequence[Value], place: Place) -> Values:
        jaxpr, consts = open_jaxpr(closed)
        env = dict(zip(jaxpr.invars, args))
        for var, const in zip(jaxpr.constvars, consts):
            env[var] = Value.constant(const, var.aval)

        def read(atom: Any) -> Value:
            if isinstance(atom, Literal):
                return Value.constant(atom.val, atom.aval)
            return env[atom]

        for eqn, guard in zip(jaxpr.eqns, guards(jaxpr)):
            operands = list(map(read, eqn.invars))
            handler = self._handlers.get(eqn.primitive.name)
            start = len(self._ledger.uses)
            if handler is not None:
                visit = place.path, place.repeats
                selects = {(hash((id(var), visit)), case) for var, case in guard}
                here = place._replace(
                    stack=stack_of(eqn) + place.stack,
                    path=(*place.path, id(eqn)),
                    branches=place.branches | selects,
                )
                results = handler(eqn, operands, here)
            elif eqn.effects or any(True for _ in jaxprs_in_params(eqn.params)):
                results = self._fresh(eqn.outvars)
            else:
                results = rules.apply(eqn, operands)
            sources = sources_of(operands) | (1 << len(self._ledger.uses)) - (
                1 << start
            )
            if eqn.effects:
                self._observed |= sources
            if not _tracks_sources(eqn):
                results = [x._replace(sources=sources) for x in results]
            env.update(zip(eqn.outvars, results))
        return list(map(read, jaxpr.outvars))

    def _derive(self, eqn: JaxprEqn, args: Values) -> Values:
        results = rules.apply(eqn, args)
        followed = all(x.followed and x.ids.size for x in (*args, *results))
        if followed and needs_witnesses(eqn.outvars[0]):
            return [Value.of(self._witnesses.derive(eqn, *(x.ids for x in args)))]
        return results

    # After a fault the results are fresh, so that one mistake gives one finding.

    def _consume(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        action = _CONSUMERS[eqn.primitive.name]
        repeated = self._ledger.record(action, args[0].ids, place)
        return self._fresh(eqn.outvars) if repeated else self._derive(eqn, args)

    def _fold_in(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        results = self._derive(eqn, args)
        repeated = self._ledger.record("fold_in", results[0].ids, place)
        return self._fresh(eqn.outvars) if repeated else results

    def _call(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        if eqn.params.get("differentiated"):
            # The backward pass of `jax.checkpoint` repeats its draws on purpose.
            return self._fresh(eqn.outvars)
        if not _is_sampler(eqn):
            name = next(n for n in ("jaxpr", "call_jaxpr", "call") if n in eqn.params)
            return self._walk(eqn.params[name], args, place)
        for aval, value in zip(_avals(eqn.invars), args):
            if is_key(aval):
                self._ledger.record("draw", value.ids, place)
        origin = mix(id(eqn.params["jaxpr"]), *(x.whole() for x in args))
        return [
            Value.opaque(mix(origin, i), a) for i, a in enumerate(_avals(eqn.outvars))
        ]

    def _axis_index(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        index = dict(place.axes).get(eqn.params["axis_name"])
        return self._fresh(eqn.outvars) if index is None else [Value.of(index)]

    def _cond(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        which, *operands = args
        branches = eqn.params["branches"]
        taken = int(np.clip(which.ids, 0, len(branches) - 1)) if which.known else None
        outcomes = []
        for i, branch in enumerate(branches):
            here = place._replace(
                branches=place.branches | {(which.whole(), i)},
                skipped=place.skipped or taken not in (None, i),
            )
            outcomes.append(self._walk(branch, operands, here))
        if taken is not None:
            return outcomes[taken]
        return [_merge(which, options) for options in zip(*outcomes)]

    def _turns(self, kind: Kind, count: int, place: Place) -> Iterator[Place]:
        identity = next(self._counter)
        for turn in range(count):
            repeat = Repeat(kind, identity, turn, place.stack)
            yield place._replace(repeats=(*place.repeats, repeat))

    def _while(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        if not _touches_keys(eqn):
            return self._fresh(eqn.outvars)
        p = eqn.params
        middle, end = p["cond_nconsts"], p["cond_nconsts"] + p["body_nconsts"]
        carry = args[end:]
        sources = 0
        for here in self._turns("loop", _passes(eqn), place):
            (goes,) = self._walk(p["cond_jaxpr"], args[:middle] + carry, here)
            # A start that the first pass surely overwrites does not reach the results.
            if not (goes.known and goes.ids.all()):
                sources |= sources_of(carry)
            carry = self._walk(p["body_jaxpr"], args[middle:end] + carry, here)
            sources |= sources_of([goes, *carry])
        return [
            x._replace(sources=sources) for x in self._after_loop(eqn.outvars, carry)
        ]

    def _scan(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        if not _touches_keys(eqn):
            return self._fresh(eqn.outvars)
        consts, carries = scan_counts(eqn.params)
        body, length, end = eqn.params["jaxpr"], eqn.params["length"], consts + carries
        rows = range(length)[:: -1 if eqn.params["reverse"] else 1]
        avals = _avals(open_jaxpr(body)[0].invars[end:])
        carry = args[consts:end]
        passes = min(_passes(eqn), length)
        for row, here in zip(rows, self._turns("loop", passes, place)):
            xs = [x.part((row,), aval) for x, aval in zip(args[end:], avals)]
            start = len(self._ledger.uses)
            carry = self._walk(body, args[:consts] + carry + xs, here)[:carries]
            if row == rows[passes - 1]:
                self._extend(start, args[end:], row, rows[passes:])
        final = self._after_loop(eqn.outvars, carry)
        return final + self._fresh(eqn.outvars[carries:])

    def _after_loop(self, outvars: Any, carry: Values) -> Values:
        """Keys stand as the passes left them, but a counter's value would mislead."""
        fresh = self._fresh(outvars[: len(carry)])
        return [new if last.known else last for last, new in zip(carry, fresh)]

    def _ensemble(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        if not _touches_keys(eqn):
            return self._fresh(eqn.outvars)
        member, layout = eqn.params["jaxpr"], eqn.params["layout"]
        count, mapped = layout.size, layout.mapped
        batches = [x for x, is_mapped in zip(args, mapped) if is_mapped]
        avals = _avals(open_jaxpr(member)[0].invars)
        for row, here in zip(
            (0, count - 1), self._turns("shared", min(count, 2), place)
        ):
            own = [
                x.part((row,), aval) if is_mapped else x
                for x, aval, is_mapped in zip(args, avals, mapped)
            ]
            axes = (*here.axes, (layout.axis, row))
            start = len(self._ledger.uses)
            self._walk(member, own, here._replace(axes=axes))
            if row:
                self._extend(start, batches, row, range(1, count - 1))
        return self._fresh(eqn.outvars)

    def _shard_map(self, eqn: JaxprEqn, args: Values, place: Place) -> Values:
        if not _touches_keys(eqn):
            return self._fresh(eqn.outvars)
        body = eqn.params["jaxpr"]
        mesh = eqn.params["mesh"]
        sizes = {name: mesh.shape[name] for name in eqn.params["newly_manual_axes"]}
        avals = _avals(open_jaxpr(body)[0].invars)
        turns = self._turns("shared", min(math.prod(sizes.values()), 2), place)
        for last, here in enumerate(turns):
            blocks = [
                x.part(_corner(aval.shape, whole.shape, last), aval)
                if aval.shape != whole.shape
                else x
                for x, aval, whole in zip(args, avals, _avals(eqn.invars))
            ]
            axes = tuple((name, last * (size - 1)) for name, size in sizes.items())
            self._walk(body, blocks, here._replace(axes=here.axes + axes))
        return self._fresh(eqn.outvars)

    def _extend(self, start: int, batches: Values, row: int, rest: range) -> None:
        """Let the uses that one turn made of its own row stand for the other rows'."""
        if not rest:
            return
        for use in self._ledger.uses[start:]:
            for batch in (x for x in batches if x.followed):
                used = np.isin(batch.ids[row], use.ids)
                if used.any():
                    *outer, repeat = use.place.repeats
                    repeats = (*outer, repeat._replace(turn=-1))
                    others = np.unique(batch.ids[np.asarray(rest)][:, used])
                    place = use.place._replace(repeats=repeats)
                    self._ledger.record(use.action, others, place)


def _corner(block: Sequence[int], whole: Sequence[int], last: int) -> tuple[slice, ...]:
    return tuple(
        slice(last * (n - b), b + last * (n - b)) for b, n in zip(block, whole)
    )


def _merge(which: Value, options: Sequence[Value]) -> Value:
    """A value that comes from one of several branches."""
    ids = [option.ids for option in options]
    agree = np.all([x == ids[0] for x in ids], axis=0)
    return options[0]._replace(ids=np.where(agree, ids[0], mix(which.whole(), *ids)))
