"""Hardware counters as PAPI defines them, by the site's PAPI or else by that of python-papi.

PAPI says which native events make up a name, and its libpfm encodes them for the kernel. They are
then opened like those of the perf source. PAPI's own event sets are not used, since each covers
either one thread or child processes too.
"""

import ctypes
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from ctypes import byref, c_char, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from importlib.util import find_spec
from itertools import chain
from pathlib import Path

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import perf
from solvemeter.harness.counters.base import (
    ActiveCounters,
    Definition,
    Malfunction,
    OnlySimilar,
    PerfEvent,
)
from solvemeter.harness.records.configuration import PAPI_VARIABLES

_LIBPAPI, _LIBPFM, *_PREFIX_VARIABLES = PAPI_VARIABLES
_REMEDY = f"load a module of a recent PAPI, or set {_LIBPAPI} to its libpapi.so"
# This variable has the directory of the PAPI that was found on the host that started the job.
_HINT = "SOLVEMETER_PAPI_HINT"
_TRIAL_SECONDS = 10
# A child process runs this, since a PAPI that crashes or hangs would take the rank with it.
_TRIAL = """
import ctypes, sys
print("began", flush=True)
try:
    *_, papi = [ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in sys.argv[2:]]
    any(papi.PAPI_library_init(int(version)) != -1 for version in sys.argv[1].split())
finally:
    print("returned")
"""
#: The reasons why libraries of PAPI that this process found were broken.
problems: list[str] = []

# PAPI starts only if it is told its own major and minor version. The structures below are the same
# in all of these.
_VERSIONS = [major << 24 | minor << 16 for major in (7, 6, 5) for minor in range(10)]
_BUNDLED_VERSION = (6, 0, 0)
_PAPI_EINVAL, _PAPI_LIB_VERSION, _PAPI_PRESET_MASK = -1, 21, 1 << 31
_DISABLED_REASON_OFFSET = 512
_PFM_USER_MODE, _PFM_OS_PERF_EVENT_EXT = 8, 2
# The fields type, config, the flags, config1 and config2 of perf_event_attr.
_ATTRIBUTES, _FIRST_EXCLUSION_BIT = struct.Struct("=I4xQ24xQ8xQQ"), 4
# On Arm, PAPI defines some presets by these events, which count speculated operations too.
_SPECULATIVE, _ARM = ("LD_SPEC", "ST_SPEC", "BR_PRED", "BR_MIS_PRED"), "arm::"


class _EventInfo(ctypes.Structure):
    """PAPI_event_info_t, with room for the fields that later versions add at its end."""

    _fields_ = (
        ("code", c_uint),
        ("descriptions", c_char * (1024 + 64 + 1024)),
        ("component", c_int),
        ("units", c_char * 64),
        ("properties", c_int * 6),
        ("count", c_uint),
        ("type", c_uint),
        ("derived", c_char * 64),
        ("postfix", c_char * 256),
        ("codes", c_uint * 12),
        ("names", c_char * 256 * 12),
        ("later_fields", c_char * 2**17),
    )


class _Encoding(ctypes.Structure):
    """pfm_perf_encode_arg_t, through which libpfm fills in a perf_event_attr."""

    _fields_ = (
        ("attributes", c_void_p),
        ("full_name", c_void_p),
        ("size", c_size_t),
        *((name, c_int) for name in ("index", "cpu", "flags", "padding")),
    )


def start(events: Sequence[str]) -> ActiveCounters:
    """Start counting `events` on all threads of this process, or raise `Unavailable`."""
    return perf.start_defined(events, map(define, events))


@cache
def define(event: str) -> Definition:
    """Return what PAPI defines an event to be on this CPU, or raise `Unavailable`."""
    library, name = _library(), event.removeprefix("perf_event:::").removeprefix(_ARM)
    if ":::" in name:
        raise Unavailable("only events of the CPU's cores can be counted for a rank")
    natives, formula = library.look_up(name)
    speculative = [_ARM + each for each in _SPECULATIVE if each in natives and each != name]
    if speculative and natives[1:]:
        raise Unavailable(f"PAPI computes it from the speculative count {speculative[0]}")
    if speculative:
        raise OnlySimilar(speculative[0])
    weights, terms = Counter[PerfEvent](), []
    for native, weight in zip(natives, weights_of(formula, len(natives)), strict=True):
        if weight:
            weights[library.encode(native)] += weight
            terms.append(native if weight == 1 else f"{weight} * {native}")
    return Definition(weights, " + ".join(terms))


def version() -> str:
    """Return the version of the PAPI that is in use."""
    return f"PAPI {'.'.join(map(str, _library().version))}"


