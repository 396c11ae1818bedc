"""The table of configurations: for each, its jobs, and each figure's median with its interval."""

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
    "Medians, with 95% intervals: the sign test's from six jobs on, and below that Student's on "
    "logarithms."
)
_WHOLE_SECONDS = (
    "Where times are in whole seconds, the intervals allow for that. One job's interval covers "
    "only the clock, and not the noise."
)
_DERIVED = (*FROM_SOLVE_ENERGY, *FROM_JOB_ENERGY, *CHARGES)


def resolve_metrics(names: Sequence[str], paths: Sequence[Path]) -> list[str]:
    known = [*present_columns(paths), "gflops", *_DERIVED] if names else []
    columns = [resolve_column(name, known) for name in names]
    if texts := [column for column in columns if not type_of(column).is_numeric()]:
        raise InputError(f"{texts[0]} is not a number, so it has no median")
    return list(dict.fromkeys(columns))


@dataclass(frozen=True)
class Summary:
    configurations: Configurations
    metrics: list[Metric]

    @classmethod
    def of(cls, configurations: Configurations, columns: Sequence[str] = ()) -> "Summary":
        return cls(configurations, configurations.known(*(columns or _usual(configurations.jobs))))

    @property
    def method(self) -> str:
        """The sentences that say how the figures and their intervals were found."""
        is_coarse = self.configurations.has_whole_seconds
        return f"{_METHOD} {_WHOLE_SECONDS if is_coarse else 'One job gives no interval.'}"

    @property
    def caption(self) -> str:
        """What all of its rows share."""
        configurations = self.configurations
        settings = describe(configurations.table.row(0, named=True), configurations.shared)
        words = ", ".join(filter(None, [settings, configurations.label]))
        sentences = [f"All have: {words}."] * bool(words)
        if _energy_scope(configurations) == "components":
            sentences.append("Energy is that of the metered components, not of whole nodes.")
        if tariff := configurations.tariff.describe():
            sentences.append(f"A whole job's energy is charged at {tariff}.")
        return " ".join(sentences)

    def for_people(self) -> tuple[list[str], list[list[Any]]]:
        """Headings and rows, in units that suit. Settings that all share are left out."""
        table, settings = self.configurations.table, self.configurations.swept
        caveats = ["caveat"] * bool(table["caveat"].count())
        headings = [*map(plain_name, settings), "n", *(m.label for m in self.metrics), *caveats]
        figures, rows = self._figures(), []
        for row in table.iter_rows(named=True):
            cells: list[Any] = []
            for metric, by_configuration in zip(self.metrics, figures, strict=True):
                median, jobs = by_configuration.get(row["configuration"], (None, 0))
                cell = median and metric.scaled(median)
                cells.append(f"{cell}, n = {jobs}" if 0 < jobs < row["jobs"] else cell)
            own = ["-" if row[name] is None else _plain(row[name]) for name in settings]
            rows.append([*own, row["jobs"], *cells, *(row[name] or "" for name in caveats)])
        return headings, rows

    def for_programs(self) -> list[Row]:
        """Every setting, and numbers in the units of their names."""
        configurations, figures, rows = self.configurations, self._figures(), []
        scope = _energy_scope(configurations)
        for row in configurations.table.iter_rows(named=True):
            record = {name: row[name] for name in configurations.settings} | {"n": row["jobs"]}
            for metric, by_configuration in zip(self.metrics, figures, strict=True):
                median, jobs = by_configuration.get(row["configuration"], (None, 0))
                record |= as_columns(metric.column, median) | {f"{metric.column}_n": jobs}
            record["energy_is_estimate"] = configurations.energy_is_estimate
            record["energy_scope"] = scope
            rows.append(
                record | {"caveat": row["caveat"], "conditions": configurations.label or None}
            )
        return rows

    def _figures(self) -> list[dict[int, tuple[Estimate, int]]]:
        """For each metric, by configuration: the median, and the jobs that it rests on."""
        return [self.configurations.counted_medians(metric.column) for metric in self.metrics]


def _usual(jobs: pl.DataFrame) -> list[str]:
    """Choose the solves' own figures, and the whole jobs' too if any job needs them instead."""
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
    """Return the one scope that the measured energy of these jobs has."""
    scopes = configurations.jobs.filter("energy_measured")["energy_scope"].drop_nulls()
    return scopes[0] if len(scopes) else None


def _plain(value: Any) -> Any:
    return setting_text(value) if isinstance(value, float) else value
