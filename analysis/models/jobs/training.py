"""Selecting the jobs that a job model is trained on."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from solvemeter.analysis.jobs.columns import Where, matching, resolve_column
from solvemeter.analysis.jobs.dataset import read_jobs
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.jobs.selection import SEPARATING_SETTINGS, TARGETS, Selection, select_jobs
from solvemeter.analysis.models.jobs.features import EXTRA_SETTINGS, OPTIONAL, REQUIRED
from solvemeter.analysis.models.origin import OWN_PROGRAM, SOLVEMETER, STUDY, STUDY_MACHINE, Origin
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import PARAMETER_PREFIX

#: Returns the default grid for a size and a number of compute ranks.
GridRule = Callable[[int, int], str]
_MIN_JOBS = 6
_COLUMNS = (
    *REQUIRED,
    *OPTIONAL,
    *EXTRA_SETTINGS,
    "source",
    "kernel",
    "flags",
    "blas_threads",
    "cpu",
)
_IS_FROM_STUDY = pl.col("source").eq_missing(STUDY)
_IS_FROM_CAMPAIGN = pl.col("source").eq_missing("campaign")


@dataclass(frozen=True)
class TrainingJobs:
    """The training data of a job model.

    The model learns costs from `jobs`. It learns which configurations fail from `tried`, which has
    the jobs of every status.
    """

    jobs: pl.DataFrame
    tried: pl.DataFrame
    origin: Origin
    energy_is_estimate: bool
    notes: list[str]


def training_jobs(
    paths: Sequence[Path], statuses: Sequence[str], where: Where, grid_rule: GridRule | None = None
) -> TrainingJobs:
    """Read the files and select the jobs to train a job model on.

    Of the jobs that match `where` and `statuses`, the selection has the solves or, if there are
    none, the jobs of the user's own programs. Only the largest group with the same conditions, such
    as CPU and MPI, is kept. Grids may differ if they are all the default that `grid_rule` gives.
    Raise `InputError` if there are too few, or if the C6EnPLS study's jobs are mixed with others.
    """
    every_job = with_columns_present(read_jobs(paths), *_COLUMNS)
    jobs = matching(every_job, where)
    has_solves = len(jobs.drop_nulls(REQUIRED)) > 0
    usable_among = _solves if has_solves else _own_programs
    selection = _largest_selection(jobs, usable_among(jobs), statuses, grid_rule)
    origin = _origin_of(selection.jobs, has_solves)

    # Failed jobs count whichever statuses were chosen. A job that left no result names no CPU.
    where_without_status = [
        pair for pair in where if resolve_column(pair[0], jobs.columns) != "status"
    ]
    tried = usable_among(matching(every_job, where_without_status)).filter(
        (origin.implementation == STUDY) == _IS_FROM_STUDY,
        pl.col("cpu").is_null() | pl.col("cpu").eq_missing(selection.jobs["cpu"][0]),
    )
    return TrainingJobs(
        selection.jobs, tried, origin, selection.energy_is_estimate, selection.notes
    )


def _solves(jobs: pl.DataFrame) -> pl.DataFrame:
    """Return the jobs that are solves, with defaults for settings that were not recorded."""
    return jobs.drop_nulls(REQUIRED).with_columns(
        pl.col("random_faults").fill_null(0),
        pl.col("fault_mode").fill_null("wipe"),
        pl.col("nrhs").fill_null(1),
        threads=pl.coalesce("threads", "blas_threads", 1),
        command=pl.lit(None, pl.String),
    )


def _own_programs(jobs: pl.DataFrame) -> pl.DataFrame:
    """Return the jobs of the user's own programs: campaign commands, and runs with parameters.

    A campaign job keeps only the parameters that appear in its command, since only those are known
    before it runs. For any other run, `command` is cut to its first word. Runs of solvemeter's
    kernels are left out, as are jobs with no command, rank count or node count.
    """
    command, columns = (
        pl.col("command"),
        [n for n in jobs.columns if n.startswith(PARAMETER_PREFIX)],
    )
    has_parameters = pl.any_horizontal(False, *(pl.col(name).is_not_null() for name in columns))
    jobs = jobs.filter(pl.col("kernel").is_null(), _IS_FROM_CAMPAIGN | has_parameters)

    def if_set_beforehand(column: str) -> pl.Expr:
        field = rf"\{{{re.escape(column.removeprefix(PARAMETER_PREFIX))}\W"
        return pl.when(~_IS_FROM_CAMPAIGN | command.str.contains(field)).then(pl.col(column))

    return jobs.with_columns(
        *map(if_set_beforehand, columns),
        command=pl.when(_IS_FROM_CAMPAIGN).then(command).otherwise(command.str.extract(r"^(\S+)")),
        compute_ranks=pl.coalesce("compute_ranks", "ranks"),
    ).drop_nulls(["command", "ranks", "nodes"])


def _origin_of(jobs: pl.DataFrame, has_solves: bool) -> Origin:
    if jobs.select(_IS_FROM_STUDY.all()).item():
        return Origin(STUDY, STUDY_MACHINE)
    return Origin(SOLVEMETER if has_solves else OWN_PROGRAM, jobs["cpu"][0])


def _has_default_grids(jobs: pl.DataFrame, grid_rule: GridRule) -> bool:
    """Return whether every direct solve is on the grid that `run` would choose for it."""
    names = "grid", "size", "compute_ranks"
    direct = with_columns_present(jobs, *names).filter(pl.col("rtol").is_null())
    shapes = direct.select(names).unique().rows()
    return all(None not in shape and shape[0] == grid_rule(*shape[1:]) for shape in shapes)


def _largest_selection(
    jobs: pl.DataFrame, usable: pl.DataFrame, statuses: Sequence[str], grid_rule: GridRule | None
) -> Selection:
    """Return the `usable` jobs' group with the most jobs under the same conditions, such as CPU.

    Only jobs with the given `statuses` count. The notes report the rest of `jobs`, of which
    `usable` is a part. A peak power that is flagged as below the mean becomes null. Raise
    `InputError` if the group is too small, or if the C6EnPLS study's jobs are mixed with others.
    """
    from_study = usable.filter(_IS_FROM_STUDY)
    if 0 < len(from_study) < len(usable):
        raise InputError(
            "a model describes one implementation, but the files mix the C6EnPLS study's jobs with "
            f"others; leave one kind out, or pick the study's with --where source={STUDY}"
        )
    # The model should learn the settings that a campaign sweeps, so those jobs are pooled. Single
    # runs may differ in more than they record, so they are kept apart by more settings.
    is_swept = usable.select(_IS_FROM_CAMPAIGN.all()).item()
    separate_by = ["disk_checkpoints", "pivoting"] if is_swept else SEPARATING_SETTINGS
    if not (grid_rule and _has_default_grids(usable, grid_rule)):
        separate_by = [*separate_by, "grid"]
    selection, *others = select_jobs(usable, statuses, separate_by)
    notes, is_wanted = selection.notes, pl.col("status").is_in(statuses)
    if lacking := len(jobs.filter(is_wanted)) - len(usable.filter(is_wanted)):
        notes.append(f"jobs without a solver's settings, left out: {lacking:,}")
    if others:
        rest = ", or ".join(f"the {len(other.jobs):,} with {other.label}" for other in others)
        notes.append(f"only jobs with {selection.label} are used; --where picks {rest}")
    if len(selection.jobs) < _MIN_JOBS:
        raise InputError(
            f"training needs {_MIN_JOBS} jobs of solvers, of a campaign's command, or of a "
            f"program with parameters, and there are {len(selection.jobs)} ({'; '.join(notes)})"
        )
    is_wrong = pl.col("flags").str.contains("peak-below-mean").fill_null(False)
    if wrong := len(selection.jobs.filter(is_wrong)):
        notes.append(f"jobs flagged peak-below-mean, left out of peak power: {wrong:,}")
    peak = pl.when(~is_wrong).then(TARGETS["peak_power"].column)
    return replace(selection, jobs=selection.jobs.with_columns(peak))
