"""Time, rate and energy against each swept number. A curve's points differ in that number alone."""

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
    error_reach,
    legend_above,
    logarithmic,
    new_figure,
    setting_ticks,
)
from solvemeter.analysis.report.page import Block
from solvemeter.harness.records.configuration import PARAMETER

_MARKERS = "os^Dv"
_MOST_TICKS = 7


@dataclass(frozen=True)
class Abscissa:
    """Ideally, each figure in `ideal_powers` grows as that power of the setting."""

    column: str
    name: str
    label: str
    ideal_powers: tuple[int | None, int | None, int | None] = (None, None, None)
    ideal: str = ""


_SHARED_WORK = (-1, 1, 0), "a time that falls in proportion, for the same energy"
_ABSCISSAS = (
    Abscissa("size", "size", "Size", (3, 0, 3), "the same rate and efficiency at every size"),
    Abscissa("compute_ranks", "ranks", "Compute ranks", *_SHARED_WORK),
    Abscissa("threads", "threads", "Threads of a rank", *_SHARED_WORK),
    Abscissa("cpu_frequency_mhz", "frequency", "CPU frequency (MHz)", (-1, 1, None), "in step"),
    Abscissa("power_cap_watts", "power cap", "Power cap (W)"),
)


def curves(configurations: Configurations) -> Iterator[Block]:
    parameters = (name for name in configurations.swept if name.startswith(PARAMETER))
    own = [Abscissa(name, plain_name(name), plain_name(name)) for name in parameters]
    table = configurations.table.filter(
        pl.col("configuration").is_in(list(configurations.medians(configurations.time.column)))
    )
    for abscissa in (*_ABSCISSAS, *own):
        if abscissa.column in configurations.swept and table[abscissa.column].dtype.is_numeric():
            lines, fixed = _lines(table, abscissa.column, configurations.swept)
            if lines:
                yield _block(configurations, abscissa, lines, fixed)


def _lines(table: pl.DataFrame, x: str, swept: list[str]) -> tuple[list[pl.DataFrame], list[str]]:
    """While there are more curves than colours, one more setting is fixed, the last first."""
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
    if values.name in ("tolerance", "faults", "random_faults"):
        return values.min()
    return values.max() if values.name == "size" else values.mode().sort()[-1]


def _block(
    configurations: Configurations, abscissa: Abscissa, lines: list[pl.DataFrame], fixed: list[str]
) -> Block:
    columns = configurations.time.column, "gflops", configurations.energy.column
    has_ideal = lines[0]["solver"][0] or abscissa.column != "size"
    powers = dict(zip(columns, abscissa.ideal_powers, strict=True)) if has_ideal else {}
    is_drawn = pl.col("configuration").is_in(pl.concat(lines)["configuration"].implode())
    drawn_jobs = configurations.jobs.filter(is_drawn)
    metrics = configurations.known(*(column for column in columns if drawn_jobs[column].count()))
    named = [name for name in configurations.swept if name not in (abscissa.column, *fixed)]
    labels = [describe(line.row(0, named=True), named) or USUAL_LABEL for line in lines]
    figure, panels = new_figure(len(metrics), columns=3, row_inches=3.3)
    for axes, metric in zip(panels, metrics, strict=True):
        _draw(axes, configurations, metric, abscissa, lines, labels, powers.get(metric.column))
    legend_above(figure, *panels[0].get_legend_handles_labels())

    text = "Medians, with 95% intervals where jobs were repeated."
    if any(power is not None for power in powers.values()):
        text += f" The dashed line is ideal: {abscissa.ideal}."
    if settings := describe(lines[0].row(0, named=True), fixed):
        text += f" To keep the curves few, all have {settings}; --where chooses others."
    finding = _finding(configurations, abscissa, lines)
    return Block(f"Against {abscissa.name}", text, figure=figure, finding=finding)


