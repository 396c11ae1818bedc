"""Slurm's `sacct`: what its columns mean.

Telling jobs from their steps in `sacct`'s output, also where it has cut their ids short.

Without -P, sacct cuts an id to 12 characters and ends it with a plus. `20417733_10+` may then be a
step of the task 20417733_10, a step of 20417733_100, or the task 20417733_1000 itself.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import polars as pl
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetError

from solvemeter.analysis.formats.schedulers import records
from solvemeter.analysis.formats.schedulers.sacct_text import STATUSES, Fields, read_records
from solvemeter.analysis.formats.text.quantities import (
    first_given,
    number,
    scaled,
    seconds,
    text_or_none,
)
from solvemeter.analysis.formats.text.reading import Reading, require_jobs
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, Row
from solvemeter.text import numbered_lines

_STEP = re.compile(r"[^.\[]*\.")
#: sacct leaves these columns blank on the line of a step.
_COLUMNS_OF_JOBS = ("partition", "user", "uid", "timelimit", "timelimitraw")
_NAMES_OF_STEPS = ("batch", "extern", "interactive", "interacti+")
_REMEDY = "sacct -P cuts nothing short"


class JobIds:
    """Gives each record of one import its job's id. The records must come in sacct's order."""

    def __init__(self) -> None:
        self._dump: Hashable = None
        self._previous_job = ""
        self._cut_in_this_dump = Counter[str]()
        self._cut_in_earlier_dumps = set[str]()

    def of(self, fields: Fields, dump: Hashable) -> str | None:
        """Return the id of a job's record, or None for a step. `dump` names one call of sacct.

        Jobs whose ids are cut to the same text are kept apart as `ID+`, `ID+#2` and so on.
        Raises ValueError if the record cannot be told from another.
        """
        if dump != self._dump:
            self._dump, self._previous_job = dump, ""
            self._cut_in_earlier_dumps.update(self._cut_in_this_dump)
            self._cut_in_this_dump.clear()
        job_id = fields.get("jobid") or fields.get("jobidraw", "")
        if job_id.endswith("+") and not _STEP.match(job_id):
            job_id = fields.get("jobidraw") or job_id
        is_cut = job_id.endswith("+")
        if _STEP.match(job_id) or (is_cut and self._is_cut_step(job_id, fields)):
            return None
        if not job_id[:1].isdigit():
            raise ValueError(f"{job_id!r} is not a job id")
        self._previous_job = job_id
        return self._numbered(job_id) if is_cut else job_id

    def _is_cut_step(self, cut_id: str, fields: Fields) -> bool:
        if "[" in cut_id:  # These are an array's waiting tasks, which have no steps.
            return False
        if values_of_jobs := [fields[name] for name in _COLUMNS_OF_JOBS if name in fields]:
            return not any(values_of_jobs)
        if fields.get("jobname") in _NAMES_OF_STEPS:
            return True
        if self._previous_job == cut_id:
            raise ValueError(f"{cut_id!r} is cut short, and may be a job or a step; {_REMEDY}")
        # sacct prints a job's steps directly below the job.
        return self._previous_job.startswith(cut_id.removesuffix("+"))

    def _numbered(self, cut_id: str) -> str:
        # Waiting tasks have used nothing, so it does no harm to take them for the same ones.
        if cut_id in self._cut_in_earlier_dumps and "[" not in cut_id:
            raise ValueError(
                f"{cut_id!r} is cut short, so its job cannot be matched with those of an earlier "
                f"dump; {_REMEDY}"
            )
        self._cut_in_this_dump[cut_id] += 1
        place = self._cut_in_this_dump[cut_id]
        return cut_id if place == 1 else f"{cut_id}#{place}"


_USED_NAMES = (
    "jobid jobidraw jobname user uid group gid account partition cluster state exitcode submit "
    "start end elapsed elapsedraw suspended timelimit timelimitraw nnodes allocnodes nodelist "
    "alloccpus ncpus reqcpus reqmem alloctres reqtres totalcpu usercpu systemcpu exclusive "
    "consumedenergy consumedenergyraw"
)
_USED = frozenset(_USED_NAMES.split())
_TEXT_NAMES = "jobid jobidraw jobname user group account partition cluster state nodelist"
#: A value that is cut short is still of use in these columns. In any other, it is unknown.
_USABLE_WHEN_CUT = frozenset([*_TEXT_NAMES.split(), "alloctres", "reqtres"])
_LIMIT_CUT_AFTER_MINUTES = re.compile(r"(\d+-\d\d:\d\d):?0?\+")
_WAITING_TASKS = re.compile(r"(\d+)_\[(\d{1,7}(?:-\d{1,7})?(?:,\d{1,7}(?:-\d{1,7})?)*)(?:%\d+)?]")
_UNSET = 2.0**63  # Slurm's markers for no value lie above this.
_MOST_HOSTS, _MOST_TASKS = 200_000, 4_000_001


def read(paths: Sequence[Path], reading: Reading) -> Dataset:
    frames, ids = [], JobIds()
    for path in paths:
        frames += records.frames_of(parse(numbered_lines(path), path, reading, ids), path, reading)
    jobs = records.jobs_of(require_jobs(frames, paths, "jobs, only steps or a header"), reading)
    return records.scheduler_dataset("sacct", _without_outdated_arrays(jobs, reading), reading)


def parse(
    lines: Iterable[tuple[int, str]], path: Path, reading: Reading, ids: JobIds | None = None
) -> Iterator[Row]:
    """Yield a row for each record of a job. The files of one import share their `ids`.

    Steps overlap each other and their job, so they are never added to it.
    """
    columns: dict[str, str] = {}
    ids, this_file = ids or JobIds(), object()  # A file that is named twice is two dumps.
    for line_number, header_line, fields in read_records(lines, path, reading, _USED):
        columns |= fields
        state = _state_of(fields)
        try:
            if (job_id := ids.of(fields, dump=(this_file, header_line))) is None:
                reading.dropped["job steps, which are not added to their jobs"] += 1
                continue
            if state == "revoked":
                reading.dropped["revoked copies of jobs that another cluster ran"] += 1
                continue
            cut = [name for name, value in fields.items() if value.endswith("+") and name in _USED]
            yield {"line": line_number} | _job_of(job_id, state, _without_cut_values(fields, cut))
        except ValueError as error:
            reading.reject(path, line_number, str(error))
            continue
        if state and state not in STATUSES:
            reading.doubt(f"jobs in the state {state.upper()}, which is not known", [job_id])
        for name in (name for name in cut if name != "state"):
            reading.doubt(f"jobs whose {name} ends in +, so may be cut short", [job_id])
    unused = ", ".join(name for name in columns if name and name not in _USED)
    if unused and (note := f"columns that are not used: {unused}") not in reading.notes:
        reading.notes.append(note)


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


def _without_outdated_arrays(jobs: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """An array's waiting tasks share one record. A later dump may show each of them further on."""
    ids = jobs.select("job_id", "cluster", SUBMIT).with_row_index()
    waiting, shown = [], defaultdict(set)
    for row, job_id, *origin in ids.filter(pl.col("job_id").str.contains("_")).iter_rows():
        array, _, task = job_id.partition("_")
        if task.isdecimal():
            shown[array, *origin].add(int(task))
        elif match := _WAITING_TASKS.fullmatch(job_id):
            ends = [list(map(int, part.split("-"))) for part in match[2].split(",")]
            waiting.append((row, (array, *origin), [range(e[0], e[-1] + 1) for e in ends]))
    outdated = []
    for row, array, spans in sorted(waiting, key=lambda each: sum(map(len, each[2]))):
        if all(map(shown[array].issuperset, spans)):
            outdated.append(row)
        elif sum(map(len, spans)) <= _MOST_TASKS:
            shown[array].update(*spans)
    reading.merged["records of an array's waiting tasks, which others show later"] += len(outdated)
    return jobs.filter(~ids["index"].is_in(outdated))


