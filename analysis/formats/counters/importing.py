"""`import counters`: files of hardware counters become a run's file, with a burst for each row."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.counted import CheckedCounters
from solvemeter.analysis.formats.counters import likwid, perf_stat, table
from solvemeter.analysis.formats.counters.rows import FACTS, application_in_name
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import CountersConfig
from solvemeter.harness.records.result import ParallelResult, Provenance
from solvemeter.harness.storage.run_file import create_run_file
from solvemeter.text import numbered_lines

#: Each format, with the test for its first line. A line of perf's may name a preset, like a header.
_FORMATS = {
    "likwid": likwid.recognises,
    "perf-stat": perf_stat.recognises,
    "table": table.recognises,
}
#: The measured program's own output may precede the counts.
_MOST_OPENING_LINES = 100_000


def import_tables(
    paths: Sequence[Path], output: Path, reading: Reading, application: str | None = None
) -> None:
    """Write the rows of the files to `output`. `application` is for files that name none."""
    formats = {path: _format_of(path) for path in paths}
    source = "+".join(dict.fromkeys(formats.values()))
    provenance = Provenance(cpu=_cpu_of([path for path in paths if formats[path] == "likwid"]))
    counters, applications, estimated_rows = CheckedCounters(), set[str](), 0
    with create_run_file(output) as writer:
        bursts = writer.tables["bursts"]
        for path in paths:
            for rows in _read(path, formats[path], reading, application):
                facts = rows.select(name for name in FACTS if name in rows.columns)
                facts = facts.with_columns(pl.col(pl.String).fill_null(""))
                events = {column.name: column.to_numpy() for column in rows.drop(facts.columns)}
                counts = counters.columns(events, len(rows))
                bursts.append({column.name: column.to_numpy() for column in facts} | counts)
                writer.sink.require_sound()
                applications.update(rows["application"].unique())
                if "counted_share" in rows.columns:
                    estimated_rows += len(rows.filter(pl.col("counted_share") < 1))
        if not bursts.rows:
            raise InputError(f"{paths[0]} has no rows under its header")
        writer.add_rows(counters.events(source))
        reading.count(
            estimated_rows,
            "rows whose counts are estimates, since perf multiplexed their counters and scaled "
            "them up (the column counted_share is below 1)",
        )
        counters.add_notes(reading)
        writer.add_account(reading.conclude(bursts.rows))
        result = ParallelResult(
            status="completed",
            bursts=bursts.rows,
            counter_source=source + " (estimated)" * bool(estimated_rows),
            notes=tuple(reading.notes),
        )
        config = CountersConfig(tuple(path.name for path in paths), len(applications))
        writer.add_records(config, provenance, result)


def _format_of(path: Path) -> str:
    lines_tried = 0
    for _, line in numbered_lines(path):
        for name, recognises in _FORMATS.items():
            if recognises(line):
                return name
        lines_tried += line.strip()[:1] not in ("", "#", "%", ";")  # Comments have their own limit.
        if lines_tried > _MOST_OPENING_LINES:
            break
    raise InputError(
        f"{path} has no header line with the column {INSTRUCTIONS.lower()}, and is not the output "
        "of perf stat -x (without --metric-only) or likwid-perfctr -O (without -t)"
    )


def _cpu_of(likwid_files: Sequence[Path]) -> str | None:
    cpus = sorted(set(filter(None, map(likwid.cpu_of, likwid_files))))
    if len(cpus) > 1:
        raise InputError(f"the files are from {' and '.join(cpus)}; import each CPU's apart")
    return cpus[0] if cpus else None


def _read(
    path: Path, file_format: str, reading: Reading, application: str | None
) -> Iterator[pl.DataFrame]:
    """Yield one file's rows, and note what all of them lack."""
    if file_format == "table":
        frames = table.read(path, reading, application)
    else:
        read = likwid.read if file_format == "likwid" else perf_stat.read
        frames = read(path, reading, application or application_in_name(path))
    known = set[str]()
    for rows in frames:
        known.update(column.name for column in rows if column.count())
        yield rows
    if file_format != "table" and known <= FACTS.keys():
        raise InputError(f"{path} has no counts: none of its events was counted")
    if "seconds" not in known:
        reading.doubt("files without seconds, whose rows weigh by cycles", [path.name])
    if not {INSTRUCTIONS, CYCLES} <= known:
        lacking = "files without an IPC, which needs instructions and cycles counted in one mode"
        reading.doubt(lacking, [path.name])
