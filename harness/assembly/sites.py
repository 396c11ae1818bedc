"""Writing the table of sites: the places in a program's code that other tables refer to."""

import numpy as np
from numpy.typing import NDArray

from solvemeter.harness.assembly.logs import ProcessLogs
from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.storage.run_file import RunWriter


class Sites:
    """The distinct sites of all of a run's processes. Row 0 stands for an unknown site."""

    def __init__(self) -> None:
        self._rows = {SiteRow(): 0}

    def rows_of(self, logs: ProcessLogs) -> NDArray[np.int32]:
        """Return the row of the table for each of a process's own site numbers.

        The last entry is 0, so `take(numbers, mode="clip")` works for undefined numbers too.
        """
        defined = logs.definitions("site")
        rows = np.zeros(max((number for number, *_ in defined), default=0) + 2, np.int32)
        for number, library, offset in defined:
            site = SiteRow(library=library, offset=offset)
            rows[number] = self._rows.setdefault(site, len(self._rows))
        return rows

    def write(self, writer: RunWriter) -> None:
        if len(self._rows) > 1:
            writer.add_rows(list(self._rows))
