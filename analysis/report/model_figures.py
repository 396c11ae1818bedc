"""Figures that show the accuracy of the IPC models and of the job predictors.

For IPC, they show predicted against measured values, the error by application, and the CPI stack,
which attributes each burst's cycles to hardware events.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from solvemeter.analysis.models.ipc.bursts import TIME
from solvemeter.analysis.models.ipc.evaluation import errors_percent
from solvemeter.analysis.models.ipc.fit import BASE, CONTENDED
from solvemeter.analysis.models.ipc.model import STACK_PART_PREFIX
from solvemeter.analysis.models.jobs.evaluation import Evaluation
from solvemeter.analysis.models.jobs.targets import is_estimate, target_named
from solvemeter.analysis.report.drawing import (
    COLOURS,
    WIDTH_INCHES,
    colour,
    logarithmic,
    new_figure,
    outside_legend,
    short_labels,
)

_MAX_APPLICATIONS = 40
_SCATTER_POINTS, _ERROR_BARS, _STACK_COLUMNS = 3000, 150, 1200
_OTHER_PARTS = "other events"


def overview_figure(predicted: pl.DataFrame, title: str) -> Figure:
    """Plot predicted against measured IPC, the errors by application and the CPI stack together.

    The first two panels are left out if no cycles were measured, and the last if the model has no
    stack.
    """
    measured = predicted.filter(pl.col("ipc") > 0)
    sheet = [["agreement", "errors"]] * bool(len(measured)) + [["stack"] * 2] * has_stack(predicted)
    figure = Figure((WIDTH_INCHES, 4 * max(1, len(sheet))), layout="constrained")
    if not sheet:
        title = "Nothing to plot: no cycles were counted, and the model has no CPI stack"
    figure.suptitle(title, wrap=True, fontsize="medium")
    panels = figure.subplot_mosaic(sheet) if sheet else {}  # type: ignore[arg-type]
    if len(measured):
        _draw_agreement(panels["agreement"], measured)
        _draw_errors(panels["errors"], errors_by_application(measured))
    if "stack" in panels:
        _draw_stack(panels["stack"], predicted)
        outside_legend(figure, *panels["stack"].get_legend_handles_labels())
    return figure


def agreement_figure(measured: pl.DataFrame) -> Figure:
    """Plot the predicted IPC of bursts against their measured IPC."""
    figure, (axes,) = new_figure(row_inches=4)
    _draw_agreement(axes, measured)
    return figure


def errors_figure(errors: pl.DataFrame) -> Figure:
    """Plot each application's prediction error as a bar."""
    rows = min(len(errors), _MAX_APPLICATIONS)
    figure, (axes,) = new_figure(row_inches=1 + 0.17 * rows)
    _draw_errors(axes, errors)
    return figure


def stack_figure(predicted: pl.DataFrame) -> Figure:
    """Plot the CPI stack: the cycles per instruction that the model attributes to each event."""
    figure, (axes,) = new_figure(row_inches=4.6)
    _draw_stack(axes, predicted)
    outside_legend(figure, *axes.get_legend_handles_labels())
    return figure


def has_stack(predicted: pl.DataFrame) -> bool:
    """Return whether predicted bursts have the columns of a CPI stack, the cycles by event."""
    return any(name.startswith(STACK_PART_PREFIX) for name in predicted.columns)


def errors_by_application(measured: pl.DataFrame) -> pl.DataFrame:
    """Return a table of each application's unsigned IPC prediction errors, in per cent.

    `errors_percent` defines the columns. The largest time-weighted error comes first.
    """
    groups = measured.partition_by("application", as_dict=True).items()
    rows = [{"application": name} | errors_percent(own) for (name,), own in groups]
    return pl.DataFrame(rows, infer_schema_length=None).sort("time_weighted", descending=True)


def error_histograms(
    evaluations: Mapping[str, Mapping[str, Evaluation | None]], energy_is_estimate: bool
) -> Figure:
    """Plot a histogram of the job predictors' percentage errors, with a panel for each target.

    `evaluations` is keyed by the name of the model, and then by the target.
    """
    has_errors = (n for by in evaluations.values() for n, e in by.items() if e and e.actual.any())
    targets = list(dict.fromkeys(has_errors))
    figure, panels = new_figure(max(1, len(targets)))
    for axes, target in zip(panels, targets, strict=False):
        errors = {model: e.errors_percent for model, by in evaluations.items() if (e := by[target])}
        limit = max(1.0, *(float(np.percentile(abs(each), 99)) for each in errors.values()))
        for model, values in errors.items():
            bins = np.linspace(-limit, limit, int(np.clip(np.sqrt(len(values)), 8, 50)) + 1)
            label = f"{model}, MAPE {abs(values).mean():.1f}%"
            axes.stairs(*np.histogram(values.clip(-limit, limit), bins), label=label, linewidth=1.5)
        title = target_named(target).title + " (estimate)" * is_estimate(target, energy_is_estimate)
        xlabel = "Prediction error (%); the end bins include outliers"
        axes.set(title=title, xlabel=xlabel, ylabel="Test jobs")
        axes.legend()
    return figure


