"""Selecting the measured jobs that `advise` uses, and counting the others by reason.

The reasons are keys of `jobs_unused` in the `--json` output.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from solvemeter.analysis.comparison.configurations import (
    ADDED_SECONDS,
    DEPENDENT_SETTINGS,
    USUAL_LABEL,
    Configurations,
    describe,
    read_for_comparison,
    with_normalised_settings,
)
from solvemeter.analysis.comparison.metrics import Tariff
from solvemeter.analysis.comparison.paired import IS_FAULT_FREE, PROTECTION
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.jobs.dataset import read_phases
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.jobs.selection import select_jobs
from solvemeter.analysis.models.advice.planner import Planner
from solvemeter.analysis.models.advice.question import (
    DIRECT_PROTECTIONS,
    ITERATIVE_PROTECTIONS,
    Strategy,
)
from solvemeter.analysis.models.advice.scaling_laws import DIRECT, ITERATIVE, Growth
from solvemeter.analysis.models.advice.validity import StrategyOutcomes
from solvemeter.analysis.models.jobs.outcomes import INCONCLUSIVE_STATUSES
from solvemeter.errors import InputError
from solvemeter.harness.records.result import SUCCEEDED

#: The settings over which costs are interpolated and extrapolated.
POINT = ("size", "compute_ranks")
_IS_PLAIN = (pl.col("tolerance") == 0) & IS_FAULT_FREE & ~pl.col("disk_checkpoints")
#: A solve's time in the solver's own steps, without the time that protection and faults added.
WORK_SECONDS = pl.col("solve_seconds") - pl.when(_IS_PLAIN).then(0).otherwise(ADDED_SECONDS)
_MORE_COLUMNS = ("cores_per_node", "ranks_by_host", "flags")
_NEEDED_COLUMNS = (
    *_MORE_COLUMNS,
    "source",
    "size",
    "solve_seconds",
    "precision",
    "flips",
    "poisson",
)
#: A solve that lasts fewer ticks of its clock shows nothing about how the time grows.
_MIN_TICKS = 3
#: Of several measured precisions, the default of `run` is taken.
_PREFERRED_PRECISION = "double"


@dataclass(frozen=True)
class Evidence:
    """The measured jobs that `advise` works from, grouped by strategy.

    `jobs` has the usable jobs of each strategy, which agree in all settings except size, compute
    ranks, block size, grid and nodes. `settings` has those common settings, to which the advice
    applies. `obstacles` explains why the costs of a strategy cannot be estimated from its jobs.
    `all_jobs` has the solved jobs of all strategies, usable or not, and `restarted` has those that
    were restarted after a failure.

    `unused` counts the jobs that are in neither `jobs` nor `restarted`, by reason. `tick_seconds`
    is the resolution of the solve times. `outcomes` records where each strategy solved or failed.
    """

    jobs: dict[Strategy, pl.DataFrame]
    obstacles: dict[Strategy, str]
    all_jobs: pl.DataFrame
    restarted: pl.DataFrame
    unused: Counter[str]
    tick_seconds: float
    configurations: Configurations
    settings: dict[str, Any]
    outcomes: dict[Strategy, StrategyOutcomes]
    planner: Planner

    @property
    def is_iterative(self) -> bool:
        return "rtol" in self.settings

    @property
    def protections(self) -> tuple[str, ...]:
        return ITERATIVE_PROTECTIONS if self.is_iterative else DIRECT_PROTECTIONS

    @property
    def growth(self) -> Growth:
        return ITERATIVE if self.is_iterative else DIRECT


def read_evidence(
    paths: Sequence[Path], where: Where, planner: Planner, is_poisson: bool = False
) -> Evidence:
    """Read the measured jobs from the files, and group the usable ones by protection strategy.

    Of the jobs that match `where`, only the largest group with the same machine and settings is
    used, preferably one in double precision. With `is_poisson`, only jobs that solved a Poisson
    problem count. Raise `InputError` if no job is usable.
    """
    unused = Counter[str]()
    read = with_columns_present(read_for_comparison(paths, where, _MORE_COLUMNS), *_NEEDED_COLUMNS)
    if is_poisson:
        read = _keep(read, pl.col("poisson").is_not_null(), "they had no Poisson problem", unused)
    jobs = _with_start_up_times(_solved(read, unused), paths)
    tick_seconds = _tick_seconds(jobs)
    configurations = _commonest_conditions(jobs, unused)

    free = (*POINT, *PROTECTION, *DEPENDENT_SETTINGS)
    varied = (name for name in configurations.settings if configurations.jobs[name].n_unique() > 1)
    settings = [name for name in varied if name not in free]
    jobs = _commonest_settings(configurations.jobs.remove("was_restarted"), settings, unused)
    restarted = _matching_restarts(
        configurations.jobs.filter("was_restarted"), jobs, settings, unused
    )

    usable, obstacles = {}, {}
    for strategy, own in _by_strategy(jobs, planner).items():
        own = _comparable(own, tick_seconds, unused)
        if obstacle := _obstacle(strategy, own, tick_seconds, planner):
            obstacles[strategy] = obstacle
            unused[f"{strategy.solver} is not priced, as {obstacle}"] += len(own)
        else:
            reason = "their protection and faults were not timed apart from their steps"
            usable[strategy] = _keep(own, WORK_SECONDS > 0, reason, unused)
    if not usable:
        raise _no_usable_job(unused + Counter({"they were started again": len(restarted)}))

    fixed = [name for name in configurations.settings if name not in free]
    failed = _matching_failures(read, jobs, [*fixed, "cpu", "mpi"])
    outcomes = _outcomes_by_strategy(jobs, failed, planner)
    taken = _common_settings(
        jobs, [name for name in fixed if name in (*settings, *configurations.shared)]
    )
    return Evidence(
        usable,
        obstacles,
        jobs,
        restarted,
        +unused,
        tick_seconds,
        configurations,
        taken,
        outcomes,
        planner,
    )


def list_reasons(unused: Counter[str]) -> list[str]:
    """Return a note for each reason why jobs were left out, with its count, the commonest first."""
    return [
        f"{count:,} {'job' if count == 1 else 'jobs'} left out: {reason}"
        for reason, count in (+unused).most_common()
    ]


def _no_usable_job(unused: Counter[str]) -> InputError:
    return InputError(f"no job is a timed solve to advise from ({'; '.join(list_reasons(unused))})")


def _keep(jobs: pl.DataFrame, is_kept: pl.Expr, reason: str, unused: Counter[str]) -> pl.DataFrame:
    """Return the jobs that satisfy `is_kept`, and count the others in `unused` under `reason`."""
    kept = jobs.filter(is_kept)
    unused[reason] += len(jobs) - len(kept)
    return kept


def _solved(jobs: pl.DataFrame, unused: Counter[str]) -> pl.DataFrame:
    """Return the timed solves that succeeded and missed no checkpoint, and count the others.

    A solve that resumed another job's checkpoint is left out too. A job that was restarted after a
    failure is kept, and marked in the new column `was_restarted`. `unused` gets the counts, by
    reason.
    """
    is_solve = pl.col("solver").is_not_null() & pl.col("size").is_not_null()
    jobs = _keep(jobs, is_solve, "they are not solves", unused)
    for status in jobs["status"].unique(maintain_order=True):
        if status not in SUCCEEDED:
            reason = f"they did not solve their system ({status})"
            jobs = _keep(jobs, pl.col("status").ne_missing(status), reason, unused)

    jobs = jobs.with_columns(was_restarted=pl.col("restarts").fill_null(0) > 0)
    conditions = {
        "they had flipped bits": pl.col("flips").is_null(),
        "they have no solve time": pl.col("solve_seconds").is_not_null(),
        "they resumed from a checkpoint, so their time is partial": (
            pl.col("resumed_from_step").is_null() | pl.col("was_restarted")
        ),
        "they could not write all of their checkpoints": (
            pl.col("checkpoints_missed").fill_null(0) == 0
        ),
    }
    for reason, is_kept in conditions.items():
        jobs = _keep(jobs, is_kept, reason, unused)
    return jobs


def _with_start_up_times(jobs: pl.DataFrame, paths: Sequence[Path]) -> pl.DataFrame:
    """Add the load, launch and restart time of each job, from the phases recorded in `paths`.

    `load_seconds` is the time to load or generate the matrix. `launch_seconds` is the time that the
    job spent in start-up and shutdown or, if it has no phases, all of its time outside the solve.
    `restart_seconds` is the mean time from the end of an attempt until the next was ready to
    continue. Each is null where it was not measured.
    """
    seconds = pl.col("end_seconds") - pl.col("start_seconds")
    is_restart, is_load = pl.col("phase") == "restart", pl.col("phase") == "generate"
    is_reload = is_load & is_restart.shift(1, fill_value=False)
    restarts = is_reload.sum()
    times = (
        read_phases(paths)
        .filter(~pl.col("phase").is_in(["startup", "shutdown"]))
        .group_by("job")
        .agg(
            load_seconds=seconds.filter(is_load).first(),
            phases_seconds=pl.max("end_seconds") - pl.min("start_seconds"),
            restart_seconds=pl.when(restarts > 0).then(
                seconds.filter(is_restart | is_reload).sum() / restarts
            ),
        )
    )
    solves_seconds = pl.col("solve_seconds") * pl.col("repetitions").fill_null(1)
    outside = pl.col("runtime_seconds") - pl.coalesce("phases_seconds", solves_seconds)
    # The clock of a single run starts when its ranks are already up.
    saw_launch = pl.col("source").ne_missing("run") & (outside > 0)
    jobs = jobs.join(times, "job", "left", maintain_order="left")
    return jobs.with_columns(launch_seconds=pl.when(saw_launch).then(outside))


def _tick_seconds(jobs: pl.DataFrame) -> float:
    """Return the solve times' resolution: 1 s if all imported times are whole seconds, else 0.

    Another program may record whole seconds. solvemeter's own times are exact for this purpose, so
    the result is 0 if no job was imported.
    """
    imported = jobs.filter(~pl.col("source").is_in(["run", "campaign"]))["solve_seconds"]
    return 1.0 if len(imported) and (imported % 1 == 0).all() else 0.0


def _preference(jobs: pl.DataFrame) -> tuple[bool, int]:
    """Return a sort key for a group of jobs: whether any has double precision, then their count."""
    return _PREFERRED_PRECISION in jobs["precision"].to_list(), len(jobs)


def _commonest_conditions(jobs: pl.DataFrame, unused: Counter[str]) -> Configurations:
    """Return the configurations of the most jobs that share a machine and its libraries.

    A group with double precision wins over a larger one. The other jobs, and those left out for
    sharing a node with other work, are counted in `unused`. Raise `InputError` if no job remains.
    """
    # `select_jobs` would leave out restarted jobs, but they alone show what a restart costs.
    jobs = jobs.with_columns(has_resumed=pl.col("resumed_from_step").is_not_null())
    selections = select_jobs(jobs.drop("restarts", "resumed_from_step"), SUCCEEDED, ["nrhs"])
    largest, *others = sorted(selections, key=lambda each: _preference(each.jobs), reverse=True)
    if not (configurations := Configurations.of(largest, Tariff())):
        raise _no_usable_job(unused)
    for other in others:
        reason = f"only the jobs with {largest.label} are used; --where chooses others"
        unused[reason] += len(other.jobs)
    unused["they shared a node with other work"] += len(largest.jobs) - len(configurations.jobs)
    return configurations


def _commonest_settings(
    jobs: pl.DataFrame, settings: Sequence[str], unused: Counter[str]
) -> pl.DataFrame:
    """Return the largest group of jobs that agree in the settings, preferring double precision.

    The other jobs are counted in `unused`.
    """
    if not settings or jobs.is_empty():
        return jobs
    largest = max(jobs.partition_by(settings, maintain_order=True), key=_preference)
    chosen = describe(largest.row(0, named=True), settings) or USUAL_LABEL
    reason = f"only the jobs with {chosen} are used; --where chooses others"
    unused[reason] += len(jobs) - len(largest)
    return largest


def _matching_restarts(
    restarted: pl.DataFrame, jobs: pl.DataFrame, settings: Sequence[str], unused: Counter[str]
) -> pl.DataFrame:
    """Return the restarted jobs that have the same settings as `jobs`, and count the others.

    The placement may differ, since a restart places its ranks anew.
    """
    names = [name for name in settings if name != "placement"] if len(jobs) else []
    is_alike = pl.all_horizontal(True, *(pl.col(name).eq_missing(jobs[name][0]) for name in names))
    return _keep(restarted, is_alike, "they were started again, with other settings", unused)


def _common_settings(jobs: pl.DataFrame, names: Sequence[str]) -> dict[str, Any]:
    """Return the value of each named setting that is set and equal in all of the jobs."""
    alike = (name for name in names if jobs[name].n_unique() == 1)
    return {name: jobs[name][0] for name in alike if jobs[name][0] is not None}


def _matching_failures(
    read: pl.DataFrame, solved: pl.DataFrame, names: Sequence[str]
) -> pl.DataFrame:
    """Return the failed jobs whose settings match the solved jobs', as far as they are recorded.

    `read` has the jobs of every status, and `names` are the settings to compare. A job that lost
    more ranks than its tolerance had to fail, so it is left out. So is a job with one of the
    `INCONCLUSIVE_STATUSES`.
    """
    failed = with_normalised_settings(
        read.filter(~pl.col("status").is_in([*SUCCEEDED, *INCONCLUSIVE_STATUSES]))
    )
    losses = pl.sum_horizontal("faults", "random_faults", "faults_from_outside")
    return failed.drop_nulls(["solver", *POINT]).filter(
        losses <= pl.col("tolerance").fill_null(0),
        pl.col("flips").is_null(),
        *(
            pl.col(name).is_null() | pl.col(name).is_in(solved[name].drop_nulls().implode())
            for name in names
        ),
    )


def _outcomes_by_strategy(
    solved: pl.DataFrame, failed: pl.DataFrame, planner: Planner
) -> dict[Strategy, StrategyOutcomes]:
    """Return, for each strategy, the sizes and rank counts at which it solved or failed.

    A protection also counts as failed where it was not tried and most jobs of its unprotected
    solver failed.
    """
    columns = (
        "job",
        "status",
        "disk_checkpoints",
        "solver",
        "tolerance",
        "faults",
        "protection",
        *POINT,
    )
    both = pl.concat([solved.select(columns), failed.select(columns)], how="vertical_relaxed")
    groups, outcomes = _by_strategy(both, planner), {}
    for strategy, own in groups.items():
        plain = groups.get(Strategy("none", strategy.solver, 0), own)
        untried = plain.join(own, POINT, how="anti")
        has_failed = pl.col("status").is_in(SUCCEEDED).mean().over(POINT) < 0.5
        outcomes[strategy] = StrategyOutcomes.of(pl.concat([own, untried.filter(has_failed)]))
    return outcomes


def _by_strategy(jobs: pl.DataFrame, planner: Planner) -> dict[Strategy, pl.DataFrame]:
    jobs = jobs.with_columns(pl.col("tolerance", "faults").fill_null(0))
    defaults = {solver: protections[0] for solver, protections in planner.protections.items()}
    default = pl.col("solver").replace_strict(defaults, default="checkpoints")
    in_memory = pl.when(pl.col("tolerance") > 0).then(pl.coalesce("protection", default))
    kind = pl.when("disk_checkpoints").then(pl.lit("disk")).otherwise(in_memory.fill_null("none"))
    jobs = jobs.with_columns(kind=kind).sort(
        "disk_checkpoints", "solver", "tolerance", "kind", maintain_order=True
    )
    groups = jobs.partition_by("kind", "solver", "tolerance", as_dict=True)
    return {Strategy(*key): own for key, own in groups.items()}


def _comparable(jobs: pl.DataFrame, tick_seconds: float, unused: Counter[str]) -> pl.DataFrame:
    """Return the jobs of one strategy that can be averaged at each size and rank count.

    They have one fault mode, which is real kills if any job recovered from one. At each size and
    rank count they have the commonest block size, grid and node count, and a mean solve time of at
    least three times `tick_seconds`. The other jobs are counted in `unused`.
    """
    is_killed = pl.col("fault_mode") == "kill"
    prefers_kills = (is_killed & (pl.col("recoveries") > 0)).any() | is_killed.all()
    reason = "others of their protection have the other fault mode; --where chooses"
    jobs = _keep(jobs, is_killed == prefers_kills, reason, unused)

    variant = pl.struct("protection", "copy_every")
    reason = "others of their protection have another interval between copies; --where chooses"
    jobs = _keep(jobs, variant.eq_missing(variant.mode().sort().first()), reason, unused)

    jobs = jobs.with_columns(alike=pl.len().over(*POINT, *DEPENDENT_SETTINGS))
    jobs = jobs.sort(-pl.col("alike").cast(pl.Int64), *DEPENDENT_SETTINGS, maintain_order=True)
    as_first = (pl.col(name).eq_missing(pl.first(name).over(POINT)) for name in DEPENDENT_SETTINGS)
    reason = (
        "others of their size and ranks have another block, grid or node count; --where chooses"
    )
    jobs = _keep(jobs, pl.all_horizontal(as_first), reason, unused)

    mean_seconds = pl.col("solve_seconds").fill_null(0).mean().over(POINT)
    is_resolved = (mean_seconds >= _MIN_TICKS * tick_seconds) & (pl.col("solve_seconds") > 0)
    return _keep(jobs, is_resolved, "they were too short for their clock", unused)


def _flags_to_measure(strategy: Strategy) -> str:
    flags = [f"--solver {strategy.solver}"]
    flags += [f"--tolerance {strategy.tolerance} --fault 0@0.5"] if strategy.tolerance else []
    flags += ["--protection reconstruction"] if strategy.protection == "reconstruction" else []
    flags += ["--checkpoint-dir DIR"] if strategy.is_on_disk else []
    return " ".join(flags)


def _obstacle(
    strategy: Strategy, jobs: pl.DataFrame, tick_seconds: float, planner: Planner
) -> str | None:
    """Return why a strategy's costs cannot be estimated from its jobs, or None if they can."""

    def any_job(condition: pl.Expr) -> bool:
        return not jobs.filter(condition, WORK_SECONDS > 0).is_empty()

    if jobs.is_empty():
        return f"its solves are too short for a clock that ticks every {tick_seconds:g} s"
    if strategy.protection != "none" and strategy.solver not in planner.protections:
        return f"run has no such protection for {strategy.solver}, and no job shows a recovery"
    if not any_job(pl.lit(True)):
        is_from_campaign = "campaign" in jobs["source"]
        remedy = f"measure it with solvemeter run {_flags_to_measure(strategy)}"
        if is_from_campaign:
            remedy = "this dataset lacks its jobs' phases, so collect it again"
        return f"its protection was not timed apart from its steps; {remedy}"
    if strategy.tolerance and not any_job(pl.col("encode_seconds") > 0):
        return "no job has the time of its encoding"
    takes_checkpoints = strategy.protection in ("checkpoints", "disk")
    if takes_checkpoints and not any_job(pl.col("first_checkpoint_seconds") > 0):
        return "no job took a checkpoint; run it with a smaller --checkpoint-every"
    has_recovered = (pl.col("recoveries") > 0) & (pl.col("recover_seconds") > 0)
    if strategy.is_in_memory and not any_job(has_recovered):
        return 'no job recovered from a fault; run it with --fault, or faults = "tolerance"'
    return None
