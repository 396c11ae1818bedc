"""Export of any job table in the Standard Workload Format (SWF), version 2.2.

The table is read a few columns at a time, so that tens of millions of jobs fit in memory.
"""

from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from solvemeter.analysis.formats.swf.importing import FIELDS
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.jobs.dataset import job_columns, read_jobs
from solvemeter.analysis.jobs.schema import END, START, SUBMIT
from solvemeter.analysis.loading import load
from solvemeter.errors import InputError
from solvemeter.harness.records.result import NOT_ENDED, DatasetInfo
from solvemeter.harness.storage.hdf5 import is_dataset, read_about

#: The note that follows `MaxProcs` or `MaxNodes` if the size was inferred from the jobs.
#: `stated_processors` looks for this exact text in headers.
_LOWER_BOUND = "is a lower bound, from what the jobs used"

_SLICE_ROWS = 250_000
_CSV_OPTIONS: Any = {"include_header": False, "null_value": "-1", "float_scientific": False}
_STATUSES = {"passed": 1, "completed": 1, "cancelled": 5, "unknown": -1}
#: The job-table columns that SWF cannot hold, each with its description in a note.
_NOT_IN_SWF = {
    "peak_rss_bytes": "RSS",
    "peak_virtual_bytes": "virtual memory",
    "suspended_seconds": "suspended time",
    "energy_joules": "energy",
    "hosts": "machine names",
    "solver": "solver settings and results",
}


def write(source: Path, output: Path, machine: Mapping[str, int] | None = None) -> list[str]:
    """Write the jobs of `source` as an SWF file, and return notes on what was changed or left out.

    A dataset that was imported from SWF is written with its original header and fields. From any
    other source, only the jobs that have ended are written. `machine` gives `MaxNodes` and
    `MaxProcs` for the header, where they are known.
    """
    data, sizes = load(source, ["swf", "swf_header"]), dict(machine or {})
    if "swf" in data.tables:
        header = [line for (line,) in data.tables["swf_header"].rows()] or ["; Version: 2.2"]
        header = [line for line in header if line.strip("; ").partition(":")[0] not in sizes]
        fields, notes = data.tables["swf"], []
        # The later partial executions of a job have no submit time, so they sort with its first.
        submit = pl.col("submit").replace(-1, None).forward_fill().over("job")
        fields = fields.sort(submit, maintain_order=True)
    else:
        conversion = _Conversion(source)
        fields = conversion.fields()
        about = (
            read_about(source)[0] if is_dataset(source) else DatasetInfo("run", "UTC", 1, {}, ())
        )
        notes = [*about.notes, *conversion.notes]
        observed = {key: size for key, size in conversion.sizes(fields).items() if key not in sizes}
        notes += [f"{key} {_LOWER_BOUND}" for key in observed]
        lines = conversion.header(fields, about.source, about.time_zone, notes)
        header, sizes = [f"; {line}" for line in lines], sizes | observed
    first_note = next((i for i, line in enumerate(header) if "; Note:" in line), len(header))
    header[first_note:first_note] = [f"; {key}: {size}" for key, size in sorted(sizes.items())]

    with output.open("wb") as file:
        file.write("".join(f"{line}\n" for line in header).encode("ascii", "backslashreplace"))
        for part in fields.iter_slices(_SLICE_ROWS):
            formatted = part.select(map(_format_numbers, part.select(FIELDS)))
            formatted.write_csv(file, separator=" ", **_CSV_OPTIONS)
    return notes


def stated_processors(header: pl.Series) -> int | None:
    """Return `MaxProcs` from an SWF header's lines, or None if absent or only a lower bound."""
    sizes = header.str.extract(r"MaxProcs: *(\d+)").drop_nulls()
    is_bound = header.str.contains(f"MaxProcs {_LOWER_BOUND}", literal=True).any()
    return int(sizes[0]) if len(sizes) and not is_bound else None


