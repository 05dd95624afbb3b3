"""Sort a jaxpr's equations into stages of ordinary work and stages of barriers.

Each equation goes in the earliest stage that its operands allow, so that there are few
kernels and few messages. Even stages are regions; odd ones hold barriers.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn, Var

from shardwise._jaxpr.nesting import has_effects, variables
from shardwise._jaxpr.types import aval_of

from ..analysis.callbacks import calls_host
from ..analysis.guards import holds_guard
from ..analysis.hazards import may_hang
from .checks import fault_p

# A backward pass computes again the values with more numbers than this.
_WORTH_KEEPING = 32


class Schedule:
    """The stages of a jaxpr whose calls have been inlined.

    Attributes:
        stages: The equations of each stage.
        folded: Work on constants alone. It is repeated in every region that reads it,
            where the compiler can fold it.
        repeated: For each even stage, earlier equations that it runs again.
        constant: The jaxpr's constants, and the results of `folded`.
        readers: For each variable, how many regions, barriers and results take it in.
    """

    def __init__(self, jaxpr: Jaxpr, barriers: Sequence[bool], recompute: bool):
        self.jaxpr = jaxpr
        self.stages: dict[int, list[JaxprEqn]] = defaultdict(list, {0: []})
        self.folded: list[JaxprEqn] = []
        self.repeated: dict[int, list[JaxprEqn]] = defaultdict(list)
        self.constant = set(jaxpr.constvars)
        self._made_in: dict[Var, int] = {}
        self._assign(barriers)
        for stage in self.stages if recompute else ():
            self.repeated[stage] = [] if stage % 2 else self._to_repeat(stage)
        self.readers = Counter(variables(jaxpr.outvars))
        for stage, eqns in self.stages.items():
            groups = [eqn.invars for eqn in eqns] if stage % 2 else [self.inputs(stage)]
            self.readers.update(var for atoms in groups for var in variables(atoms))

    def work(self, stage: int) -> list[JaxprEqn]:
        """All that the region of an even stage may need to run."""
        return [*self.folded, *self.repeated[stage], *self.stages[stage]]

    def inputs(self, stage: int) -> list[Var]:
        eqns = self.work(stage)
        local = self.constant.union(*(eqn.outvars for eqn in eqns))
        read = variables(atom for eqn in eqns for atom in eqn.invars)
        return [var for var in read if var not in local]

    def outputs(self, stage: int) -> list[Var]:
        eqns = [*self.stages[stage], *(self.folded if stage == 0 else ())]
        return [var for eqn in eqns for var in eqn.outvars if self.readers[var]]

    def _assign(self, barriers: Sequence[bool]) -> None:
        last_effect, last_check, last_stop = 0, -1, -1
        several_sums = sum(eqn.primitive.name == "psum" for eqn in self.jaxpr.eqns) > 1
        for eqn, barrier in zip(self.jaxpr.eqns, barriers):
            inputs, effectful = variables(eqn.invars), has_effects(eqn)
            if not (barrier or effectful) and self.constant.issuperset(inputs):
                self.folded.append(eqn)
                self.constant.update(eqn.outvars)
                self._made_in.update(dict.fromkeys(eqn.outvars, 0))
                continue
            # Sums of inputs wait for the first region, to travel with those it makes.
            earliest = 0 if several_sums and eqn.primitive.name == "psum" else -1
            # A member has the effects that precede its failure, and none that follow.
            checks = eqn.primitive is fault_p or holds_guard(eqn)
            if effectful or (checks and last_effect):
                earliest = last_effect
            if calls_host(eqn):
                earliest = max(earliest, last_check)
            # What passes a check outside a kernel does not depend on that check.
            if barrier or may_hang(eqn):
                earliest = max(earliest, last_stop)
            stage = max([earliest, *(self._made_in.get(var, -1) for var in inputs)])
            stage += stage % 2 != barrier  # On to the next stage of its own kind.
            last_effect = stage if effectful else last_effect
            last_check = max(last_check, stage) if checks else last_check
            last_stop = stage if checks and barrier else last_stop
            self.stages[stage].append(eqn)
            self._made_in.update(dict.fromkeys(eqn.outvars, stage))

    def _to_repeat(self, stage: int) -> list[JaxprEqn]:
        """The earlier work behind the large values that `stage` reads.

        Those are mostly residuals, which would take members x steps of memory.
        """

        def large(eqn: JaxprEqn) -> list[Var]:
            return [
                v for v in variables(eqn.invars) if aval_of(v).size > _WORTH_KEEPING
            ]

        wanted = {var for eqn in self.stages[stage] for var in large(eqn)}
        earlier = sorted(at for at in self.stages if at < stage and at % 2 == 0)
        repeated = []
        for eqn in reversed([eqn for at in earlier for eqn in self.stages[at]]):
            if not wanted.isdisjoint(eqn.outvars) and not has_effects(eqn):
                repeated.append(eqn)
                wanted.update(large(eqn))
        return repeated[::-1]
