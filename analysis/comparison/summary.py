"""The table of configurations: for each, its jobs, and each figure's median with its interval."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solvemeter.analysis.comparison.configurations import Configurations, describe, plain_name
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.jobs.columns import present_columns, resolve_column
from solvemeter.analysis.jobs.schema import Row, type_of
from solvemeter.analysis.uncertainty import Estimate, as_columns, median_of_repetitions
from solvemeter.errors import InputError

METHOD = (
    "Medians, with 95% intervals: the sign test's from six jobs on, and below that Student's on "
    "logarithms. One job gives no interval."
)
_DERIVED = ("gflops_per_watt", "energy_delay_joule_seconds", "carbon_grams", "cost")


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
        usual = configurations.time.column, "gflops", configurations.energy.column, *_DERIVED
        return cls(configurations, configurations.known(*(columns or usual)))

    @property
    def caption(self) -> str:
        """What all of its rows share."""
        configurations = self.configurations
        settings = describe(configurations.table.row(0, named=True), configurations.shared)
        words = ", ".join(filter(None, [settings, configurations.label]))
        sentences = [f"All have: {words}."] * bool(words)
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
        for row in configurations.table.iter_rows(named=True):
            record = {name: row[name] for name in configurations.settings} | {"n": row["jobs"]}
            for metric, by_configuration in zip(self.metrics, figures, strict=True):
                median, jobs = by_configuration.get(row["configuration"], (None, 0))
                record |= as_columns(metric.column, median) | {f"{metric.column}_n": jobs}
            record["energy_is_estimate"] = configurations.energy_is_estimate
            rows.append(
                record | {"caveat": row["caveat"], "conditions": configurations.label or None}
            )
        return rows

    def _figures(self) -> list[dict[int, tuple[Estimate, int]]]:
        """For each metric, by configuration: the median, and the jobs that it rests on."""
        by_metric = (self.configurations.values(metric.column) for metric in self.metrics)
        return [
            {number: (median_of_repetitions(own), len(own)) for number, own in values.items()}
            for values in by_metric
        ]


def _plain(value: Any) -> Any:
    return f"{value:g}" if isinstance(value, float) else value
