"""Writing and reading the HDF5 file of one run. docs/reference/formats.md has the layout."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import h5py
import msgspec
from msgspec.structs import asdict

from solvemeter.flops import RATES, rate_correction
from solvemeter.harness.records import configuration as configs
from solvemeter.harness.records import result as results
from solvemeter.harness.records.result import EventRow, Row
from solvemeter.harness.storage import hdf5
from solvemeter.harness.storage.output import RunNotWritten, SavedResult

Configuration = (
    configs.MeasurementOptions | configs.ImportedTraceConfig | configs.ImportedCountersConfig
)
AnyRow = TypeVar("AnyRow", bound=Row)

#: The classes of the configuration and of the result, for each kind of run.
KINDS: dict[str, tuple[type[Configuration], type[results.Result]]] = {
    "solve": (configs.RunConfig, results.SolveResult),
    "program": (configs.ProgramConfig, results.ParallelResult),
    "command": (configs.CommandConfig, results.CommandResult),
    "traced": (configs.TracedCommandConfig, results.TracedResult),
    "monitor": (configs.MeasurementOptions, results.Result),
    "trace": (configs.ImportedTraceConfig, results.ParallelResult),
    "counters": (configs.ImportedCountersConfig, results.ParallelResult),
}
_ALWAYS_STORED = (
    *("phases", "ranks", "rank_phases", "bursts", "events", "energy", "sensors", "samples"),
    *("absent_meters", "faults", "repetitions"),
)
#: The tables that a file has only if they have rows. A file without one reads as if it were empty.
OPTIONAL_TABLES = (
    *("sites", "communicators", "messages", "collectives"),
    *("code_samples", "parallel_regions", "thread_work", "flips"),
)
TABLES = (*_ALWAYS_STORED, *OPTIONAL_TABLES)
_RECORDS = ("configuration", "provenance", "result")


def kind_of(configuration: Configuration) -> str:
    """Return the kind of run that has this type of configuration, such as "solve" or "traced"."""
    return next(kind for kind, (config, _) in KINDS.items() if config is type(configuration))


class RunWriter:
    """A writer for the tables and the records (configuration, provenance, result) of a run file."""

    def __init__(self, file: hdf5.NewFile) -> None:
        self._file, self.sink = file, file.sink
        self.records: dict[str, Any] = {}
        self.tables = {name: hdf5.TableWriter(file, name) for name in _ALWAYS_STORED}

    def append(self, table: str, columns: Mapping[str, Any]) -> None:
        """Append rows to a table, given as its columns. An optional table is created if need be.

        Nothing is appended after a write error, since the rows would pile up in memory.
        """
        if table not in self.tables and len(next(iter(columns.values()))):
            self.tables[table] = hdf5.TableWriter(self._file, table)
        if table in self.tables and not self.sink.failure:
            self.tables[table].append(columns)

    def add_rows(self, rows: Sequence[Row]) -> None:
        """Append rows, all of one class, to the table that their class names."""
        if rows:
            names = rows[0].__struct_fields__
            self.append(rows[0].table, {n: [getattr(row, n) for row in rows] for n in names})

    def add_account(self, account: results.ImportCounts) -> None:
        """Store how many input records an import read, kept, merged and dropped."""
        hdf5.write_account(self._file, account)

    def add_records(
        self, configuration: Configuration, provenance: results.Provenance, result: results.Result
    ) -> None:
        self._file.attrs["kind"] = self.records["kind"] = kind_of(configuration)
        for name, record in zip(_RECORDS, (configuration, provenance, result), strict=True):
            hdf5.write_attributes(self._file, name, asdict(record))
            self.records[name] = record


@contextmanager
def create_run_file(path: Path) -> Iterator[RunWriter]:
    """Create the HDF5 file of a run, and yield its writer.

    An I/O error is raised as `RunNotWritten`, which carries the records that were added.
    """
    records: dict[str, Any] = {}
    try:
        with hdf5.create_file(path, hdf5.RUN_FORMAT) as file:
            yield (writer := RunWriter(file))
            records = writer.records
    except OSError as error:
        unwritten = RunNotWritten(*error.args)
        unwritten.records = msgspec.to_builtins(records, enc_hook=lambda number: number.item())
        raise unwritten from None


@dataclass(frozen=True)
class RunFile:
    """The content of a run's file: its configuration, provenance, result and requested tables.

    `attributes` has the first three as plain dictionaries. A table without rows has no columns.
    """

    kind: str
    configuration: Configuration
    provenance: results.Provenance
    result: results.Result
    attributes: dict[str, dict[str, Any]]
    tables: dict[str, hdf5.Table]

    @classmethod
    def of(cls, kind: str, stored: dict[str, Any], tables: dict[str, hdf5.Table]) -> "RunFile":
        """Build a `RunFile` from its records, given as the dictionaries that are stored.

        `stored` has the keys "configuration", "provenance" and "result". `kind` is a key of
        `KINDS`.
        """
        configuration = msgspec.convert(stored["configuration"], KINDS[kind][0])
        provenance = msgspec.convert(stored["provenance"], results.Provenance)
        result = msgspec.convert(stored["result"], KINDS[kind][1])
        return cls(kind, configuration, provenance, result, stored, tables)

    @property
    def solve(self) -> results.SolveResult:
        """The result, typed as a `SolveResult`. Use this only if the run is a solve."""
        return cast(results.SolveResult, self.result)

    def rows(self, kind: type[AnyRow]) -> list[AnyRow]:
        """Return the table for the row class `kind` as a list of such rows.

        That table must have been read. NaN becomes None, and so do the values of a column that the
        file lacks.
        """
        table, names = self.tables[kind.table], kind.__struct_fields__
        count = len(next(iter(table.values()), ()))
        columns = (table[name].tolist() if name in table else [None] * count for name in names)
        return [kind(*(v if v == v else None for v in row)) for row in zip(*columns, strict=True)]

    def counted_events(self) -> list[str]:
        """Return the names of the counter events that any rank counted.

        The table `events` must have been read.
        """
        return list(dict.fromkeys(row.event for row in self.rows(EventRow) if row.counted))


def read_run(path: Path, tables: Collection[str] = ()) -> RunFile:
    """Read a run's file: its configuration, provenance and result, and the named tables.

    Stored flop rates that count only one of several right-hand sides are corrected. Raise
    `HarnessError` if the file is missing, damaged or not a run's file.
    """
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        stored = {name: hdf5.read_attributes(file[name]) for name in _RECORDS}
        read = {name: _read_table(file, name) for name in TABLES if name in tables}
        _correct_rates(stored["result"], read.get("repetitions", {}))
        return RunFile.of(file.attrs["kind"], stored, read)


def _read_table(file: h5py.File, name: str) -> hdf5.Table:
    return {} if _lacks(file, name) else hdf5.read_table(file[name])


def _lacks(file: h5py.File, table: str) -> bool:
    """Return whether a file lacks an optional table. If it lacks any other, it is damaged."""
    return table in OPTIONAL_TABLES and table not in file


def _correct_rates(result: dict[str, Any], repetitions: hdf5.Table) -> None:
    """Correct, in place, stored flop rates that count only one of several right-hand sides."""
    size, nrhs = result.get("size"), result.get("nrhs")
    if not size or nrhs in (None, 1):
        return
    for values in (result, repetitions):
        gflops, seconds = values.get("gflops"), values.get("solve_seconds")
        if gflops is not None and seconds is not None:
            factor = rate_correction(gflops, seconds, size, nrhs)
            known = [name for name in RATES if values.get(name) is not None]
            values |= {name: values[name] * factor for name in known}


def read_saved_run(saved: SavedResult, tables: Collection[str] = ()) -> RunFile:
    """Read the run that was just saved, from wherever its file ended up.

    If no file could be written, return the run's configuration, provenance and result with empty
    tables. If those are lacking too, or the file was saved elsewhere and this host cannot see it,
    raise `StorageError` with the problems of the save.
    """
    if saved.records:
        return RunFile.of(saved.records["kind"], saved.records, {name: {} for name in tables})
    if not (saved.path and Path(saved.path).is_file()):  # It may be on another host's own disk.
        saved.require_in_place()
    return read_run(Path(saved.path or ""), tables)


def count_rows(path: Path, table: str) -> int:
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        columns = {} if _lacks(file, table) else hdf5.columns_of(file[table])
        return len(next(iter(columns.values()), ()))


def count_bursts(path: Path) -> int:
    return count_rows(path, "bursts")


def burst_columns(path: Path) -> list[str]:
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        return list(hdf5.columns_of(file["bursts"]))


def read_bursts_in_blocks(
    path: Path, columns: Collection[str] | None = None
) -> Iterator[hdf5.Table]:
    """Yield a run's table of bursts in blocks of rows, with all columns or only those named.

    A named column that the file lacks is left out. Phases, parts and calls stay integer codes,
    whose names `hdf5.enum_names` gives.
    """
    return read_in_blocks(path, "bursts", columns)


def read_in_blocks(
    path: Path, table: str, columns: Collection[str] | None = None
) -> Iterator[hdf5.Table]:
    """Yield any table of a run in blocks of rows, as `read_bursts_in_blocks` does the bursts."""
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        yield from () if _lacks(file, table) else hdf5.read_blocks(file[table], columns)
