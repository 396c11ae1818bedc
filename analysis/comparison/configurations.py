"""Grouping jobs into configurations: sets of jobs that agree in every setting.

The jobs of one configuration differ only by chance, so they give its medians and their intervals.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from solvemeter.analysis.comparison.metrics import Metric, Tariff, bounds_of, with_derived_metrics
from solvemeter.analysis.comparison.whole_seconds import (
    WHOLE_SECOND_COLUMNS,
    median_with_clock_error,
    reading_column,
    whole_readings,
    with_shifted_readings,
)
from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs import selection
from solvemeter.analysis.jobs.columns import Where, present_columns, read_matching
from solvemeter.analysis.jobs.schema import OVERSUBSCRIBED, with_columns_present
from solvemeter.analysis.jobs.selection import RAN_TO_THE_END, Selection, select_jobs
from solvemeter.analysis.uncertainty import Estimate, median_of_repetitions
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import (
    DIMENSIONS,
    ENVIRONMENT_PREFIX,
    HALFWAY,
    PARAMETER_PREFIX,
)

_LEADING_SETTINGS = ("solver", "kernel", "command", "size", "compute_ranks", "tolerance", "faults")
_NOT_SWEPT = ("system", "rhs", "faults_from_outside", "disk_checkpoints", "repetitions")
#: The settings that identify a configuration, in the order in which they are shown. The user's
#: parameters and environment variables come after them.
SETTINGS = [
    n
    for n in dict.fromkeys([*_LEADING_SETTINGS, *DIMENSIONS, *_NOT_SWEPT])
    if n not in ("checkpoint_dir", "poisson")
]
#: Unless the user sets them, these settings are determined by the others.
DEPENDENT_SETTINGS = ("nodes", "grid", "block")
#: The label of a configuration for which `describe` returns an empty string.
USUAL_LABEL = "the usual settings"
#: The parts of a solve's time that are spent on protection and faults, and their sum.
PARTS_OF_A_SOLVE = ("encode_seconds", "checkpoint_seconds", "recover_seconds", "redone_seconds")
ADDED_SECONDS = pl.sum_horizontal(PARTS_OF_A_SOLVE, ignore_nulls=False)
TIMES_AND_ENERGIES = ("solve_seconds", "runtime_seconds", "solve_energy_joules", "energy_joules")
#: The columns that `log_moments` gives.
LOG_MOMENTS = ("mean", "median", "variance", "count", "slack_down", "slack_up", "rounding")
_NEEDED_COLUMNS = (
    *SETTINGS,
    *TIMES_AND_ENERGIES,
    *PARTS_OF_A_SOLVE,
    *("first_checkpoint_seconds", "redone_steps", "gigaflop", "iterations", "poisson"),
    *("source", "program", "parameters", "ranks", "hosts", "fault_schedule", "node_shared"),
    *("recoveries", "solve_energy_too_short"),
    *WHOLE_SECOND_COLUMNS,
    *("mean_power_watts", "command_without_output"),
)
#: The value of each setting in a file that does not record it.
_DEFAULTS = {"random_faults": 0, "faults_from_outside": 0, "fault_mode": "wipe", "nrhs": 1}
_DEFAULTS |= {"repetitions": 1, "recording": "measure"}
#: Captions do not mention a setting that has its usual value.
_USUAL = _DEFAULTS | {"threads": 1, "nodes": 1, "placement": "fill"}


@dataclass(frozen=True)
class Configurations:
    """Jobs that ran under the same conditions, grouped by their settings.

    In `jobs`, the column `configuration` is a row number of `table`. `settings` names the columns
    that identify a configuration, and `label` describes the conditions, such as the CPU and MPI.
    """

    jobs: pl.DataFrame
    settings: list[str]
    label: str
    energy_is_estimate: bool
    tariff: Tariff
    notes: list[str]

    @classmethod
    def of(cls, selected: Selection, tariff: Tariff) -> "Configurations | None":
        """Group the selected jobs that ran to completion by their settings.

        The derived metrics are added, with CO₂ and cost at `tariff`, and times and energies of 0
        become null. Jobs that shared a node are dropped, unless their configuration has no others.
        Return None if no completed job names a solver, kernel or command, as in a scheduler's log.
        """
        jobs = with_normalised_settings(
            selected.jobs.filter(pl.col("status").is_in(RAN_TO_THE_END))
        )
        if jobs.is_empty():
            return None
        unnamed = len(selected.jobs) - len(jobs)
        settings = settings_among(jobs)
        jobs = jobs.sort(settings, maintain_order=True)
        jobs = jobs.with_columns(configuration=pl.struct(settings).rle_id())
        jobs, notes = _without_disturbed(jobs)
        notes = [*selected.notes[1:], *notes]  # The first note only counts the jobs used.
        if unnamed:
            notes.append(f"jobs that name no solver, kernel or command, left out: {unnamed:,}")
        jobs = jobs.with_columns(
            *map(whole_readings, WHOLE_SECOND_COLUMNS),
            *(pl.when(pl.col(name) > 0).then(name) for name in TIMES_AND_ENERGIES),
        )
        jobs = with_derived_metrics(jobs, tariff)
        return cls(jobs, settings, selected.label, selected.energy_is_estimate, tariff, notes)

    @cached_property
    def table(self) -> pl.DataFrame:
        """A table with each configuration's settings, its number of `jobs` and any `caveat`.

        There is one row for each configuration, whose number is in the column `configuration`.
        """
        caveats = {"never recovered": pl.col("status") == "unrecovered"}
        caveats["shared node"] = pl.col("node_shared")
        caveats["oversubscribed"] = pl.col("flags").str.contains(OVERSUBSCRIBED)
        caveats["energy inflated"] = pl.col("flags").str.contains("energy-inflated")
        caveats["under the clock's 1 s"] = pl.col(reading_column("solve_seconds")) == 0
        words = (pl.when(holds.any()).then(pl.lit(text)) for text, holds in caveats.items())
        caveat = pl.concat_str(words, separator=", ", ignore_nulls=True).replace("", None)
        groups = self.jobs.group_by("configuration", maintain_order=True)
        table = groups.agg(pl.first(*self.settings), jobs=pl.len(), caveat=caveat)
        return with_columns_present(table, *SETTINGS)

    @cached_property
    def swept(self) -> list[str]:
        """The names of the settings that are needed to distinguish the configurations."""
        return distinguishing_settings(self.table, self.settings)

    @property
    def shared(self) -> list[str]:
        """The names of the settings that are equal in all configurations.

        A setting that has its usual value, such as one thread, is left out.
        """
        alike = (name for name in self.settings if self.table[name].n_unique() == 1)
        return [name for name in alike if self.table[name][0] != _USUAL.get(name)]

    @property
    def time(self) -> Metric:
        """The time to compare: the solve time if all jobs are solves, otherwise the runtime.

        The runtime is also used if no job has a solve time.
        """
        return self.metric("solve_seconds" if _are_solves(self.jobs) else "runtime_seconds")

    @property
    def energy(self) -> Metric:
        """The energy to compare: either that of the solves or that of the whole jobs.

        The solves' energy is used if `time` is the solve time and at least one job has a solve
        energy.
        """
        return self.metric(_energy_column(self.jobs))

    def metric(self, column: str) -> Metric:
        """Return the `Metric` for a column, in a unit that suits these jobs' values.

        `energy_joules` is titled "Whole job's energy", to distinguish it from the energy of a
        solve.
        """
        metric = Metric.of(self.jobs[column], self.energy_is_estimate)
        return replace(metric, title="Whole job's energy") if column == "energy_joules" else metric

    def known(self, *columns: str) -> list[Metric]:
        """Return a `Metric` for each of the columns in which at least one job has a value."""
        return [self.metric(c) for c in columns if c in self.jobs and self.jobs[c].count()]

    def values(self, column: str) -> dict[int, list[float]]:
        """Return a column's known values, by configuration."""
        return _values_by_configuration(self.jobs, column)

    def medians(self, column: str) -> dict[int, Estimate]:
        """Return a column's median with its interval, for each configuration that has one."""
        return {number: median for number, (median, _) in self.counted_medians(column).items()}

    def counted_medians(self, column: str) -> dict[int, tuple[Estimate, int]]:
        """Return a column's median and the number of jobs behind it, by configuration number.

        The median's interval allows for times in whole seconds. A configuration is left out if it
        has no value, or if most of its times were read as 0 s.
        """
        as_read, shortest, longest = (
            _values_by_configuration(j, column) for j in self._with_clock_error
        )
        bounds, medians = bounds_of(column), {}
        for number, values in as_read.items():
            if shortest[number] == longest[number]:
                median = median_of_repetitions(values)
            else:
                median = median_with_clock_error(values, shortest[number], longest[number])
                if not 0 < median.value < math.inf:  # Most of its times were read as 0 s.
                    continue
            medians[number] = median.clipped(*bounds), len(values)
        return medians

    @cached_property
    def has_whole_seconds(self) -> bool:
        """Whether any of the jobs' times are in whole seconds."""
        return any(self.jobs[reading_column(column)].count() for column in WHOLE_SECOND_COLUMNS)

    @cached_property
    def _with_clock_error(self) -> list[pl.DataFrame]:
        """Three copies of the jobs, with times in whole seconds as read, lowered and raised.

        The times move by the clock's possible error, and the derived metrics follow them.
        """
        moved = (with_shifted_readings(self.jobs, side) for side in (0, -1, 1))
        return [with_derived_metrics(jobs, self.tariff) for jobs in moved]

    def logarithms(self, column: str) -> pl.DataFrame:
        """Return the table of configurations with the statistics of a time's or energy's logarithm.

        `log_moments` describes the added columns. A configuration that has no usable value is left
        out.
        """
        reading = (
            pl.col(reading_column(column))
            if column in WHOLE_SECOND_COLUMNS
            else pl.lit(None, pl.Float64)
        )
        jobs = self.jobs.select("configuration", value=column, reading=reading)
        moments = log_moments(jobs, ["configuration"])
        return self.table.join(moments, "configuration", maintain_order="left")


