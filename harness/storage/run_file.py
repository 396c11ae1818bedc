"""The file of one run: its one writer and its one reader. The layout is in docs/formats.md."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

import msgspec
from msgspec.structs import asdict

from solvemeter.flops import RATES, rate_correction
from solvemeter.harness.records import configuration as configs
from solvemeter.harness.records import result as results
from solvemeter.harness.records.result import EventRow, Row
from solvemeter.harness.storage import hdf5
from solvemeter.harness.storage.output import Kept, Unwritten

Configuration = configs.MeasurementOptions | configs.TraceConfig | configs.CountersConfig
AnyRow = TypeVar("AnyRow", bound=Row)

KINDS: dict[str, tuple[type[Configuration], type[results.Result]]] = {
    "solve": (configs.RunConfig, results.SolveResult),
    "program": (configs.ProgramConfig, results.ParallelResult),
    "command": (configs.CommandConfig, results.CommandResult),
    "traced": (configs.TracedConfig, results.TracedResult),
    "monitor": (configs.MeasurementOptions, results.Result),
    "trace": (configs.TraceConfig, results.ParallelResult),
    "counters": (configs.CountersConfig, results.ParallelResult),
}
TABLES = (
    *("phases", "ranks", "rank_phases", "bursts", "events", "energy", "sensors", "samples"),
    *("absent_meters", "faults", "repetitions"),
)
_RECORDS = ("configuration", "provenance", "result")


def kind_of(configuration: Configuration) -> str:
    return next(kind for kind, (config, _) in KINDS.items() if config is type(configuration))


class RunWriter:
    def __init__(self, file: hdf5.NewFile) -> None:
        self._file, self.sink = file, file.sink
        self.records: dict[str, Any] = {}
        self.tables = {name: hdf5.TableWriter(file, name) for name in TABLES}

    def add_rows(self, rows: Sequence[Row]) -> None:
        if rows:
            self.tables[rows[0].table].append_rows(list(map(asdict, rows)))

    def add_account(self, account: results.InputAccount) -> None:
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
    records: dict[str, Any] = {}
    try:
        with hdf5.create_file(path, hdf5.RUN_FORMAT) as file:
            yield (writer := RunWriter(file))
            records = writer.records
    except OSError as error:
        unwritten = Unwritten(*error.args)
        unwritten.records = msgspec.to_builtins(records, enc_hook=lambda number: number.item())
        raise unwritten from None


@dataclass(frozen=True)
class RunFile:
    """`attributes` has the records as dictionaries. A table without rows has no columns."""

    kind: str
    configuration: Configuration
    provenance: results.Provenance
    result: results.Result
    attributes: dict[str, dict[str, Any]]
    tables: dict[str, hdf5.Table]

    @classmethod
    def of(cls, kind: str, stored: dict[str, Any], tables: dict[str, hdf5.Table]) -> "RunFile":
        configuration = msgspec.convert(stored["configuration"], KINDS[kind][0])
        provenance = msgspec.convert(stored["provenance"], results.Provenance)
        result = msgspec.convert(stored["result"], KINDS[kind][1])
        return cls(kind, configuration, provenance, result, stored, tables)

    @property
    def solve(self) -> results.SolveResult:
        """The result, of a run that is known to be a solve."""
        return cast(results.SolveResult, self.result)

    def rows(self, kind: type[AnyRow]) -> list[AnyRow]:
        """NaN becomes None, and so does a column that an earlier release did not write."""
        table, names = self.tables[kind.table], kind.__struct_fields__
        count = len(next(iter(table.values()), ()))
        columns = (table[name].tolist() if name in table else [None] * count for name in names)
        return [kind(*(v if v == v else None for v in row)) for row in zip(*columns, strict=True)]

    def counted_events(self) -> list[str]:
        """Those that any rank counted. It needs the table of events."""
        return list(dict.fromkeys(row.event for row in self.rows(EventRow) if row.counted))


def read_run(path: Path, tables: Collection[str] = ()) -> RunFile:
    """The records, and those of the `TABLES` that are named."""
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        stored = {name: hdf5.read_attributes(file[name]) for name in _RECORDS}
        read = {name: hdf5.read_table(file[name]) for name in TABLES if name in tables}
        _correct_rates(stored["result"], read.get("repetitions", {}))
        return RunFile.of(file.attrs["kind"], stored, read)


def _correct_rates(result: dict[str, Any], repetitions: hdf5.Table) -> None:
    """Make the rates of a stored solve count all of its right-hand sides, if they counted one."""
    size, nrhs = result.get("size"), result.get("nrhs")
    if not size or nrhs in (None, 1):
        return
    for figures in (result, repetitions):
        gflops, seconds = figures.get("gflops"), figures.get("solve_seconds")
        if gflops is not None and seconds is not None:
            factor = rate_correction(gflops, seconds, size, nrhs)
            known = [name for name in RATES if figures.get(name) is not None]
            figures |= {name: figures[name] * factor for name in known}


def read_kept(kept: Kept, tables: Collection[str] = ()) -> RunFile:
    """A run that could not be saved has its records, and no rows."""
    if kept.records:
        return RunFile.of(kept.records["kind"], kept.records, {name: {} for name in tables})
    if not (kept.path and Path(kept.path).is_file()):  # It may be on another host's own disk.
        kept.require_in_place()
    return read_run(Path(kept.path or ""), tables)


def count_bursts(path: Path) -> int:
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        return len(next(iter(hdf5.columns_of(file["bursts"]).values()), ()))


def burst_columns(path: Path) -> list[str]:
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        return list(hdf5.columns_of(file["bursts"]))


def read_bursts_in_blocks(
    path: Path, columns: Collection[str] | None = None
) -> Iterator[hdf5.Table]:
    """Those of the columns that it has. Names stay codes; see `hdf5.enum_names`."""
    with hdf5.open_file(path, hdf5.RUN_FORMAT) as file:
        yield from hdf5.read_blocks(file["bursts"], columns)
