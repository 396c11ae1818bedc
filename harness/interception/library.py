"""Loading the interposer library through ctypes.

The headers in native/, and control.c and termination.c there, document its functions.
"""

import ctypes
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from solvemeter.harness.interception.logs import BURST_FIELDS, BURSTS, OpenFile, ThreadLog

PATH = Path(__file__).absolute().with_name("libsolvemeter_interposer.so")
#: The environment variables that `solvemeter trace` sets for the library, as in native/preload.h.
FOLDER_VARIABLE, PYTHON_VARIABLE, REQUEST_VARIABLE, NEEDS_PMU_VARIABLE, FALLBACK_VARIABLE = (
    f"OMPI_SOLVEMETER_TRACE_{name}"
    for name in ("FOLDER", "PYTHON", "REQUEST", "NEEDS_PMU", "FALLBACK")
)
SAMPLING_VARIABLE = "OMPI_SOLVEMETER_TRACE_SAMPLE_HERTZ"

# The result type and then the parameter types of each function `solvemeter_NAME`.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "redirect": (c_char_p,),
    "traced_into": (c_char_p,),
    "start": (c_int, c_char_p, c_int, c_bool),
    "stop": (None,),
    "log": (c_bool, c_int, c_void_p),
    "unlogged_threads": (c_int,),
    "traced_counters": (c_char_p,),
    "count": (None, c_void_p, c_int, c_int),
    "pause": (c_int64, c_int),
    "resume": (None, c_int, c_int),
    "mark_phase": (None, c_int64, c_char_p),
    "open_counters": (c_int, c_char_p, c_void_p),
    "close_counters": (None, c_int),
    "counts_children": (c_bool,),
    "open_cpu_event": (c_int, c_uint32, c_uint64, c_int),
    "watch_termination": (c_int,),
    "journal_exit": (None,),
    "cancel_deadline": (None,),
    "stop_watching": (None,),
}


class LogLabel(ctypes.Structure):
    """What a log holds and where it is in its file, with the fields of `Label` in native/log.h."""

    _fields_ = (
        *(("content", c_char_p), ("thread", c_int), ("row_bytes", c_size_t)),
        *(("events", c_int), ("offset", c_int64)),
    )


@cache
def interposer() -> ctypes.PyDLL:
    """Load the interposer library once, and return it with its functions' signatures declared.

    Calls hold the GIL, so no other Python thread runs between two readings of a clock or counter.
    """
    library = ctypes.PyDLL(str(PATH))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, f"solvemeter_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def log_labels(first: int = 0) -> Iterator[LogLabel]:
    """Yield the labels of this process's logs in the order of their opening, from the `first`."""
    for number in itertools.count(first):
        if not interposer().solvemeter_log(number, ctypes.byref(label := LogLabel())):
            return
        yield label


def first_log_of_bursts(file: OpenFile) -> ThreadLog:
    """Return a reader of the bursts of the thread that started this process's recording."""
    offset = next(label.offset for label in log_labels() if label.content == BURSTS.encode())
    return ThreadLog(file, offset, BURST_FIELDS[BURSTS])


def await_termination() -> None:
    """Block, with the GIL released, until SIGTERM arrives or the watch for it is stopped."""
    ctypes.CDLL(str(PATH)).solvemeter_await_termination()


def run_hidden(command: Sequence[str], input_descriptor: int) -> None:
    """Run a command to its end, in such a way that the program's `os.wait` does not see it.

    The command reads `input_descriptor`, which this call closes, and its output is discarded. Call
    this on a dedicated thread, whose signals stay blocked.
    """
    words = (c_char_p * (len(command) + 1))(*map(os.fsencode, command))
    ctypes.CDLL(str(PATH)).solvemeter_run_hidden(words, input_descriptor)


def choose_counters_ahead(variables: Mapping[str, str]) -> None:
    """Choose the counters of this host's ranks, given the environment variables of a trace."""
    if variables[PYTHON_VARIABLE]:
        names = FOLDER_VARIABLE, PYTHON_VARIABLE, REQUEST_VARIABLE
        texts = (os.fsencode(variables[name]) for name in names)
        ctypes.CDLL(str(PATH)).solvemeter_choose_ahead(*texts, bool(variables[NEEDS_PMU_VARIABLE]))


def address_of(name: str) -> int:
    """Return the address of the library's function `solvemeter_NAME`."""
    return ctypes.cast(getattr(interposer(), f"solvemeter_{name}"), c_void_p).value or 0
