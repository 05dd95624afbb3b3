"""JAX's private names and version differences. No other module may touch either."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import os
import sys
import types
import warnings
from collections.abc import (
    Callable,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from typing import Any, TypeAlias, TypeVar, cast

import jax
import numpy as np

if not (0, 10, 2) <= jax.__version_info__ < (0, 13):
    _problem = (
        f"shardwise supports JAX 0.10.2 to 0.12, but JAX {jax.__version__} is installed"
        '.\nInstall a supported one with: pip install "jax>=0.10.2,<0.13"'
    )
    if jax.__version_info__ < (0, 10, 2):
        raise ImportError(_problem)
    warnings.warn(_problem, stacklevel=2)  # A later release may still work.

from jax import Array
from jax._src import (
    api_util,
    callback,
    checkify,
    config,
    core,
    debugging,
    distributed,
    effects,
    hijax,
    pjit,
    sharding_impls,
    source_info_util,
    traceback_util,
    util,
)
from jax._src import linear_util as lu
from jax._src import mesh as mesh_lib
from jax._src import shard_map as shard_map_lib
from jax._src.array import ArrayImpl
from jax._src.dispatch import apply_primitive, runtime_tokens
from jax._src.dtypes import canonicalize_value
from jax._src.interpreters import ad, batching, mlir, remat
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import parallel
from jax._src.lib import xla_client
from jax._src.random import prng
from jax._src.state import discharge
from jax._src.state import types as state_types
from jax._src.tree_util import prefix_errors
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
)
from jax.ref import AbstractRef
from jax.sharding import AbstractMesh, Mesh

# Names that are passed on as they are

__all__ = ["ClosedJaxpr", "ad", "apply_primitive", "batching", "pe", "prefix_errors"]

Infer: Any = shard_map_lib.Infer
UNSPECIFIED: Any = sharding_impls.UNSPECIFIED
CustomVJPTraced = hijax.CustomVJPTraced
JaxprEqnContext = core.JaxprEqnContext
NamedAxisEffect = core.NamedAxisEffect
ShardingTypeError = core.ShardingTypeError
api_boundary = traceback_util.api_boundary
auto_insert_reshard = core.auto_insert_reshard
cached_per_config = util.cache()
check_callable = api_util.check_callable
concrete_mesh = mesh_lib.get_concrete_mesh
custom_typechecks = core.custom_typechecks
debug_effect = debugging.debug_effect
extend_axis_env_nd = core.extend_axis_env_nd
function_name = util.fun_name
manual_part_of_spec = shard_map_lib._manual_spec
mesh_of_arguments = shard_map_lib.get_mesh_from_args
no_source = source_info_util.new_source_info
psum_invariant_p = parallel.psum_invariant_p
pvary_p = core.pvary_p
trace_state_clean = core.trace_state_clean
weakref_lru_cache = util.weakref_lru_cache

_T = TypeVar("_T")
Generator: TypeAlias = prng.PRNGImpl
ARRAY_TYPES: frozenset[type] = frozenset({ArrayImpl, prng.PRNGKeyArray})
HAS_STREAMS = "num_streams" in inspect.signature(jax.random.bits).parameters
# Without `jax_threefry_partitionable`, each stream at first came from a key of its own.
STREAMS_SPLIT_THE_KEY = jax.__version_info__ < (0, 12, 2)
# JAX replaced NaN by the limit in igamma(inf, x), digamma(0) and zeta(s, inf), each in
# another release. At first, digamma(-0.0) took the limit from the right.
IGAMMA_TAKES_LIMITS = jax.__version_info__ >= (0, 11)
DIGAMMA_AT_ZERO = -np.inf if jax.__version_info__ >= (0, 11, 2) else np.nan
DIGAMMA_AT_MINUS_ZERO = (
    np.inf if jax.__version_info__ >= (0, 12, 1) else DIGAMMA_AT_ZERO
)
ZETA_TAKES_LIMITS = jax.__version_info__ >= (0, 12, 1)
# A batched LAPACK call blocked its thread until other threads of XLA's pool had run it.
LAPACK_WAITS_FOR_THE_POOL = jax.__version_info__ < (0, 11, 2)

# Jaxprs


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carries."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def user_frames(eqn: JaxprEqn) -> list[source_info_util.Frame]:
    """The frames outside JAX that made an equation, innermost first."""
    return list(source_info_util.user_frames(eqn.source_info.traceback))


# JAX, the modules by which it wraps functions, and what `hide_frames` is given.
_machinery = [os.path.dirname(jax.__file__) + os.sep]
_machinery += [contextlib.__file__, functools.__file__]


def call_into_jax(eqn: JaxprEqn) -> Hashable:
    """The expression that called JAX for an equation, and the function that it called.

    Unlike `user_frames`, this sees into a library that hides its frames, as Flax does.
    """
    traceback, callee, skipped = eqn.source_info.traceback, None, tuple(_machinery)
    for code, offset in zip(*traceback.raw_frames()) if traceback else ():
        if not code.co_filename.startswith(skipped):
            return code, source_info_util.raw_frame_to_frame(code, offset), callee
        callee = code
    return None


def hide_frames(path: str) -> None:
    """Leave a file or folder out of tracebacks and source lines, as JAX's own are."""
    traceback_util.register_exclusion(path)
    source_info_util.register_exclusion(path)
    _machinery.append(path)


