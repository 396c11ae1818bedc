"""Writing the Standard Workload Format 2.2 from any job table.

The table is read a few columns at a time, so that tens of millions of jobs fit in memory.

The size of the machine, in an SWF header.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.formats.swf.importing import FIELDS
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.jobs.dataset import job_columns, read_jobs
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.analysis.loading import load
from solvemeter.errors import InputError
from solvemeter.harness.records.result import NOT_ENDED, About
from solvemeter.harness.storage.hdf5 import is_dataset, read_about

#: What a note says after `MaxProcs` or `MaxNodes`, where that is not the machine's own.
LOWER_BOUND = "is a lower bound, from what the jobs used"


def most_processors_in_use(fields: pl.DataFrame) -> int:
    """At any one time, or by any one job."""
    start = pl.col("submit").cast(pl.Float64) + pl.col("wait").fill_null(0)
    held = pl.col("processors").cast(pl.Int64)
    runs = fields.lazy().drop_nulls(["submit", "run"])
    changes = [runs.select(held, time=start), runs.select(-held, time=start + pl.col("run"))]
    by_time = pl.concat(changes).group_by("time").sum().sort("time")
    peak = by_time.select(held.cum_sum().max()).collect(engine="streaming").item()
    return max(peak or 0, fields.select(held.max()).item() or 0)


def stated_processors(header: pl.Series) -> int | None:
    sizes = header.str.extract(r"MaxProcs: *(\d+)").drop_nulls()
    is_bound = header.str.contains(f"MaxProcs {LOWER_BOUND}", literal=True).any()
    return int(sizes[0]) if len(sizes) and not is_bound else None


_SLICE_ROWS = 250_000
_PLAIN_NUMBERS: Any = {"include_header": False, "null_value": "-1", "float_scientific": False}
_STATUSES = {"passed": 1, "completed": 1, "cancelled": 5, "unknown": -1}
_NO_FIELD = {
    "peak_rss_bytes": "RSS",
    "peak_virtual_bytes": "virtual memory",
    "suspended_seconds": "suspended time",
    "energy_joules": "energy",
    "hosts": "machine names",
    "solver": "solver settings and results",
}


def write(source: Path, output: Path, machine: Mapping[str, int] | None = None) -> list[str]:
    """Returns notes on what was changed or left out. `machine` has the sizes that are known."""
    data, sizes = load(source, ["swf", "swf_header"]), dict(machine or {})
    if "swf" in data.tables:
        header = [line for (line,) in data.tables["swf_header"].rows()] or ["; Version: 2.2"]
        header = [line for line in header if line.strip("; ").partition(":")[0] not in sizes]
        fields, notes = data.tables["swf"], []
        # The later parts of a job have no submit time, and stay behind its first.
        submit = pl.col("submit").replace(-1, None).forward_fill().over("job")
        fields = fields.sort(submit, maintain_order=True)
    else:
        conversion = _Conversion(source)
        fields = conversion.fields()
        about = read_about(source)[0] if is_dataset(source) else About("run", "UTC", 1, {}, ())
        notes = [*about.notes, *conversion.notes]
        seen = {key: size for key, size in conversion.sizes(fields).items() if key not in sizes}
        notes += [f"{key} {LOWER_BOUND}" for key in seen]
        lines = conversion.header(fields, about.source, about.time_zone, notes)
        header, sizes = [f"; {line}" for line in lines], sizes | seen
    first_note = next((i for i, line in enumerate(header) if "; Note:" in line), len(header))
    header[first_note:first_note] = [f"; {key}: {size}" for key, size in sorted(sizes.items())]

    with output.open("wb") as file:
        file.write("".join(f"{line}\n" for line in header).encode("ascii", "backslashreplace"))
        for part in fields.iter_slices(_SLICE_ROWS):
            plainest = part.select(map(_plainest, part.select(FIELDS)))
            plainest.write_csv(file, separator=" ", **_PLAIN_NUMBERS)
    return notes


def _plainest(column: pl.Series) -> pl.Series:
    """Whole numbers are written without a point, and none with an exponent."""
    if not column.dtype.is_float() or (column == column.round()).all():
        return column.cast(pl.Int64)
    lines = column.to_frame().write_csv(**_PLAIN_NUMBERS)
    return pl.Series([lines[:-1]]).str.split("\n")[0].str.strip_suffix(".0").alias(column.name)


class _Conversion:
    def __init__(self, source: Path) -> None:
        self._source, self._tally = source, Reading()
        self.notes = self._tally.notes
        self._names: dict[str, list[str]] = {}
        jobs = read_jobs([source], ["status", SUBMIT, START, "iteration"]).with_row_index("row")
        self._rows = len(jobs)
        jobs = jobs.filter(~pl.col("status").is_in(NOT_ENDED)).drop("status")
        if jobs.is_empty():
            raise InputError(f"{source} has no job that has ended")
        self._tally.count(self._rows - len(jobs), "jobs that have not ended, left out")
        lacks_submit = jobs[SUBMIT].is_null() & jobs[START].is_not_null()
        replaced = "jobs whose start stands in for an unknown submit time"
        self._tally.count(lacks_submit.sum(), replaced)
        jobs = jobs.select("row", "iteration", submit=pl.coalesce(SUBMIT, START))
        jobs = jobs.sort("submit", "iteration", "row")
        self._order, self._submits = jobs["row"], jobs["submit"]
        self._origin = self._submits.floor().drop_nulls().cast(pl.Int64).first()

    def fields(self) -> pl.DataFrame:
        processors = pl.col("processors").replace(0, None)
        requested = pl.coalesce("requested_processors", "processors").replace(0, None)
        memory = pl.coalesce("mean_memory_bytes", "peak_memory_bytes")
        status = pl.col("status").replace_strict(_STATUSES, default=0, return_dtype=pl.Int8)
        fields = {
            "job": pl.int_range(1, len(self._order) + 1, dtype=pl.Int32, eager=True),
            "submit": _narrow(self._submits - (self._origin or 0)),
            "wait": self._field(pl.col("wait_seconds").clip(0)),
            "run": self._field(pl.col("runtime_seconds").clip(0)),
            "processors": self._field(processors),
            "cpu_time": self._field(pl.col("cpu_seconds") / processors),
            "memory": self._field((memory / processors / 1024).round()),
            "requested_processors": self._field(pl.col("requested_processors")),
            "requested_time": self._field(pl.col("requested_seconds")),
            "requested_memory": self._field(
                (pl.col("requested_memory_bytes") / requested / 1024).round()
            ),
            "status": self._field(status),
            **{name: self._numbered(name) for name in FIELDS[11:16]},
            **self._dependencies(),
        }
        lost = [what for name, what in _NO_FIELD.items() if name in job_columns(self._source)]
        self.notes += [f"SWF has no field for {', '.join(lost)}"] if lost else []
        return pl.DataFrame(fields)

    def sizes(self, fields: pl.DataFrame) -> dict[str, int]:
        """No log gives the machine's size. It is at least what the jobs held at once."""
        sizes = {"MaxProcs": most_processors_in_use(fields), "MaxNodes": 0}
        if "nodes" in job_columns(self._source):
            sizes["MaxNodes"] = int(self._ordered(pl.col("nodes")).fill_null(0).to_numpy().max())
        # Jobs may share nodes, so their counts cannot be added. Their hosts' names can be counted.
        hosts = read_jobs([self._source], ["hosts"])["hosts"].drop_nulls().unique()
        sizes["MaxNodes"] = max(sizes["MaxNodes"], hosts.str.split(",").explode().unique().count())
        return {key: size for key, size in sizes.items() if size}

    def header(
        self, fields: pl.DataFrame, source: str, zone: str, notes: list[str]
    ) -> Iterator[str]:
        yield from ("Version: 2.2", f"Conversion: solvemeter, from {source}")
        yield from (f"MaxJobs: {len(fields)}", f"MaxRecords: {len(fields)}", "Preemption: No")
        if isinstance(self._origin, int):
            ends = pl.sum_horizontal(pl.col("submit", "wait", "run").cast(pl.Float64))
            yield from (f"UnixStartTime: {self._origin}", f"TimeZoneString: {zone}")
            for key, seconds in (("StartTime", 0), ("EndTime", fields.select(ends.max()).item())):
                moment = datetime.fromtimestamp(self._origin + seconds, ZoneInfo(zone))
                yield f"{key}: {moment:%a %b %d %H:%M:%S %Z %Y}"
        for key in ("Queue", "Partition"):
            names = self._names[key.lower()]
            yield from [f"Max{key}s: {len(names)}"] if names else []
            yield from (f"{key}: {n} {' '.join(name.split())}" for n, name in enumerate(names, 1))
        yield from (f"Note: {' '.join(note.split())}" for note in notes)

    def _ordered(self, expression: pl.Expr) -> pl.Series:
        jobs = read_jobs([self._source], list(dict.fromkeys(expression.meta.root_names())))
        return jobs.select(expression).to_series().gather(self._order)

    def _field(self, expression: pl.Expr) -> pl.Series:
        return _narrow(self._ordered(expression))

    def _numbered(self, column: str) -> pl.Series:
        """Names become numbers from 1, in order of appearance."""
        expression = pl.coalesce(column, "solver") if column == "executable" else pl.col(column)
        names = self._ordered(expression.cast(pl.Categorical))
        distinct = names.drop_nulls().unique(maintain_order=True)
        if column in ("queue", "partition"):
            self._names[column] = distinct.to_list()
        numbers = pl.int_range(1, len(distinct) + 1, dtype=pl.Int32, eager=True)
        return names.to_physical().replace_strict(distinct.to_physical(), numbers, default=None)

    def _dependencies(self) -> dict[str, pl.Series]:
        position_of_row = pl.repeat(None, self._rows, dtype=pl.Int32, eager=True)
        positions = pl.int_range(len(self._order), dtype=pl.Int32, eager=True)
        position_of_row.scatter(self._order, positions)
        preceding = position_of_row.gather(self._ordered(pl.col("preceding_row")))
        is_later = (preceding >= positions).fill_null(False)
        self._tally.count(is_later.sum(), "dependencies on a job submitted later, dropped")
        preceding = preceding.set(is_later, None)
        think = self._submits - self._ordered(pl.col(END)).gather(preceding)
        early = "jobs submitted before their predecessor ended, with think time 0"
        self._tally.count((think < 0).sum(), early)
        return {"preceding_job": preceding + 1, "think_time": _narrow(think.clip(0))}


def _narrow(column: pl.Series) -> pl.Series:
    column = column.round(3) if column.dtype.is_float() else column
    whole = column.cast(pl.Int32, strict=False)
    return whole if whole.eq_missing(column).all() else column