def read_for_comparison(
    paths: Sequence[Path], where: Where, more: Collection[str] = ()
) -> pl.DataFrame:
    """Read the jobs that match `where`, with the columns for comparisons and those in `more`."""
    present, wanted = present_columns(paths), {*_NEEDED_COLUMNS, *more}
    columns = [
        name
        for name in present
        if name in wanted or name.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX))
    ]
    return read_matching(paths, [*selection.COLUMNS, *columns], where)


def configurations_in(
    paths: Sequence[Path], where: Where, tariff: Tariff, more: Collection[str] = ()
) -> list["Configurations"]:
    """Read the jobs that match `where` from files, and group them by configuration.

    There is one `Configurations` for each set of conditions (such as CPU and MPI), starting with
    the set that has the most jobs. `more` names further columns to read. Raises `InputError` if no
    job ran to completion.
    """
    files = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
    return configurations_among(read_for_comparison(paths, where, more), tariff, files)


def configurations_among(jobs: pl.DataFrame, tariff: Tariff, origin: str) -> list["Configurations"]:
    """Group the usable jobs by configuration, separately for each set of conditions such as CPU.

    Jobs that did not finish, were restarted or resumed, or missed checkpoints are left out. So are
    jobs that shared a node, unless their configuration has no others. The set with the most jobs
    comes first. `tariff` converts energy to cost and CO₂. Raises `InputError`, naming the files as
    `origin`, if no solve or command remains.
    """
    selections = select_jobs(jobs, RAN_TO_THE_END, ())
    if not (found := [each for s in selections if (each := Configurations.of(s, tariff))]):
        cause = "; ".join(selections[0].notes)
        if len(selections[0].jobs):
            cause = "the jobs name no solver, kernel or command, as in an imported trace or log"
        raise InputError(f"{origin}: no solve or command ran to completion ({cause})")
    return found


