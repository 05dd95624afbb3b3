"""The structures that XLA, the handler, the loader and a kernel pass to each other.

Each is declared here alone, and `handler.ll` gets its offsets from these classes. XLA's
have the names that they have in `xla/ffi/api/c_api.h`, which jaxlib ships, less the
prefix `XLA_FFI_`. A field that starts with an underscore only holds a place.
"""

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_void_p,
)
from enum import IntEnum

# The version that the declarations below follow: that of the oldest supported JAX. XLA
# refuses a handler whose version it no longer supports.
API_MAJOR, API_MINOR = 0, 3

ENUMS = {
    "Extension_Metadata": 1,
    "AttrType_STRING": 4,
    "ExecutionStage_INSTANTIATE": 0,
    "Error_Code_CANCELLED": 1,
    "Error_Code_RESOURCE_EXHAUSTED": 8,
    "Error_Code_FAILED_PRECONDITION": 9,
}

XLA: dict[str, type[Structure]] = {}


def _structure(name: str, /, **fields: type) -> type[Structure]:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _bare(name: str, /, **fields: type) -> type[Structure]:
    XLA[name] = _structure(name, **fields)
    return XLA[name]


def _sized(name: str, /, **fields: type) -> type[Structure]:
    """Most of XLA's structures start with the same two fields."""
    return _bare(name, struct_size=c_size_t, extension_start=c_void_p, **fields)


_Function = CFUNCTYPE(c_void_p, c_void_p)  # From its arguments to an error, or null.

Version = _sized("Api_Version", major_version=c_int32, minor_version=c_int32)
Api = _sized(
    "Api",
    api_version=Version,
    internal_api=c_void_p,
    XLA_FFI_Error_Create=_Function,
    _error_details=c_void_p,
    XLA_FFI_Error_Destroy=_Function,
    _handler_register=c_void_p,
    _stream_get=c_void_p,
    _type_register=c_void_p,
    _context_get=c_void_p,
    XLA_FFI_State_Set=_Function,
    XLA_FFI_State_Get=_Function,
    _memory_allocate=c_void_p,
    _memory_free=c_void_p,
    XLA_FFI_ThreadPool_Schedule=_Function,
    XLA_FFI_ThreadPool_NumThreads=_Function,
)
Span = _bare("ByteSpan", ptr=c_void_p, len=c_size_t)
CallFrame = _sized(
    "CallFrame",
    api=POINTER(Api),
    ctx=c_void_p,
    stage=c_int32,
    args=_sized("Args", size=c_int64, types=c_void_p, args=c_void_p),
    rets=_sized("Rets", size=c_int64, types=c_void_p, rets=c_void_p),
    attrs=_sized(
        "Attrs",
        size=c_int64,
        types=POINTER(c_int32),
        names=c_void_p,
        attrs=POINTER(POINTER(Span)),
    ),
)
_bare("TypeId", type_id=c_int64)
TypeInfo = _sized("TypeInfo", deleter=c_void_p)
ErrorCreate = _sized("Error_Create_Args", message=c_char_p, errc=c_int32)
_STATE = {"ctx": c_void_p, "stage": c_int32, "type_id": c_void_p, "state": c_void_p}
StateSet = _sized("State_Set_Args", **_STATE)
_sized("State_Get_Args", **_STATE)
_sized("Error_Destroy_Args", error=c_void_p)
_sized("ThreadPool_Schedule_Args", ctx=c_void_p, task=c_void_p, data=c_void_p)
_sized("ThreadPool_NumThreads_Args", ctx=c_void_p, num_threads=c_void_p)
_sized("Buffer", dtype=c_int32, data=c_void_p)
_bare("Metadata", struct_size=c_size_t, api_version=Version, traits=c_int32)
_bare(
    "Metadata_Extension",
    extension_base=_structure(
        "Link", struct_size=c_size_t, type=c_int32, next=c_void_p
    ),
    metadata=c_void_p,
)

# What a kernel's module exports. The loader counts the executables that it has given
# the kernel to, and nothing else may write that count. The handler keeps `balance`
# atomically: one less for each of those that is gone.
Kernel = _structure(
    "Kernel",
    function=c_void_p,
    prologue=c_void_p,  # If not null, it does the shared work, and then runs members.
    no_memory=c_void_p,
    arguments=c_int64,
    results=c_int64,
    scratch_bytes=c_int64,
    calls_host=c_int64,
    given=c_int64,
    balance=c_int64,
)
# A call's last operand.
Launch = _structure(
    "Launch",
    members=c_int32,
    threads=c_int32,  # the most that are worth giving members to
    grain=c_int32,  # how many members a thread claims at a time
    cores=c_int32,  # that those threads share for their members' own loops
    nanoseconds=c_int64,  # about how long all members would take one thread
    devices=c_int32,  # of this process, that run the program and must stop together
    meter=c_int32,  # the number of the `Meter` that follows the call, or 0
    worth=c_double,  # what the whole call adds to it
)

# What one thread writes while another reads on stays so many bytes apart, since a CPU
# fetches cache lines in pairs.
LINES = 128
SEATS = 512


def _spaced(name: str, *groups: dict[str, type]) -> type[Structure]:
    """A structure in which each group of fields fills its own `LINES`."""
    fields: dict[str, type] = {}
    for k, group in enumerate(groups):
        spare = -sum(map(ctypes.sizeof, group.values())) % LINES
        fields |= group | {f"_gap{k}": c_char * spare}
    return _structure(name, **fields)


def _words(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, c_int64)


def _pointers(*names: str) -> dict[str, type]:
    return dict.fromkeys(names, c_void_p)


