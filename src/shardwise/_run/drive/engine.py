"""A recipe as an ensemble on some devices, compiled for a few chunk sizes."""

import contextlib
import dataclasses
import functools
import time
import weakref
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.errors import JaxRuntimeError
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from shardwise import _compiler, _ensemble
from shardwise._compat import forget_failed_effects
from shardwise._compiler import cpu
from shardwise._jaxpr.types import PyTree
from shardwise._regions import MemberError

from ..members import Members
from ..serialise.leaves import LeafType, Shaped, to_host
from ..team import Team, place
from ..tracing.recipe import MemberFunction, Recipe

Backend: TypeAlias = Literal["auto", "lanes", "xla"]
# The indices, the rows of inputs, and what all members share.
_IN_AXES = (0, 0, None)


class CallbackError(RuntimeError):
    """Python that a member called has raised, which ends the member's whole batch."""


class Batch(NamedTuple):
    """The rows of each output leaf, which members are valid, and which raised."""

    outputs: list[np.ndarray]
    valid: np.ndarray
    raised: np.ndarray


@dataclasses.dataclass
class Code:
    """What compiling a recipe has given. It serves any key and any inputs."""

    many: jax.stages.Wrapped
    one: MemberFunction
    report: _ensemble.Report
    by_size: dict[int, jax.stages.Compiled] = dataclasses.field(default_factory=dict)
    compile_seconds: float = 0.0


# Each member's latest code, so that calling `run` again compiles nothing.
_CODE: weakref.WeakKeyDictionary[MemberFunction, tuple[object, Code]]
_CODE = weakref.WeakKeyDictionary()


