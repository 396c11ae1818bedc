"""How the ranks tell of their progress and their end."""

import json
import os
from contextlib import suppress
from typing import Any

from msgspec import to_builtins

from solvemeter.benchmarks.run.launch_settings import Briefing
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.output import Kept

_PREFIX = "@solvemeter "


class Reporter:
    """Called on one rank. This one says nothing."""

    #: What `solvemeter rank` calls it.
    name = "nothing"

    def progress(self, phase: str, fraction: float) -> None:
        """`fraction` of the operations are done."""

    def note(self, text: str) -> None:
        """Something that should not wait for the end."""

    def finish(self, kept: Kept) -> None:
        """The run has ended, whatever its status."""

    def refuse(self, message: str) -> None:
        """The input is bad, and nothing was run."""


class EventReporter(Reporter):
    """Lines on standard output, for the process that started mpiexec."""

    name = "events"

    def progress(self, phase: str, fraction: float) -> None:
        tell_supervisor("progress", phase, fraction)

    def refuse(self, message: str) -> None:
        tell_supervisor("refuse", message)


def rank_command(reporter: Reporter, config: RunConfig, briefing: Briefing) -> list[str]:
    """Starts one process of a run."""
    return [*SOLVEMETER, "rank", reporter.name, json.dumps(to_builtins([config, briefing]))]


def parse_event(line: str) -> list[Any] | None:
    try:
        return list(json.loads(line.partition(_PREFIX)[2]))
    except ValueError:
        return None


def tell_supervisor(*event: object) -> None:
    """Print an event for the process that started the launcher; following.py reads it."""
    with suppress(BrokenPipeError):
        os.write(1, f"\n{_PREFIX}{json.dumps(event)}\n".encode())
