"""Writing the table of sites: the places in a program's code that other tables refer to."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.libraries import Library
from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.storage.run_file import RunWriter


class Sites:
    """The distinct sites of all of a run's processes. Row 0 stands for an unknown site.

    One line of one function is one row, however many addresses and processes it has. Where the line
    is unknown, each address is a row.
    """

    def __init__(self) -> None:
        self.rows = [SiteRow()]
        self._rows: dict[Hashable, int] = {}
        self._libraries: dict[Hashable, Library] = {}
        self._rows_of_calls: dict[tuple[Library, int], int] = {}

    def rows_of(self, logs: ProcessLogs) -> NDArray[np.int32]:
        """Return the row of the table for each of a process's own site numbers.

        The last entry is 0, so `take(numbers, mode="clip")` works for undefined numbers too.
        """
        libraries = self.libraries_of(logs)
        calls = {
            number: (libraries[library], address)
            for number, library, address in logs.definitions("site")
            if library in libraries
        }
        new = defaultdict(list)
        for library, address in dict.fromkeys(calls.values()):
            if (library, address) not in self._rows_of_calls:
                new[library].append(address)
        for library, addresses in new.items():
            for address, site in zip(addresses, library.call_sites(addresses), strict=True):
                self._rows_of_calls[library, address] = self.row_of(site, library)

        found = {number: self._rows_of_calls[call] for number, call in calls.items()}
        for number, function, file, line in logs.definitions("python site"):
            found[number] = self.row_of(SiteRow(function, file, line if line > 0 else None))
        rows = np.zeros(max(found, default=0) + 2, np.int32)
        rows[list(found)] = list(found.values())
        return rows

    def libraries_of(self, logs: ProcessLogs) -> dict[int, Library]:
        """Return a process's libraries by its own numbers. Processes share equal libraries."""
        libraries = {}
        for number, path, build_id, *stamp in logs.definitions("library"):
            key = build_id or (path, *stamp)
            libraries[number] = self._libraries.setdefault(key, Library(path, build_id, *stamp))
        return libraries

    def row_of(self, site: SiteRow, library: Library | None = None) -> int:
        """Return the row of a site, which is added if it is new."""
        key = site.function, site.file, site.line or (library, site.offset)
        if key not in self._rows:
            self._rows[key] = len(self.rows)
            self.rows.append(site)
        return self._rows[key]

    def write(self, writer: RunWriter) -> None:
        if len(self.rows) > 1:
            writer.add_rows(self.rows)

    def notes(self) -> Iterator[str]:
        """Yield a note for each library whose names or lines could not be read."""
        return filter(None, dict.fromkeys(each.problem for each in self._libraries.values()))
