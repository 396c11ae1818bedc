"""Jobs by configuration. Those of one configuration differ only by chance."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from solvemeter.analysis.comparison.metrics import Metric, Tariff, bounds_of, with_derived_metrics
from solvemeter.analysis.comparison.ratio_intervals import (
    CLOCKED,
    median_between,
    reading_of,
    whole_readings,
    with_moved_readings,
)
from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs import selection
from solvemeter.analysis.jobs.columns import Where, present_columns, read_matching
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.jobs.selection import RAN_TO_THE_END, Selection, select_jobs
from solvemeter.analysis.uncertainty import Estimate, median_of_repetitions
from solvemeter.errors import InputError
from solvemeter.harness.records.configuration import DIMENSIONS, HALFWAY, PARAMETER, VARIABLE

_LEADING = ("solver", "kernel", "command", "size", "compute_ranks", "tolerance", "faults")
_NOT_SWEPT = ("matrix", "rhs", "faults_from_outside", "disk_checkpoints", "nrhs", "repetitions")
#: In the order in which they are shown. The user's parameters and variables follow.
SETTINGS = [
    n for n in dict.fromkeys([*_LEADING, *DIMENSIONS, *_NOT_SWEPT]) if n != "checkpoint_dir"
]
#: Left open, these follow from the others.
FOLLOWERS = ("nodes", "grid", "block")
#: For a configuration of which `describe` has nothing to say.
USUAL_LABEL = "the usual settings"
PARTS_OF_A_SOLVE = ("encode_seconds", "checkpoint_seconds", "recover_seconds", "redone_seconds")
ADDED_SECONDS = pl.sum_horizontal(PARTS_OF_A_SOLVE, ignore_nulls=False)
TIMES_AND_ENERGIES = ("solve_seconds", "runtime_seconds", "solve_energy_joules", "energy_joules")
#: The columns that `log_moments` gives.
LOG_MOMENTS = ("mean", "median", "variance", "count", "slack_down", "slack_up", "rounding")
_USED = (
    *SETTINGS,
    *TIMES_AND_ENERGIES,
    *PARTS_OF_A_SOLVE,
    *("first_checkpoint_seconds", "redone_steps"),
    *("source", "program", "parameters", "ranks", "hosts", "fault_schedule", "node_shared"),
    *("recoveries", "solve_energy_too_short", "estimate_watts_per_core", "flags"),
    *CLOCKED,
    *("mean_power_watts", "command_without_output"),
)
#: What is meant where an older file, or another program's, is silent.
_IMPLIED = {"random_faults": 0, "faults_from_outside": 0, "fault_mode": "wipe", "nrhs": 1}
_IMPLIED |= {"repetitions": 1, "recording": "measure"}
_USUAL = _IMPLIED | {"threads": 1, "nodes": 1, "placement": "fill"}


def read_for_comparison(
    paths: Sequence[Path], where: Where, more: Collection[str] = ()
) -> pl.DataFrame:
    """The jobs that match, with the columns that are needed."""
    present, wanted = present_columns(paths), {*_USED, *more}
    columns = [name for name in present if name in wanted or name.startswith((PARAMETER, VARIABLE))]
    return read_matching(paths, [*selection.COLUMNS, *columns], where)


def configurations_in(
    paths: Sequence[Path], where: Where, tariff: Tariff, more: Collection[str] = ()
) -> list["Configurations"]:
    """Read the files' configurations, as `configurations_among` gives them."""
    files = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
    return configurations_among(read_for_comparison(paths, where, more), tariff, files)


def configurations_among(jobs: pl.DataFrame, tariff: Tariff, origin: str) -> list["Configurations"]:
    """Group jobs by configuration, apart for each set of conditions, the largest set first.

    Raises `InputError`, which names the jobs' `origin`, if none of them ran to its end.
    """
    selections = select_jobs(jobs, RAN_TO_THE_END, ())
    if not (found := [each for s in selections if (each := Configurations.of(s, tariff))]):
        cause = "; ".join(selections[0].notes)
        raise InputError(f"{origin}: no solve or command that ran to its end is there ({cause})")
    return found