def _draw(
    axes: Axes,
    configurations: Configurations,
    metric: Metric,
    abscissa: Abscissa,
    lines: list[pl.DataFrame],
    labels: list[str],
    ideal_power: int | None,
) -> None:
    medians, drawn = configurations.medians(metric.column), []
    solvers = configurations.table["solver"].unique(maintain_order=True).to_list()
    for index, (line, label) in enumerate(zip(lines, labels, strict=True)):
        line = line.filter(pl.col("configuration").is_in(list(medians)))
        if len(line):
            x = line[abscissa.column].to_numpy().astype(float)
            points = [metric.scaled(medians[number]) for number in line["configuration"]]
            y, marker = np.array([p.value for p in points]), solvers.index(line["solver"][0])
            style = _MARKERS[marker % len(_MARKERS)] + "-"
            look = {"color": colour(index), "ms": 4, "capsize": 2, "elinewidth": 0.8}
            axes.errorbar(x, y, error_reach(points), fmt=style, label=label, **look)  # type: ignore[arg-type]
            drawn.append((x, y))
    ticks = pl.concat(line[abscissa.column] for line in lines).unique().sort().to_numpy()
    if ideal_power is not None and drawn:
        # Through the best point, so that no curve is beyond the ideal.
        best = np.max if metric.column == "gflops" else np.min
        factor = best(np.concatenate([y / x**ideal_power for x, y in drawn]))
        ends = ticks[[0, -1]].astype(float)
        axes.plot(ends, factor * ends**ideal_power, "k--", linewidth=0.8, label="ideal")
    axes.set(xlabel=abscissa.label, ylabel=metric.label)
    if ticks[0] > 0 and drawn:
        logarithmic(axes, "x")
        logarithmic(axes, "y")
    if len(ticks) <= _MOST_TICKS:
        axes.set_xticks(ticks, setting_ticks(ticks.tolist()))


def _quickest_at_largest_size(configurations: Configurations) -> str:
    """Name the quickest row of the table of configurations, whether or not its curve is drawn."""
    time = configurations.time
    medians = configurations.medians(time.column)
    table = configurations.table.filter(pl.col("configuration").is_in(list(medians)))
    table = table.remove(pl.col("caveat").str.contains("never recovered"))
    if not (rows := table.filter(pl.col("size") == pl.max("size")).to_dicts()):
        return ""
    best = min(rows, key=lambda row: medians[row["configuration"]].value)
    spent = f"a {time.name.lower()} of {time.spell(medians[best['configuration']])}"
    if rate := configurations.medians("gflops").get(best["configuration"]):
        spent += f", and {rate} Gflop/s in the solve"
    who = _who(configurations, best, "size")
    return f"At the largest size, n = {best['size']:,}, the quickest is {who}: {spent}."


def _who(configurations: Configurations, row: Row, abscissa: str) -> str:
    who = describe(row, [name for name in configurations.swept if name != abscissa]) or USUAL_LABEL
    return f"{who} ({row['caveat']})" if row["caveat"] else who


def _finding(configurations: Configurations, abscissa: Abscissa, lines: list[pl.DataFrame]) -> str:
    """Say what the setting changes along the curve of the largest problem that ends quickest."""
    x, time = abscissa.column, configurations.time
    if x == "size":
        return _quickest_at_largest_size(configurations)
    medians = configurations.medians(time.column)

    def merit(line: pl.DataFrame) -> tuple[float, float, float]:
        return line["size"][-1] or 0, line[x][-1], -medians[line["configuration"][-1]].value

    line = max(lines, key=merit)
    first, last = line.row(0, named=True), line.row(-1, named=True)
    who = _who(configurations, last, x)
    pair = {
        "configuration": [last["configuration"]],
        "configuration_base": [first["configuration"]],
    }
    pairing = [Pairing(x, "", "", pl.DataFrame(pair))]
    effects = [
        f"{metric.name.lower()} by {ratio}"
        for metric in configurations.known(time.column, configurations.energy.column)
        if (ratio := ratios(configurations, metric, pairing)[0])
    ]
    if not effects:
        return ""
    change = f"Taking {abscissa.name} from {setting_text(first[x])} to {setting_text(last[x])}"
    return f"{change} multiplies {' and '.join(effects)}, for {who}."
