"""Reading runs from files and campaigns' datasets, and grouping them into scaling studies."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import polars as pl

from solvemeter.analysis.jobs.columns import Where, matching, read_matching
from solvemeter.analysis.jobs.dataset import read_dataset, read_jobs
from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.analysis.traces.identity import Identity, differing_parts, identify, job_settings
from solvemeter.analysis.traces.scaling import WEAK, WEAK_PER_RANK, Run, Series
from solvemeter.analysis.traces.scaling_figures import Figures, measure_run
from solvemeter.analysis.traces.span import EVERYTHING, Selection
from solvemeter.harness.records.configuration import ENVIRONMENT_PREFIX, PARAMETER_PREFIX
from solvemeter.harness.records.result import INTERRUPTED, SUCCEEDED
from solvemeter.harness.storage.hdf5 import is_dataset
from solvemeter.harness.storage.run_file import RunFile, read_run

#: The table of a campaign's dataset that has the identity and the figures of each traced job.
TRACES_TABLE = "traces"
_LISTED_REASONS = 5


def scaling_series(
    paths: Sequence[Path],
    kind: str | None = None,
    selection: Selection = EVERYTHING,
    where: Where = (),
) -> list[Series]:
    """Group the usable runs among run files and campaigns' datasets into scaling studies."""
    return group_runs(read_runs(paths, selection, where)[0], kind, selection)


def read_runs(
    paths: Sequence[Path], selection: Selection, where: Where = ()
) -> tuple[list[Run], list[str]]:
    """Return the runs in these files that a scaling study can use, and why it cannot use the rest.

    Only the runs and jobs that match `where` are considered.
    """
    runs, reasons = [], []
    datasets = [path for path in paths if is_dataset(path)]
    for path in [*datasets, *matching_runs([p for p in paths if p not in datasets], where)]:
        if path in datasets:
            stored = [] if selection else list(_stored_runs(path, where))
            runs += stored
            lack = "has no bursts to select from" if selection else "has no traced jobs"
            reasons += [] if stored else [f"{path} {lack}; give the campaign's file or directory"]
        elif reason := why_unusable(run := read_run(path), selection):
            reasons.append(f"{path} {reason}")
        else:
            own = identify(path, run)
            runs.append(Run(str(path), own, partial(measure_run, path, own, selection)))
    return runs, reasons


def matching_runs(paths: Sequence[Path], where: Where) -> list[Path]:
    """Return the run files that match `where`, which may name a setting of a campaign's job."""
    if not (paths and where):
        return list(paths)
    jobs = with_job_settings(read_jobs(paths).with_row_index("job"), paths)
    return [paths[number] for number in matching(jobs, where)["job"]]


def with_job_settings(jobs: pl.DataFrame, paths: Sequence[Path]) -> pl.DataFrame:
    """Give the rows of run files the settings that they had as a campaign's jobs, if they were.

    The column `job` has each row's index into `paths`. A job's program becomes the campaign's
    command as it was written, since its own directory in an argument makes it no other program.
    """
    swept = (ENVIRONMENT_PREFIX, PARAMETER_PREFIX, "command", "placement", "threads")
    rows = [
        {name: value for name, value in settings.items() if name.startswith(swept)}
        | {"job": number, "program": settings.get("command")}
        for number, settings in enumerate(map(job_settings, paths))
        if settings
    ]
    if not rows:
        return jobs
    settings = job_frame(rows, {"job": pl.Int64})
    jobs = jobs.cast({"job": pl.Int64})
    absent = {n: pl.lit(None, kind) for n, kind in settings.schema.items() if n not in jobs.columns}
    return jobs.with_columns(**absent).update(settings, on="job")


def why_unusable(run: RunFile, selection: Selection = EVERYTHING) -> str | None:
    """Say why a run cannot be part of a scaling study, or return None if it can."""
    result = run.result
    if run.kind == "command":
        return 'was measured but not traced; use solvemeter trace, or recording = "trace"'
    if not getattr(result, "bursts", None) and not getattr(result, "parallel_efficiency", None):
        return "has no bursts"
    if result.status == INTERRUPTED:
        return None if selection else "was interrupted, so it needs --phase, --from or --to"
    if result.status not in SUCCEEDED:
        return f"has the status {result.status}"
    return None if getattr(result, "parallel_efficiency", None) else "has no efficiencies"


