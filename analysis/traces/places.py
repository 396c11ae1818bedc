"""The places in a program's code that a run's tables refer to by their column `site`."""

import re
from pathlib import Path, PurePosixPath

from msgspec import Struct

from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.records.samples import SYSTEM_HEADER
from solvemeter.harness.storage.run_file import read_run

_RUNTIME = re.compile(
    r"^(lib(c|m|mvec|stdc\+\+|c\+\+|gcc_s|gfortran)[-.]|ld-|(lib)?python)|\.cpython-"
)


class Place(Struct, frozen=True):
    """A place in a program's code. What is unknown of it is None.

    Where a program has no symbols, `function` names the library and the offset in it, as in
    `libapp.so+0x11c9`.
    """

    function: str | None = None
    file: str | None = None
    line: int | None = None
    library: str | None = None
    offset: int | None = None

    @property
    def is_of_system(self) -> bool:
        """Whether the place is in the kernel or in a language's runtime, and so not the user's."""
        is_in_runtime = _RUNTIME.search(PurePosixPath(self.library or "").name)
        is_in_header = SYSTEM_HEADER.search(self.file or "")
        return bool(is_in_runtime or is_in_header or (self.function or "(").startswith("("))

    def __str__(self) -> str:
        """Name the place for a reader, as in "exchange (halo.c:42)"."""
        source = PurePosixPath(self.file).name if self.file else ""
        source += f":{self.line}" if source and self.line else ""
        if self.function and source:
            return f"{self.function} ({source})"
        return self.function or source or "an unknown place"


def read_places(path: Path) -> list[Place]:
    """Return the place for each row of a run's table of sites. It is empty if the run has none."""
    return list(map(_place_of, read_run(path, ["sites"]).rows(SiteRow)))


def _place_of(site: SiteRow) -> Place:
    offset = None if site.offset is None else int(site.offset)
    library = PurePosixPath(site.library).name
    address = f"{library}+{offset:#x}" if library and offset is not None else library
    line = int(site.line) if site.line else None
    function = site.function or address or None
    return Place(function, site.file or None, line, site.library or None, offset)