def lowering_function(primitive: core.Primitive) -> Callable[..., Any] | None:
    """The JAX function by which a primitive is lowered for the CPU, if there is one."""
    if primitive.name == "call_hi_primitive":  # JAX 0.12 expands these before lowering.
        return primitive.to_lojax
    on_cpu = mlir._platform_specific_lowerings["cpu"].get(primitive)
    entry = on_cpu or mlir._lowerings.get(primitive)
    rule: Any = getattr(entry, "rule", entry)
    if not getattr(rule, "__qualname__", "").startswith("lower_fun."):
        # JAX 0.12 wraps this function in a lowering that first deals with sharding.
        name = getattr(getattr(rule, "func", rule), "__name__", "")
        return jax.lax.random_gamma_grad if name == "_gamma_grad_lowering" else None
    cells = dict(zip(rule.__code__.co_freevars, rule.__closure__))
    return cells["fun"].cell_contents


def callback_function(eqn: JaxprEqn) -> Callable[..., object] | None:
    """The user's function behind a `pure_callback` equation."""
    return getattr(eqn.params["callback"], "callback_func", None)


def flat_callback(eqn: JaxprEqn) -> Callable[..., Sequence[object]]:
    """What a callback's equation calls on the host, from operands to results."""
    params = eqn.params
    if eqn.primitive.name != "debug_print":
        return params["callback"]
    how = dict(params["np_printoptions"]), params["has_placeholders"]
    show = functools.partial(
        debugging._format_print_callback, params["fmt"], *how, params["logging_record"]
    )
    return debugging._make_flat_callback(params["in_tree"], show, params["static_args"])


def is_ordered(effect: core.Effect) -> bool:
    return effects.ordered_effects.contains(effect)


def as_unordered(eqn: JaxprEqn) -> JaxprEqn:
    """A callback's equation, as it would be with `ordered=False`."""
    plain = {"ordered": False, "effect": debug_effect}
    params = {name: plain.get(name, value) for name, value in eqn.params.items()}
    avals = [atom.aval for atom in eqn.invars]
    _, found = eqn.primitive.abstract_eval(*avals, **params)
    return eqn.replace(params=params, effects=frozenset(found))


def lower_callback(
    ctx: mlir.LoweringRuleContext,
    function: Callable[..., Sequence[np.generic]],
    operands: Sequence[Any],
    effect: core.Effect,
) -> Sequence[Any]:
    """Call `function` on each device, and in its turn if `effect` is ordered."""
    token = ctx.tokens_in.get(effect) if is_ordered(effect) else None
    types = cast(list[list[core.ShapedArray]], [ctx.avals_in, ctx.avals_out])
    results, token, _ = callback.emit_python_callback(
        *(ctx, function, token, operands, *types),
        has_side_effect=True,
        returns_token=token is not None,
    )
    if token is not None:
        ctx.set_tokens_out(ctx.tokens_in.update_tokens(mlir.TokenSet({effect: token})))
    return results


def on_first_cpu(x: np.ndarray) -> Array:
    """As JAX hands an operand to a callback, in a fraction of `device_put`'s time."""
    device, sharding = _first_cpu()
    aval = core.ShapedArray(x.shape, x.dtype)
    return xla_client.batched_device_put(aval, sharding, [x], [device], True)