def _stored_runs(path: Path, where: Where) -> Iterator[Run]:
    """Yield the traced jobs of a campaign's dataset that match `where`."""
    if (traces := read_dataset(path, [TRACES_TABLE]).get(TRACES_TABLE)) is None:
        return
    names = dict(read_matching([path], ["name"], where).select("job", "name").rows())
    for row in traces.iter_rows(named=True):
        if (job := row.pop("job")) in names:
            known = {name: value for name, value in row.items() if value is not None}
            facts = {name: known.pop(name) for name in Identity.__struct_fields__ if name in known}
            figures: Figures = dict.fromkeys(("on_cpu", "ranks_per_cpu", "busy_threads"), np.nan)
            yield Run(names[job], msgspec.convert(facts, Identity), (figures | known).copy)


def group_runs(runs: Sequence[Run], kind: str | None, selection: Selection) -> list[Series]:
    """Group runs into scaling studies, each of one program on two or more numbers of cores.

    Runs that differ in conditions such as their CPU or MPI are in separate studies. `kind` is the
    kind of scaling that the user chose, if any.
    """
    studies = []
    for of_program in _grouped(runs, lambda own: own.program):
        conditions = [run.identity.conditions for run in of_program]
        for alike in _grouped(of_program, lambda own: (own.settings, own.conditions)):
            for members in _studies_among(alike, kind):
                own = members[0].identity
                has_one_problem = all(run.identity.problem == own.problem for run in members)
                name = f"{own.program} {own.problem}" if has_one_problem else own.program
                details = own.settings, *differing_parts(own.conditions, conditions, "\n")
                title = ", ".join(filter(None, [name.strip(), *details]))
                studies.append(Series(title, members, kind, selection))
    return studies


def why_no_study(runs: Sequence[Run], reasons: Sequence[str]) -> str:
    """Name the likeliest cause of runs forming no study. `reasons` are those of `read_runs`."""
    identities = [run.identity for run in runs]
    if not _varies(runs, lambda own: (own.ranks, own.cores)):
        need = "a scaling table needs runs on two or more numbers of ranks or threads"
        return f"{need}, and {reasons[0]}" if reasons else need
    for fact, separator in (("program", "\n"), ("conditions", "\n"), ("settings", ", ")):
        if len(texts := sorted({getattr(own, fact) for own in identities})[:2]) > 1:
            sides = (", ".join(differing_parts(text, texts, separator)) or "none" for text in texts)
            return f"runs that differ in their {fact} are not compared: {' against '.join(sides)}"
    if identities[0].flops:
        return "the solves have different sizes; compare them with --scaling weak"
    return "the runs have different arguments; compare them with --scaling strong or --scaling weak"


def notes_on_left_out(reasons: Sequence[str]) -> list[str]:
    """Return a note for each of the first few reasons of `read_runs`, and one for all the rest."""
    notes = [f"left out: {reason}" for reason in reasons[:_LISTED_REASONS]]
    more = len(reasons[_LISTED_REASONS:])
    return notes + [f"left out: {more:,} more, which scaling --json lists"] * bool(more)


def _studies_among(runs: list[Run], kind: str | None) -> Iterator[list[Run]]:
    """Yield the sets of runs that form a study, among those of one program and its conditions.

    A problem that ran on several numbers of cores is a study. A program's arguments often change
    with its ranks, so the other runs form one together, if each layout had its own problem or the
    user chose a kind of scaling. Solves of different sizes do so only for weak scaling.
    """
    is_solve = runs[0].identity.flops is not None
    may_join = kind in (WEAK, WEAK_PER_RANK) if is_solve else kind is not None
    rest: list[Run] = []
    for same in _grouped(runs, lambda own: own.problem):
        if _varies(same, lambda own: own.ranks):
            yield same
        else:
            rest += same
    if not (may_join and _has_one_problem_per_layout(rest)):
        problems, rest = _grouped(rest, lambda own: own.problem), []
        for same in problems:
            if _varies(same, lambda own: own.cores):
                yield same
            else:
                rest += same
    may_join |= not is_solve and _has_one_problem_per_layout(rest)
    if may_join and _varies(rest, lambda own: (own.ranks, own.cores)):
        yield rest


def _grouped(runs: Iterable[Run], key: Callable[[Identity], Hashable]) -> list[list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[key(run.identity)].append(run)
    return list(groups.values())


def _varies(runs: Iterable[Run], key: Callable[[Identity], Hashable]) -> bool:
    return len(_grouped(runs, key)) > 1


def _has_one_problem_per_layout(runs: Iterable[Run]) -> bool:
    layouts = _grouped(runs, lambda own: own.layout)
    return not any(_varies(same, lambda own: own.problem) for same in layouts)
