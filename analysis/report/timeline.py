"""What every rank did, over time."""

from typing import Any

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from solvemeter.analysis.report.drawing import colour, legend_above, new_figure

_COLUMNS = 1300
_MPI_COLOUR, _FAULT_COLOUR = "#22262b", "#e0001a"
_FAULT_MARK: dict[str, Any] = {"marker": "X", "ms": 10, "ls": "", "c": _FAULT_COLOUR, "mec": "w"}


def draw_timeline(bursts: pl.DataFrame, faults: pl.DataFrame, phases: list[str]) -> Figure:
    """An image, whatever the number of bursts: each pixel mixes its shares of computing and MPI."""
    if "call_seconds" not in bursts.columns:
        following = pl.col("start_seconds").shift(-1).over("rank", order_by="start_seconds")
        gap = following - pl.col("end_seconds")
        bursts = bursts.with_columns(call_seconds=gap.fill_null(0), phase=pl.lit("computing"))
    drawn = bursts["phase"].unique(maintain_order=True).to_list()
    phases = [phase for phase in dict.fromkeys([*phases, *drawn]) if phase in drawn]
    extremes = pl.min("start_seconds"), pl.max("end_seconds"), pl.max("rank")
    first, last, top = bursts.select(extremes).row(0)
    edges = np.linspace(first, last, _COLUMNS + 1)
    palette = np.array([to_rgb(colour(i)) for i in range(len(phases))])

    image = np.ones((top + 1, _COLUMNS, 3))
    for (rank,), own in bursts.sort("start_seconds").group_by("rank"):
        starts, ends = own["start_seconds"].to_numpy(), own["end_seconds"].to_numpy()
        computing = _shares(starts, ends, edges)
        in_mpi = _shares(ends, ends + own["call_seconds"].to_numpy(), edges)
        codes = own["phase"].replace_strict(phases, range(len(phases))).to_numpy()
        colours = palette[codes[np.maximum(np.searchsorted(starts, edges[1:]) - 1, 0)]]
        image[rank] += computing * (colours - 1) + in_mpi * (np.array(to_rgb(_MPI_COLOUR)) - 1)

    figure, (axes,) = new_figure(row_inches=min(7, 1.4 + 0.35 * (top + 1)))
    extent = first, last, top + 0.5, -0.5
    axes.imshow(image.clip(0, 1), aspect="auto", interpolation="nearest", extent=extent)
    if top < 40:
        axes.hlines(np.arange(top) + 0.5, first, last, "white", linewidth=2)
    axes.set(xlabel="Time (s)", ylabel="Rank")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    key: dict[str, Artist] = {name: Patch(color=colour(i)) for i, name in enumerate(phases[:22])}
    key["in MPI or waiting"] = Patch(color=_MPI_COLOUR)
    for fault in faults.iter_rows(named=True):
        ranks = [int(rank) for rank in fault["ranks"].split(",")]
        axes.add_line(Line2D([fault["time_seconds"]] * len(ranks), ranks, **_FAULT_MARK))
        key["fault"] = Line2D([], [], **_FAULT_MARK)
    legend_above(figure, list(key.values()), list(key))
    return figure


def _shares(starts: np.ndarray, ends: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How much of each column the intervals cover."""
    covered = np.cumsum(ends - starts)
    times = np.column_stack([starts, ends]).ravel()
    totals = np.column_stack([covered - (ends - starts), covered]).ravel()
    return (np.diff(np.interp(edges, times, totals)) / np.diff(edges))[:, None]