@functools.cache
def _first_cpu() -> tuple[Any, jax.sharding.Sharding]:
    device = jax.local_devices(backend="cpu")[0]
    return device, on_device(device)


def on_device(device: Any) -> jax.sharding.Sharding:
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def forget_failed_effects() -> None:
    """Keep an error that was dealt with from being raised again by later effects."""
    with contextlib.suppress(jax.errors.JaxRuntimeError, ExceptionGroup):
        jax.effects_barrier()
    runtime_tokens.clear()  # A barrier that raises leaves them, in JAX 0.10.


# Keys


def is_key_dtype(dtype: object) -> bool:
    return isinstance(dtype, prng.KeyTy)


def key_generator(dtype: Any) -> Generator:
    """A key dtype's generator: `name`, `key_shape`, `split` and so on."""
    return dtype._impl


def generator_bits(
    generator: Generator, words: Array, width: int, shape: tuple[int, ...], streams: int
) -> Array:
    """What `random_bits` returns for one key. Only JAX 0.12 has several streams."""
    if streams == 1:
        return generator.random_bits(words, width, shape)
    bits = cast(Callable[..., Array], prng.random_bits_impl_base)
    return bits(generator, words, 0, bit_width=width, shape=shape, num_streams=streams)


def gamma_draws(key: Array, a: Array, *, log_space: bool, **_: object) -> Array:
    """What `random_gamma` returns, by a loop over the elements."""
    module = importlib.import_module("jax._src.random.core")
    draw = getattr(module, "_gamma_impl_local", None) or module._gamma_impl
    return draw(key, a, log_space=log_space, use_vmap=False)


def poisson_draws(key: Array, rate: Array, *, dtype: np.dtype, **_: object) -> Array:
    """What `random_poisson` returns. Only JAX 0.12 has it as a primitive."""
    module = importlib.import_module("jax._src.random.core")
    return module._poisson_impl_local(key, rate, dtype=dtype)


def key_words(keys: Any) -> np.ndarray:
    """The words of concrete keys, even while a trace is in progress."""
    return np.asarray(keys._base_array)


def jax_generators() -> list[str]:
    """The names that `jax.random.key` accepts."""
    return list(prng.prngs)


# Meshes

# `checkpoint_name(x, CAST + axis)` records a `lax.pcast` along that axis.
CAST = "varying along "


class _HiddenAxes(tuple):
    """No axes to whoever lists them, but the hidden ones to whoever asks by name.

    `lax.pcast` asks by name, and then returns its operand, as it does in an unchecked
    `shard_map`. The question leaves a mark in the trace, though not on the operand.
    """

    names: tuple

    def __contains__(self, axis: object) -> bool:
        if axis in self.names:
            checkpoint_name(np.False_, f"{CAST}{axis}")
        return axis in self.names


class _HiddenMesh(mesh_lib.AbstractMesh):
    """An empty mesh under which `lax.pcast` may still name the manual axes."""

    hidden_axes: _HiddenAxes
    # Arguments have JAX's empty mesh in their types, and arrays made here this one.
    # Some sharding rules insist on equal meshes, so have JAX skip all of those rules.
    _are_all_axes_auto_or_manual = True  # pyright: ignore[reportAssignmentType]

    @property
    def manual_axes(self) -> tuple:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.hidden_axes


@functools.cache
def _hidden_mesh(axes: tuple) -> _HiddenMesh:
    mesh, hidden = object.__new__(_HiddenMesh), _HiddenAxes()
    hidden.names = axes
    for name in ("axis_sizes", "axis_names", "axis_types", "abstract_device", "size"):
        object.__setattr__(mesh, name, getattr(mesh_lib.empty_abstract_mesh, name))
    object.__setattr__(mesh, "hidden_axes", hidden)
    return mesh


def without_devices() -> contextlib.AbstractContextManager:
    """Clear the concrete mesh that `jax.set_mesh` installed."""
    return sharding_impls._internal_use_concrete_mesh(mesh_lib.empty_concrete_mesh)


@contextlib.contextmanager
def no_mesh(empty: AbstractMesh = mesh_lib.empty_abstract_mesh) -> Iterator[None]:
    """Trace as though no mesh had ever been set."""
    with (
        jax.sharding.use_abstract_mesh(empty),
        without_devices(),
        config._check_vma(False),
    ):
        yield