def _draw_agreement(axes: Axes, measured: pl.DataFrame) -> None:
    shown = _evenly_in_time(measured, _SCATTER_POINTS).unique(
        ["ipc", "predicted_ipc"], maintain_order=True
    )
    barred = _evenly_in_time(measured, _ERROR_BARS)["ipc", "low_ipc", "high_ipc"]
    axes.vlines(*barred.to_numpy().T, color="#dddddd", linewidth=0.8)
    is_outside = shown["outside_range"].fill_null(False)
    groups = {"Inside the training range": ~is_outside, "Outside the training range": is_outside}
    for index, (label, is_in) in enumerate(groups.items()):
        if len(own := shown.filter(is_in)):
            axes.scatter(
                own["ipc"],
                own["predicted_ipc"],
                7,
                colour(index),
                label=label,
                linewidths=0,
                zorder=3,
            )
    axes.axline((1, 1), (2, 2), color="black", linewidth=0.7, zorder=4)
    logarithmic(axes, "x")
    logarithmic(axes, "y")
    intervals = "\n(grey: sample of 90% intervals)" if shown["low_ipc"].count() else ""
    axes.set(xlabel="Measured IPC", ylabel=f"Predicted IPC{intervals}")
    if shown["outside_range"].count():
        axes.legend(loc="upper left", markerscale=2)


def _draw_errors(axes: Axes, errors: pl.DataFrame) -> None:
    shown, median = errors.head(_MAX_APPLICATIONS).reverse(), np.median(errors["time_weighted"])
    bars = axes.barh(range(len(shown)), shown["time_weighted"], 0.7)
    labels, size = short_labels(shown["application"].to_list()), _font_size(len(shown))
    axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=size)
    axes.set_yticks(range(len(shown)), labels, fontsize=size)
    label = "Time-weighted error of IPC (%)"
    if len(errors) > 1:
        label += f"; median {median:.1f}"
    if len(errors) > len(shown):
        label += f"\nThe worst {len(shown)} of {len(errors):,} applications"
    axes.set(xlabel=label, ylim=(-0.7, max(len(shown), 3) - 0.3))
    axes.margins(x=0.1)


def _draw_stack(axes: Axes, predicted: pl.DataFrame) -> None:
    """Draw the CPI stack of bursts, with equal width for each application.

    Only the first `_MAX_APPLICATIONS` are drawn. Within an application, the bursts are sorted by
    decreasing IPC, and each one's width is proportional to its duration.
    """
    names = predicted["application"].unique(maintain_order=True).head(_MAX_APPLICATIONS)
    in_order = predicted.filter(pl.col("application").is_in(names.implode()))
    in_order = in_order.sort(
        "application", pl.coalesce("ipc", "predicted_ipc"), descending=[False, True]
    )
    shown = _evenly_in_time(in_order, _STACK_COLUMNS)
    parts = shown.select(f"^{STACK_PART_PREFIX}.*$").fill_null(0).rename(_label_of_part)
    by_cost = sorted(parts.columns, key=lambda name: (name != BASE, -parts[name].sum()))
    if rest := by_cost[len(COLOURS) - 1 :]:
        parts = parts.with_columns(pl.sum_horizontal(rest).alias(_OTHER_PARTS))
        by_cost = [*by_cost[: len(COLOURS) - 1], _OTHER_PARTS]
    places = np.linspace(0, len(names), len(shown))
    axes.stackplot(places, parts[by_cost].to_numpy().T, labels=by_cost, step="mid", linewidth=0)
    line: Any = {"drawstyle": "steps-mid", "color": "black", "linewidth": 0.9}
    axes.plot(
        places,
        1 / shown["predicted_ipc"],
        label="Predicted by the full model",
        linestyle=":",
        **line,
    )
    if shown["ipc"].count():
        axes.plot(places, 1 / shown["ipc"], label="Measured", **line)
    labels = short_labels(shown["application"].unique(maintain_order=True).to_list())
    size, rotation = _font_size(len(names)), 90 * (len(names) > 4)
    axes.set_xticks(np.arange(len(names)) + 0.5, labels, fontsize=size, rotation=rotation)
    axes.set_xticks(range(len(names) + 1), minor=True)
    axes.tick_params(axis="x", which="major", length=0)
    axes.grid(axis="x", which="minor", color="white", linewidth=0.8)
    xlabel = "Bursts by decreasing IPC (width shows duration)"
    axes.set(xlim=(0, len(names)), xlabel=xlabel, ylabel="Cycles per instruction")
    axes.set_ylim(0, 1.15 * axes.get_ylim()[1])


def _font_size(applications: int) -> float:
    """Return the size in points at which the names of this many applications do not overlap."""
    return 9 if applications <= _MAX_APPLICATIONS // 2 else 7


def _label_of_part(column: str) -> str:
    return column.removeprefix(STACK_PART_PREFIX).replace(CONTENDED, ", contention")


def _evenly_in_time(bursts: pl.DataFrame, count: int) -> pl.DataFrame:
    """Sample about `count` bursts, equally many from each application, in proportion to duration.

    The picks are evenly spaced over the bursts laid end to end in the given order. A long burst may
    be picked several times.
    """
    groups = bursts.partition_by("application")
    steps = max(1, count // len(groups))
    moments, picked = (np.arange(steps) + 0.5) / steps, []
    for own in groups:
        elapsed = own.select(TIME.fill_null(1).cum_sum()).to_series().to_numpy()
        picked.append(own[np.searchsorted(elapsed, moments * elapsed[-1])])
    return pl.concat(picked)
