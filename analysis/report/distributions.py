"""The report's sections on all jobs regardless of their settings: statistics and distributions."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from scipy.ndimage import gaussian_filter1d

from solvemeter.analysis.comparison.configurations import plain_name
from solvemeter.analysis.comparison.metrics import Metric, Tariff, format_amount
from solvemeter.analysis.jobs.selection import TARGETS
from solvemeter.analysis.report.drawing import (
    colour,
    histogram_bins,
    label_histogram,
    logarithmic,
    new_figure,
    outside_legend,
    short_labels,
)
from solvemeter.analysis.report.page import Block

_USUAL_SPLITS = ("solver", "kernel", "nodes", "size", "placement", "precision", "tolerance")
_SETTINGS = {
    **{"size": "Matrix size", "compute_ranks": "Compute ranks", "spare_ranks": "Spare ranks"},
    **{"ranks": "All ranks", "nodes": "Nodes", "tolerance": "Tolerance", "faults": "Faults"},
}
#: The C6EnPLS study counts these settings as 0 where they do not apply.
_C6ENPLS_SETTINGS = {
    "ranks_per_socket": "Ranks per socket",
    "checkpoint_iteration": "ScaLAPACK's checkpoint",
    "block": "ScaLAPACK's block size",
}
COLUMNS = (*_USUAL_SPLITS, *_SETTINGS, *_C6ENPLS_SETTINGS, "source", "condition")
_MAX_GROUPS, _MAX_OVERLAID, _MAX_POINTS = 24, 3, 20_000
_MIN_FOR_A_DENSITY, _DENSITY_POINTS = 30, 400


def distribution_blocks(
    jobs: pl.DataFrame, energy_is_estimate: bool, splits: Sequence[str], tariff: Tariff
) -> Iterator[Block]:
    """Yield the sections on the distribution of energy, runtime and power over all jobs.

    The distributions are also split by each column in `splits`, or by default by the main settings
    that vary. A last section plots energy against runtime, if jobs have both. Nothing is yielded if
    no job has any of the three metrics.
    """
    columns = [target.column for target in TARGETS.values() if jobs[target.column].count()]
    if not (metrics := [Metric.of(jobs[column], energy_is_estimate) for column in columns]):
        return
    yield _statistics(jobs, metrics, tariff)
    yield _histograms("Distributions", {"": jobs}, metrics)
    for name in splits or [n for n in _USUAL_SPLITS if jobs[n].drop_nulls().n_unique() > 1]:
        yield from _split_by(name, jobs, metrics)
    yield from _energy_against_runtime(jobs, metrics)


def _values(jobs: pl.DataFrame, metric: Metric) -> pl.Series:
    """Return the jobs' known values of a metric, in its display unit."""
    return jobs[metric.column].drop_nulls() / metric.unit_size


def _statistics(jobs: pl.DataFrame, metrics: list[Metric], tariff: Tariff) -> Block:
    """Build the table of means, standard deviations and quartiles of the metrics and settings.

    The rows for settings, such as the matrix size, cover only the jobs that are solves.
    """
    series = {metric.label: _values(jobs, metric) for metric in metrics}
    text = "These statistics cover all jobs, regardless of their settings."
    solves, settings = jobs.drop_nulls("solver"), _SETTINGS
    if len(solves) and (solves["source"] == "c6enpls").all():
        solves = solves.remove(status="superseded").filter(
            pl.col("condition") == pl.min("condition")
        )
        own = {name: title for name, title in _C6ENPLS_SETTINGS.items() if solves[name].count()}
        solves, settings = solves.with_columns(pl.col(list(own)).fill_null(0)), settings | own
        text += " As in the C6EnPLS study, the rows for settings cover the jobs of one condition"
        text += " number, and the last three settings count as 0 where they do not apply."
    series |= {title: solves[name].drop_nulls() for name, title in settings.items()}
    rows = []
    for label, values in series.items():
        if len(values):
            quantiles = (
                values.quantile(fraction, "linear") for fraction in (0, 0.25, 0.5, 0.75, 1)
            )
            rows.append([label, len(values), values.mean(), values.std(), *quantiles])
    headings = [
        "",
        "Jobs",
        "Mean",
        "Standard deviation",
        "Minimum",
        "25%",
        "Median",
        "75%",
        "Maximum",
    ]
    return Block("Statistics", text, headings, rows, finding=_totals(jobs, metrics[0], tariff))