def without_mesh(manual_axes: Sequence[Hashable]) -> contextlib.AbstractContextManager:
    """Hide the ambient mesh and switch off varying-axis types."""
    return no_mesh(_hidden_mesh(tuple(manual_axes)))


def mesh_is_hidden() -> bool:
    """Whether this is running under `without_mesh`."""
    return isinstance(jax.sharding.get_abstract_mesh(), _HiddenMesh)


def types_track_variance() -> bool:
    """Whether this is running inside a `jax.shard_map` whose checks are on."""
    return config._check_vma.value


@contextlib.contextmanager
def with_variance_types() -> Iterator[None]:
    """Switch on varying-axis types, but let backward rules return any such type."""
    with config._check_vma(True), config.disable_bwd_checks(True):
        yield


def casts_are_automatic() -> bool:
    """False if the user has asked JAX to insert no `pcast` of its own."""
    return config.auto_pcast.value


def resolve_mesh(
    mesh: Mesh | AbstractMesh | None, axis_names: Set[Hashable], infer: bool
) -> tuple[Mesh | AbstractMesh, frozenset[Hashable]]:
    """The mesh and newly manual axes that `jax.shard_map` would use, or its error."""
    specs = Infer if infer else ()
    mesh, axes = shard_map_lib._shmap_checks(mesh, axis_names, specs, (), False)
    return mesh, axes - set(mesh.manual_axes)


