"""Slurm's `sacct`: parsable with any separator, or in fixed columns."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetError

from solvemeter.analysis.formats.schedulers import records
from solvemeter.analysis.formats.text.delimited import SEPARATORS, fields_of, likeliest_separator
from solvemeter.analysis.formats.text.quantities import number, scaled, seconds, text_or_none
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, Row
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

_STATES = {
    **dict.fromkeys(("running", "suspended", "completing", "resizing"), "running"),
    **dict.fromkeys(("timeout", "deadline"), "timeout"),
    **{state: state for state in ("completed", "cancelled", "requeued")},
    "pending": "queued",
}
_UNSET = 2.0**63  # Slurm's markers for no value lie above this.
_MOST_HOSTS = 200_000


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    frames = []
    for path in paths:
        frames += records.frames_of(parse(numbered_lines(path), path, reading), path, reading)
    jobs = require_jobs(frames, paths, "jobs, only steps or a header")
    return records.scheduler_dataset("sacct", jobs, reading)


def parse(lines: Iterable[tuple[int, str]], path: Path, reading: Reading) -> Iterator[Row]:
    """Steps overlap each other and their job, so they are never added to it."""
    header, names, steps = "", list[str](), 0
    split: Callable[[str], list[str]] = str.split
    for line_number, line in lines:
        if not names:
            split = _splitter(line)
            header, found = line, [name.lower() for name in split(line)]
            names = found if {"jobid", "jobidraw"} & set(found) else []
        elif re.fullmatch(r"[- ]*-[- ]*", line):
            split = _column_splitter(line)
            names = [name.lower() for name in split(header)]
        elif line.strip(f"{SEPARATORS} ") and line != header:
            try:
                fields = _by_name(names, split(line))
                if "." in (fields.get("jobid") or fields.get("jobidraw", "")):
                    steps += 1
                else:
                    yield {"line": line_number} | _job_of(fields)
            except ValueError as error:
                reading.reject(path, line_number, str(error))
    if not names:
        raise InputError(f"{path} has no header with JobID; run sacct -P, without --noheader")
    reading.count(steps, "job steps, not added to their jobs")


@lru_cache(10_000)
def expand_hosts(text: str) -> str:
    """
    >>> expand_hosts("n[08-10,12],gpu1")
    'gpu1,n08,n09,n10,n12'
    """
    # NodeSet spells out a range as it reads it, however long.
    if sum(int(b) - int(a) for a, b in re.findall(r"[\[,](\d+)-(\d+)", text)) <= _MOST_HOSTS:
        try:
            hosts = NodeSet(text, resolver=RESOLVER_NOGROUP)
        except NodeSetError as error:
            raise ValueError(f"cannot read the node list: {error}") from None
        if len(hosts) <= _MOST_HOSTS:
            return ",".join(hosts)
    raise ValueError(f"the node list names more than {_MOST_HOSTS:,} nodes")


def _splitter(header: str) -> Callable[[str], list[str]]:
    separator = likeliest_separator(header)
    if separator not in header:
        return str.split
    if separator == "|" and '"' not in header:  # sacct itself quotes nothing.
        return lambda line: [field.strip() for field in line.split("|")]
    return lambda line: fields_of(line, separator)


def _column_splitter(rule: str) -> Callable[[str], list[str]]:
    spans = [match.span() for match in re.finditer("-+", rule)]

    def split(line: str) -> list[str]:
        if any(line[stop : stop + 1].strip() for _, stop in spans):
            raise ValueError("it does not keep to the columns of the header")
        return [line[start:stop].strip() for start, stop in spans]

    return split


def _by_name(names: list[str], values: list[str]) -> dict[str, str]:
    if len(values) != len(names):
        raise ValueError(f"expected {len(names)} fields, but found {len(values)}")
    return dict(zip(names, values, strict=True))


def _job_of(fields: dict[str, str]) -> Row:
    def first(*names: str) -> str | None:
        return next(filter(None, (text_or_none(fields.get(name)) for name in names)), None)

    job_id, nodes = first("jobid", "jobidraw") or "", first("nodelist") or ""
    if not job_id[:1].isdigit() or job_id.endswith("+"):
        raise ValueError(f"{job_id!r} is not a whole job id; sacct -P cuts nothing short")
    energy = first("consumedenergyraw", "consumedenergy") or ""
    if re.fullmatch(r"\d+\.\d{3}", energy):
        raise ValueError(f"the energy {energy!r} may have a thousands separator; sacct prints none")
    joules = scaled(energy, 1000)
    is_rounded = not first("consumedenergyraw") and (first("consumedenergy") or "0")[-1].isalpha()
    state = re.split("[ +]", (first("state") or "").lower())[0]
    known = (status for name, status in _STATES.items() if name.startswith(state))
    limit_minutes = number(first("timelimitraw"))
    return {
        "job_id": job_id,
        "name": fields.get("jobname") or None,
        **{name: first(name) for name in ("user", "group", "account", "partition")},
        "queue": first("partition"),
        "status": next(known, "failed") if state else "unknown",
        "flags": "energy-rounded" if is_rounded else None,
        "exit_code": number((first("exitcode") or "").partition(":")[0]),
        SUBMIT: first("submit"),
        START: first("start"),
        END: first("end"),
        "runtime_seconds": seconds(first("elapsedraw", "elapsed")),
        "requested_seconds": limit_minutes * 60 if limit_minutes else seconds(first("timelimit")),
        "nodes": scaled(first("nnodes", "allocnodes")),
        "hosts": None if " " in nodes or "+" in nodes else expand_hosts(nodes) or None,
        "processors": number(first("alloccpus", "ncpus")) or None,
        "requested_processors": number(first("reqcpus")),
        "cpu_seconds": seconds(first("totalcpu")) or None,
        "node_shared": {"no": True, "node": False}.get((first("exclusive") or "").lower()),
        "energy_joules": joules if joules and joules < _UNSET else None,
    }
