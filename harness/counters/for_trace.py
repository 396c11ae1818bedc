"""Choosing the counters of a host's traced ranks, in a short-lived process on that host.

interception/native/traced_counters.c starts this process, and reads the choice that it writes.
"""

import json
import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from solvemeter.errors import Unavailable
from solvemeter.harness.counters import papi, perf
from solvemeter.harness.counters.base import Definition
from solvemeter.harness.counters.cpus import ANY_CPU
from solvemeter.harness.counters.selection import SOURCES, plan_counters
from solvemeter.harness.records.configuration import PAPI_VARIABLES
from solvemeter.harness.records.result import EventRow

_TIME_LIMIT_SECONDS = 20
_NOT_CHOSEN = "the rank could not run solvemeter's Python, which finds the events of its CPU"


def request_for(events: Sequence[str], source: str) -> str:
    """Return the text that asks each host to choose its counters."""
    variables = {name: os.environ[name] for name in PAPI_VARIABLES if name in os.environ}
    variables |= papi.hint_for_other_hosts()
    path = [os.path.abspath(folder) for folder in sys.path]  # noqa: PTH100
    return json.dumps({"path": path, "variables": variables, "events": events, "source": source})


def answer(request: dict[str, Any]) -> None:
    """Choose the counters of this node's CPU, and write the choice to descriptor 0."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_TIME_LIMIT_SECONDS)
    for name, value in request["variables"].items():
        os.environ.setdefault(name, value)  # Some launchers do not pass the environment on.
    plan = plan_counters(request["events"], request["source"])
    counted = plan.sets[0] if plan.sets else []
    rows = plan.rows(counted, "the CPU has too few counters for it and the other events")
    define = SOURCES[plan.source].define if counted else perf.define
    os.write(0, _choice(counted, define, rows, plan.source, plan.problems).encode())


def fallback_choice(events: Sequence[str], source: str) -> str:
    """Return the choice for a rank that makes none: the events that are the same on every CPU.

    If the perf source is not wanted, the choice has no events.
    """
    reason = "counters are turned off" if source == "clocks" else _NOT_CHOSEN
    rows = []
    for event in dict.fromkeys(events):
        rows.append(EventRow(event, "clocks", False, reason))
        with suppress(Unavailable):
            if source in ("auto", "perf"):
                text = perf.define(event, ANY_CPU).text
                rows[-1] = EventRow(event, "perf", True, "", text, scope=perf.scope())
    counted = [row.event for row in rows if row.counted]
    problems = [_NOT_CHOSEN] if events and source != "clocks" else []
    used = "perf" if counted else "clocks"
    return _choice(counted, lambda event: perf.define(event, ANY_CPU), rows, used, problems)


def parse_choice(choice: bytes) -> tuple[list[str], list[EventRow], str]:
    """Return a choice's counted events, its rows for the table `events`, and its source."""
    fields = b",".join(choice.split(b"\t")[1:3])
    kinds = tuple[list[str], list[EventRow], str, list[str]]
    return msgspec.json.decode(b"[%s]" % fields, type=kinds)[:3]


def _choice(
    counted: list[str],
    define: Callable[[str], Definition],
    rows: list[EventRow],
    source: str,
    problems: list[str],
) -> str:
    """Return the terms to count, and the fields of the events `Counting` and `Counted`."""
    outcome = json.dumps([msgspec.to_builtins(rows), source, problems])[1:-1]
    return f"{perf.terms_text(map(define, counted))}\t{json.dumps(counted)}\t{outcome}\t"
