"""The table of configurations, with each one's job count and each metric's median and interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from solvemeter.analysis.comparison.configurations import Configurations, describe, plain_name
from solvemeter.analysis.comparison.metrics import (
    CHARGES,
    FROM_JOB_ENERGY,
    FROM_SOLVE_ENERGY,
    Metric,
)
from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs.columns import present_columns, resolve_column
from solvemeter.analysis.jobs.schema import Row, type_of
from solvemeter.analysis.uncertainty import Estimate, as_columns
from solvemeter.errors import InputError

_METHOD = (
    "Values are medians, with 95% confidence intervals in parentheses. The intervals come from the "
    "sign test, or for fewer than six jobs from Student's t on the logarithms."
)
_WHOLE_SECONDS = (
    "Where times were recorded in whole seconds, the intervals include the rounding error. The "
    "interval of a single job covers only that error, and not the noise."
)
_DERIVED = (*FROM_SOLVE_ENERGY, *FROM_JOB_ENERGY, *CHARGES)


def resolve_metrics(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    """Return the numeric columns that the names given to `--metric` refer to in these files.

    Raises `InputError` for a name that is unknown or is not that of a numeric column.
    """
    known = [*present_columns(paths), "gflops", *_DERIVED] if names else []
    columns = [resolve_column(name, known) for name in names]
    if texts := [column for column in columns if not type_of(column).is_numeric()]:
        raise InputError(f"{texts[0]} is not a number, so it has no median")
    return list(dict.fromkeys(columns))


@dataclass(frozen=True)
class Summary:
    """The table that `solvemeter table` prints: the medians of some metrics, by configuration."""

    configurations: Configurations
    metrics: list[Metric]

    @classmethod
    def of(cls, configurations: Configurations, columns: Sequence[str] = ()) -> "Summary":
        """Build the table for the given columns, or by default for time, flop rate and energy.

        The default includes the metrics that derive from energy, such as CO₂ and cost. A column in
        which no job has a value is left out.
        """
        return cls(
            configurations,
            configurations.known(*(columns or _default_columns(configurations.jobs))),
        )

    @property
    def method(self) -> str:
        """The sentences that explain how the table's values and intervals were computed."""
        is_coarse = self.configurations.has_whole_seconds
        return f"{_METHOD} {_WHOLE_SECONDS if is_coarse else 'A single job has no interval.'}"

    @property
    def caption(self) -> str:
        """The sentences that state the settings, energy scope and tariff that all rows share."""
        configurations = self.configurations
        settings = describe(configurations.table.row(0, named=True), configurations.shared)
        words = ", ".join(filter(None, [settings, configurations.label]))
        sentences = [f"Common settings: {words}."] * bool(words)
        if _energy_scope(configurations) == "components":
            sentences.append("Energy covers only the metered components, not whole nodes.")
        if tariff := configurations.tariff.describe():
            sentences.append(f"A whole job's energy is charged at {tariff}.")
        return " ".join(sentences)

    def for_display(self) -> tuple[list[str], list[list[Any]]]:
        """Return the headings and rows for display, with values in convenient units.

        Only the settings that distinguish the rows are shown. If only some of a row's jobs have a
        metric, its cell also says how many do.
        """
        table, settings = self.configurations.table, self.configurations.swept
        caveats = ["caveat"] * bool(table["caveat"].count())
        headings = [*map(plain_name, settings), "jobs", *(m.label for m in self.metrics), *caveats]
        medians, rows = self._medians(), []
        for row in table.iter_rows(named=True):
            cells: list[Any] = []
            for metric, by_configuration in zip(self.metrics, medians, strict=True):
                median, jobs = by_configuration.get(row["configuration"], (None, 0))
                cell = median and metric.scaled(median)
                count = "1 job" if jobs == 1 else f"{jobs} jobs"
                cells.append(f"{cell}, {count}" if 0 < jobs < row["jobs"] else cell)
            own = ["-" if row[name] is None else _setting_cell(row[name]) for name in settings]
            rows.append([*own, row["jobs"], *cells, *(row[name] or "" for name in caveats)])
        return headings, rows

    def as_records(self) -> list[Row]:
        """Return the rows for JSON and CSV, with every setting and with values in base units."""
        configurations, medians, rows = self.configurations, self._medians(), []
        scope = _energy_scope(configurations)
        for row in configurations.table.iter_rows(named=True):
            record = {name: row[name] for name in configurations.settings} | {"n": row["jobs"]}
            for metric, by_configuration in zip(self.metrics, medians, strict=True):
                median, jobs = by_configuration.get(row["configuration"], (None, 0))
                record |= as_columns(metric.column, median) | {f"{metric.column}_n": jobs}
            record["energy_is_estimate"] = configurations.energy_is_estimate
            record["energy_scope"] = scope
            rows.append(
                record | {"caveat": row["caveat"], "conditions": configurations.label or None}
            )
        return rows

    def _medians(self) -> list[dict[int, tuple[Estimate, int]]]:
        """Return, for each metric, every configuration's median and its number of jobs."""
        return [self.configurations.counted_medians(metric.column) for metric in self.metrics]


def _default_columns(jobs: pl.DataFrame) -> list[str]:
    """Return the columns to tabulate by default: the metrics of solves, and CO₂ and cost.

    The metrics of whole jobs are added if some job is not a solve, if no solve has a time, or if a
    configuration has energy only for its whole jobs.
    """
    is_solve = pl.col("solver").is_not_null()
    has_solve_energy = pl.col("solve_energy_joules").count().over("configuration") > 0
    lacks_solve_energy = pl.col("energy_joules").is_not_null() & ~has_solve_energy
    needs_job_energy = jobs.select(lacks_solve_energy.any()).item()
    lacks_solve_time = ~is_solve | (pl.col("solve_seconds").count() == 0)
    columns = ["solve_seconds", "gflops", "solve_energy_joules", *FROM_SOLVE_ENERGY]
    if needs_job_energy or jobs.select(lacks_solve_time.any()).item():
        columns += ["runtime_seconds", "energy_joules", *FROM_JOB_ENERGY]
    return [*columns, *CHARGES]


def _energy_scope(configurations: Configurations) -> str | None:
    """Return what the jobs' measured energy covers, "node" or "components", or None without any."""
    scopes = configurations.jobs.filter("energy_measured")["energy_scope"].drop_nulls()
    return scopes[0] if len(scopes) else None


def _setting_cell(value: Any) -> Any:
    return setting_text(value) if isinstance(value, float) else value
