"""Importer for the output of Slurm's `sacct`.

sacct_text.py splits the text into fields, and this module interprets them. A "dump" is the output
of one call of `sacct`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path

import polars as pl
from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetError

from solvemeter.analysis.formats.schedulers import records, slurm_comments
from solvemeter.analysis.formats.schedulers.sacct_text import STATUSES, Fields, read_records
from solvemeter.analysis.formats.text.quantities import (
    first_nonblank,
    number,
    scaled,
    seconds,
    text_or_none,
)
from solvemeter.analysis.formats.text.reading import ImportContext, concat_nonempty
from solvemeter.analysis.jobs.dataset import Dataset
from solvemeter.analysis.jobs.schema import END, START, SUBMIT, Row
from solvemeter.text import numbered_lines

_STEP = re.compile(r"[^.\[]*\.")
#: sacct leaves these columns blank on the line of a step.
_JOB_ONLY_COLUMNS = ("partition", "user", "uid", "timelimit", "timelimitraw")
_STEP_NAMES = ("batch", "extern", "interactive", "interacti+")
_REMEDY = "use sacct -P, which does not truncate"

_USED_NAMES = (
    "jobid jobidraw jobname user uid group gid account partition cluster state exitcode submit "
    "start end elapsed elapsedraw suspended timelimit timelimitraw nnodes allocnodes nodelist "
    "alloccpus ncpus reqcpus reqmem alloctres reqtres totalcpu usercpu systemcpu exclusive "
    "consumedenergy consumedenergyraw"
)
_USED_COLUMNS = frozenset(_USED_NAMES.split())
_TEXT_NAMES = "jobid jobidraw jobname user group account partition cluster state nodelist"
#: A truncated value is still useful in these columns. In any other, it is treated as unknown.
_USABLE_WHEN_TRUNCATED = frozenset([*_TEXT_NAMES.split(), "alloctres", "reqtres"])
_LIMIT_WITHOUT_SECONDS = re.compile(r"(\d+-\d\d:\d\d):?0?\+")
_WAITING_TASKS = re.compile(r"(\d+)_\[(\d{1,7}(?:-\d{1,7})?(?:,\d{1,7}(?:-\d{1,7})?)*)(?:%\d+)?]")
_UNSET = 2.0**63  # Slurm's markers for no value lie above this.
_MAX_HOSTS, _MAX_TASKS = 200_000, 4_000_001


class _JobIdResolver:
    """A resolver of the job ids in `sacct` output, which tells jobs from their steps.

    Without -P, sacct truncates an id to 12 characters, of which the last is a plus. `20417733_10+`
    may then be a step of the task 20417733_10, a step of 20417733_100, or the task 20417733_1000
    itself. The preceding records help to decide, so records must be resolved in sacct's order.
    """

    def __init__(self) -> None:
        self._dump: Hashable = None
        self._previous_job = ""
        self._truncated_in_this_dump = Counter[str]()
        self._truncated_in_earlier_dumps = set[str]()

    def resolve(self, fields: Fields, dump: Hashable) -> str | None:
        """Return the job id of an sacct record, or None if the record is a job step.

        `dump` identifies the call of sacct that printed the record. Jobs whose ids are truncated to
        the same text are kept apart as `ID+`, `ID+#2` and so on. Raises `ValueError` if the id is
        invalid, or too ambiguous to resolve.
        """
        if dump != self._dump:
            self._dump, self._previous_job = dump, ""
            self._truncated_in_earlier_dumps.update(self._truncated_in_this_dump)
            self._truncated_in_this_dump.clear()
        job_id = fields.get("jobid") or fields.get("jobidraw", "")
        if job_id.endswith("+") and not _STEP.match(job_id):
            job_id = fields.get("jobidraw") or job_id
        is_truncated = job_id.endswith("+")
        if _STEP.match(job_id) or (is_truncated and self._is_truncated_step(job_id, fields)):
            return None
        if not job_id[:1].isdigit():
            raise ValueError(f"{job_id!r} is not a job id")
        self._previous_job = job_id
        return self._make_unique(job_id) if is_truncated else job_id

    def _is_truncated_step(self, truncated_id: str, fields: Fields) -> bool:
        if "[" in truncated_id:  # These are an array's waiting tasks, which have no steps.
            return False
        if job_values := [fields[name] for name in _JOB_ONLY_COLUMNS if name in fields]:
            return not any(job_values)
        if fields.get("jobname") in _STEP_NAMES:
            return True
        if self._previous_job == truncated_id:
            raise ValueError(
                f"{truncated_id!r} is truncated, and may be a job or a step; {_REMEDY}"
            )
        # sacct prints a job's steps directly below the job.
        return self._previous_job.startswith(truncated_id.removesuffix("+"))

    def _make_unique(self, truncated_id: str) -> str:
        """Return a truncated job id, with `#2`, `#3` and so on added if it repeats in this dump.

        A dump is the output of one call of sacct. Raises `ValueError` if an earlier dump had the
        same id, unless the id is that of an array's waiting tasks.
        """
        # Waiting tasks have used no resources, so a wrong match between dumps does no harm.
        if truncated_id in self._truncated_in_earlier_dumps and "[" not in truncated_id:
            raise ValueError(
                f"{truncated_id!r} is truncated, so its job cannot be matched with those of an "
                f"earlier dump; {_REMEDY}"
            )
        self._truncated_in_this_dump[truncated_id] += 1
        occurrence = self._truncated_in_this_dump[truncated_id]
        return truncated_id if occurrence == 1 else f"{truncated_id}#{occurrence}"


def read(paths: Sequence[Path], context: ImportContext) -> Dataset:
    """Read files of `sacct` output into a dataset with one row per run of a job."""
    frames, ids = [], _JobIdResolver()
    for path in paths:
        frames += records.to_frames(parse(numbered_lines(path), path, context, ids), path, context)
    jobs = records.build_job_table(
        concat_nonempty(frames, paths, "jobs, only steps or a header"), context
    )
    return records.scheduler_dataset("sacct", _without_outdated_arrays(jobs, context), context)


def parse(
    lines: Iterable[tuple[int, str]],
    path: Path,
    context: ImportContext,
    ids: _JobIdResolver | None = None,
) -> Iterator[Row]:
    """Yield a job-table row for each job record in numbered lines of `sacct` output.

    Job steps are dropped: they overlap each other and their job, so adding them up would be wrong.
    Revoked copies of jobs that another cluster ran are dropped too. Timestamps stay as text. Pass
    the same `ids` for all files of one import. A malformed record raises `InputError`, or is
    skipped if `context.skip_malformed` is set.
    """
    columns: dict[str, str] = {}
    ids, this_file = ids or _JobIdResolver(), object()  # A file given twice counts as two dumps.
    for line_number, header_line, fields in read_records(lines, path, context, _USED_COLUMNS):
        columns |= fields
        state = _state_of(fields)
        try:
            if (job_id := ids.resolve(fields, dump=(this_file, header_line))) is None:
                context.dropped["job steps, which are not added to their jobs"] += 1
                continue
            if state == "revoked":
                context.dropped["revoked copies of jobs that another cluster ran"] += 1
                continue
            truncated = [
                name
                for name, value in fields.items()
                if value.endswith("+") and name in _USED_COLUMNS
            ]
            yield {"line": line_number} | _job_row(
                job_id, state, _without_truncated_values(fields, truncated)
            )
        except ValueError as error:
            context.reject_line(path, line_number, str(error))
            continue
        if state and state not in STATUSES:
            context.note_names(
                f"jobs in the state {state.upper()}, which solvemeter does not know", [job_id]
            )
        if slurm_comments.is_cut_short(fields):
            context.note_names(f"jobs whose energy in a comment is cut short; {_REMEDY}", [job_id])
        for name in (name for name in truncated if name != "state"):
            context.note_names(f"jobs whose {name} ends in +, so may be truncated", [job_id])
    used = {"", *_USED_COLUMNS, *slurm_comments.COLUMNS}
    unused = ", ".join(name for name in columns if name not in used)
    if unused and (note := f"columns that are not used: {unused}") not in context.notes:
        context.notes.append(note)


def _state_of(fields: Fields) -> str:
    """Return the first word of a record's state in lower case, completed if sacct truncated it."""
    word = fields.get("state", "").lower().partition(" ")[0]
    completions = (
        state for state in STATUSES if word.endswith("+") and state.startswith(word[:-1])
    )
    return next(completions, word)


