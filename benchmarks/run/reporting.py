"""How the ranks tell of their progress and their end."""

import json
import os
from pathlib import Path
from typing import Any

_PREFIX = "@solvemeter "


class Reporter:
    """Called on one rank. This one says nothing."""

    #: What `solvemeter rank --report` calls it.
    name = "nothing"

    def progress(self, phase: str, fraction: float) -> None:
        """`fraction` of the operations are done."""

    def finish(self, output: Path) -> None:
        """The run is recorded, whatever its status."""

    def refuse(self, message: str) -> None:
        """The input is bad, and nothing was run."""


class EventReporter(Reporter):
    """Lines on standard output, for the process that started mpiexec."""

    name = "events"

    def progress(self, phase: str, fraction: float) -> None:
        _emit("progress", phase, fraction)

    def finish(self, output: Path) -> None:
        _emit("finish")

    def refuse(self, message: str) -> None:
        _emit("refuse", message)


def parse_event(line: str) -> list[Any] | None:
    try:
        return list(json.loads(line.partition(_PREFIX)[2]))
    except ValueError:
        return None


def _emit(*event: object) -> None:
    os.write(1, f"\n{_PREFIX}{json.dumps(event)}\n".encode())