def _totals(jobs: pl.DataFrame, metric: Metric, tariff: Tariff) -> str:
    """Return a sentence on the jobs' total of `metric`, if that is energy or runtime, or else "".

    For energy it also gives the CO₂ and the cost, if the tariff has their rates.
    """
    formatted = partial(format_amount, energy_is_estimate=metric.is_estimate)
    if metric.column not in ("energy_joules", "runtime_seconds"):
        return ""
    count, total = jobs[metric.column].count(), float(jobs[metric.column].sum())
    who = f"All {count:,} jobs" if count == len(jobs) else f"{count:,} of the {len(jobs):,} jobs"
    sentence = f"{who} together took {formatted(metric.column, total)}"
    if metric.column == "energy_joules" and (rates := tariff.per_joule()):
        forms = {"carbon_grams": "emits {} of CO₂", "cost": "costs {}"}
        charges = (forms[name].format(formatted(name, total * r)) for name, r in rates.items())
        sentence += f". At {tariff.describe()}, this energy {' and '.join(charges)}"
    return f"{sentence}."


def _histograms(title: str, groups: dict[str, pl.DataFrame], metrics: list[Metric]) -> Block:
    """Build a section with a panel for each metric, which overlays the groups' histograms."""
    figure, panels = new_figure(len(metrics))
    for axes, metric in zip(panels, metrics, strict=True):
        samples = [_values(own, metric).to_numpy() for own in groups.values()]
        every = np.concatenate(samples)
        bins, is_logarithmic = histogram_bins(every)
        for index, (label, values) in enumerate(zip(groups, samples, strict=True)):
            style: dict[str, Any] = {"color": colour(index), "alpha": 0.4, "label": label}
            axes.stairs(*np.histogram(values, bins), fill=True, **style)
            _draw_density(axes, values, bins, is_logarithmic, colour(index))
        label_histogram(axes, every, metric.label, is_logarithmic)
    if len(groups) > 1:
        outside_legend(figure, *panels[0].get_legend_handles_labels())
    return Block(title, figure=figure)


def _draw_density(
    axes: Axes, values: np.ndarray, bins: np.ndarray, is_logarithmic: bool, shade: str
) -> None:
    """Draw a Gaussian kernel density (Scott's bandwidth), scaled to a histogram's counts.

    Nothing is drawn for fewer than `_MIN_FOR_A_DENSITY` values, or if all are equal.
    """
    if is_logarithmic:
        values, bins = np.log(values[values > 0]), np.log(bins)
    if len(values) < _MIN_FOR_A_DENSITY or not values.std():
        return
    counts, edges = np.histogram(values, _DENSITY_POINTS, (bins[0], bins[-1]))
    width = values.std() * len(values) ** -0.2 / (edges[1] - edges[0])
    density = gaussian_filter1d(counts.astype(float), max(width, 0.5), mode="constant")
    centres, scale = (edges[1:] + edges[:-1]) / 2, _DENSITY_POINTS / (len(bins) - 1)
    axes.plot(np.exp(centres) if is_logarithmic else centres, density * scale, color=shade)