# What the host remembers of one call's callbacks. It starts as zeros.
Calls = _structure(
    "Calls",
    heard=c_int32,  # how many the first member to reach them has made
    ended=c_int32,  # the status of an error that ends all members
    failed=c_int32,  # whether any has raised
    lowest=c_int32,  # the lowest member for which one has
    shown=c_double,  # the fraction on a progress meter
)
SYNCHRONISER = 64  # bytes, for any C library's mutex or condition variable
# See `calls.ll`.
Request = _structure(
    "Request",
    bell=c_char * SYNCHRONISER,
    **_pointers("calls", "line", "message", "members", "following"),
    **_words("lanes", "site", "answered", "abandoned"),
    turn=c_int32,
)
# One call. If the threads' first portions cover all members, those are `fixed`, so that
# a thread meets the same rows in each call. `working` counts threads that have members.
Job = _spaced(
    "Job",
    _pointers("api", "context", "kernel", "buffers", "shared")
    | _words("members", "threads", "grain", "fixed", "cores", "pool", "nanoseconds")
    | _words("ran", "working", "thread")
    | _pointers("launch"),
    _words("next", "stopped", "parks_after") | {"reported": c_double},
    {"calls": Calls},
)
# A thread that may hand out work. Its team's helpers linger for `patience` nanoseconds.
Leader = _structure(
    "Leader", **_pointers("job", "team"), **_words("patience"), reported=c_double
)
# A loop under way, cut into `parts` of `rounds` pieces each.
Loop = _structure(
    "Loop",
    **_pointers("function", "closure", "team"),
    **_words("scratch_bytes", "units", "parts", "rounds"),
)
Scratch = _structure("Scratch", memory=c_void_p, bytes=c_int64)
# `given` is the leader's note of this seat's part, and `round` the next piece of the
# part that has this seat's number.
Seat = _spaced(
    "Seat",
    _words("state", "helper", "part") | _pointers("loop", "closure", "team"),
    _words("given", "round", "woken_from"),
)
SEAT_STATES = {"IDLE": 0, "POSTED": 1, "RUNNING": 2, "DECLINED": 3}
HELPER_STATES = {"ABSENT": 0, "SUMMONED": 1, "PRESENT": 2}
Team = _spaced(
    "Team",
    _words("patience"),
    _words("taken", "used_at", "credit", "rests_until") | _pointers("following"),
    {"seats": Seat * SEATS},
)
# The progress of some calls. They count those that have `ended`, and the host those
# that it has `drawn`. A call waits for that, unless the host has said to be `hurried`.
Meter = _structure(
    "Meter", done=c_double, **_words("touched", "ended", "drawn", "hurried")
)
METERS, HOOKS = 256, 8
# What the host shares with all kernels.
Control = _spaced(
    "Control",
    _words("epoch"),  # When this changes, every thread calls `@poll`.
    _words("running", "watch"),
    _words("order", "pipe", "process", "main")
    | _words("stops", "refused")  # calls that were stopped; whether one would not be
    | _words("signal", "depth", "unanswered")
    | _words("nudged")  # whether the main thread's next SIGINT is only to wake it
    | _words("inside")  # whether the main thread runs Python in the midst of a call
    | _words("counted_at")  # when one of the host's own calls last started or ended
    | _pointers("listener", "greeter")
    | {"handlers": c_void_p * HOOKS},
    _words("meeting"),
    {"meters": Meter * METERS},
)


class Order(IntEnum):
    GO = 0
    ASK = 1  # A kernel on the main thread runs Python's signal handlers.
    STOP = 2
    FORCE = 3  # Stop, even if the program's other devices cannot.


class Watch(IntEnum):
    ASLEEP = 0  # The host does not tick.
    QUIET = 1  # No call has started since its last tick.
    BUSY = 2


class Signal(IntEnum):
    CLEAR = 0
    HELD = 1  # A hook waits for the host.
    OWED = 2  # It could not wait, so the host has to send the signal again.
    RELEASED = 3


class Meeting(IntEnum):
    ALL_GO = 0
    CAME_LAST = 1  # All go on, and this device was the last to come.
    ALL_STOP = 2
    LEFT_ALONE = 3


# What the handler asks of the loader, and the answer.
Loading = _structure("Loading", frame=POINTER(CallFrame), error=c_void_p)
Loader = CFUNCTYPE(None, POINTER(Loading))


def offsets(structure: type[Structure], start: int = 0) -> dict[str, int]:
    """Where each field starts. The field `b` of a field `a` is named `a.b`."""
    found = {}
    for name, kind, *_ in structure._fields_:
        found[name] = at = start + getattr(structure, name).offset
        if issubclass(kind, Structure):
            found |= {f"{name}.{k}": v for k, v in offsets(kind, at).items()}
    return found


STRUCTURES = {
    structure.__name__: structure
    for structure in (
        *XLA.values(),
        *(Calls, Request),
        *(Kernel, Launch, Job, Leader, Loop, Scratch, Seat, Team, Loading),
        *(Meter, Control),
    )
}


def constants() -> dict[str, int]:
    """Numbers for LLVM text: `Job` is that structure's size, `Job.next` an offset."""
    found = {"API_MAJOR": API_MAJOR, "API_MINOR": API_MINOR, **ENUMS}
    found |= {"LINES": LINES, "SEATS": SEATS, **SEAT_STATES, **HELPER_STATES}
    found |= {x.name: x.value for x in (*Order, *Watch, *Signal, *Meeting)}
    found["HOOKS"] = HOOKS
    found["SYNCHRONISER"] = SYNCHRONISER
    for name, structure in STRUCTURES.items():
        found[name] = ctypes.sizeof(structure)
        found |= {f"{name}.{field}": at for field, at in offsets(structure).items()}
    return found
