"""Selecting the jobs that a statistic or a model may pool, with notes on all that are left out."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs.schema import OVERSUBSCRIBED, count_values, with_columns_present
from solvemeter.harness.records.result import SUCCEEDED

#: The statuses of jobs that ran to completion. The unrecovered jobs of the C6EnPLS study did, so
#: their time and energy are those of a solve.
RAN_TO_THE_END = (*SUCCEEDED, "unrecovered")

#: By default, jobs that differ in these settings are not pooled.
SEPARATING_SETTINGS = ("nrhs", "disk_checkpoints", "blas_threads", "pivoting")


@dataclass(frozen=True)
class Target:
    """A column of the job table that models predict and reports summarise."""

    column: str
    title: str
    unit: str


TARGETS = {
    "energy": Target("energy_joules", "Energy", "J"),
    "runtime": Target("runtime_seconds", "Runtime", "s"),
    "mean_power": Target("mean_power_watts", "Mean power", "W"),
    "peak_power": Target("peak_power_watts", "Peak power", "W"),
}
_COUNTS = ("nrhs", "repetitions", "threads", "blas_threads")
#: The columns that `select_jobs` needs.
COLUMNS = (
    *("status", "solver", "resumed_from_step", "energy_measured", "energy_scope", *_COUNTS),
    *("restarts", "energy_complete", "checkpoint_dir", "checkpoints_missed", "gemm"),
    *("estimate_watts_per_core", "solve_energy_joules", "solvemeter_version", "flags"),
    *("matrix", "matrix_hash", "solver_hash", "source"),
    *("faults", "faults_injected", "flips", "flips_injected"),
    *("cpu", "mpi", "blas", "blas_kernel", *(target.column for target in TARGETS.values())),
)
#: How the energy of a job that is not a solve was estimated, or null for any other job. Version
#: 0.1.0 counted a different set of processes, so its estimates are not pooled with later ones.
ESTIMATE_METHOD = pl.when(
    pl.col("solver").is_null(), pl.col("estimate_watts_per_core").is_not_null()
).then(
    pl.when(pl.col("solvemeter_version").fill_null("0.1.0") == "0.1.0")
    .then(pl.lit("of 0.1.0"))
    .otherwise(pl.lit("current"))
)
#: A label shows this much of a matrix's hash: the method, and at least eight hexadecimal digits.
_HASH_CHARACTERS = 26


@dataclass(frozen=True)
class Selection:
    """Jobs that ran under the same conditions, and can therefore be pooled.

    Their energy is either all measured, with one scope, or all estimated. `label` names the
    conditions that distinguish them from the other jobs of their table, and is empty if there are
    none.
    """

    jobs: pl.DataFrame
    label: str
    energy_is_estimate: bool
    notes: list[str]


def select_jobs(
    jobs: pl.DataFrame,
    statuses: Collection[str],
    separate_by: Collection[str] = SEPARATING_SETTINGS,
) -> list[Selection]:
    """Split the usable jobs with the given statuses into groups that can be pooled.

    The group with the most jobs comes first, and there is always at least one, which may be empty.
    The jobs of a group have the same conditions, such as CPU, MPI and energy scope. Jobs that were
    restarted or resumed, missed checkpoints, or did not get their faults are left out, with a note.
    Energy that is partly missing, or is estimated where other jobs' is measured, becomes null.

    `separate_by` names settings that also count as conditions, because the caller does not allow
    for them. It may have "nrhs", "disk_checkpoints", "blas_threads", "grid" and "pivoting".
    """
    jobs = with_columns_present(jobs, *COLUMNS)
    is_wanted = pl.col("status").is_in(list(statuses))
    is_from_start = pl.col("resumed_from_step").is_null()
    is_first_attempt = pl.col("restarts").fill_null(0) == 0
    notes = []
    if others := count_values(jobs.filter(~is_wanted)["status"]):
        notes.append(f"jobs left out: {others}")
    if restarted := len(jobs.filter(is_wanted & ~is_first_attempt)):
        notes.append(f"jobs that were started again after a loss, left out: {restarted:,}")
    if resumed := len(jobs.filter(is_wanted & is_first_attempt & ~is_from_start)):
        notes.append(f"jobs that resumed from a checkpoint, so are partial, left out: {resumed:,}")
    complete = jobs.filter(is_wanted & is_from_start & is_first_attempt)
    used = complete.filter(pl.col("checkpoints_missed").fill_null(0) == 0)
    if missed := len(complete) - len(used):
        notes.append(f"jobs that could not write all their checkpoints, left out: {missed:,}")
    lacks_flips = pl.col("flips").is_not_null() & (pl.col("flips_injected") == 0)
    lacks_faults = (pl.col("faults") > 0) & (pl.col("faults_injected") == 0)
    if spared := len(used.filter(lacks_flips | lacks_faults)):
        notes.append(f"jobs whose faults or flips never occurred, left out: {spared:,}")
        used = used.remove(lacks_flips | lacks_faults)
    conditions = _conditions(used, separate_by)
    if not (varied := [column for column in conditions if column.n_unique() > 1]):
        return [_selection(used, "", notes)]
    groups = sorted(used.group_by(varied, maintain_order=True), key=lambda group: -len(group[1]))
    return [_selection(own, ", ".join(map(_describe, varied, key)), notes) for key, own in groups]


def _conditions(jobs: pl.DataFrame, separate_by: Collection[str]) -> pl.DataFrame:
    """Return each job's conditions: the facts that affect its results but are not compared.

    Reports and models do not allow for them, so jobs that differ in one must not be pooled.
    `separate_by` names settings to include in addition to the fixed conditions.
    """

    def commonest(column: pl.Expr) -> pl.Expr:
        return column.drop_nulls().mode().sort().first()

    def if_unusual(column: pl.Expr, *among: str | pl.Expr) -> pl.Expr:
        is_unusual = column != commonest(column).over(*among)
        return pl.when(is_unusual).then(column).otherwise(pl.lit("as usual"))

    scope, has_no_disk = pl.col("energy_scope"), pl.col("checkpoint_dir").is_null()
    assumed_watts = pl.when(pl.col("energy_measured").ne_missing(True)).then(
        "estimate_watts_per_core"
    )
    matrix_hash = pl.col("matrix_hash").str.head(_HASH_CHARACTERS)
    # Direct and iterative solves hash a matrix differently.
    is_name_reused = matrix_hash.n_unique().over("matrix", matrix_hash.str.head(3)) > 1
    is_edited = pl.col("solver_hash").n_unique().over("solver") > 1
    # A measured command names no MPI, which must not keep it from its campaign's solvers.
    is_campaigns_command = pl.col("solver").is_null() & (pl.col("source") == "campaign")
    solvers_mpi = commonest(pl.col("mpi").filter(pl.col("solver").is_not_null()))
    derived = {
        "nrhs": pl.col("nrhs").fill_null(1),
        "disk_checkpoints": pl.when(has_no_disk).then(pl.lit("off")).otherwise(pl.lit("on")),
        "blas_threads": pl.coalesce("threads", "blas_threads", 1),
        "pivoting": pl.col("pivoting").fill_null("unset"),
        "grid": if_unusual(pl.col("grid"), "compute_ranks", pl.col("rtol").is_null()),
    }
    # The threads of a traced program need not be those of a BLAS.
    titles = {} if jobs["solver"].count() else {"blas_threads": "threads"}
    return with_columns_present(jobs, "grid", "compute_ranks", "pivoting", "rtol").select(
        pl.col("repetitions").fill_null(1),
        "cpu",
        pl.col("mpi").fill_null(pl.when(is_campaigns_command).then(solvers_mpi)),
        *(derived[name].alias(titles.get(name, name)) for name in separate_by),
        # Another library's solver has its own BLAS, so only a difference within a solver counts.
        blas=if_unusual(pl.concat_str("blas", "blas_kernel", separator=" "), "solver"),
        # Files with no `gemm` come from slower solvers: IMe with 50% more operations, or slower LU.
        gemm=if_unusual(pl.col("gemm").fill_null("unknown"), "solver"),
        energy_scope=pl.when("energy_measured").then(scope).otherwise(commonest(scope)),
        estimate_watts_per_core=assumed_watts.fill_null(commonest(assumed_watts)),
        estimate_method=ESTIMATE_METHOD.fill_null(commonest(ESTIMATE_METHOD)),
        matrix_hash=pl.when(is_name_reused).then(matrix_hash).otherwise(pl.lit("as usual")),
        solver_hash=pl.when(is_edited).then("solver_hash").otherwise(pl.lit("as usual")),
    )


def _describe(condition: pl.Series, value: object) -> str:
    return f"{condition.name} {'unknown' if value is None else setting_text(value)}"


def _selection(used: pl.DataFrame, label: str, omissions: list[str]) -> Selection:
    """Build a `Selection`, with null for any energy that cannot be pooled with the rest.

    That is energy which is partly missing, or is estimated where other jobs' energy is measured.
    `omissions` are notes on the jobs that were already left out.
    """
    notes = [f"jobs used: {count_values(used['status']) or 'none'}", *omissions]
    if used["solvemeter_version"].n_unique() > 1:
        versions = count_values(used["solvemeter_version"].fill_null("unknown"))
        notes.append(f"jobs were recorded by different versions of solvemeter: {versions}")
    if crowded := used["flags"].str.contains(OVERSUBSCRIBED).sum():
        notes.append(f"jobs that were slowed by having more threads than cores: {crowded:,}")
    is_partial = pl.col("energy_complete").eq_missing(False)
    if partial := used.filter(is_partial)["energy_joules"].count():
        notes.append(f"jobs whose energy is partly missing, left out of energy: {partial:,}")
        used = used.with_columns(pl.when(~is_partial).then(pl.col(r"^.*_(joules|watts)$")))
    has_energy = pl.coalesce("energy_joules", "solve_energy_joules").is_not_null()
    is_estimate = has_energy & pl.col("energy_measured").ne_missing(True)
    estimates = used.select(is_estimate.sum()).item()
    only_estimates = 0 < estimates == used.select(has_energy.sum()).item()
    if only_estimates:
        notes.append("all energy is an estimate from CPU time: no job had a meter")
    elif estimates:
        notes.append(f"jobs whose energy is only an estimate, left out of energy: {estimates:,}")
        used = used.with_columns(pl.when(~is_estimate).then(pl.col("^(solve_)?energy_joules$")))
    if "components" in used["energy_scope"]:
        notes.append("energy is the sum of the metered components, not that of whole nodes")
    return Selection(used, label, only_estimates, notes)