def _split_by(name: str, jobs: pl.DataFrame, metrics: list[Metric]) -> Iterator[Block]:
    """Yield sections that show the metrics' distributions for each value of the column `name`.

    Only the `_MAX_GROUPS` most frequent values get a group. Of the groups with enough jobs,
    `_to_overlay` chooses up to three, which get overlaid histograms if there are at least two. Box
    plots are drawn unless those histograms cover every group.
    """
    jobs = jobs.select(*(metric.column for metric in metrics), group=name).drop_nulls("group")
    text = "The boxes show the quartiles, and the whiskers show the minimum and maximum."
    if name == "hosts":
        jobs = jobs.with_columns(pl.col("group").str.split(",").list.unique()).explode("group")
        text += " A job's full value is counted for each of its hosts."
    counts = jobs["group"].value_counts().sort("count", "group", descending=True)
    if len(counts) > _MAX_GROUPS:
        text += f" Of {len(counts):,} values, the {_MAX_GROUPS} most frequent are shown."
    values = counts["group"].head(_MAX_GROUPS).sort().to_list()
    groups = {value: jobs.filter(pl.col("group") == value) for value in values}
    labels = dict(zip(values, short_labels(values), strict=True))
    overlaid = _to_overlay([v for v in values if len(groups[v]) >= _MIN_FOR_A_DENSITY])
    if len(overlaid) < max(2, len(values)) and values:
        by_label = {labels[value]: groups[value] for value in values}
        yield _boxes(plain_name(name), text, by_label, metrics)
    if overlaid[1:]:
        by_label = {f"{plain_name(name)} {labels[value]}": groups[value] for value in overlaid}
        yield _histograms(f"Distributions by {plain_name(name)}", by_label, metrics)


def _to_overlay(values: list[Any]) -> list[Any]:
    """Choose at most three of the sorted values of a setting, whose histograms will be overlaid.

    Up to three values are all chosen. Of more, if they are numbers, the choice is the smallest, the
    largest, and the one nearest to half of the largest. If they are text, none is chosen.
    """
    if len(values) <= _MAX_OVERLAID:
        return values
    if isinstance(values[0], str):
        return []
    return [values[0], min(values[1:-1], key=lambda value: abs(value - values[-1] / 2)), values[-1]]


def _boxes(name: str, text: str, groups: dict[str, pl.DataFrame], metrics: list[Metric]) -> Block:
    """Build a section with a box plot of each metric for each group of jobs.

    `name` is the setting by which the jobs were grouped, and the keys of `groups` label the boxes.
    `text` is the section's explanation.
    """
    is_crowded = sum(map(len, groups)) > 50
    figure, panels = new_figure(len(metrics), row_inches=3.4 if is_crowded else 2.8)
    for axes, metric in zip(panels, metrics, strict=True):
        samples = [_values(own, metric).to_numpy() for own in groups.values()]
        style = {"boxprops": {"facecolor": colour(4)}, "medianprops": {"color": "black"}}
        axes.boxplot(samples, tick_labels=[*groups], whis=(0, 100), patch_artist=True, **style)  # type: ignore[arg-type]
        axes.set(xlabel=name, ylabel=metric.label)
        axes.tick_params("x", labelrotation=90 if is_crowded else 0)
        every = np.concatenate(samples)
        if len(every) and every.max() > 30 * every.min() > 0:
            logarithmic(axes, "y")
    return Block(f"By {name}", text, figure=figure)


def _energy_against_runtime(jobs: pl.DataFrame, metrics: list[Metric]) -> Iterator[Block]:
    jobs = jobs.filter(pl.all_horizontal(pl.col("energy_joules", "runtime_seconds", "nodes") > 0))
    if jobs.is_empty():
        return
    energy, runtime = metrics[:2]
    text = f"The points are a random sample of {_MAX_POINTS:,} jobs." * (len(jobs) > _MAX_POINTS)
    jobs = jobs.sample(min(len(jobs), _MAX_POINTS), seed=0).sort("solver")
    program = pl.coalesce("solver", "kernel", pl.lit("jobs"))
    size, alpha = (5, 0.4) if len(jobs) > 500 else (20, 0.8)
    style: dict[str, Any] = {"alpha": alpha, "linewidths": 0, "rasterized": True}
    figure, panels = new_figure(2, row_inches=3.4)
    for axes, per_node in zip(panels, (False, True), strict=True):
        for (name,), own in jobs.group_by(program, maintain_order=True):
            amounts = _values(own, energy) / (own["nodes"] if per_node else 1)
            axes.scatter(_values(own, runtime), amounts, size, label=name, **style)
        axes.set(xlabel=runtime.label, ylabel=energy.label + " per node" * per_node)
        logarithmic(axes, "x")
        logarithmic(axes, "y")
        axes.legend(markerscale=2)
    yield Block("Each job's energy against its runtime", text, figure=figure)