def with_normalised_settings(jobs: pl.DataFrame) -> pl.DataFrame:
    """Normalise the settings, so that equal settings compare equal whichever program wrote them.

    Jobs that name no solver, kernel or command are dropped.
    """
    jobs = with_columns_present(jobs, *selection.COLUMNS, *_NEEDED_COLUMNS)
    jobs = jobs.filter(pl.any_horizontal(pl.col("solver", "kernel", "command").is_not_null()))
    is_run, is_kernel = pl.col("source") == "run", pl.col("kernel").is_not_null()
    # A program that declares parameters is identified by them, and not by its arguments.
    declared = pl.when(pl.col("parameters") != "{}").then(pl.col("command").str.extract(r"^(\S+)"))
    # If a file does not record which argument was its output, another of the same command may.
    without_output = pl.col("command_without_output").max().over("command")
    of_a_run = pl.coalesce("program", declared, without_output, "command")
    command = pl.when(is_run).then(of_a_run).otherwise("command")
    is_older_campaign = (pl.col("source") == "campaign") & (pl.col("faults") > 0)
    moment = pl.when(is_older_campaign).then(pl.lit(HALFWAY)).otherwise("fault_schedule")
    return jobs.with_columns(
        *(pl.col(name).fill_null(value) for name, value in _DEFAULTS.items()),
        pl.when(~is_kernel).then(pl.col(f"^{PARAMETER_PREFIX}.*$")),
        pl.when(pl.col("solver").is_not_null()).then(pl.col("precision", "tolerance")),
        command=pl.when(~is_kernel).then(command),
        compute_ranks=pl.coalesce("compute_ranks", "ranks"),
        threads=pl.coalesce("threads", "blas_threads", 1),
        fault_moment=pl.coalesce("fault_moment", moment),
        disk_checkpoints=pl.col("checkpoint_dir").is_not_null(),
        # The side follows from the size, so only the kind of system is a setting of its own.
        system=pl.when(pl.col("poisson").is_not_null()).then(pl.lit("Poisson")),
    )


