"""PBS: `qstat -f` as text or JSON, accounting logs, and the energy that NCAR's `qhist` prints."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.schedulers import pbs_accounting, pbs_json, records
from solvemeter.analysis.formats.schedulers.pbs_attributes import Record, job_of, with_endings
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import SUBMIT, Row
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines

Lines = Iterable[tuple[int, str]]

# A job begins at its heading, at qhist's bare id, or at the prompt above an excerpt.
_HEADING = re.compile(
    r"\s*job id:\s*(\S+)|(\d[\w\[\]]*\.[\w.-]+)\s*$|\S*[>$#] qstat .*?\b(\d{2,}\S*)", re.IGNORECASE
)
_ATTRIBUTE = re.compile(r" *([A-Za-z][\w.()\- ]*?) += ?(.*)")
_QHIST_ENERGY = re.compile(r"(?:e-)?(node|cpu|ram|gpu\d+) *(?:eng)? *\(j\)")


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    frames = []
    for path in paths:
        frames += records.frames_of(_rows(path, reading), path, reading)
    found = require_jobs(frames, paths, "PBS jobs; give qstat -f output or an accounting log")
    is_parent = pl.col("job_id").str.contains("[]", literal=True)
    reading.dropped["records of arrays as a whole"] += len(found.filter(is_parent))
    found = pbs_accounting.with_stamped_times(found.filter(~is_parent), reading)
    jobs = with_endings(records.jobs_of(found, reading)).drop("logged", strict=False)
    jobs = jobs.sort(SUBMIT, "job_id", maintain_order=True)
    return records.scheduler_dataset("pbs", jobs, reading)


def parse_qstat(lines: Lines) -> Iterator[Record]:
    """A tab continues a folded line. Any other line that is no attribute is a value's own."""
    record: Record | None = None
    name = ""
    for number, line in lines:
        if heading := _HEADING.match(line):
            yield from [record] if record and record[2] else []
            record, name = (number, next(filter(None, heading.groups())), {}), ""
        elif record and name and line.startswith("\t") and not _ATTRIBUTE.match(line[1:]):
            record[2][name] += line[1:]
        elif record and (attribute := _ATTRIBUTE.match(line.lstrip("\t"))):
            name = _attribute_name(attribute[1])
            record[2][name] = attribute[2]
    yield from [record] if record and record[2] else []


def _rows(path: Path, reading: Reading) -> Iterator[Row]:
    opening = [line.strip() for _, line in islice(numbered_lines(path), 50) if line.strip()]
    is_accounting = any(map(pbs_accounting.RECORD.match, opening))
    if is_accounting:
        found = pbs_accounting.parse(path, reading)
    elif opening and opening[0].startswith("{"):
        found = pbs_json.parse(path)
    elif any(re.match(r"job id\s+[^:\s]", line.lower()) for line in opening):
        found = _parse_qhist_table(path, reading)
    else:
        found = parse_qstat(numbered_lines(path))
    is_empty = True
    for number, job_id, attributes in found:
        is_empty = False
        if attributes.get("resources_used.energy_used", "").strip("0. "):
            reading.doubt("jobs with Torque's energy_used, left out as it has no unit", [job_id])
        try:
            stamp = pbs_accounting.stamp_of(attributes, reading) if is_accounting else {}
            yield {"line": number} | job_of(job_id, attributes) | stamp
        except ValueError as error:
            reading.reject(path, number, f"in job {job_id}, {error}")
    if is_empty and opening and not is_accounting:
        raise InputError(f"{path} has no PBS jobs; give qstat -f output or an accounting log")


def _parse_qhist_table(path: Path, reading: Reading) -> Iterator[Record]:
    names: list[str] = []
    for number, line in numbered_lines(path):
        if line.strip().lower().startswith("job id"):
            names = [_attribute_name(word) for word in line.split()[2:]]
            if not all(name.endswith("energy") for name in names):
                raise InputError(f"{path} is a short listing; give qstat -f output")
        elif names and line.strip(" -\t"):
            job_id, *values = line.split()
            if len(values) == len(names):
                yield number, job_id, dict(zip(names, values, strict=True))
            else:
                reading.reject(path, number, f"expected a job id and {len(names)} more")


def _attribute_name(label: str) -> str:
    if match := _QHIST_ENERGY.fullmatch(label.lower()):
        part = {"node": "", "ram": "memory-"}.get(match[1], f"{match[1]}-")
        return f"resources_used.x-ncar-{part}energy"
    return label.lower().replace(" ", "_")