def _without_cut_values(fields: Fields, cut: Iterable[str]) -> Fields:
    """Blank the amounts in the columns `cut`. A time limit is whole minutes, and may survive.

    >>> fields = {"timelimit": "14-00:30:+", "totalcpu": "14-00:30:+"}
    >>> _without_cut_values(fields, [*fields])
    {'timelimit': '14-00:30:00', 'totalcpu': ''}
    """
    replaced = {name: "" for name in cut if name not in _USABLE_WHEN_CUT}
    if limit := _LIMIT_CUT_AFTER_MINUTES.fullmatch(fields.get("timelimit", "")):
        replaced["timelimit"] = f"{limit[1]}:00"
    return fields | replaced


def _state_of(fields: Fields) -> str:
    """A state that was cut short is made whole."""
    word = fields.get("state", "").lower().partition(" ")[0]
    whole = (state for state in STATUSES if word.endswith("+") and state.startswith(word[:-1]))
    return next(whole, word)


def _job_of(job_id: str, state: str, fields: Fields) -> Row:
    fields = fields | _resources(fields, "alloctres") | _resources(fields, "reqtres")
    first = partial(first_given, fields)

    def count(*names: str) -> float | None:
        return next(filter(None, (scaled(fields.get(name)) for name in names)), None)

    # The record of each size of a resized job is closed, as if that had ended.
    status = "resized" if state == "resizing" and first("end") else STATUSES.get(state, "unknown")
    limit_minutes, hosts = number(first("timelimitraw")), first("nodelist") or ""
    cpu_parts = [seconds(first(name)) for name in ("usercpu", "systemcpu")]
    cpu_seconds = sum(filter(None, cpu_parts)) if None not in cpu_parts else None
    nodes = count("nnodes", "allocnodes", "alloctres node")
    processors = count("alloccpus", "ncpus", "alloctres cpu")
    requested_processors = count("reqcpus", "reqtres cpu")
    shares = {"n": nodes, "c": requested_processors or processors}
    return {
        "job_id": job_id,
        "name": fields.get("jobname") or None,
        "user": first("user", "uid"),
        "group": first("group", "gid"),
        **{name: first(name) for name in ("account", "partition", "cluster")},
        "queue": first("partition"),
        "status": status,
        "exit_code": _exit_code(first("exitcode") or ""),
        SUBMIT: first("submit"),
        START: None if status == "queued" else first("start"),  # A waiting job's is a forecast.
        END: first("end"),
        "runtime_seconds": seconds(first("elapsedraw", "elapsed")),
        "suspended_seconds": seconds(first("suspended")),
        "requested_seconds": limit_minutes * 60 if limit_minutes else seconds(first("timelimit")),
        "nodes": nodes,
        "hosts": None if " " in hosts or "+" in hosts else expand_hosts(hosts) or None,
        "processors": processors,
        "requested_processors": requested_processors,
        "requested_memory_bytes": _memory_bytes(first("reqtres mem", "reqmem") or "", shares),
        "cpu_seconds": seconds(first("totalcpu")) or cpu_seconds or None,
        "node_shared": {"no": True, "node": False}.get((first("exclusive") or "").lower()),
        **_energy(fields),
    }


