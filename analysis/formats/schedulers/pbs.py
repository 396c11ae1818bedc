"""PBS: `qstat -f` as text or JSON, accounting logs, and the energy that NCAR's `qhist` prints."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from solvemeter.analysis.formats.schedulers import records
from solvemeter.analysis.formats.schedulers.pbs_attributes import Attributes, job_of
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import SUBMIT, Row
from solvemeter.errors import InputError
from solvemeter.text import numbered_lines, text_blocks

Lines = Iterable[tuple[int, str]]
Record = tuple[int, str, Attributes]

_ACCOUNTING = re.compile(r"[^;]*\d:\d\d[^;]*;(\w);([^;]*);(.*)")
_PAIR = re.compile(r"""([^\s=]+)=(?:"([^"]*)"|'([^']*)'|([^\s"']\S*|))(?:\s+|$)""")
_STATE_OF_RECORD = {"Q": "Q", "S": "R", "E": "F", "R": "requeued", "D": "F", "A": "F"}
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
    jobs = require_jobs(frames, paths, "PBS jobs; give qstat -f output or an accounting log")
    # A job appears at each stage, and in the logs of several days. The last stage speaks for it.
    reruns, others = jobs.filter(status="requeued"), jobs.filter(jobs["status"] != "requeued")
    others = others.sort("stage", maintain_order=True)
    latest = others.unique("job_id", keep="last", maintain_order=True)
    jobs = reruns.vstack(latest).sort(SUBMIT, "job_id", maintain_order=True).drop("stage")
    is_parent = jobs["job_id"].str.contains("[]", literal=True)
    reading.count(is_parent.sum(), "parents of job arrays, left out")
    return records.scheduler_dataset("pbs", jobs.filter(~is_parent), reading)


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
    if any(_ACCOUNTING.match(line) for line in opening):
        found = _parse_accounting(path, reading)
    elif opening and opening[0].startswith("{"):
        found = _parse_json(path)
    elif any(re.match(r"job id\s+[^:\s]", line.lower()) for line in opening):
        found = _parse_qhist_table(path, reading)
    else:
        found = parse_qstat(numbered_lines(path))
    is_empty = True
    for number, job_id, attributes in found:
        is_empty = False
        try:
            yield {"line": number} | job_of(job_id, attributes)
        except ValueError as error:
            reading.reject(path, number, f"in job {job_id}, {error}")
    if is_empty and opening and not any(map(_ACCOUNTING.match, opening)):
        raise InputError(f"{path} has no PBS jobs; give qstat -f output or an accounting log")


def _parse_accounting(path: Path, reading: Reading) -> Iterator[Record]:
    for number, line in numbered_lines(path):
        if not (match := _ACCOUNTING.match(line)):
            if line.strip():
                reading.reject(path, number, "expected 'date time;type;job id;attributes'")
        elif state := _STATE_OF_RECORD.get(match[1]):
            pairs = _PAIR.findall(match[3].strip())
            attributes = {name.lower(): "".join(values) for name, *values in pairs}
            if match[1] in "ER" and ("end" not in attributes or _PAIR.sub("", match[3].strip())):
                reading.reject(path, number, "the record is cut short, or has an unclosed quote")
            else:
                yield number, match[2], attributes | {"job_state": state, "record": match[1]}


def _parse_json(path: Path) -> Iterator[Record]:
    try:
        jobs = json.loads("".join(text_blocks(path)), strict=False).get("Jobs", {}).items()
        for job_id, nested in jobs:
            flat: Attributes = {}
            for name, value in nested.items():
                inner = value.items() if isinstance(value, dict) else [("", value)]
                flat |= {f"{name}.{key}".lower().rstrip("."): str(item) for key, item in inner}
            yield 1, job_id, flat
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (AttributeError, RecursionError):
        raise InputError(f"{path} is not the JSON of qstat -f -F json") from None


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
