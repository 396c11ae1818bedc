"""Hardware counters through the PAPI library."""

import ctypes
import os
from collections.abc import Sequence
from functools import cache
from typing import Any

from solvemeter.errors import Unavailable
from solvemeter.harness.counters.base import ActiveCounters

_NEWER_LIBPFM = "set SOLVEMETER_LIBPFM to a libpfm.so that knows this CPU"


def start(events: Sequence[str]) -> ActiveCounters:
    """Start counting `events` on this thread through PAPI, or raise `Unavailable`."""
    ffi, lib = _library()
    values, event_set = ffi.new("long long[]", len(events)), ffi.new("int *", -1)

    def check(code: int) -> None:
        if code < 0:
            raise Unavailable(ffi.string(lib.PAPI_strerror(code)).decode(), _NEWER_LIBPFM)

    def close() -> None:
        lib.PAPI_stop(event_set[0], values)
        lib.PAPI_cleanup_eventset(event_set[0])
        lib.PAPI_destroy_eventset(event_set)

    check(lib.PAPI_create_eventset(event_set))
    try:
        for event in events:
            check(lib.PAPI_add_named_event(event_set[0], event.encode()))
        check(lib.PAPI_start(event_set[0]))
        check(lib.PAPI_read(event_set[0], values))
    except Unavailable:
        close()
        raise
    reader = int(ffi.cast("uintptr_t", ffi.addressof(lib, "PAPI_read")))
    return ActiveCounters(tuple(events), reader, event_set[0], close)


@cache
def _library() -> tuple[Any, Any]:
    """Load and initialise PAPI, and return its CFFI objects `ffi` and `lib`."""
    try:
        # Loading the user's libpfm first overrides the old one that python-papi bundles.
        if libpfm := os.environ.get("SOLVEMETER_LIBPFM"):
            ctypes.CDLL(libpfm, ctypes.RTLD_GLOBAL)
        # Use pypapi's CFFI layer: its Python layer hides error codes and function addresses.
        from pypapi import papi_low
        from pypapi._papi import ffi, lib

        papi_low.library_init()
    except Exception as error:
        raise Unavailable(f"PAPI cannot be loaded: {error}", "install python-papi") from None
    component = lib.PAPI_get_component_info(0)
    if component and component.disabled:
        reason = ffi.string(component.disabled_reason).decode(errors="replace")
        raise Unavailable(f"PAPI is disabled: {reason}", _NEWER_LIBPFM)
    return ffi, lib