def settings_among(jobs: pl.DataFrame) -> list[str]:
    """List the settings that any of these jobs has, in the order in which they are shown."""
    own = [name for name in jobs.columns if name.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX))]
    return [name for name in (*SETTINGS, *own) if jobs[name].count()]


def distinguishing_settings(table: pl.DataFrame, settings: Sequence[str]) -> list[str]:
    """Return the names of the settings that are needed to distinguish the rows of a table.

    These are the `settings` that vary. The nodes, grid, block size, fault moment and rtol are left
    out where the others distinguish the rows without them.
    """
    varied = [name for name in settings if table[name].n_unique() > 1]
    for name in (*DEPENDENT_SETTINGS, "fault_moment", "rtol"):
        others = [other for other in varied if other != name]
        if others and table.n_unique(others) == len(table):
            varied = others
    return varied


def describe(settings: Mapping[str, Any], names: Collection[str]) -> str:
    """Return a short label for a configuration, made of those of its settings that are in `names`.

    Unknown values and fault counts of 0 are not mentioned, so the label may be "".

    >>> describe({"solver": "lu", "size": 90, "block": 8}, ["solver", "size"])
    'lu, n = 90'
    """
    phrases = (_phrase(name, value) for name, value in settings.items() if name in names)
    return ", ".join(filter(None, phrases))


def plain_name(setting: str) -> str:
    """Return a setting's name without the column prefix `parameter_` or `env_`."""
    return setting.removeprefix(PARAMETER_PREFIX).removeprefix(ENVIRONMENT_PREFIX)