class Engine:
    """Runs any members of a recipe that was traced from `member`.

    Members are independent, so it uses only this process's devices of the mesh.
    """

    def __init__(
        self,
        member: MemberFunction,
        recipe: Recipe,
        mesh: Mesh | None,
        backend: Backend,
        shared: PyTree = None,
    ):
        self.team = Team(() if mesh is None else mesh.devices.ravel())
        devices = [] if mesh is None else mesh.local_devices
        self.devices = len(devices) or 1
        # Members are split over all devices, whatever the mesh's axes and their types.
        self._mesh = None if mesh is None else Mesh(np.array(devices), ("member",))
        self.recipe = recipe
        # The recipe's arrays may span processes, so only all together can read those.
        shared = recipe.shared if shared is None else shared
        self._shared = jax.tree.map(lambda x: _copy(x, self._sharding()), shared)
        self.code = self._find_code(member, backend)
        self._on_one_device = functools.cache(
            functools.partial(Engine, member, recipe, None, backend, self._shared)
        )

    @property
    def reproducible(self) -> bool:
        return self.code.report.reproducible

    def size_for(self, members: int, size: int) -> int:
        """The size to run some members at. Spare slots would repeat their effects."""
        return members if self.recipe.has_effects else size

    def left_over(self, members: int) -> int:
        """How many of so many members must run apart, on one device.

        An uneven split ends in a gather. If a callback raises on one device, the others
        wait for it there until XLA aborts the process. Members with no effects are
        padded instead.
        """
        return members % self.devices if self.recipe.has_effects else 0

    def working_memory(self, size: int) -> int:
        """The bytes that a chunk of `size` members needs, beside its rows."""
        size -= self.left_over(size)
        analysis = size and self._executable(size).memory_analysis()
        return analysis.temp_size_in_bytes if analysis else 0

    def compute(self, members: Members, rows: Sequence[np.ndarray], size: int) -> Batch:
        """Run some members in a chunk of at most `size`."""
        if self.left_over(len(members)):
            return self._on_one_device().compute(members, rows, size)
        size = self.size_for(len(members), size)
        mapped = self.recipe.indices(members), list(rows)
        if len(members) < size:
            # Spare slots repeat real members, which are sure to be sound to run.
            mapped = jax.tree.map(lambda x: np.resize(x, (size, *x.shape[1:])), mapped)
        if (sharding := self._row_sharding(size)) is not None:
            mapped = jax.tree.map(lambda x: place(x, sharding), mapped)
        # Only a call through jit can look for the operation that made a NaN.
        debugging = jax.debug_nans.value or jax.debug_infs.value
        execute = self.code.many if debugging else self._executable(size)
        results = self._finish(execute, *mapped, self._shared)
        (outputs, valid), raised = jax.tree.map(
            lambda x: members.in_order(np.asarray(x)[: len(members)]), results
        )
        return Batch(outputs, valid, raised)

    def replay(self, member: Members) -> list[np.ndarray | jax.Array]:
        """One member's outputs, on this process alone. It raises if the member does."""
        with self.recipe.settings():
            self.recipe.journal.clear()
            return self.alone(member, self.recipe.inputs.recall(member.span.start))

    def alone(
        self, member: Members, row: list[np.ndarray]
    ) -> list[np.ndarray | jax.Array]:
        """The same, given the member's inputs."""
        shared = jax.tree.map(_copy, self._shared)
        indices = self.recipe.indices(member)
        try:
            outputs, _ = self._finish(self.code.one, indices, row, shared)
        except (MemberError, CallbackError) as error:
            # Drop the index that the member has in this call.
            message = str(error).removeprefix("member 0 raised: ")
            index = self.recipe.grid.show_member(*member.first)
            raise RuntimeError(
                f"In this run, member {index} raised: {message}"
            ) from error.__cause__
        leaves = self.recipe.leaves
        return [x.wrap(np.array(rows)[0]) for x, rows in zip(leaves, outputs)]

    def _finish(self, execute: MemberFunction, *arguments: PyTree) -> PyTree:
        journal = self.recipe.journal
        journal.begin()
        stops = cpu.stops()
        try:
            return jax.block_until_ready(execute(*arguments))
        # JAX reports a failed computation as a ValueError once its call is cached.
        except (JaxRuntimeError, ValueError) as error:
            forget_failed_effects()
            cause = journal.error or error
            # Ctrl-C can land in a host callback, and is not the fault of that member.
            if not isinstance(cause, Exception):
                raise cause from None
            if cpu.stops() > stops:  # Off the main thread, Ctrl-C is an error of XLA's.
                raise
            # A callback inside a rule or an inner ensemble is not in the journal.
            # JAX gives its error no type of its own, so only the status of XLA's, if
            # there is one, tells it from a lack of memory.
            code = getattr(error, "error_code_string", None)
            is_members = self.recipe.may_raise and code != "RESOURCE_EXHAUSTED"
            if not (journal.error or is_members):
                raise
            raise CallbackError(f"{type(cause).__name__}: {cause}") from cause

    def _find_code(self, member: MemberFunction, backend: Backend) -> Code:
        recipe = self.recipe
        # Compiled code would keep the callbacks and rules of the trace that made it.
        if recipe.calls_python:
            return self._compile(backend)
        signature = (
            recipe.signature,
            self._mesh,
            backend,
            _compiler.current_settings(),
            jax.config.values,  # An executable heeds no setting that has changed since.
        )
        # Some callables cannot be hashed or weakly referenced. Those go uncached.
        with contextlib.suppress(KeyError, TypeError):
            known, code = _CODE[member]
            if known == signature:
                return code
        code = self._compile(backend)
        with contextlib.suppress(TypeError):
            _CODE[member] = signature, code
        return code

    def _compile(self, backend: Backend) -> Code:
        f = self.recipe.function
        one = _ensemble.ensemble(f, _IN_AXES, backend=backend)
        many = _ensemble.recording_ensemble(
            f, _IN_AXES, mesh=self._mesh, backend=backend
        )
        indices, rows, shared = self._arguments(self.devices)
        if (prepare := self.recipe.prepare) is None:
            report = many.explain(indices, rows, shared)
        else:
            stage = functools.partial(_ensemble.ensemble, prepare, (0, None))
            first = stage(mesh=self._mesh, backend=backend)
            report = many.explain(jax.eval_shape(first, indices, shared), rows, shared)
            many, one = _after(first, many), _after(stage(backend=backend), one)
        return Code(jax.jit(lambda *args: many(*args)), one, report)

    def _executable(self, size: int) -> jax.stages.Compiled:
        code = self.code
        if size not in code.by_size:
            start = time.perf_counter()
            code.by_size[size] = code.many.lower(*self._arguments(size)).compile()
            code.compile_seconds = time.perf_counter() - start
        return code.by_size[size]

    def _sharding(self, *axes: str) -> NamedSharding | None:
        mesh = self._mesh
        return None if mesh is None else NamedSharding(mesh, PartitionSpec(*axes))

    def _row_sharding(self, size: int) -> NamedSharding | None:
        """Rows that do not divide among the devices are for `ensemble` to split."""
        return self._sharding() if size % self.devices else self._sharding("member")

    def _arguments(self, size: int) -> tuple[PyTree, ...]:
        def mapped(shape: tuple[int, ...], dtype: DTypeLike) -> jax.ShapeDtypeStruct:
            sharding = self._row_sharding(size)
            return jax.ShapeDtypeStruct((size, *shape), dtype, sharding=sharding)

        rows = [mapped(x.data_shape, x.dtype) for x in self.recipe.inputs.leaves]
        indices = [mapped((), x.dtype) for x in self.recipe.indices(Members(range(0)))]
        return indices, rows, self._shared


def _after(prepare: MemberFunction, run: MemberFunction) -> MemberFunction:
    return lambda indices, rows, shared: run(prepare(indices, shared), rows, shared)


def _copy(x: Shaped, sharding: NamedSharding | None = None) -> jax.Array:
    """On `sharding` or the default device, and safe from later changes to `x`."""
    # On the CPU, JAX may use a NumPy array's own memory.
    data = to_host(x).copy()
    placed = jax.device_put(data) if sharding is None else place(data, sharding)
    return LeafType.of(x).wrap(placed)
