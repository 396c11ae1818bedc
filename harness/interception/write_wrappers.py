"""The build step that generates the C wrappers of MPI's functions from the table in calls.py.

Usage: `write_wrappers.py wrappers.c codes.h`. Every argument of an MPI function is an integer or a
pointer, so the wrappers need no mpi.h.
"""

import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_INTEGERS = ("length", "level", "partitions", "peer", "recvtag", "root", "source", "tag")
_RESULTS = ("done", "flag", "index", "indices")
_HEADERS = ("journal", "polls", "redirect", "requests")


def symbols(call: Any) -> Iterator[str]:
    """Yield each symbol name under which an MPI library may export a function.

    MPI 4 added variants with large counts, whose names end in `_c`, and mpi4py always uses them.
    """
    yield call.name
    if "count" in call.parameters or re.search("Win_create$|Win_allocate|detach", call.name):
        yield f"{call.name}_c"
    if call.parameters.endswith("comm info request"):  # Persistent collectives before MPI 4.
        yield call.name.replace("MPI_", "MPIX_")


def declared(parameter: str, has_large_counts: bool) -> str:
    """Return the C declaration of a wrapper's parameter, whose type follows from its name."""
    count_type = "int64_t" if has_large_counts else "int"
    if parameter.endswith("count"):
        return f"{count_type} {parameter}"
    if parameter.endswith("counts"):
        return f"const {count_type} *{parameter}"
    if parameter in _RESULTS:
        return f"const int *{parameter}"
    return f"{'int' if parameter in _INTEGERS else 'Word'} {parameter}"


def statements(call: Any, original: str) -> Iterator[str]:
    """Yield the C statements of a wrapper's body that follow its entry into the call.

    `original` is the C expression that calls the real MPI function.
    """
    names, code = call.parameters.split(), f"CODE_{call.name}"
    if call.before:
        yield f"{call.before};"
    if call.completes:
        status = "statuses" if "statuses" in names else "status"
        requests = "length, requests" if "requests" in names else "1, request"
        yield f"{status} = watch_requests(thread, {requests}, {status});"
    elif "status" in call.moved_bytes:
        yield "Status own = {0};"
        yield "if (status == mpi.status_ignore) status = (Word)&own;"
    yield f"int error = {original};"
    if call.found:
        yield f"if (is_batched && LIKELY(!error) && LIKELY(!{call.found}))"
        yield f"    return leave_batch(thread, {code}), 0;"
        yield "if (is_batched) thread->caller = CALLER;"
    if call.found:
        # A poll's transfers are logged after it, since only then is its row known.
        yield f"leave_poll(thread, {code}, error || {call.found});"
    if call.completes:
        yield "if (error) forget_freed(thread);"
        yield f"else if ({call.found or 'true'}) complete(thread, {call.completes});"
    if not call.found:
        yield f"leave_call(thread, error ? UNKNOWN : {call.moved_bytes});"
    elif call.moved_bytes != "0":
        yield f"if (!error && {call.found}) {call.moved_bytes};"
    yield "return error;"


def wrapper(call: Any, symbol: str) -> str:
    """Return the C source of the wrapper for one symbol of an MPI function.

    A poll, such as MPI_Test or MPI_Iprobe, gets two functions. One reads the clock. The other is a
    fast path that does not, for a batch of consecutive unsuccessful polls.
    """
    names = call.parameters.split()
    parameters = ", ".join(declared(name, symbol.endswith("_c")) for name in names) or "void"
    prototype = "int, ..." if call.name == "MPI_Pcontrol" else parameters
    arguments = ", ".join(names)
    original = f"original_{symbol}({arguments})"

    def function(name: str, further: str, *entry: str) -> str:
        body = "\n    ".join([*entry, *statements(call, original)])
        head = f"static __attribute__((noinline)) int {name}({parameters}{further})"
        return f"{head} {{\n    {body}\n}}\n"

    text = f"static int (*original_{symbol})({prototype});\n"
    entry = [f"{call.always};"] * bool(call.always)
    entry += "Thread *thread = recording_thread(OWN_FRAME);", f"if (!thread) return {original};"
    if not call.found:
        entry.append(f"enter_call(thread, CODE_{call.name}, CALLER);")
        return text + function(f"wrap_{symbol}", "", *entry)
    entry += "const bool is_batched = false;", f"enter_poll(thread, CODE_{call.name}, caller);"
    text += function(f"clocked_{symbol}", ", Caller caller", *entry)
    return text + function(
        f"wrap_{symbol}",
        "",
        "Thread *thread = this_thread;",
        f"if (!enters_batch(thread, OWN_FRAME)) return clocked_{symbol}({arguments}, CALLER);",
        "const bool is_batched = true;",
    )


def main(source: Path, header: Path) -> None:
    """Write the C source of all wrappers, and the header with the calls' numeric codes."""
    table = runpy.run_path(str(Path(__file__).with_name("calls.py")))
    calls = dict(sorted((symbol, call) for call in table["CALLS"] for symbol in symbols(call)))
    lines = [f'#include "{name}.h"' for name in _HEADERS]
    lines += [wrapper(call, symbol) for symbol, call in calls.items()]
    lines += ["Wrapped wrapped[] = {"]
    lines += [f'    {{"P{name}", wrap_{name}, (void **)&original_{name}}},' for name in calls]
    lines += ["};", f"const size_t wrapped_count = {len(calls)};", ""]
    source.write_text("\n".join(lines))

    codes = {name: code for code, name in enumerate(table["CALL_NAMES"])}
    last_poll = max(codes[call.name] for call in table["CALLS"] if call.found)
    members = [f"CODE_{name} = {code}," for name, code in codes.items() if name.isidentifier()]
    members += (f"CODE_{each} = {codes[table[each]]}," for each in ("OTHER_THREADS", "ALL_THREADS"))
    members.append(f"POLL_CODES = {last_poll + 1}")
    header.write_text("\n".join(["#pragma once", "enum {", *members, "};", ""]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
