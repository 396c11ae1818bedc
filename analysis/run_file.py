"""Reading the file of one run, with NumPy alone."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from solvemeter.harness.storage.hdf5 import (
    RUN_FORMAT,
    Table,
    open_file,
    read_attributes,
    read_table,
)

_ATTRIBUTE_GROUPS = ("configuration", "provenance", "result")
SMALL_TABLES = ("phases", "energy", "events", "faults", "repetitions")


@dataclass(frozen=True)
class RunFile:
    """`kind` is solve, program, command, monitor or trace. A table without rows has no columns."""

    kind: str
    configuration: dict[str, Any]
    provenance: dict[str, Any]
    result: dict[str, Any]
    tables: dict[str, Table]

    def rows(self, table: str) -> list[dict[str, Any]]:
        """Plain values, with None for what is missing."""
        columns = self.tables[table]
        return [
            {
                name: None if value != value else value
                for name, value in zip(columns, row, strict=True)
            }
            for row in zip(*(column.tolist() for column in columns.values()), strict=True)
        ]

    def phase_totals(self) -> list[dict[str, Any]]:
        """Each phase once, in order of appearance."""
        phases, totals = self.tables["phases"], []
        for name in dict.fromkeys(phases.get("phase", ())):
            mine = phases["phase"] == name
            joules = float(phases["energy_joules"][mine].sum())
            totals.append(
                {
                    "phase": name,
                    "seconds": float((phases["end_seconds"] - phases["start_seconds"])[mine].sum()),
                    "energy_joules": None if np.isnan(joules) else joules,
                    "energy_measured": bool(phases["measured"][mine].all()),
                    "too_short": bool(phases["too_short"][mine].all()),
                }
            )
        return totals


def read_run(
    path: Path, tables: Iterable[str] | None = SMALL_TABLES, only: Collection[str] | None = None
) -> RunFile:
    """With `tables` of None, every table is read. `only` names the attributes and columns."""
    with open_file(path, RUN_FORMAT) as file:
        names = (
            [name for name in file if name not in _ATTRIBUTE_GROUPS] if tables is None else tables
        )
        configuration, provenance, result = (
            read_attributes(file[g], only) for g in _ATTRIBUTE_GROUPS
        )
        read = {name: read_table(file[name], only) for name in names}
        return RunFile(file.attrs["kind"], configuration, provenance, result, read)
