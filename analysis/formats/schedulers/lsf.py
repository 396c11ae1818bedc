"""LSF's job reports, as mailed or written to a job's output. A file may hold several."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from solvemeter.analysis.formats.schedulers import records
from solvemeter.analysis.formats.text.quantities import number, scaled, text_or_none
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, JOULES_PER_KWH, START, SUBMIT, Row
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

_SUBJECT = re.compile(r"\s*Subject: Job ([\d\[\]]+)", re.IGNORECASE)
_OUTPUT = re.compile(r"\s*The output \(if any\)", re.IGNORECASE)
_TIME = r"(\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4})"
_JOULES = {"j": 1.0, "joule": 1.0, "joules": 1.0, "kj": 1e3, "wh": 3600.0, "kwh": JOULES_PER_KWH}
#: Any other reason for a termination is a failure.
_TERMINATIONS = {
    "cancelled": "owner admin force_owner force_admin bucket_kill orphan_system chkpnt",
    "timeout": "runlimit deadline window",
    "requeued": "requeue_owner requeue_admin mc_recall rc_reclaim",
}
_ENDINGS = {
    **{f"term_{why}": status for status, whys in _TERMINATIONS.items() for why in whys.split()},
    **dict.fromkeys(("successfully completed", "done"), "completed"),
    **dict.fromkeys(("started", "dispatched"), "running"),
}
# As Linux names them. The report is not from this machine, whose numbers may differ.
_SIGNALS = {
    **{"hangup": 1, "interrupt": 2, "quit": 3, "illegal instruction": 4, "aborted": 6},
    **{"bus error": 7, "floating point exception": 8, "killed": 9, "user defined signal 1": 10},
    **{"segmentation fault": 11, "user defined signal 2": 12, "broken pipe": 13},
    **{"alarm clock": 14, "terminated": 15, "cpu time limit exceeded": 24},
}


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    frames = []
    for path in paths:
        rows = list(parse(path, reading))
        if not rows and not reading.skipped_lines:
            raise InputError(f"{path} is not an LSF job report: it has no line 'Subject: Job ...'")
        frames += records.frames_of(rows, path, reading)
    jobs = records.jobs_of(require_jobs(frames, paths, "reports"), reading)
    return records.scheduler_dataset("lsf", jobs, reading)


def parse(path: Path, reading: Reading) -> Iterator[Row]:
    for line_number, report in _reports(path):
        try:
            yield {"line": line_number} | _job_of(report)
        except ValueError as error:
            reading.reject(path, line_number, f"in the report that starts here, {error}")


def _reports(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each report without the job's own script and output, which could say anything."""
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


def _job_of(report: str) -> Row:
    def find(pattern: str) -> str | None:
        match = re.search(pattern, report, re.IGNORECASE | re.MULTILINE)
        return text_or_none(match[1]) if match else None

    def usage(label: str) -> str | None:
        return find(rf"^\s*{label}\s*:[ \t]*(.*?)(?: sec\.?)?[ \t]*$")

    # Some sites print no ending, and then only the subject has it.
    ending = find(r"^\s*(term_\w+|successfully completed|exited)")
    ending = ending or find(r"Subject: Job .*> +(Done|Exited|Started|Dispatched)\s*$")
    if not ending:
        raise ValueError("nothing says how the job ended; it may be cut short")
    status = _ENDINGS.get(ending.lower(), "failed")
    exit_code = number(find(r"with exit code (\d+)"))
    if signal := find(r"^\s*Exited (?:with signal termination:|by signal) *([\w ]+)"):
        signal_number = int(signal) if signal.isdecimal() else _SIGNALS.get(signal.lower())
        exit_code = signal_number and 128 + signal_number
    places = re.findall(r"(?im)(?:host\(s\)|^) *<(?:(\d+)\*)?([\w.-]+)>", report)
    hosts = dict.fromkeys(host for _, host in places)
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
        "processors": sum(int(slots or 1) for slots, _ in places) or None,
        "runtime_seconds": number(usage("Run time")),
        "turnaround_seconds": number(usage("Turnaround time")),
        "cpu_seconds": number(usage("CPU time")),
        "peak_memory_bytes": scaled(usage("Max Memory")),
        "mean_memory_bytes": scaled(usage("Average Memory")),
        "requested_memory_bytes": scaled(usage("Total Requested Memory")),
        "energy_joules": _joules(usage(r"[\w ]*energy[\w ]*")),
    }


def _joules(text: str | None) -> float | None:
    if text is None:
        return None
    amount, unit, *_ = *text.lower().split(), ""
    if unit not in _JOULES:
        raise ValueError(f"the energy {text!r} has no unit such as Joule or kWh")
    return (number(amount) or 0) * _JOULES[unit]