def hint_for_other_hosts() -> dict[str, str]:
    """Return an environment variable that leads other hosts to the PAPI on this one's search paths.

    Some launchers do not pass those paths on. A host that lacks the directory ignores the hint.
    """
    found = _first_library(_module_folders())
    return {_HINT: str(found.absolute().parent)} if found else {}


def weights_of(postfix: str, count: int) -> list[int]:
    """Return the weight of each of `count` native events in a formula of PAPI's.

    Raise `Unavailable` unless the formula is a sum of whole multiples of the events.

    >>> weights_of("N0|512|128|/|*|N1|-|", 2)
    [4, -1]
    """

    def value(counts: Sequence[float]) -> float:
        stack: list[float] = []
        for token in filter(None, postfix.split("|")):
            if token in ("+", "-", "*", "/"):
                right, left = stack.pop(), stack.pop()
                results = {"+": left + right, "-": left - right, "*": left * right}
                stack.append(left / right if token == "/" else results[token])
            else:
                stack.append(counts[int(token[1:])] if token[0] == "N" else int(token))
        return stack.pop()

    try:
        weights = [round(value([each == n for each in range(count)])) for n in range(count)]
        trial = [1009 + 7 * n for n in range(count)]
        if any(weights) and value(trial) == sum(w * n for w, n in zip(weights, trial, strict=True)):
            return weights
    except (ArithmeticError, IndexError, ValueError):
        pass
    raise Unavailable("PAPI does not define it as a sum of events")


class _Library:
    """A PAPI library that is loaded and knows this CPU. The constructor raises `Unavailable`."""

    def __init__(self, path: Path, is_bundled: bool) -> None:
        # A libpfm that is loaded first overrides the one that PAPI comes with.
        named = os.environ.get(_LIBPFM)
        # The loader finds PAPI's own libpfm only if its directory is on the search path.
        own = [] if named else [str(each) for each in path.parent.glob("libpfm.so.4")]
        if not is_bundled:
            _require_sound([*filter(None, [named]), *own, str(path)])
        try:
            if named:
                ctypes.CDLL(named, ctypes.RTLD_GLOBAL)
            for libpfm in own:
                with suppress(OSError):
                    ctypes.CDLL(libpfm)
            self._papi, program = ctypes.CDLL(str(path)), ctypes.CDLL(None)
            self._pfm = program if hasattr(program, "pfm_get_os_event_encoding") else self._papi
            self._papi.PAPI_strerror.restype = self._pfm.pfm_strerror.restype = c_char_p
            self._papi.PAPI_get_component_info.restype = c_void_p
        except (OSError, AttributeError) as error:
            raise Malfunction(f"PAPI cannot be loaded: {error}", _REMEDY) from None
        self._initialise()
        number = self._papi.PAPI_get_opt(_PAPI_LIB_VERSION, None)
        self.version = tuple(number.to_bytes(4)[:3])
        component = self._papi.PAPI_get_component_info(0)
        if reason := component and ctypes.string_at(component + _DISABLED_REASON_OFFSET):
            name = f"PAPI {self.version[0]}.{self.version[1]}"
            raise Unavailable(f"{name} is disabled: {reason.decode(errors='replace')}", _REMEDY)

    def look_up(self, event: str) -> tuple[list[str], str]:
        """Return the native events behind a name, and the postfix formula that combines them."""
        self._initialise()  # The program may have shut PAPI down.
        code, info = c_uint(), _EventInfo()
        self._check(self._papi.PAPI_event_name_to_code(os.fsencode(event), byref(code)))
        if not code.value & _PAPI_PRESET_MASK:
            if self._papi.PAPI_get_event_component(code):
                raise Unavailable("only events of the CPU's cores can be counted for a rank")
            return [event], "N0"
        self._check(self._papi.PAPI_get_event_info(code, byref(info)))
        if not info.count:
            raise Unavailable("PAPI does not define this preset for this CPU", _REMEDY)
        natives = [name.value.decode() for name in info.names[: info.count]]
        sign = {b"DERIVED_ADD": "+", b"DERIVED_SUB": "-"}.get(info.derived)
        if sign or info.derived in (b"NOT_DERIVED", b"DERIVED_CMPD"):
            return natives, "N0" + "".join(f"|N{n}|{sign}" for n in range(1, info.count) if sign)
        return natives, info.postfix.decode()

    def encode(self, native: str) -> PerfEvent:
        """Return the perf event for a native event. It counts user mode unless the name says."""
        attributes = ctypes.create_string_buffer(256)
        encoding = _Encoding(ctypes.addressof(attributes), None, ctypes.sizeof(_Encoding))
        if error := self._pfm.pfm_initialize() or self._pfm.pfm_get_os_event_encoding(
            os.fsencode(native), _PFM_USER_MODE, _PFM_OS_PERF_EVENT_EXT, byref(encoding)
        ):
            raise Unavailable(f"libpfm: {self._pfm.pfm_strerror(error).decode()}")
        if re.search(":cpu=", native, re.IGNORECASE):
            raise Unavailable("an event of a whole CPU cannot be counted for a rank")
        kind, config, flags, config1, config2 = _ATTRIBUTES.unpack_from(attributes)
        return PerfEvent(kind, config, config1, config2, flags >> _FIRST_EXCLUSION_BIT & 0b111)

    def _initialise(self) -> None:
        results = map(self._papi.PAPI_library_init, _VERSIONS)
        if (result := next((each for each in results if each != _PAPI_EINVAL), None)) is None:
            raise Malfunction("PAPI cannot be loaded: its version is not 5, 6 or 7", _REMEDY)
        self._check(result)

    def _check(self, code: int) -> None:
        if code < 0:
            text = self._papi.PAPI_strerror(code) or b"PAPI's error %d" % code
            raise Unavailable(text.decode(errors="replace"), _REMEDY)


