"""Walk a jaxpr with identities in place of values, and record each use of a key.

A loop is walked for two passes, and an ensemble or a `shard_map` for its first and
last member. A key that both turns draw from does not depend on the turn. A third
pass catches a `fold_in` that undoes the one before, where the generator may allow it.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Var

from shardwise._jaxpr.control import (
    CALLS,
    Rules,
    callee,
    view_cond,
    view_scan,
    view_while,
)
from shardwise._jaxpr.interpreter import interpret
from shardwise._jaxpr.nesting import children, equations, opened
from shardwise._jaxpr.types import AnyJaxpr, aval_of, avals_of, is_key

from . import rules
from .findings import Action, Finding, Kind, Ledger, Repeat, Whereabouts, stack_of
from .identities import Numbering, mix, sources_of
from .selects import Guards, guards
from .witnesses import Witnesses, needs_witnesses

Numberings = list[Numbering]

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
_REPEATING = frozenset({"ensemble", "scan", "shard_map", "while"})


def _is_sampler(eqn: JaxprEqn) -> bool:
    """A sampler counts as one draw, whatever it does with its key inside."""
    if eqn.primitive.name != "jit" or any(map(is_key, avals_of(eqn.outvars))):
        return False
    origin = opened(eqn.params["jaxpr"]).debug_info.func_src_info or ""
    return origin.partition(" at ")[2].startswith(_SAMPLER_CODE)


def _touches_keys(eqn: JaxprEqn) -> bool:
    inside = eqn, *equations(*children(eqn))
    return any(is_key(x.aval) for e in inside for x in (*e.invars, *e.outvars))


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
        self._handlers: dict[
            str, Callable[[JaxprEqn, Numberings, Whereabouts], Numberings]
        ] = {
            **dict.fromkeys(CALLS, self._call),
            **dict.fromkeys(_CONSUMERS, self._consume),
            "axis_index": self._axis_index,
            "cond": self._cond,
            "ensemble": self._ensemble,
            "per_shard": lambda eqn, *rest: self._walk(eqn.params["jaxpr"], *rest),
            "random_clone": lambda eqn, args, place: self._fresh(eqn.outvars),
            "random_fold_in": self._fold_in,
            "scan": self._scan,
            "shard_map": self._shard_map,
            "while": self._while,
        }

    def audit(self, jaxpr: AnyJaxpr) -> list[Finding]:
        results = self._walk(jaxpr, self._fresh(opened(jaxpr).invars), Whereabouts())
        return self._ledger.findings(sources_of(results) | self._observed)

    def _fresh(self, variables: Sequence[Var]) -> Numberings:
        return [
            Numbering.opaque(mix(-1, next(self._counter)), a)
            for a in avals_of(variables)
        ]

    def _walk(
        self, jaxpr: AnyJaxpr, args: Sequence[Numbering], place: Whereabouts
    ) -> Numberings:
        selects = iter(guards(opened(jaxpr)))
        rule = lambda eqn, args: self._equation(eqn, args, place, next(selects))
        constant = lambda atom, data: Numbering.constant(data, aval_of(atom))
        return interpret(jaxpr, args, rule, constant)

    def _equation(
        self, eqn: JaxprEqn, args: Numberings, place: Whereabouts, guard: Guards
    ) -> Numberings:
        start = len(self._ledger.uses)
        # Where an equation is takes long to read, and only the handlers need it.
        if handler := self._handlers.get(eqn.primitive.name):
            visit = place.path, place.repeats
            selects = {(hash((id(var), visit)), case) for var, case in guard}
            here = place._replace(
                stack=stack_of(eqn) + place.stack,
                path=(*place.path, id(eqn)),
                branches=place.branches | selects,
            )
            is_idle = eqn.primitive.name in _REPEATING and not _touches_keys(eqn)
            results = self._fresh(eqn.outvars) if is_idle else handler(eqn, args, here)
        elif eqn.effects or children(eqn):
            results = self._fresh(eqn.outvars)
        else:
            results = rules.apply(eqn, args)
        own_uses = (1 << len(self._ledger.uses)) - (1 << start)
        sources = sources_of(args) | own_uses
        if eqn.effects:
            self._observed |= sources
        if _tracks_sources(eqn):
            return results
        return [x._replace(sources=sources) for x in results]

    def _derive(self, eqn: JaxprEqn, args: Numberings) -> Numberings:
        results = rules.apply(eqn, args)
        followed = all(x.followed and x.ids.size for x in (*args, *results))
        if followed and needs_witnesses(eqn.outvars[0]):
            return [Numbering.of(self._witnesses.derive(eqn, *(x.ids for x in args)))]
        return results

    # After a fault the results are fresh, so that one mistake gives one finding.

    def _consume(
        self, eqn: JaxprEqn, args: Numberings, place: Whereabouts
    ) -> Numberings:
        action = _CONSUMERS[eqn.primitive.name]
        repeated = self._ledger.record(action, args[0].ids, place)
        return self._fresh(eqn.outvars) if repeated else self._derive(eqn, args)

    def _fold_in(
        self, eqn: JaxprEqn, args: Numberings, place: Whereabouts
    ) -> Numberings:
        results = self._derive(eqn, args)
        repeated = self._ledger.record("fold_in", results[0].ids, place)
        return self._fresh(eqn.outvars) if repeated else results

    def _call(self, eqn: JaxprEqn, args: Numberings, place: Whereabouts) -> Numberings:
        body = callee(eqn, Rules.ALL)
        # The backward pass of `jax.checkpoint` repeats its draws on purpose.
        if body is None or eqn.params.get("differentiated"):
            return self._fresh(eqn.outvars)
        if not _is_sampler(eqn):
            return self._walk(body, args, place)
        for aval, value in zip(avals_of(eqn.invars), args):
            if is_key(aval):
                self._ledger.record("draw", value.ids, place)
        origin = mix(id(eqn.params["jaxpr"]), *(x.whole() for x in args))
        return [
            Numbering.opaque(mix(origin, i), a)
            for i, a in enumerate(avals_of(eqn.outvars))
        ]

    def _axis_index(
        self, eqn: JaxprEqn, args: Numberings, place: Whereabouts
    ) -> Numberings:
        index = dict(place.axes).get(eqn.params["axis_name"])
        return self._fresh(eqn.outvars) if index is None else [Numbering.of(index)]

    def _cond(self, eqn: JaxprEqn, args: Numberings, place: Whereabouts) -> Numberings:
        branches, _, which, operands = view_cond(eqn.params, args)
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

    def _turns(
        self, kind: Kind, count: int, place: Whereabouts
    ) -> Iterator[Whereabouts]:
        identity = next(self._counter)
        for turn in range(count):
            repeat = Repeat(kind, identity, turn, place.stack)
            yield place._replace(repeats=(*place.repeats, repeat))

    def _while(self, eqn: JaxprEqn, args: Numberings, place: Whereabouts) -> Numberings:
        test, body, test_consts, body_consts, carry = view_while(eqn.params, args)
        sources = 0
        for here in self._turns("loop", _passes(eqn), place):
            (goes,) = self._walk(test, test_consts + carry, here)
            # A start that the first pass surely overwrites does not reach the results.
            if not (goes.known and goes.ids.all()):
                sources |= sources_of(carry)
            carry = self._walk(body, body_consts + carry, here)
            sources |= sources_of([goes, *carry])
        return [
            x._replace(sources=sources) for x in self._after_loop(eqn.outvars, carry)
        ]

    def _scan(self, eqn: JaxprEqn, args: Numberings, place: Whereabouts) -> Numberings:
        body, length, reverse, consts, carry, stacks = view_scan(eqn.params, args)
        rows, carries = range(length)[:: -1 if reverse else 1], len(carry)
        avals = view_scan(eqn.params, avals_of(body.jaxpr.invars)).xs
        passes = min(_passes(eqn), length)
        for row, here in zip(rows, self._turns("loop", passes, place)):
            xs = [x.part((row,), aval) for x, aval in zip(stacks, avals)]
            start = len(self._ledger.uses)
            carry = self._walk(body, consts + carry + xs, here)[:carries]
            if row == rows[passes - 1]:
                self._extend(start, stacks, row, rows[passes:])
        final = self._after_loop(eqn.outvars, carry)
        return final + self._fresh(eqn.outvars[carries:])

    def _after_loop(self, outvars: Sequence[Var], carry: Numberings) -> Numberings:
        """Keys stand as the passes left them, but a counter's value would mislead."""
        fresh = self._fresh(outvars[: len(carry)])
        return [new if last.known else last for last, new in zip(carry, fresh)]

    def _ensemble(
        self, eqn: JaxprEqn, args: Numberings, place: Whereabouts
    ) -> Numberings:
        member, layout = eqn.params["jaxpr"], eqn.params["layout"]
        count, mapped = layout.size, layout.mapped
        batches = [x for x, is_mapped in zip(args, mapped) if is_mapped]
        avals = avals_of(opened(member).invars)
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

    def _shard_map(
        self, eqn: JaxprEqn, args: Numberings, place: Whereabouts
    ) -> Numberings:
        body = eqn.params["jaxpr"]
        mesh = eqn.params["mesh"]
        sizes = {name: mesh.shape[name] for name in eqn.params["newly_manual_axes"]}
        avals = avals_of(opened(body).invars)
        turns = self._turns("shared", min(math.prod(sizes.values()), 2), place)
        for last, here in enumerate(turns):
            blocks = [
                x.part(_corner(aval.shape, whole.shape, last), aval)
                if aval.shape != whole.shape
                else x
                for x, aval, whole in zip(args, avals, avals_of(eqn.invars))
            ]
            axes = tuple((name, last * (size - 1)) for name, size in sizes.items())
            self._walk(body, blocks, here._replace(axes=here.axes + axes))
        return self._fresh(eqn.outvars)

    def _extend(self, start: int, batches: Numberings, row: int, rest: range) -> None:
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


def _merge(which: Numbering, options: Sequence[Numbering]) -> Numbering:
    """A value that comes from one of several branches."""
    ids = [option.ids for option in options]
    agree = np.all([x == ids[0] for x in ids], axis=0)
    return options[0]._replace(ids=np.where(agree, ids[0], mix(which.whole(), *ids)))