def _without_truncated_values(fields: Fields, truncated: Iterable[str]) -> Fields:
    """Return the fields with the numbers and times in the `truncated` columns made blank.

    Truncated text is kept. So is a time limit that has lost only its seconds, since limits are
    whole minutes.

    >>> fields = {"timelimit": "14-00:30:+", "totalcpu": "14-00:30:+"}
    >>> _without_truncated_values(fields, [*fields])
    {'timelimit': '14-00:30:00', 'totalcpu': ''}
    """
    replaced = {name: "" for name in truncated if name not in _USABLE_WHEN_TRUNCATED}
    if limit := _LIMIT_WITHOUT_SECONDS.fullmatch(fields.get("timelimit", "")):
        replaced["timelimit"] = f"{limit[1]}:00"
    return fields | replaced


def _job_row(job_id: str, state: str, fields: Fields) -> Row:
    """Convert the fields of one sacct record to a row of the job table, with timestamps as text.

    Raises `ValueError` if a field cannot be read.
    """
    fields = fields | _split_tres(fields, "alloctres") | _split_tres(fields, "reqtres")
    first = partial(first_nonblank, fields)

    def count(*names: str) -> float | None:
        return next(filter(None, (scaled(fields.get(name)) for name in names)), None)

    # Slurm closes the record of a job each time that it is resized, as if the job had ended.
    status = "resized" if state == "resizing" and first("end") else STATUSES.get(state, "unknown")
    limit_minutes, hosts = number(first("timelimitraw")), first("nodelist") or ""
    cpu_parts = [seconds(first(name)) for name in ("usercpu", "systemcpu")]
    cpu_seconds = sum(filter(None, cpu_parts)) if None not in cpu_parts else None
    nodes = count("nnodes", "allocnodes", "alloctres node")
    processors = count("alloccpus", "ncpus", "alloctres cpu")
    requested_processors = count("reqcpus", "reqtres cpu")
    multipliers = {"n": nodes, "c": requested_processors or processors}
    return {
        "job_id": job_id,
        "name": fields.get("jobname") or None,
        "user": first("user", "uid"),
        "group": first("group", "gid"),
        **{name: first(name) for name in ("account", "partition", "cluster")},
        "queue": first("partition"),
        "status": status,
        "exit_code": exit_code_of(first("exitcode") or ""),
        SUBMIT: first("submit"),
        # The start time of a queued job is only a forecast.
        START: None if status == "queued" else first("start"),
        END: first("end"),
        "runtime_seconds": seconds(first("elapsedraw", "elapsed")),
        "suspended_seconds": seconds(first("suspended")),
        "requested_seconds": limit_minutes * 60 if limit_minutes else seconds(first("timelimit")),
        "nodes": nodes,
        "hosts": None if " " in hosts or "+" in hosts else _expand_hosts(hosts) or None,
        "processors": processors,
        "requested_processors": requested_processors,
        "requested_memory_bytes": _memory_bytes(first("reqtres mem", "reqmem") or "", multipliers),
        "cpu_seconds": seconds(first("totalcpu")) or cpu_seconds or None,
        "node_shared": {"no": True, "node": False}.get((first("exclusive") or "").lower()),
        **(slurm_comments.read_energy(fields) or _energy(fields)),
    }


