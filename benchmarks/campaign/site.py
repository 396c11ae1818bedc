"""The `[site]` table of a campaign file. docs/reference/campaign-file.md describes its keys."""

from typing import Annotated

from msgspec import Meta, Struct, field

from solvemeter.harness.machine import usable_cores
from solvemeter.harness.records.configuration import Line
from solvemeter.harness.records.settings import between

_Lines = Annotated[tuple[Line, ...], Meta(description="one line of text, or a list of such lines")]
_SmallCount = Annotated[int, between(1, 10_000)]


class Site(Struct, frozen=True):
    """The machine that a campaign runs on: its scheduler, launcher, nodes and queue settings."""

    scheduler: str = "local"
    launcher: str | None = None
    launcher_options: _Lines = ()
    cores_per_node: _SmallCount = field(default_factory=usable_cores)
    oversubscribe: Annotated[bool, Meta(description="true or false")] = False
    queue: Line | None = None
    account: Line | None = None
    wall_time: int = 3600  # Seconds.
    directives: _Lines = ()
    setup: _Lines = ()
    #: The largest number of the campaign's jobs that may be in the queue at the same time.
    window: _SmallCount = 20
    submit_retries: Annotated[int, between(0, 10**6)] = 5

    @property
    def is_local(self) -> bool:
        return self.scheduler == "local"