def partitioned_devices(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices XLA partitions a lowering over: one, inside a `shard_map`."""
    context = ctx.module_context.axis_context
    is_automatic = isinstance(context, sharding_impls.ShardingContext)
    return context.num_devices if is_automatic else 1


# Tracing and transformations


def is_eager() -> bool:
    """Whether operations run at once, perhaps under `grad` or `vmap`."""
    traces = core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return not any(isinstance(trace, pe.DynamicJaxprTrace) for trace in traces)


def stage(
    fn: Callable[..., Sequence[object]],
    avals: Sequence[core.AbstractValue],
    origin: core.DebugInfo,
    names: tuple[str, ...] | None = None,
) -> ClosedJaxpr:
    """Trace a function of flat arguments. `origin` is JAX's debug information."""
    named = origin.with_unknown_names()._replace(arg_names=names)
    wrapped = lu.wrap_init(fn, debug_info=named)
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(wrapped, list(avals))
    return ClosedJaxpr(jaxpr, consts)


@contextlib.contextmanager
def outside_every_trace() -> Iterator[None]:
    """Run operations at once, with no mesh or named axis, in the midst of a trace."""
    axes = core.trace_ctx.axis_env
    with core.eval_context(), no_mesh(), source_info_util.reset_name_stack():
        core.trace_ctx.set_axis_env(core.top_axis_env)
        try:
            yield
        finally:
            core.trace_ctx.set_axis_env(axes)


# Or the wrappers of `answer_reads` would pass for the source of every equation.
hide_frames(__file__)


def answer_reads(inputs: Sequence, read: Callable[[Jaxpr, dict], Array | None]) -> None:
    """Let Python ask for the values of the staging trace that is in progress.

    `read` is given a jaxpr of the equations so far, from `inputs` to the value asked
    for, and its constants by variable. It returns the value, or None to refuse.
    """
    trace: Any = core.trace_ctx.trace
    frame, invars = trace.frame, [tracer.val for tracer in inputs]

    # JAX's stubs let `to_concrete_value` return only None.
    def value(tracer: pe.DynamicJaxprTracer) -> Any:
        origin = frame.debug_info.with_unknown_names()
        so_far = Jaxpr((), invars, [tracer.val], frame.get_eqns(), set(), origin)
        return read(so_far, frame.constvar_to_val)

    class Readable(pe.DynamicJaxprTracer):
        __slots__ = ()

        def to_concrete_value(self) -> Any:
            # JAX asks this of most floats in passing, and each answer is a compilation.
            return value(self) if getattr(self.dtype, "kind", "f") in "biu" else None

        def __bool__(self) -> bool:
            return super().__bool__() if (x := value(self)) is None else bool(x)

        def __int__(self) -> int:
            return super().__int__() if (x := value(self)) is None else int(x)

    # JAX makes its tracers in many places, so they change class on the way out.
    def readable(results: _T) -> _T:
        for tracer in jax.tree.leaves(results):
            if type(tracer) is pe.DynamicJaxprTracer and tracer._trace is trace:
                tracer.__class__ = Readable
        return results

    def wrapped(method: Callable[..., _T]) -> Callable[..., _T]:
        return lambda *args, **kwargs: readable(method(*args, **kwargs))

    base = type(trace)
    methods = {n: wrapped(getattr(base, n)) for n in dir(base) if n[:8] == "process_"}
    trace.__class__ = type(base.__name__, (base,), {"__slots__": (), **methods})
    readable(inputs)


def was_partitionable(eqn: JaxprEqn) -> bool:
    """The setting of `jax_threefry_partitionable` that an equation was traced under."""
    with eqn.ctx.manager:
        return config.threefry_partitionable.value


def lift_consts(closed: ClosedJaxpr) -> tuple[Jaxpr, list]:
    """A jaxpr that takes its constants as leading arguments, and those constants."""
    return pe.convert_constvars_jaxpr(closed.jaxpr), list(closed.consts)


def written_references(jaxpr: Jaxpr) -> set[core.Var]:
    """The inputs that a jaxpr changes."""
    kinds = state_types.WriteEffect, state_types.AccumEffect
    return {cast(core.Var, e.input) for e in jaxpr.effects if isinstance(e, kinds)}


def without_references(closed: ClosedJaxpr) -> ClosedJaxpr:
    """A jaxpr that takes its references' values, and returns them after its results."""
    return discharge.discharge_state(closed)


def inline(jaxpr: Jaxpr, args: Sequence) -> list:
    """Evaluate a jaxpr. While staging, copy its equations, which is much quicker."""
    trace: Any = core.trace_ctx.trace
    has_refs = any(isinstance(var.aval, AbstractRef) for var in jaxpr.invars)
    is_staging = type(trace) is pe.DynamicJaxprTrace and not trace.requires_low
    if has_refs or jaxpr.is_high or not is_staging:
        return core.eval_jaxpr(jaxpr, (), *args)
    here = source_info_util.current()
    tracers = [trace.to_jaxpr_tracer(canonicalize_value(x), here) for x in args]
    values = dict(zip(jaxpr.invars, tracers, strict=True))

    def read(atom: core.Atom) -> pe.DynamicJaxprTracer:
        if isinstance(atom, core.Literal):
            return pe.DynamicJaxprTracer(trace, atom.aval, atom, here)
        return values[atom]

    for eqn in jaxpr.eqns:
        names = here.name_stack + eqn.source_info.name_stack
        results = trace.emit_eqn(
            [read(atom) for atom in eqn.invars],
            [var.aval for var in eqn.outvars],
            eqn.primitive,
            eqn.params,
            eqn.effects,
            eqn.source_info.replace(name_stack=names),
            eqn.ctx,
        )
        values.update(zip(eqn.outvars, results))
    return [read(atom) for atom in jaxpr.outvars]


def with_forward_rule(eqn: JaxprEqn, wrap: Callable) -> JaxprEqn:
    """A `custom_jvp_call` or `custom_vjp_call` whose forward rule is `wrap`'s jaxpr.

    `wrap` is given a function that traces the old rule, and a flag for each operand
    that is not a constant: for a `custom_jvp`, whether its tangent is left out.
    """
    name = "jvp_jaxpr_fun" if "jvp_jaxpr_fun" in eqn.params else "fwd_jaxpr_thunk"
    old = eqn.params[name]

    def new(*flags: bool) -> tuple[object, ...]:
        rest = []

        def trace() -> ClosedJaxpr:
            jaxpr, consts, *rest[:] = old.call_wrapped(*flags)
            return ClosedJaxpr(jaxpr, consts)

        with core.set_current_trace(None):
            closed = wrap(trace, flags)
        return closed.jaxpr, closed.consts, *rest

    rule = lu.wrap_init(new, debug_info=old.debug_info)
    return eqn.replace(params=eqn.params | {name: rule})


def with_backward_rule(eqn: JaxprEqn, wrap: Callable) -> JaxprEqn:
    """A `custom_vjp_call` whose backward rule is `wrap(old_rule, operands)`.

    Both take residuals and then cotangents, and return the cotangents of the
    arguments together with what the rule logs, which only JAX 0.12 has.
    """
    old, has_logs = eqn.params["bwd"], hasattr(jax.custom_vjp, "defvjp_with_logs")

    def old_rule(*operands: object) -> tuple[Sequence[object], object]:
        result = old.call_wrapped(*operands)
        return result if has_logs else (result, None)

    def new(*operands: object) -> object:
        result = wrap(old_rule, operands)
        return result if has_logs else result[0]

    rule = lu.wrap_init(new, debug_info=old.debug_info)
    return eqn.replace(params=eqn.params | {"bwd": rule})


def residuals_of(eqn: JaxprEqn, operands: Sequence, returned: Sequence) -> list:
    """Pick a traced `custom_vjp`'s residuals from its operands and forward results."""
    *_, sources = eqn.params["out_trees"]()
    rest = iter(returned)
    return [next(rest) if source is None else operands[source] for source in sources]


def transforms_of(eqn: JaxprEqn) -> list[tuple[str, int]]:
    """The transformations, such as "jvp", that made an equation, outermost first.

    Each has a number that tells one application of it from another. An equation of a
    backward pass has its "transpose", and then the "jvp" of its forward pass.
    """
    stack = eqn.source_info.name_stack.stack
    return [(s.name, id(s)) for s in stack if isinstance(s, source_info_util.Transform)]


def without_mesh_axis(axis_data: batching.AxisData) -> batching.AxisData:
    """The description of a vmapped axis, less the mesh axis that it is split over."""
    return dataclasses.replace(axis_data, spmd_name=None, _ema=None)


def track_keys_through(
    primitive: core.Primitive, body: Callable[[JaxprEqn], ClosedJaxpr | None]
) -> None:
    """Have `jax_debug_key_reuse` take an equation for `body(eqn)`, a jaxpr or None.

    The equation's operands and results may have a leading axis more than the jaxpr's.
    """
    reuse = importlib.import_module("jax.experimental.key_reuse._core")

    def signature(eqn: JaxprEqn) -> object:
        if (jaxpr := body(eqn)) is None:
            return reuse.KeyReuseSignature()
        inner = reuse.jaxpr_type_signature(jaxpr.jaxpr)

        def spread(uses: Sequence[Any], atoms: Sequence[Any]) -> list:
            return [
                type(use)(use.idx, np.broadcast_to(use.mask, atoms[use.idx].aval.shape))
                for use in uses
                if use.idx < len(atoms)  # The others are the jaxpr's constants.
            ]

        return reuse.KeyReuseSignature(
            *spread(inner.sinks, eqn.invars),
            *spread(inner.sources, eqn.outvars),
            *(pair for pair in inner.forwards if pair.in_idx < len(eqn.invars)),
        )

    reuse.key_reuse_signatures[primitive] = reuse.DynamicKeyReuseSignature(signature)


ErrorKinds: TypeAlias = frozenset[checkify.ErrorCategory]


def has_failed(error: checkify.Error) -> Array:
    return jax.numpy.any(jax.numpy.array([False, *error._pred.values()]))


def checkify_by(
    primitive: core.Primitive,
    checked: Callable[..., tuple[checkify.Error | None, list[Array]]],
) -> None:
    """Give `checkify` the error and results of `checked(kinds, operands, **params)`."""
    contexts = int(hasattr(checkify, "CheckifyContext"))

    def rule(*args: Any, **params: object) -> object:
        context, (error, kinds, *operands) = args[:contexts], args[contexts:]
        new, results = checked(kinds, operands, **params)
        if new is not None:
            leaves, tree = jax.tree.flatten(new)
            merge = cast(Callable[..., Any], checkify.check_discharge_rule)
            error, _ = merge(
                *context, error, kinds, *leaves, err_tree=tree, debug=False
            )
        return error, results

    checkify.error_checks[primitive] = rule


# Calls


def _rebinding(rule: object, twin: core.Primitive) -> object:
    """A copy of one of JAX's rules for `jit`, in which `jit_p` stands for `twin`."""
    if not isinstance(rule, types.FunctionType):
        return rule
    module = types.SimpleNamespace(**vars(pjit) | {"jit_p": twin})
    scope, cells = rule.__globals__ | {"jit_p": twin, "pjit": module}, rule.__closure__
    copy = types.FunctionType(rule.__code__, scope, None, rule.__defaults__, cells)
    copy.__kwdefaults__ = rule.__kwdefaults__
    return copy


def _copy_rules(twin: core.Primitive, *modules: types.ModuleType) -> None:
    for table in [value for module in modules for value in vars(module).values()]:
        if type(table) is dict and pjit.jit_p in table and twin not in table:
            table[twin] = _rebinding(table[pjit.jit_p], twin)


def like_jit() -> core.Primitive:
    """A new primitive with the name, parameters and rules of `jit`, but no lowering.

    JAX's rules for `jit` name the primitive that they bind again, and differ in each
    release. So the new one gets copies of them that bind itself. JAX's are unchanged.
    """
    twin = core.Primitive(pjit.jit_p.name)
    vars(twin).update({k: _rebinding(x, twin) for k, x in vars(pjit.jit_p).items()})
    reuse = importlib.import_module("jax.experimental.key_reuse._core")
    _copy_rules(twin, ad, batching, checkify, core, discharge, pe, remat, reuse)
    return twin


# Transformations that take long to import, and so get their rules only once in use.
_OPTIONAL = "jax.experimental.jet", "jax.experimental.sparse.transform"


def bind_jitted(
    primitive: core.Primitive,
    jitted: Any,
    args: tuple[object, ...],
    kwargs: dict[str, object],
) -> object:
    """Call the result of a `jax.jit`, but bind `primitive`, one from `like_jit`."""
    _copy_rules(primitive, *filter(None, map(sys.modules.get, _OPTIONAL)))
    call, operands = pjit._infer_params(jitted._fun, jitted._jit_info, args, kwargs)
    return call.out_tree.unflatten(primitive.bind(*operands, **call.params))


def lower_in_place(
    ctx: mlir.LoweringRuleContext, closed: ClosedJaxpr, args: Sequence[mlir.IrValues]
) -> Sequence[Any]:
    """Lower a jaxpr's equations as though they stood in the place of their call."""
    consts = [
        mlir._ir_constant(x, const_lowering=ctx.const_lowering, aval=var.aval)
        for var, x in zip(closed.jaxpr.constvars, closed.consts)
    ]
    results, tokens = mlir.jaxpr_subcomp(
        *(ctx.module_context, closed.jaxpr, ctx.name_stack, ctx.tokens_in, consts),
        *args,
        dim_var_values=ctx.dim_var_values,
        const_lowering=ctx.const_lowering,
        outer_traceback=None,
    )
    ctx.set_tokens_out(tokens)
    return results


def lower_by_rule(
    traced: jax.stages.Traced,
    primitives: Iterable[core.Primitive],
    rule: Callable[..., Any],
) -> None:
    """Lower a program with another rule for some primitives, and drop the result."""
    # JAX's annotation allows for only one pair.
    pairs: Any = tuple((primitive, rule) for primitive in primitives)
    rules = mlir.LoweringParameters(override_lowering_rules=pairs)
    traced.lower(_private_parameters=rules)


def private_cpu_device() -> jax.Device:  # pyright: ignore[reportInvalidTypeForm]
    """The device of a new client, which runs a program on the calling thread."""
    return xla_client.make_cpu_client(asynchronous=False, num_devices=1).devices()[0]


def wait_for_processes(name: str, processes: Sequence[int], seconds: int) -> None:
    """A barrier at JAX's coordinator, which needs no collective."""
    if client := distributed.global_state.client:
        client.wait_at_barrier(name, 1000 * seconds, processes)


def is_for_export(ctx: mlir.LoweringRuleContext) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def manual_axes(ctx: mlir.LoweringRuleContext) -> dict[Hashable, int]:
    """The size of each mesh axis that a `shard_map` around a lowering has taken."""
    context = ctx.module_context.axis_context
    if not isinstance(context, sharding_impls.SPMDAxisContext):
        return {}
    return {a: n for a, n in context.mesh.shape.items() if a in context.manual_axes}


def devices_of(ctx: mlir.LoweringRuleContext) -> int:
    """How many devices a lowering is for, in all."""
    context = ctx.module_context.axis_context
    is_manual = isinstance(context, sharding_impls.SPMDAxisContext)
    return context.mesh.size if is_manual else partitioned_devices(ctx)
