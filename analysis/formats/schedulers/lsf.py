"""Importer for the job reports that LSF sends by mail or writes to a job's output file.

A file may contain several reports.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from solvemeter.analysis.formats.schedulers import records
from solvemeter.analysis.formats.text.quantities import number, scaled, text_or_none
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, SUBMIT, Row
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

_SUBJECT = re.compile(r"\s*Subject: Job ([\d\[\]]+)", re.IGNORECASE)
_OUTPUT = re.compile(r"\s*The output \(if any\)", re.IGNORECASE)
_TIME = r"(\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4})"
_JOULES_PER_UNIT = {
    "j": 1.0,
    "joule": 1.0,
    "joules": 1.0,
    "kj": 1e3,
    "wh": 3600.0,
    "kwh": JOULES_PER_KWH,
}
#: LSF's termination reasons (TERM_...) for each status. Any other reason means `failed`.
_TERMINATIONS = {
    "cancelled": "owner admin force_owner force_admin bucket_kill orphan_system chkpnt",
    "timeout": "runlimit deadline window",
    "requeued": "requeue_owner requeue_admin mc_recall rc_reclaim",
}
_STATUS_OF_OUTCOME = {
    **{
        f"term_{reason}": status
        for status, reasons in _TERMINATIONS.items()
        for reason in reasons.split()
    },
    **dict.fromkeys(("successfully completed", "done"), "completed"),
    **dict.fromkeys(("started", "dispatched"), "running"),
}
# Linux's signal descriptions and numbers. The `signal` module is not used, because the report comes
# from another machine, and this one may number its signals differently.
_SIGNALS = {
    **{"hangup": 1, "interrupt": 2, "quit": 3, "illegal instruction": 4, "aborted": 6},
    **{"bus error": 7, "floating point exception": 8, "killed": 9, "user defined signal 1": 10},
    **{"segmentation fault": 11, "user defined signal 2": 12, "broken pipe": 13},
    **{"alarm clock": 14, "terminated": 15, "cpu time limit exceeded": 24},
}


def read(paths: Sequence[Path], context: ImportContext) -> Dataset:
    """Read files of LSF job reports into a dataset with one row per run of a job."""
    frames = []
    for path in paths:
        skipped_before = context.skipped_lines
        rows = list(parse(path, context))
        if not rows and context.skipped_lines == skipped_before:
            raise InputError(f"{path} is not an LSF job report: it has no line 'Subject: Job ...'")
        frames += records.to_frames(rows, path, context)
    jobs = records.build_job_table(concat_nonempty(frames, paths, "reports"), context)
    return records.scheduler_dataset("lsf", jobs, context)


def parse(path: Path, context: ImportContext) -> Iterator[Row]:
    """Yield a job-table row for each LSF job report in a file, with times still as text.

    A malformed report raises `InputError`, or is skipped if `context.skip_malformed` is set.
    """
    for line_number, report in _reports(path):
        try:
            yield {"line": line_number} | _job_row(report)
        except ValueError as error:
            context.reject_line(path, line_number, f"in the report that starts here, {error}")


def _reports(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the first line number and the text of each LSF job report in a file.

    The job's own script and output are left out, since they could look like lines of the report.
    """
    start, kept, is_script = 0, list[str](), False
    for line_number, mailed in numbered_lines(path):
        line = mailed.replace("\N{NO-BREAK SPACE}", " ")
        if _SUBJECT.match(line) or _OUTPUT.match(line):
            yield from [(start, "\n".join(kept))] if kept else []
            start, kept, is_script = line_number, [line] if _SUBJECT.match(line) else [], False
        elif line.strip() == "-" * 60:
            is_script = not is_script
        elif kept and not is_script and line.strip():
            kept.append(line)
    yield from [(start, "\n".join(kept))] if kept else []


def _job_row(report: str) -> Row:
    """Convert the text of one LSF job report to a row of the job table.

    Raises `ValueError` if the report does not give the job's outcome, or has an unreadable value.
    """

    def find(pattern: str) -> str | None:
        match = re.search(pattern, report, re.IGNORECASE | re.MULTILINE)
        return text_or_none(match[1]) if match else None

    def usage(label: str) -> str | None:
        return find(rf"^\s*{label}\s*:[ \t]*(.*?)(?: sec\.?)?[ \t]*$")

    # Some sites omit the outcome from the body, and then only the subject line has it.
    outcome = find(r"^\s*(term_\w+|successfully completed|exited)")
    outcome = outcome or find(r"Subject: Job .*> +(Done|Exited|Started|Dispatched)\s*$")
    if not outcome:
        raise ValueError("nothing says how the job ended; the report may be truncated")
    status = _STATUS_OF_OUTCOME.get(outcome.lower(), "failed")
    exit_code = number(find(r"with exit code (\d+)"))
    if signal := find(r"^\s*Exited (?:with signal termination:|by signal) *([\w ]+)"):
        signal_number = int(signal) if signal.isdecimal() else _SIGNALS.get(signal.lower())
        exit_code = signal_number and 128 + signal_number
    allocations = re.findall(r"(?im)(?:host\(s\)|^) *<(?:(\d+)\*)?([\w.-]+)>", report)
    hosts = dict.fromkeys(host for _, host in allocations)
    return {
        "job_id": find(_SUBJECT.pattern),
        "name": find(r"Subject: Job \S+ <(.*?)> (?:in cluster|Done|Exited|Started|Dispatched)"),
        "cluster": find("in cluster <([^>]*)>"),
        "user": find("by user <([^>]*)>"),
        "queue": find("in queue <([^>]*)>"),
        "status": status,
        "exit_code": 0 if status == "completed" else exit_code,
        SUBMIT: find(f"was submitted .* at {_TIME}"),
        START: find(f"Started at {_TIME}"),
        END: find(f"(?:Terminated at|Results reported (?:at|on)) {_TIME}"),
        "nodes": len(hosts) or None,
        "hosts": ",".join(hosts) or None,
        "processors": sum(int(slots or 1) for slots, _ in allocations) or None,
        "runtime_seconds": number(usage("Run time")),
        "turnaround_seconds": number(usage("Turnaround time")),
        "cpu_seconds": number(usage("CPU time")),
        "peak_memory_bytes": scaled(usage("Max Memory")),
        "mean_memory_bytes": scaled(usage("Average Memory")),
        "requested_memory_bytes": scaled(usage("Total Requested Memory")),
        "energy_joules": _joules(usage(r"[\w ]*energy[\w ]*")),
    }


def _joules(text: str | None) -> float | None:
    """Parse an energy with its unit, such as "1.5 kWh", into joules.

    None gives None, and so does a placeholder before a unit, as in "- kWh". Raises `ValueError` if
    the number or the unit cannot be read.
    """
    if text is None:
        return None
    amount, unit, *_ = *text.lower().split(), ""
    if unit not in _JOULES_PER_UNIT:
        raise ValueError(f"the energy {text!r} has no unit such as Joule or kWh")
    value = number(amount)
    return None if value is None else value * _JOULES_PER_UNIT[unit]
