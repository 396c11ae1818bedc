"""The compiled library's functions, which its headers and control.c in native/ describe."""

import ctypes
import os
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

PATH = Path(__file__).absolute().with_name("libsolvemeter_interposer.so")
#: What `solvemeter trace` tells the library, as in native/preload.h.
FOLDER_VARIABLE, EVENTS_VARIABLE = "OMPI_SOLVEMETER_TRACE_FOLDER", "OMPI_SOLVEMETER_TRACE_EVENTS"

# The result, then the parameters.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "redirect": (c_char_p,),
    "traced_into": (c_char_p,),
    "start": (c_int, c_char_p, c_int, c_bool),
    "stop": (None,),
    "log": (c_int64, c_int),
    "unlogged_threads": (c_int,),
    "counts": (c_bool, c_int),
    "count": (None, c_void_p, c_int, c_int),
    "pause": (c_int64, c_int),
    "resume": (None, c_int, c_int),
    "mark_phase": (None, c_int64, c_char_p),
    "open_perf_group": (c_int, c_void_p, c_int, c_void_p),
    "close_perf_group": (None, c_void_p, c_int),
    "open_cpu_event": (c_int, c_uint32, c_uint64, c_int),
    "watch_termination": (c_int,),
    "journal_exit": (None,),
    "cancel_deadline": (None,),
    "stop_watching": (None,),
}


@cache
def interposer() -> ctypes.PyDLL:
    """Its functions keep the interpreter's lock, so no other thread gets between two readings."""
    library = ctypes.PyDLL(str(PATH))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, f"solvemeter_{name}")
        function.restype, function.argtypes = result, parameters
    return library


def await_termination() -> None:
    """Wait for SIGTERM, or for `stop_watching`. Other threads of Python run meanwhile."""
    ctypes.CDLL(str(PATH)).solvemeter_await_termination()


def run_hidden(command: Sequence[str], input_descriptor: int) -> None:
    """Run a command that `os.wait` does not see. The caller must be a thread of its own."""
    words = (c_char_p * (len(command) + 1))(*map(os.fsencode, command))
    ctypes.CDLL(str(PATH)).solvemeter_run_hidden(words, input_descriptor)


def perf_group_reader() -> int:
    """The address of a function that reads a group of perf events as PAPI_read reads a set."""
    return ctypes.cast(interposer().solvemeter_read_perf_group, c_void_p).value or 0