def log_moments(jobs: pl.DataFrame, groups: Sequence[str]) -> pl.DataFrame:
    """Return the `mean`, `median`, `variance` and `count` of log(`value`) for each group of jobs.

    The input column `reading` repeats `value` where that is in whole seconds, and is otherwise
    null. Such rounding means that the true mean may be `slack_down` lower or `slack_up` higher, and
    that a variance of `rounding` may be hidden. A group with a reading of 0 is left out, because
    its other readings alone would overestimate the time.
    """
    value, reading = pl.col("value"), pl.col("reading")
    jobs = jobs.filter(~(reading == 0).any().over(groups), value > 0)
    return jobs.group_by(groups, maintain_order=True).agg(
        mean=value.log().mean(),
        median=value.median().log(),
        variance=value.log().var(),
        count=pl.len().cast(pl.Int64),
        slack_down=(reading / (reading - 0.5)).log().mean().fill_null(0),
        slack_up=((reading + 0.5) / reading).log().mean().fill_null(0),
        rounding=(1 / (12 * reading**2)).mean().fill_null(0),
    )


def _values_by_configuration(jobs: pl.DataFrame, column: str) -> dict[int, list[float]]:
    known = jobs.drop_nulls(column).group_by("configuration", maintain_order=True)
    return dict(known.agg(pl.col(column).cast(pl.Float64)).rows())


def _phrase(name: str, value: Any) -> str:
    """Return one setting as part of a label, such as "4 ranks", or "" if it needs no mention."""
    is_omitted_if_zero = name in (
        "faults",
        "random_faults",
        "faults_from_outside",
        "disk_checkpoints",
    )
    if value is None and name.startswith(ENVIRONMENT_PREFIX):
        return f"{plain_name(name)} unset"
    if value is None or (is_omitted_if_zero and not value):
        return ""
    text = setting_text(value)
    forms = {"size": "n = {}", "disk_checkpoints": "checkpoints on disk"}
    forms |= {"faults": "1 fault" if value == 1 else "{} faults"}
    forms |= {"compute_ranks": "1 rank" if value == 1 else "{} ranks"}
    forms |= {"tolerance": "tolerance {}" if value else "unprotected"}
    forms |= {"system": "{}", "protection": "{}"}
    if name == "flips":
        return {"1": "1 flip"}.get(text, f"{text} flips" if text.isdecimal() else f"flip {text}")
    forms |= {"cpu_frequency_mhz": "{} MHz", "power_cap_watts": "capped at {} W"}
    forms |= dict.fromkeys(("solver", "kernel", "command", "precision"), "{}")
    if name.startswith((PARAMETER_PREFIX, ENVIRONMENT_PREFIX)):
        return f"{plain_name(name)} = {text}"
    return forms.get(name, f"{name} {{}}").format(text)


def _without_disturbed(jobs: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    """Drop the jobs that shared a node, and set solve energies too short to meter to null.

    Jobs that shared a node are kept if their configuration has no others. Return the jobs, and
    notes that count each of these cases.
    """
    is_shared = pl.col("node_shared").fill_null(False)
    kept = jobs.filter(~is_shared | is_shared.all().over("configuration"))
    is_unresolved = pl.col("solve_energy_too_short").fill_null(False)
    counts = {
        "jobs that shared a node with other work, left out": len(jobs) - len(kept),
        "jobs that shared a node, kept because no other job has their settings": len(
            kept.filter(is_shared)
        ),
        "solves too short for the meter, left out of energy": len(kept.filter(is_unresolved)),
    }
    kept = kept.with_columns(pl.when(~is_unresolved).then("solve_energy_joules"))
    return kept, [f"{what}: {count:,}" for what, count in counts.items() if count]


def _are_solves(jobs: pl.DataFrame) -> bool:
    return not jobs["solver"].has_nulls() and jobs["solve_seconds"].count() > 0


def _energy_column(jobs: pl.DataFrame) -> str:
    has_own = _are_solves(jobs) and jobs["solve_energy_joules"].count()
    return "solve_energy_joules" if has_own else "energy_joules"