def _resources(fields: Fields, column: str) -> Fields:
    """
    >>> _resources({"reqtres": "cpu=4,gres/gpu=1,mem=6+"}, "reqtres")
    {'reqtres cpu': '4', 'reqtres gres/gpu': '1'}
    """
    pairs = (pair.partition("=") for pair in fields.get(column, "").lower().split(","))
    return {f"{column} {name.strip()}": value for name, _, value in pairs if value[-1:] not in "+"}


def _exit_code(text: str) -> float | None:
    """As a shell gives it.

    >>> _exit_code("9:0"), _exit_code("0:9")
    (9.0, 137.0)
    """
    code, signal, *_ = *map(number, text.split(":")), None
    return 128 + signal if signal and not code else code


def _memory_bytes(text: str, shares: dict[str, float | None]) -> float | None:
    """Of the whole job. Slurm's plain unit is the MB, and a last letter means per node or CPU.

    >>> _memory_bytes("2Kc", {"c": 4}), _memory_bytes("1", {}), _memory_bytes("0?", {})
    (8192.0, 1048576.0, None)
    """
    amount = text.lower().rstrip("cn?")
    size, share = scaled(amount + "m" * amount[-1:].isdigit()), shares.get(text[-1:].lower(), 1)
    return size * share if size and share else None


def _energy(fields: Fields) -> Row:
    for name in ("consumedenergyraw", "alloctres energy", "consumedenergy"):
        text = text_or_none(fields.get(name)) or "0"
        if re.fullmatch(r"\d+\.\d{3}", text):
            raise ValueError(
                f"the energy {text!r} may have a thousands separator; sacct prints none"
            )
        if 0 < (joules := scaled(text, 1000) or 0) < _UNSET:
            flags = "energy-rounded" if text[-1].isalpha() else None
            return {"energy_joules": joules, "flags": flags}
    return {"energy_joules": None, "flags": None}
