"""Jobs by configuration. Those of one configuration differ only by chance."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from solvemeter.analysis.comparison.metrics import Metric, Tariff, with_derived_metrics
from solvemeter.analysis.jobs import selection
from solvemeter.analysis.jobs.columns import Where, present_columns, read_matching
from solvemeter.analysis.jobs.schema import with_columns_present
from solvemeter.analysis.jobs.selection import RAN_TO_THE_END, Selection, select_jobs
from solvemeter.analysis.uncertainty import Estimate, median_of_repetitions
from solvemeter.errors import InputError
from solvemeter.harness.storage.configuration import DIMENSIONS, HALFWAY, PARAMETER, VARIABLE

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
_USED = (
    *SETTINGS,
    *TIMES_AND_ENERGIES,
    *PARTS_OF_A_SOLVE,
    *("first_checkpoint_seconds", "redone_steps"),
    *("source", "program", "parameters", "ranks", "hosts", "fault_schedule", "node_shared"),
    *("recoveries", "solve_energy_too_short", "estimate_watts_per_core"),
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
    """One for each set of conditions, the largest first. Raises `InputError` if there is none."""
    selections = select_jobs(read_for_comparison(paths, where, more), RAN_TO_THE_END, ())
    if not (found := [each for s in selections if (each := Configurations.of(s, tariff))]):
        files = ", ".join(map(str, paths[:3])) + ", ..." * (len(paths) > 3)
        cause = "; ".join(selections[0].notes)
        raise InputError(f"{files}: no solve or command that ran to its end is there ({cause})")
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
        programs = [name for name in ("solver", "kernel", "command") if name in selected.jobs]
        has_settings = pl.any_horizontal(pl.col(programs).is_not_null())
        jobs = selected.jobs.filter(has_settings, pl.col("status").is_in(RAN_TO_THE_END))
        if jobs.is_empty():
            return None
        jobs = _with_plain_settings(with_columns_present(jobs, *_USED))
        own = [name for name in jobs.columns if name.startswith((PARAMETER, VARIABLE))]
        settings = [name for name in (*SETTINGS, *own) if jobs[name].count()]
        jobs = jobs.sort(settings, maintain_order=True)
        jobs = jobs.with_columns(configuration=pl.struct(settings).rle_id())
        jobs, notes = _without_disturbed(jobs)
        notes = [*selected.notes[1:], *notes]  # The first only counts the jobs used.
        jobs = with_derived_metrics(jobs, _energy_column(jobs), tariff)
        return cls(jobs, settings, selected.label, selected.energy_is_estimate, tariff, notes)

    @cached_property
    def table(self) -> pl.DataFrame:
        """Each one's settings, its number of `jobs`, and any `caveat` on all of its figures."""
        caveats = {"never recovered": pl.col("status") == "unrecovered"}
        caveats["shared node"] = pl.col("node_shared")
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
        """The solve's own, where that is known."""
        return self.metric(_energy_column(self.jobs))

    def metric(self, column: str) -> Metric:
        return Metric.of(self.jobs[column], self.energy_is_estimate)

    def known(self, *columns: str) -> list[Metric]:
        return [self.metric(c) for c in columns if c in self.jobs and self.jobs[c].count()]

    def values(self, column: str) -> dict[int, list[float]]:
        """By configuration, for those that have any."""
        known = self.jobs.drop_nulls(column).group_by("configuration", maintain_order=True)
        return dict(known.agg(pl.col(column).cast(pl.Float64)).rows())

    def medians(self, column: str) -> dict[int, Estimate]:
        return {number: median_of_repetitions(v) for number, v in self.values(column).items()}

    def logarithms(self, column: str) -> pl.DataFrame:
        """The `table`, with the `mean`, `variance` and `count` of a column's logarithm."""
        known = self.jobs.filter(pl.col(column) > 0).group_by("configuration")
        logs = pl.col(column).log()
        moments = known.agg(mean=logs.mean(), variance=logs.var(), count=pl.len().cast(pl.Int64))
        return self.table.join(moments, "configuration", maintain_order="left")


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
    text = f"{value:g}" if isinstance(value, float) else str(value)
    forms = {"size": "n = {}", "faults": "{} lost", "disk_checkpoints": "checkpoints on disk"}
    forms |= {"compute_ranks": "1 rank" if value == 1 else "{} ranks"}
    forms |= {"tolerance": "tolerance {}" if value else "unprotected"}
    forms |= {"cpu_frequency_mhz": "{} MHz", "power_cap_watts": "capped at {} W"}
    forms |= dict.fromkeys(("solver", "kernel", "command", "precision"), "{}")
    if name.startswith((PARAMETER, VARIABLE)):
        return f"{plain_name(name)} = {text}"
    return forms.get(name, f"{name} {{}}").format(text)


def _with_plain_settings(jobs: pl.DataFrame) -> pl.DataFrame:
    """One spelling for each, whatever wrote the job."""
    is_run, is_kernel = pl.col("source") == "run", pl.col("kernel").is_not_null()
    # A program that declares its parameters is known by those, and not by its other words.
    declared = pl.when(pl.col("parameters") != "{}").then(pl.col("command").str.extract(r"^(\S+)"))
    command = pl.when(is_run).then(pl.coalesce("program", declared, "command")).otherwise("command")
    is_older_campaign = (pl.col("source") == "campaign") & (pl.col("faults") > 0)
    moment = pl.when(is_older_campaign).then(pl.lit(HALFWAY)).otherwise("fault_schedule")
    return jobs.with_columns(
        *(pl.col(name).fill_null(value) for name, value in _IMPLIED.items()),
        pl.when(~is_kernel).then(pl.col(f"^{PARAMETER}.*$")),
        *(pl.when(pl.col(name) > 0).then(name) for name in TIMES_AND_ENERGIES),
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