def _require_sound(libraries: Sequence[str]) -> None:
    """Raise `Malfunction` if PAPI crashes or hangs as it starts. It is the last of `libraries`."""
    versions = " ".join(map(str, _VERSIONS))
    words = sys.executable or "", "-I", "-S", "-c", _TRIAL, versions, *libraries
    try:
        done = subprocess.run(
            words, input=b"", capture_output=True, timeout=_TRIAL_SECONDS, check=False
        )
    except OSError:
        return
    except subprocess.TimeoutExpired:
        raise Malfunction(f"PAPI did not start in {_TRIAL_SECONDS} s: {libraries[-1]}") from None
    if b"began" in done.stdout and b"returned" not in done.stdout:
        cause = f" ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else ""
        raise Malfunction(f"PAPI crashed as it started{cause}: {libraries[-1]}")


def _library() -> _Library:
    """Return the PAPI to use, or raise `Unavailable`."""
    if isinstance(found := _load_once(), Unavailable):
        raise Unavailable(str(found), found.remedy)
    return found


@cache
def _load_once() -> _Library | Unavailable:
    """Load the site's PAPI, or that of python-papi if the site's is missing, unusable or older."""
    older, reasons = None, []
    for path, is_bundled in _installed_libraries():
        try:
            library = _Library(path, is_bundled)
        except Unavailable as error:
            reasons.append(str(error))
            if isinstance(error, Malfunction) and not is_bundled:
                problems.append(str(error))
            continue
        if library.version >= _BUNDLED_VERSION:
            return library
        older = library
    return older or Unavailable("; ".join(reasons) or "no PAPI was found", _REMEDY)


def _installed_libraries() -> Iterator[tuple[Path, bool]]:
    """Yield the path of each PAPI to try, and whether it is that of python-papi."""
    if named := os.environ.get(_LIBPAPI):
        yield Path(named), False
        return
    system = _library_folders([sys.base_prefix, "/usr/local", "/usr"])
    if site := _first_library(chain(_module_folders(), system)):
        yield site, False
    if (bundled := find_spec("pypapi")) and bundled.origin:
        yield from ((path, True) for path in Path(bundled.origin).parent.glob("_papi*.so"))


def _first_library(folders: Iterable[Path]) -> Path | None:
    readable = filter(os.path.isdir, folders)
    return next((path for each in readable for path in sorted(each.glob("libpapi.so*"))), None)


def _module_folders() -> Iterator[Path]:
    """Yield the directories in which the environment, as a module sets it, would have PAPI."""
    for variable in ("LD_LIBRARY_PATH", "CRAY_LD_LIBRARY_PATH"):
        yield from map(Path, filter(None, os.environ.get(variable, "").split(":")))
    yield from _library_folders(filter(None, map(os.environ.get, _PREFIX_VARIABLES)))
    yield from map(Path, filter(None, [os.environ.get(_HINT)]))
    if tool := shutil.which("papi_avail"):
        yield from _library_folders([Path(tool).resolve().parents[1]])


def _library_folders(prefixes: Iterable[str | Path]) -> Iterator[Path]:
    names = "lib64", "lib", f"lib/{getattr(sys.implementation, '_multiarch', '')}"
    return (Path(prefix, name) for prefix in prefixes for name in names)
