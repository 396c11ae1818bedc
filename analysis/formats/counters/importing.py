"""The `import counters` command, which turns counter files into a run file with a burst per row."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.counter_checks import CheckedCounters
from solvemeter.analysis.formats.counters import likwid, perf_stat, table
from solvemeter.analysis.formats.counters.rows import METADATA_COLUMNS, application_from_filename
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import ImportedCountersConfig
from solvemeter.harness.records.result import ParallelResult, Provenance
from solvemeter.harness.storage.run_file import create_run_file
from solvemeter.text import numbered_lines

#: Each format, with the test that recognises one of its lines. The table is tried last, because a
#: line of perf's output may name a PAPI preset, as a table's header does.
_FORMATS = {
    "likwid": likwid.recognises,
    "perf-stat": perf_stat.recognises,
    "table": table.recognises,
}
#: The measured program's own output may precede the counts.
_MAX_OPENING_LINES = 100_000


def import_counter_files(
    paths: Sequence[Path], output: Path, context: ImportContext, application: str | None = None
) -> None:
    """Import plain counter tables, `perf stat -x` output or LIKWID CSV into one run file.

    Each row becomes a burst. `application` names the program for files that do not name it.
    """
    formats = {path: _detect_format(path) for path in paths}
    source = "+".join(dict.fromkeys(formats.values()))
    provenance = Provenance(cpu=_common_cpu([path for path in paths if formats[path] == "likwid"]))
    counters, applications, estimated_rows = CheckedCounters(), set[str](), 0
    with create_run_file(output) as writer:
        bursts = writer.tables["bursts"]
        for path in paths:
            for rows in _read_file(path, formats[path], context, application):
                metadata = rows.select(name for name in METADATA_COLUMNS if name in rows.columns)
                metadata = metadata.with_columns(pl.col(pl.String).fill_null(""))
                events = {column.name: column.to_numpy() for column in rows.drop(metadata.columns)}
                counts = counters.columns(events, len(rows))
                bursts.append({column.name: column.to_numpy() for column in metadata} | counts)
                writer.sink.raise_if_failed()
                applications.update(rows["application"].unique())
                if "counted_share" in rows.columns:
                    estimated_rows += len(rows.filter(pl.col("counted_share") < 1))
        if not bursts.rows:
            raise InputError(f"{paths[0]} has no rows under its header")
        writer.add_rows(counters.events(source))
        context.note_count(
            estimated_rows,
            "rows whose counts are estimates, since perf multiplexed their counters and scaled "
            "them up (the column counted_share is below 1)",
        )
        counters.add_notes(context)
        writer.add_account(context.finish(bursts.rows))
        result = ParallelResult(
            status="completed",
            bursts=bursts.rows,
            counter_source=source + " (estimated)" * bool(estimated_rows),
            notes=tuple(context.notes),
        )
        config = ImportedCountersConfig(tuple(path.name for path in paths), len(applications))
        writer.add_records(config, provenance, result)


def _detect_format(path: Path) -> str:
    """Return "likwid", "perf-stat" or "table", from the file's first recognisable line.

    Raises `InputError` if no line is recognised.
    """
    lines_tried = 0
    for _, line in numbered_lines(path):
        for name, recognises in _FORMATS.items():
            if recognises(line):
                return name
        lines_tried += line.strip()[:1] not in ("", "#", "%", ";")  # Comments have their own limit.
        if lines_tried > _MAX_OPENING_LINES:
            break
    raise InputError(
        f"{path} has no header line with the column {INSTRUCTIONS.lower()}, and is not the output "
        "of perf stat -x (without --metric-only) or likwid-perfctr -O (without -t)"
    )


def _common_cpu(likwid_files: Sequence[Path]) -> str | None:
    """Return the CPU model that LIKWID files name, or None. Raises `InputError` if they differ."""
    cpus = sorted(set(filter(None, map(likwid.cpu_of, likwid_files))))
    if len(cpus) > 1:
        raise InputError(f"the files are from {' and '.join(cpus)}; import each model separately")
    return cpus[0] if cpus else None


def _read_file(
    path: Path, file_format: str, context: ImportContext, application: str | None
) -> Iterator[pl.DataFrame]:
    """Yield a counter file's rows in frames, and add a note if it lacks seconds or an IPC.

    Raises `InputError` if none of the events in a file from perf or LIKWID was counted.
    """
    if file_format == "table":
        frames = table.read(path, context, application)
    else:
        read = likwid.read if file_format == "likwid" else perf_stat.read
        frames = read(path, context, application or application_from_filename(path))
    known = set[str]()
    for rows in frames:
        known.update(column.name for column in rows if column.count())
        yield rows
    if file_format != "table" and known <= METADATA_COLUMNS.keys():
        raise InputError(f"{path} has no counts: none of its events was counted")
    if "seconds" not in known:
        context.note_names("files without seconds, whose rows are weighted by cycles", [path.name])
    if not {INSTRUCTIONS, CYCLES} <= known:
        note = "files without an IPC, which needs instructions and cycles counted in the same mode"
        context.note_names(note, [path.name])