@dataclass(frozen=True)
class Configurations:
    """In `jobs`, `configuration` is a row of `table`. `label` is that of their selection."""

    jobs: pl.DataFrame
    settings: list[str]
    label: str
    energy_is_estimate: bool
    tariff: Tariff
    notes: list[str]

    @classmethod
    def of(cls, selected: Selection, tariff: Tariff) -> "Configurations | None":
        """None for jobs that have no settings, such as those of a scheduler's log."""
        jobs = with_plain_settings(selected.jobs.filter(pl.col("status").is_in(RAN_TO_THE_END)))
        if jobs.is_empty():
            return None
        settings = settings_among(jobs)
        jobs = jobs.sort(settings, maintain_order=True)
        jobs = jobs.with_columns(configuration=pl.struct(settings).rle_id())
        jobs, notes = _without_disturbed(jobs)
        notes = [*selected.notes[1:], *notes]  # The first only counts the jobs used.
        jobs = jobs.with_columns(
            *map(whole_readings, CLOCKED),
            *(pl.when(pl.col(name) > 0).then(name) for name in TIMES_AND_ENERGIES),
        )
        jobs = with_derived_metrics(jobs, tariff)
        return cls(jobs, settings, selected.label, selected.energy_is_estimate, tariff, notes)

    @cached_property
    def table(self) -> pl.DataFrame:
        """Return a row per configuration, with its settings, number of `jobs` and `caveat`."""
        caveats = {"never recovered": pl.col("status") == "unrecovered"}
        caveats["shared node"] = pl.col("node_shared")
        caveats["energy inflated"] = pl.col("flags").str.contains("energy-inflated")
        caveats["under the clock's 1 s"] = pl.col(reading_of("solve_seconds")) == 0
        words = (pl.when(holds.any()).then(pl.lit(text)) for text, holds in caveats.items())
        caveat = pl.concat_str(words, separator=", ", ignore_nulls=True).replace("", None)
        groups = self.jobs.group_by("configuration", maintain_order=True)
        table = groups.agg(pl.first(*self.settings), jobs=pl.len(), caveat=caveat)
        return with_columns_present(table, *SETTINGS)

    @cached_property
    def swept(self) -> list[str]:
        return telling_apart(self.table, self.settings)

    @property
    def shared(self) -> list[str]:
        """The settings that all have alike, without those that go without saying."""
        alike = (name for name in self.settings if self.table[name].n_unique() == 1)
        return [name for name in alike if self.table[name][0] != _USUAL.get(name)]

    @property
    def time(self) -> Metric:
        return self.metric("solve_seconds" if _are_solves(self.jobs) else "runtime_seconds")

    @property
    def energy(self) -> Metric:
        """The solves' own energy if any has it, and otherwise that of the whole jobs."""
        return self.metric(_energy_column(self.jobs))

    def metric(self, column: str) -> Metric:
        """Describe a column. Beside a solve's figures, the whole job's energy has to say so."""
        metric = Metric.of(self.jobs[column], self.energy_is_estimate)
        return replace(metric, title="Whole job's energy") if column == "energy_joules" else metric

    def known(self, *columns: str) -> list[Metric]:
        return [self.metric(c) for c in columns if c in self.jobs and self.jobs[c].count()]

    def values(self, column: str) -> dict[int, list[float]]:
        """Return a column's known values, by configuration."""
        return _values_by_configuration(self.jobs, column)

    def medians(self, column: str) -> dict[int, Estimate]:
        """Return a column's median with its interval, for each configuration that has one."""
        return {number: median for number, (median, _) in self.counted_medians(column).items()}

    def counted_medians(self, column: str) -> dict[int, tuple[Estimate, int]]:
        """Return the `medians`, each with the number of jobs that it rests on."""
        as_read, shortest, longest = (_values_by_configuration(j, column) for j in self._by_clock)
        bounds, medians = bounds_of(column), {}
        for number, values in as_read.items():
            if shortest[number] == longest[number]:
                median = median_of_repetitions(values)
            else:
                median = median_between(values, shortest[number], longest[number])
                if not 0 < median.value < math.inf:  # Most of its times were read as 0 s.
                    continue
            medians[number] = median.within(*bounds), len(values)
        return medians

    @cached_property
    def has_whole_seconds(self) -> bool:
        """Whether any of the jobs' times are in whole seconds."""
        return any(self.jobs[reading_of(column)].count() for column in CLOCKED)

    @cached_property
    def _by_clock(self) -> list[pl.DataFrame]:
        """The jobs with their times as read, and at the shortest and longest that those allow."""
        moved = (with_moved_readings(self.jobs, side) for side in (0, -1, 1))
        return [with_derived_metrics(jobs, self.tariff) for jobs in moved]

    def logarithms(self, column: str) -> pl.DataFrame:
        """Return the `table` with the columns of `log_moments`, for a time or an energy."""
        reading = pl.col(reading_of(column)) if column in CLOCKED else pl.lit(None, pl.Float64)
        jobs = self.jobs.select("configuration", value=column, reading=reading)
        moments = log_moments(jobs, ["configuration"])
        return self.table.join(moments, "configuration", maintain_order="left")


