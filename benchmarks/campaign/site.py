"""The table [site] of a campaign's file. docs/campaigns.md describes its keys."""

from typing import Annotated

from msgspec import Meta, Struct, field

from solvemeter.harness.machine import usable_cores
from solvemeter.harness.records.configuration import Line
from solvemeter.harness.records.settings import between

_Lines = Annotated[tuple[Line, ...], Meta(description="one line of text, or a list of such")]
_Few = Annotated[int, between(1, 10_000)]


class Site(Struct, frozen=True):
    scheduler: str = "local"
    launcher: str | None = None
    launcher_options: _Lines = ()
    cores_per_node: _Few = field(default_factory=usable_cores)
    oversubscribe: Annotated[bool, Meta(description="true or false")] = False
    queue: Line | None = None
    account: Line | None = None
    wall_time: int = 3600  # Seconds.
    directives: _Lines = ()
    setup: _Lines = ()
    window: _Few = 20
    submit_retries: Annotated[int, between(0, 10**6)] = 5

    @property
    def is_local(self) -> bool:
        return self.scheduler == "local"
