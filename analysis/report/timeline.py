"""What every rank did over time, above the power: as a figure, and for timeline.js to zoom."""

import base64
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from solvemeter.analysis.power import PowerCurve
from solvemeter.analysis.report.drawing import WIDTH_INCHES, colour, legend_above
from solvemeter.analysis.report.lanes import Lanes, shares_between
from solvemeter.harness.energy.job import ESTIMATE

_COLUMNS, _NAMED_PHASES, _POWER_INCHES = 1300, 22, 1.4
_MPI_COLOUR, _FAULT_COLOUR = "#22262b", "#e0001a"
_FAULT_MARK: dict[str, Any] = {"marker": "X", "ms": 10, "ls": "", "c": _FAULT_COLOUR, "mec": "w"}


def draw_timeline(lanes: Lanes, faults: pl.DataFrame, power: Sequence[PowerCurve]) -> Figure:
    """An image, whatever the number of bursts: each pixel mixes its shares of computing and MPI."""
    count, (first, last) = len(lanes.lanes), _span_seconds(lanes, power)
    edges = np.linspace(first, last, _COLUMNS + 1)
    palette = np.array([to_rgb(colour(i)) for i in range(len(lanes.phases))])
    image = np.ones((count, _COLUMNS, 3))
    for row, lane in zip(image, lanes.lanes, strict=True):
        computing, in_mpi = (shares[:, None] for shares in shares_between(lane, edges))
        pieces = np.searchsorted(lane.edges_seconds[1:-1], (edges[:-1] + edges[1:]) / 2)
        row += computing * (palette[lane.phases[pieces]] - 1)
        row += in_mpi * (np.array(to_rgb(_MPI_COLOUR)) - 1)

    heights = [min(7, 1.4 + 0.35 * count), *([_POWER_INCHES] if power else [])]
    figure = Figure((WIDTH_INCHES, sum(heights)), layout="constrained")
    axes, *below = figure.subplots(
        len(heights), squeeze=False, sharex=True, height_ratios=heights
    ).flat
    extent = first, last, count - 0.5, -0.5
    axes.imshow(image.clip(0, 1), aspect="auto", interpolation="nearest", extent=extent)
    if count <= 40:
        axes.hlines(np.arange(count - 1) + 0.5, first, last, "white", linewidth=2)
    titles = dict(enumerate(lane.title for lane in lanes.lanes))
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda place, _: titles.get(round(place), "")))
    key: dict[str, Artist] = {name: Patch(color=each) for name, each in _key(lanes).items()}
    for seconds, place in _fault_places(lanes, faults):
        axes.add_line(Line2D([seconds], [place], **_FAULT_MARK))
        key["fault"] = Line2D([], [], **_FAULT_MARK)
    legend_above(figure, list(key.values()), list(key))
    for each in below:
        draw_power(each, power)
    axes.set(xlim=(first, last), ylabel="Rank", xlabel=None if below else "Time (s)")
    return figure


def draw_power(axes: Axes, power: Sequence[PowerCurve]) -> None:
    for curve in power:
        style = "--" if curve.component == ESTIMATE else "-"
        edges = curve.edges_seconds
        axes.stairs(curve.watts, edges, baseline=None, label=curve.component, ls=style, lw=1.5)
    axes.set(xlabel="Time (s)", ylabel="Power (W)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1))


def timeline_data(
    lanes: Lanes, faults: pl.DataFrame, power: Sequence[PowerCurve]
) -> dict[str, Any]:
    return {
        "span": _span_seconds(lanes, power),
        "phases": [{"name": name, "colour": colour(i)} for i, name in enumerate(lanes.phases)],
        "labels": lanes.labels,
        "key": list(_key(lanes).items()),
        "mpiColour": _MPI_COLOUR,
        "faultColour": _FAULT_COLOUR,
        "faults": _fault_places(lanes, faults),
        "lanes": [
            {
                "title": lane.title,
                "edges": _packed(lane.edges_seconds, "<f8"),
                "computing": _packed(np.round(255 * lane.computing), "u1"),
                "inMpi": _packed(np.round(255 * lane.in_mpi), "u1"),
                "phases": _packed(lane.phases, "<u2"),
                "labels": _packed(lane.labels, "<u2"),
            }
            for lane in lanes.lanes
        ],
        "power": [
            {
                "name": curve.component,
                "colour": colour(index),
                "isEstimate": curve.component == ESTIMATE,
                "edges": _packed(curve.edges_seconds, "<f8"),
                "watts": _packed(curve.watts, "<f8"),
            }
            for index, curve in enumerate(power)
        ],
    }


def _span_seconds(lanes: Lanes, power: Sequence[PowerCurve]) -> tuple[float, float]:
    times = [*lanes.span_seconds, *(c.edges_seconds[end] for c in power for end in (0, -1))]
    return float(min(times)), float(max(*times, min(times) + 1e-6))


def _key(lanes: Lanes) -> dict[str, str]:
    named = {name: colour(index) for index, name in enumerate(lanes.phases[:_NAMED_PHASES])}
    return named | {"in MPI or waiting": _MPI_COLOUR}


def _fault_places(lanes: Lanes, faults: pl.DataFrame) -> list[tuple[float, int]]:
    """When each struck, and on which lane."""
    places = {lane.title: place for place, lane in enumerate(lanes.lanes)}
    struck = (
        (f["time_seconds"], rank) for f in faults.to_dicts() for rank in f["ranks"].split(",")
    )
    return [(seconds, places[rank]) for seconds, rank in struck if rank in places]


def _packed(values: np.ndarray, dtype: str) -> str:
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
