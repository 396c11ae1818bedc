"""The report's curves of time, Gflop/s and energy against each numeric setting that was swept.

The points of one curve differ only in that setting.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl
from matplotlib.axes import Axes

from solvemeter.analysis.comparison.configurations import (
    USUAL_LABEL,
    Configurations,
    describe,
    plain_name,
)
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.comparison.paired import Pairing, ratios
from solvemeter.analysis.formatting import setting_text
from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.report.drawing import (
    COLOURS,
    colour,
    error_bar_lengths,
    logarithmic,
    new_figure,
    outside_legend,
    setting_ticks,
)
from solvemeter.analysis.report.page import Block
from solvemeter.harness.records.configuration import PARAMETER_PREFIX

_MARKERS = "os^Dv"
_MAX_TICKS = 7


@dataclass(frozen=True)
class _XAxis:
    """A numeric setting that serves as the x axis of curves.

    `name` is for the section's title, `label` for the axis, and `phrase` and `unit` for sentences.
    Under ideal scaling, which `ideal` describes, time, Gflop/s and energy are proportional to the
    setting raised to their `ideal_powers`. A power of None means that no ideal line is drawn.
    """

    column: str
    name: str
    label: str
    phrase: str
    unit: str = ""
    ideal_powers: tuple[int | None, int | None, int | None] = (None, None, None)
    ideal: str = ""


_CONSTANT_RATE = (3, 0, 3), "the rate and the energy per operation are the same at every size"
_DIVIDED_WORK = (-1, 1, 0), "the time falls in inverse proportion and the energy stays the same"
_CLOCK_BOUND = (-1, 1, None), "the rate is proportional to the frequency"
_X_AXES = (
    _XAxis("size", "size", "Size", "the size", "", *_CONSTANT_RATE),
    _XAxis("compute_ranks", "ranks", "Compute ranks", "the number of ranks", "", *_DIVIDED_WORK),
    _XAxis("threads", "threads", "Threads per rank", "the threads per rank", "", *_DIVIDED_WORK),
    _XAxis(
        "cpu_frequency_mhz",
        "frequency",
        "CPU frequency (MHz)",
        "the CPU frequency",
        " MHz",
        *_CLOCK_BOUND,
    ),
    _XAxis("power_cap_watts", "power cap", "Power cap (W)", "the power cap", " W"),
)


def curves(configurations: Configurations) -> Iterator[Block]:
    """Yield a section of curves of time, Gflop/s and energy for each swept numeric setting.

    A setting must be in `_X_AXES` or be a user's parameter. It is skipped unless two configurations
    with a measured time differ in that setting alone.
    """
    parameters = (name for name in configurations.swept if name.startswith(PARAMETER_PREFIX))
    own = [
        _XAxis(name, plain_name(name), plain_name(name), plain_name(name)) for name in parameters
    ]
    table = configurations.table.filter(
        pl.col("configuration").is_in(list(configurations.medians(configurations.time.column)))
    )
    for x_axis in (*_X_AXES, *own):
        if x_axis.column in configurations.swept and table[x_axis.column].dtype.is_numeric():
            lines, fixed = _lines(table, x_axis.column, configurations.swept)
            if lines:
                yield _block(configurations, x_axis, lines, fixed)


def _lines(table: pl.DataFrame, x: str, swept: list[str]) -> tuple[list[pl.DataFrame], list[str]]:
    """Split the configurations into curves along `x`, and return them with the settings held fixed.

    A curve is a table of at least two configurations that differ only in the setting `x`. While
    there are more curves than colours, one more setting is fixed at a typical value, starting with
    the last of `swept`. The names of those settings are returned.
    """
    others, fixed = [name for name in swept if name != x], list[str]()
    table = (
        table.drop_nulls(x).sort(x).with_columns(line=pl.struct(pl.lit(0), *others).rank("dense"))
    )
    table = table.filter(pl.len().over("line") > 1)
    while table["line"].n_unique() > len(COLOURS):
        name = others.pop()
        table, fixed = table.filter(table[name].eq_missing(_typical(table[name]))), [name, *fixed]
    return table.sort("line", x).partition_by("line"), fixed


def _typical(values: pl.Series) -> object:
    """Choose the value at which to fix a setting.

    That is the lowest tolerance or number of faults, the largest size, and otherwise the most
    common value.
    """
    if values.name in ("tolerance", "faults", "random_faults"):
        return values.min()
    return values.max() if values.name == "size" else values.mode().sort()[-1]


def _block(
    configurations: Configurations, x_axis: _XAxis, lines: list[pl.DataFrame], fixed: list[str]
) -> Block:
    """Build the section for one x axis, with a panel for each of time, Gflop/s and energy.

    Each table in `lines` is one curve. `fixed` names the settings that were held at one value.
    """
    columns = configurations.time.column, "gflops", configurations.energy.column
    is_direct = all(line["solver"][0] and line["rtol"][0] is None for line in lines)
    has_ideal = is_direct or x_axis.column != "size"
    powers = dict(zip(columns, x_axis.ideal_powers, strict=True)) if has_ideal else {}
    is_drawn = pl.col("configuration").is_in(pl.concat(lines)["configuration"].implode())
    drawn_jobs = configurations.jobs.filter(is_drawn)
    metrics = configurations.known(*(column for column in columns if drawn_jobs[column].count()))
    named = [name for name in configurations.swept if name not in (x_axis.column, *fixed)]
    labels = [describe(line.row(0, named=True), named) or USUAL_LABEL for line in lines]
    figure, panels = new_figure(len(metrics), columns=3, row_inches=3.3)
    for axes, metric in zip(panels, metrics, strict=True):
        _draw(axes, configurations, metric, x_axis, lines, labels, powers.get(metric.column))
    outside_legend(figure, *panels[0].get_legend_handles_labels())

    text = "The points are medians, with 95% confidence intervals where jobs were repeated."
    if any(power is not None for power in powers.values()):
        text += f" The dashed line shows ideal scaling, in which {x_axis.ideal}."
    if settings := describe(lines[0].row(0, named=True), fixed):
        text += f" To limit the number of curves, these settings are fixed: {settings}."
        text += " Use --where to choose other values."
    finding = _finding(configurations, x_axis, lines)
    return Block(f"Against {x_axis.name}", text, figure=figure, finding=finding)


def _draw(
    axes: Axes,
    configurations: Configurations,
    metric: Metric,
    x_axis: _XAxis,
    lines: list[pl.DataFrame],
    labels: list[str],
    ideal_power: int | None,
) -> None:
    """Draw one metric's curves with error bars, one for each table in `lines`.

    Unless `ideal_power` is None, a dashed line shows ideal scaling, as x to that power.
    """
    medians, drawn = configurations.medians(metric.column), []
    solvers = configurations.table["solver"].unique(maintain_order=True).to_list()
    for index, (line, label) in enumerate(zip(lines, labels, strict=True)):
        line = line.filter(pl.col("configuration").is_in(list(medians)))
        if len(line):
            x = line[x_axis.column].to_numpy().astype(float)
            points = [metric.scaled(medians[number]) for number in line["configuration"]]
            y, marker = np.array([p.value for p in points]), solvers.index(line["solver"][0])
            style = _MARKERS[marker % len(_MARKERS)] + "-"
            options = {"color": colour(index), "ms": 4, "capsize": 2, "elinewidth": 0.8}
            axes.errorbar(x, y, error_bar_lengths(points), fmt=style, label=label, **options)  # type: ignore[arg-type]
            drawn.append((x, y))
    ticks = pl.concat(line[x_axis.column] for line in lines).unique().sort().to_numpy()
    if ideal_power is not None and drawn:
        # The ideal line passes through the best point, so that no curve is better than ideal.
        best = np.max if metric.column == "gflops" else np.min
        factor = best(np.concatenate([y / x**ideal_power for x, y in drawn]))
        ends = ticks[[0, -1]].astype(float)
        axes.plot(ends, factor * ends**ideal_power, "k--", linewidth=0.8, label="ideal")
    axes.set(xlabel=x_axis.label, ylabel=metric.label)
    if ticks[0] > 0 and drawn:
        logarithmic(axes, "x")
        logarithmic(axes, "y")
    if len(ticks) <= _MAX_TICKS:
        axes.set_xticks(ticks, setting_ticks(ticks.tolist()))


def _fastest_at_largest_size(configurations: Configurations) -> str:
    """Return a sentence that names the fastest configuration at the largest matrix size.

    It need not be on a drawn curve. Configurations with the caveat "never recovered" are ignored,
    and the result is "" if none is left.
    """
    time = configurations.time
    medians = configurations.medians(time.column)
    table = configurations.table.filter(pl.col("configuration").is_in(list(medians)))
    table = table.remove(pl.col("caveat").str.contains("never recovered"))
    if not (rows := table.filter(pl.col("size") == pl.max("size")).to_dicts()):
        return ""
    best = min(rows, key=lambda row: medians[row["configuration"]].value)
    cost = f"the median {time.name.lower()} is {time.format(medians[best['configuration']])}"
    if rate := configurations.medians("gflops").get(best["configuration"]):
        cost += f" and the solve runs at {rate} Gflop/s"
    largest = f"At the largest size, n = {best['size']:,}"
    if (label := _label(configurations, best, "size")) == USUAL_LABEL:
        return f"{largest}, {cost}."
    return f"{largest}, the fastest configuration is {label}, for which {cost}."


def _label(configurations: Configurations, row: Row, x_axis: str) -> str:
    """Label a configuration by its swept settings other than the x axis, with any caveat."""
    label = describe(row, [name for name in configurations.swept if name != x_axis]) or USUAL_LABEL
    return f"{label} ({row['caveat']})" if row["caveat"] else label


def _finding(configurations: Configurations, x_axis: _XAxis, lines: list[pl.DataFrame]) -> str:
    """Return a sentence on how time and energy change from one end of a curve to the other.

    Of the curves in `lines` with the largest size, it takes the one that extends furthest and is
    fastest at its end. If the x axis is the size, the sentence names the fastest configuration
    instead. It is "" if there is nothing to compare.
    """
    x, time = x_axis.column, configurations.time
    if x == "size":
        return _fastest_at_largest_size(configurations)
    medians = configurations.medians(time.column)

    def merit(line: pl.DataFrame) -> tuple[float, float, float]:
        return line["size"][-1] or 0, line[x][-1], -medians[line["configuration"][-1]].value

    line = max(lines, key=merit)
    first, last = line.row(0, named=True), line.row(-1, named=True)
    label = _label(configurations, last, x)
    pair = {
        "configuration": [last["configuration"]],
        "configuration_base": [first["configuration"]],
    }
    pairing = [Pairing(x, "", "", pl.DataFrame(pair))]
    effects = [
        f"the {metric.name.lower()} by {ratio}"
        for metric in configurations.known(time.column, configurations.energy.column)
        if (ratio := ratios(configurations, metric, pairing)[0])
    ]
    if not effects:
        return ""
    change = f"from {setting_text(first[x])} to {setting_text(last[x])}{x_axis.unit}"
    return f"For {label}, increasing {x_axis.phrase} {change} multiplies {' and '.join(effects)}."