class _Conversion:
    """The conversion of a file's finished jobs to SWF's fields and header, in order of submission.

    Call `fields` before `header`. `notes` collects what had to be changed or left out.
    """

    def __init__(self, source: Path) -> None:
        self._source, self._context = source, ImportContext()
        self.notes = self._context.notes
        self._names: dict[str, list[str]] = {}
        jobs = read_jobs([source], ["status", SUBMIT, START, "iteration"]).with_row_index("row")
        self._rows = len(jobs)
        jobs = jobs.filter(~pl.col("status").is_in(NOT_ENDED)).drop("status")
        if jobs.is_empty():
            raise InputError(f"{source} has no job that has ended")
        self._context.note_count(self._rows - len(jobs), "jobs that have not ended, left out")
        lacks_submit = jobs[SUBMIT].is_null() & jobs[START].is_not_null()
        replaced = "jobs with an unknown submit time, replaced by their start time"
        self._context.note_count(lacks_submit.sum(), replaced)
        jobs = jobs.select("row", "iteration", submit=pl.coalesce(SUBMIT, START))
        jobs = jobs.sort("submit", "iteration", "row")
        self._order, self._submits = jobs["row"], jobs["submit"]
        self._origin = self._submits.floor().drop_nulls().cast(pl.Int64).first()

    def fields(self) -> pl.DataFrame:
        """Return a frame with SWF's 18 fields and a row per job. Unknown values are null."""
        processors = pl.col("processors").replace(0, None)
        requested = pl.coalesce("requested_processors", "processors").replace(0, None)
        memory = pl.coalesce("mean_memory_bytes", "peak_memory_bytes")
        status = pl.col("status").replace_strict(_STATUSES, default=0, return_dtype=pl.Int8)
        fields = {
            "job": pl.int_range(1, len(self._order) + 1, dtype=pl.Int32, eager=True),
            "submit": _compact(self._submits - (self._origin or 0)),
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
            **{name: self._number_names(name) for name in FIELDS[11:16]},
            **self._dependencies(),
        }
        lost = [what for name, what in _NOT_IN_SWF.items() if name in job_columns(self._source)]
        self.notes += [f"SWF has no field for {', '.join(lost)}"] if lost else []
        return pl.DataFrame(fields)

    def sizes(self, fields: pl.DataFrame) -> dict[str, int]:
        """Return lower bounds for the machine's `MaxProcs` and `MaxNodes`, from what the jobs used.

        Scheduler logs do not state the machine's size. A bound that would be 0 is left out.
        """
        sizes = {"MaxProcs": _peak_processors(fields), "MaxNodes": 0}
        if "nodes" in job_columns(self._source):
            sizes["MaxNodes"] = int(self._ordered(pl.col("nodes")).fill_null(0).to_numpy().max())
        # Jobs may share nodes, so their node counts cannot be added up. Count distinct host names.
        hosts = read_jobs([self._source], ["hosts"])["hosts"].drop_nulls().unique()
        sizes["MaxNodes"] = max(sizes["MaxNodes"], hosts.str.split(",").explode().unique().count())
        return {key: size for key, size in sizes.items() if size}

    def header(
        self, fields: pl.DataFrame, source: str, zone: str, notes: list[str]
    ) -> Iterator[str]:
        """Yield the lines of the SWF header, without their leading semicolons.

        `source` names the kind of data, such as "sacct", and `zone` is the name of its time zone.
        The machine's `MaxProcs` and `MaxNodes` are not among the lines.
        """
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
        """Evaluate an expression on the job table, and return its values in the exported order.

        Only the columns that the expression needs are read from the file.
        """
        jobs = read_jobs([self._source], list(dict.fromkeys(expression.meta.root_names())))
        return jobs.select(expression).to_series().gather(self._order)

    def _field(self, expression: pl.Expr) -> pl.Series:
        return _compact(self._ordered(expression))

    def _number_names(self, column: str) -> pl.Series:
        """Return a column of names as numbers, counted from 1 in order of first appearance.

        The names of queues and partitions are kept for `header`. A job with no executable is
        numbered by its solver.
        """
        expression = pl.coalesce(column, "solver") if column == "executable" else pl.col(column)
        names = self._ordered(expression.cast(pl.Categorical))
        distinct = names.drop_nulls().unique(maintain_order=True)
        if column in ("queue", "partition"):
            self._names[column] = distinct.to_list()
        numbers = pl.int_range(1, len(distinct) + 1, dtype=pl.Int32, eager=True)
        return names.to_physical().replace_strict(distinct.to_physical(), numbers, default=None)

    def _dependencies(self) -> dict[str, pl.Series]:
        """Return SWF's `preceding_job` and `think_time` fields, null for a job that follows none.

        The think time runs from the end of the preceding job to the submission, and is at least 0.
        A dependency on a job that was submitted later is dropped, with a note.
        """
        position_of_row = pl.repeat(None, self._rows, dtype=pl.Int32, eager=True)
        positions = pl.int_range(len(self._order), dtype=pl.Int32, eager=True)
        position_of_row.scatter(self._order, positions)
        preceding = position_of_row.gather(self._ordered(pl.col("preceding_row")))
        is_later = (preceding >= positions).fill_null(False)
        self._context.note_count(is_later.sum(), "dependencies on a job submitted later, dropped")
        preceding = preceding.set(is_later, None)
        think = self._submits - self._ordered(pl.col(END)).gather(preceding)
        early = "jobs submitted before their predecessor ended, with think time 0"
        self._context.note_count((think < 0).sum(), early)
        return {"preceding_job": preceding + 1, "think_time": _compact(think.clip(0))}


def _peak_processors(fields: pl.DataFrame) -> int:
    """Return the most processors that the jobs of an SWF table used at the same time.

    The result is at least the size of the largest job, even if that job's times are unknown.
    """
    start = pl.col("submit").cast(pl.Float64) + pl.col("wait").fill_null(0)
    held = pl.col("processors").cast(pl.Int64)
    runs = fields.lazy().drop_nulls(["submit", "run"])
    changes = [runs.select(held, time=start), runs.select(-held, time=start + pl.col("run"))]
    by_time = pl.concat(changes).group_by("time").sum().sort("time")
    peak = by_time.select(held.cum_sum().max()).collect(engine="streaming").item()
    return max(peak or 0, fields.select(held.max()).item() or 0)


def _compact(column: pl.Series) -> pl.Series:
    """Round a column to three decimals, and store it as 32-bit integers if that loses nothing."""
    column = column.round(3) if column.dtype.is_float() else column
    integers = column.cast(pl.Int32, strict=False)
    return integers if integers.eq_missing(column).all() else column


def _format_numbers(column: pl.Series) -> pl.Series:
    """Prepare a numeric column for writing: integers without a decimal point, and no exponents."""
    if not column.dtype.is_float() or (column == column.round()).all():
        return column.cast(pl.Int64)
    lines = column.to_frame().write_csv(**_CSV_OPTIONS)
    return pl.Series([lines[:-1]]).str.split("\n")[0].str.strip_suffix(".0").alias(column.name)