def log_moments(jobs: pl.DataFrame, groups: Sequence[str]) -> pl.DataFrame:
    """Give the `mean`, `median`, `variance` and `count` of the logarithm of each group's `value`.

    `reading` repeats a value that is in whole seconds. The true mean may then lie `slack_down`
    below or `slack_up` above, and rounding may hide a variance of `rounding`. A group with a
    reading of 0 is left out, since its other readings alone would be too long.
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


def telling_apart(table: pl.DataFrame, settings: Sequence[str]) -> list[str]:
    """The settings that it takes to tell the rows apart."""
    varied = [name for name in settings if table[name].n_unique() > 1]
    for name in (*FOLLOWERS, "fault_moment"):
        others = [other for other in varied if other != name]
        if others and table.n_unique(others) == len(table):
            varied = others
    return varied


def describe(settings: Mapping[str, Any], names: Collection[str]) -> str:
    """
    >>> describe({"solver": "lu", "size": 90, "block": 8}, ["solver", "size"])
    'lu, n = 90'
    """
    phrases = (_phrase(name, value) for name, value in settings.items() if name in names)
    return ", ".join(filter(None, phrases))


def plain_name(setting: str) -> str:
    return setting.removeprefix(PARAMETER).removeprefix(VARIABLE)


def _phrase(name: str, value: Any) -> str:
    is_absence = name in ("faults", "random_faults", "faults_from_outside", "disk_checkpoints")
    if value is None and name.startswith(VARIABLE):
        return f"{plain_name(name)} unset"
    if value is None or (is_absence and not value):
        return ""
    text = setting_text(value)
    forms = {"size": "n = {}", "faults": "{} lost", "disk_checkpoints": "checkpoints on disk"}
    forms |= {"compute_ranks": "1 rank" if value == 1 else "{} ranks"}
    forms |= {"tolerance": "tolerance {}" if value else "unprotected"}
    forms |= {"cpu_frequency_mhz": "{} MHz", "power_cap_watts": "capped at {} W"}
    forms |= dict.fromkeys(("solver", "kernel", "command", "precision"), "{}")
    if name.startswith((PARAMETER, VARIABLE)):
        return f"{plain_name(name)} = {text}"
    return forms.get(name, f"{name} {{}}").format(text)


def settings_among(jobs: pl.DataFrame) -> list[str]:
    """List the settings that any of these jobs has, in the order in which they are shown."""
    own = [name for name in jobs.columns if name.startswith((PARAMETER, VARIABLE))]
    return [name for name in (*SETTINGS, *own) if jobs[name].count()]


def with_plain_settings(jobs: pl.DataFrame) -> pl.DataFrame:
    """Give each setting one spelling, whatever wrote the job. Jobs that have none are dropped."""
    jobs = with_columns_present(jobs, *selection.COLUMNS, *_USED)
    jobs = jobs.filter(pl.any_horizontal(pl.col("solver", "kernel", "command").is_not_null()))
    is_run, is_kernel = pl.col("source") == "run", pl.col("kernel").is_not_null()
    # A program that declares its parameters is known by those, and not by its other words.
    declared = pl.when(pl.col("parameters") != "{}").then(pl.col("command").str.extract(r"^(\S+)"))
    # An older file does not say which argument was its output, but one of the same command may.
    without_output = pl.col("command_without_output").max().over("command")
    of_a_run = pl.coalesce("program", declared, without_output, "command")
    command = pl.when(is_run).then(of_a_run).otherwise("command")
    is_older_campaign = (pl.col("source") == "campaign") & (pl.col("faults") > 0)
    moment = pl.when(is_older_campaign).then(pl.lit(HALFWAY)).otherwise("fault_schedule")
    return jobs.with_columns(
        *(pl.col(name).fill_null(value) for name, value in _IMPLIED.items()),
        pl.when(~is_kernel).then(pl.col(f"^{PARAMETER}.*$")),
        pl.when(pl.col("solver").is_not_null()).then(pl.col("precision", "tolerance")),
        command=pl.when(~is_kernel).then(command),
        compute_ranks=pl.coalesce("compute_ranks", "ranks"),
        threads=pl.coalesce("threads", "blas_threads", 1),
        fault_moment=pl.coalesce("fault_moment", moment),
        disk_checkpoints=pl.col("checkpoint_dir").is_not_null(),
    )


def _without_disturbed(jobs: pl.DataFrame) -> tuple[pl.DataFrame, list[str]]:
    is_shared = pl.col("node_shared").fill_null(False)
    kept = jobs.filter(~is_shared | is_shared.all().over("configuration"))
    is_unresolved = pl.col("solve_energy_too_short").fill_null(False)
    counts = {
        "jobs that shared a node with other work, left out": len(jobs) - len(kept),
        "jobs that shared a node, kept and marked, as no other has their settings": len(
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