def _split_tres(fields: Fields, column: str) -> Fields:
    """Split a column of Slurm resources (TRES) into one field each, omitting truncated values.

    >>> _split_tres({"reqtres": "cpu=4,gres/gpu=1,mem=6+"}, "reqtres")
    {'reqtres cpu': '4', 'reqtres gres/gpu': '1'}
    """
    pairs = (pair.partition("=") for pair in fields.get(column, "").lower().split(","))
    return {f"{column} {name.strip()}": value for name, _, value in pairs if value[-1:] not in "+"}


def exit_code_of(text: str) -> float | None:
    """Convert sacct's `code:signal` to a shell's exit code, which is 128 + N for signal N.

    A code other than 0 takes precedence over the signal. A blank gives None, and unreadable text
    raises `ValueError`.

    >>> exit_code_of("9:0"), exit_code_of("0:9")
    (9.0, 137.0)
    """
    code, signal, *_ = *map(number, text.split(":")), None
    return 128 + signal if signal and not code else code


def _memory_bytes(text: str, multipliers: dict[str, float | None]) -> float | None:
    """Convert a Slurm memory request to bytes for the whole job.

    A number without a unit is in MB. A final "n" or "c" means per node or per CPU, and
    `multipliers` gives the job's count for each of the two letters. The result is None if the
    request is blank or 0, or the count is unknown. Unreadable text raises `ValueError`.

    >>> _memory_bytes("2Kc", {"c": 4}), _memory_bytes("1", {}), _memory_bytes("0?", {})
    (8192.0, 1048576.0, None)
    """
    amount = text.lower().rstrip("cn?")
    size, multiplier = (
        scaled(amount + "m" * amount[-1:].isdigit()),
        multipliers.get(text[-1:].lower(), 1),
    )
    return size * multiplier if size and multiplier else None


def _energy(fields: Fields) -> Row:
    """Return an sacct record's `energy_joules` and `flags`, from the most precise energy column.

    An energy with a prefix, such as 4.58M, is flagged `energy-rounded`. Both values are None if no
    column has an energy above 0. An unreadable energy raises `ValueError`.
    """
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


@lru_cache(10_000)
def _expand_hosts(text: str) -> str:
    """Expand a Slurm node list into sorted host names, separated by commas.

    Raises `ValueError` if the list is malformed or names more than `_MAX_HOSTS` nodes.

    >>> _expand_hosts("n[08-10,12],gpu1")
    'gpu1,n08,n09,n10,n12'
    """
    # NodeSet expands a range of any length as it parses, so check the lengths first.
    if sum(int(b) - int(a) for a, b in re.findall(r"[\[,](\d+)-(\d+)", text)) <= _MAX_HOSTS:
        try:
            hosts = NodeSet(text, resolver=RESOLVER_NOGROUP)
        except NodeSetError as error:
            raise ValueError(f"cannot read the node list: {error}") from None
        if len(hosts) <= _MAX_HOSTS:
            return ",".join(hosts)
    raise ValueError(f"the node list names more than {_MAX_HOSTS:,} nodes")


def _without_outdated_arrays(jobs: pl.DataFrame, context: ImportContext) -> pl.DataFrame:
    """Drop each row of a job array's waiting tasks if other rows cover all of those tasks.

    sacct lists the waiting tasks of an array in one record, such as `7_[3-9]`. A later dump may
    show the same tasks individually, or as a shorter range.
    """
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
        elif sum(map(len, spans)) <= _MAX_TASKS:
            shown[array].update(*spans)
    context.merged["records of an array's waiting tasks, superseded by later records"] += len(
        outdated
    )
    return jobs.filter(~ids["index"].is_in(outdated))
