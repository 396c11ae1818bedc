"""How a run reports its progress and its end, to the user or to its supervisor."""

import json
import os
from contextlib import suppress
from typing import Any

from msgspec import to_builtins

from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.harness.launch.processes import SOLVEMETER
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.output import SavedResult

_PREFIX = "@solvemeter "


class Reporter:
    """A receiver of a run's progress, notes and end. This base class ignores them all.

    Only one process of a run calls its methods.
    """

    #: The name that selects this kind of reporter on the command line of `solvemeter rank`.
    name = "nothing"

    def progress(self, phase: str, fraction: float) -> None:
        """Report the current phase, and the fraction of the solve's operations that is done."""

    def note(self, text: str) -> None:
        """Report a message that the user should see immediately, before the run ends."""

    def finish(self, saved: SavedResult) -> None:
        """Report that the run has ended, with any status, and where its result was saved."""

    def refuse(self, message: str) -> None:
        """Report that the input is invalid, and that nothing was run."""


class EventReporter(Reporter):
    """A reporter that prints events on standard output, for the supervisor to read."""

    name = "events"

    def progress(self, phase: str, fraction: float) -> None:
        tell_supervisor("progress", phase, fraction)

    def refuse(self, message: str) -> None:
        tell_supervisor("refuse", message)


def rank_command(reporter: Reporter, config: RunConfig, settings: LaunchSettings) -> list[str]:
    """Return the command line that starts one MPI process of a run, without the launcher."""
    return [*SOLVEMETER, "rank", reporter.name, json.dumps(to_builtins([config, settings]))]


def parse_event(line: str) -> list[Any] | None:
    """Return the event that `tell_supervisor` printed on a line, or None if there is none."""
    try:
        return list(json.loads(line.partition(_PREFIX)[2]))
    except ValueError:
        return None


def tell_supervisor(*event: object) -> None:
    """Print an event as a line of JSON, which the supervisor reads from the launcher's output."""
    with suppress(BrokenPipeError):
        os.write(1, f"\n{_PREFIX}{json.dumps(event)}\n".encode())
