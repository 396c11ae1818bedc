"""mpi4py objects that end a burst at each MPI call. Whatever they return is wrapped as well."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from mpi4py import MPI

from solvemeter.harness.counters._burstlog import BurstLog

Wrappable = TypeVar("Wrappable")

UNKNOWN_BYTES = -1
PHASE_END = 0  # The code of a burst that was cut by a change of phase, not by a call.

_COMMUNICATORS = (
    MPI.Comm,
    MPI.Intracomm,
    MPI.Intercomm,
    MPI.Cartcomm,
    MPI.Graphcomm,
    MPI.Distgraphcomm,
)
_CLASSES = (*_COMMUNICATORS, MPI.Request, MPI.Prequest, MPI.Message, MPI.Win, MPI.File)
# These only look at local state.
_LOCAL_PREFIXES = ("_", "Get_", "Set_", "Is_", "Delete_", "Compare", "Call_", "from", "to", "py2f")
_NOT_LOCAL = ("Get_accumulate", "Get_status")
_PICKLING_TRANSFERS = ("send", "recv", "bcast", "gather", "scatter", "reduce", "alltoall", "scan")


def _calls_of(cls: type) -> list[str]:
    names = (name for name in dir(cls) if callable(getattr(cls, name)) and name != "f2py")
    return [name for name in names if name in _NOT_LOCAL or not name.startswith(_LOCAL_PREFIXES)]


def _mpi_name(cls: type, method: str) -> str:
    """The name in the MPI standard; `bcast` and `Bcast` are both MPI_Bcast."""
    method = method.lower()
    if cls is MPI.File:
        return f"MPI_File_{method}"
    if cls is MPI.Win and not method.endswith(("put", "get", "accumulate", "_op", "_swap")):
        return f"MPI_Win_{method}"
    if method.startswith(("dup", "idup", "split", "create", "free", "spawn", "shrink", "agree")):
        return f"MPI_{'Request' if issubclass(cls, MPI.Request) else 'Comm'}_{method}"
    return f"MPI_{method.capitalize()}"


CALL_NAMES = (
    "(phase end)",
    *sorted({_mpi_name(cls, method) for cls in _CLASSES for method in _calls_of(cls)}),
)

#: Where this process's bursts go. Like MPI's profiling interface, it is one for the process.
log: BurstLog | None = None


def wrap(thing: Wrappable) -> Wrappable:
    """A measuring handle on the same MPI object; anything else is returned as it is."""
    wrapper = _WRAPPERS.get(type(thing))
    return thing if wrapper is None else wrapper(thing)


@contextmanager
def patched_module() -> Iterator[None]:
    """Measure calls that go through the module too: `MPI.COMM_WORLD`, `MPI.Request.Waitall`."""
    replacements: dict[str, Any] = {"COMM_WORLD": wrap(MPI.COMM_WORLD)}
    for cls in (MPI.Request, MPI.Prequest, MPI.Win, MPI.File):
        replacements[cls.__name__] = _WRAPPERS[cls]
    originals = {name: getattr(MPI, name) for name in replacements}
    vars(MPI).update(replacements)
    try:
        yield
    finally:
        vars(MPI).update(originals)


def _buffer_bytes(arguments: tuple[Any, ...]) -> int:
    """The larger of a call's send and receive buffers."""
    largest = 0
    for argument in arguments[:2]:
        buffer = argument[0] if type(argument) in (list, tuple) and argument else argument
        size = len(buffer) if type(buffer) in (bytes, bytearray) else getattr(buffer, "nbytes", 0)
        if size > largest:
            largest = size
    return largest


def _measured(cls: type, method: str) -> Callable[..., Any]:
    original, code = getattr(cls, method), CALL_NAMES.index(_mpi_name(cls, method))
    is_static = getattr(original, "__self__", None) is not None
    pickles = method.islower() and any(word in method for word in _PICKLING_TRANSFERS)

    def call(*arguments: Any, **keywords: Any) -> Any:
        current = log
        if current is None:
            return wrap(original(*arguments, **keywords))
        current.enter_call(code)
        try:
            return wrap(original(*arguments, **keywords))
        finally:
            if pickles or is_static:
                current.leave_call(UNKNOWN_BYTES if pickles else 0)
            else:
                current.leave_call(_buffer_bytes((*arguments[1:], *keywords.values())))

    return staticmethod(call) if is_static else call


class _InstanceOfBase(type):
    """Keeps `isinstance(request, MPI.Request)` true while the module is patched."""

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.__mro__[1])


_WRAPPERS: dict[type, Any] = {
    cls: _InstanceOfBase(
        cls.__name__, (cls,), {name: _measured(cls, name) for name in _calls_of(cls)}
    )
    for cls in _CLASSES
}
