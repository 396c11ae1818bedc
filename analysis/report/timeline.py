"""The timeline of what each rank did, drawn above the power.

It is drawn as a figure, and also packed for the zoomable version in timeline.js.
"""

import base64
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator

from solvemeter.analysis.formatting import printable
from solvemeter.analysis.report.arrows import Arrows, choose_arrows
from solvemeter.analysis.report.drawing import WIDTH_INCHES, colour, outside_legend
from solvemeter.analysis.report.lanes import ACTIVITIES, Lane, Lanes, lane_frames, lanes_of
from solvemeter.analysis.report.page import Block
from solvemeter.analysis.traces.places import Place, read_places
from solvemeter.analysis.traces.power import PowerCurve
from solvemeter.analysis.traces.span import Span
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.job import ESTIMATE

_PIXEL_COLUMNS, _SHARP_LANES, _NAMED_PHASES, _POWER_INCHES = 1300, 600, 22, 1.4
# Calls are dark and computation is pale. These stay distinct with each kind of colour blindness.
_CALL_COLOURS = {
    "MPI point-to-point": "#1450d2",
    "MPI wait or test": "#d55e00",
    "MPI collective": "#111111",
    "MPI one-sided": "#664d66",
    "MPI file I/O": "#801a00",
    "other call or wait": "#8c8c8c",
}
_FAULT_COLOUR = "#e0001a"
_FAULT_MARK: dict[str, Any] = {"marker": "X", "ms": 10, "ls": "", "c": _FAULT_COLOUR, "mec": "w"}


def timeline_block(
    path: Path,
    tables: Mapping[str, pl.DataFrame],
    power: Sequence[PowerCurve],
    span: Span | None,
    is_restarted: bool,
) -> Iterator[Block]:
    """Yield the section with the timeline of a whole run, or of a span of it.

    `tables` must have the run's phases and faults.
    """
    phases = tables["phases"].get_column("phase", default=pl.Series()).to_list()
    if not (lanes := lanes_of(partial(lane_frames, path, span), phases)):
        return
    arrows = choose_arrows(path, lanes.lane_of_rank, span)
    times = [*lanes.span_seconds]
    if not span:
        times += [curve.edges_seconds[end] for curve in power for end in (0, -1)]
    bounds = float(min(times)), float(max(*times, min(times) + 1e-6))
    timeline = _Timeline(lanes, tables["faults"], power, bounds)
    text = " ".join(_caption(lanes, arrows, is_restarted, bool(span)))
    data = timeline.data(arrows, read_places(path))
    yield Block("Timeline", text, figure=timeline.figure(), timeline=data)


def _caption(lanes: Lanes, arrows: Arrows, is_restarted: bool, is_selected: bool) -> Iterator[str]:
    """Yield the sentences that explain a timeline, and that say what it leaves out."""
    yield "Computation has the pale colour of its phase, and a call has the dark one of its kind."
    yield f"White time was not recorded{', or is not selected' * is_selected}."
    if any(lane.is_openmp for lane in lanes.lanes):
        yield "The lanes t0, t1 and so on show when a rank's OpenMP threads worked in a region."
    if is_restarted:
        yield "Only the last attempt is shown."
    if lanes.stride > 1:
        yield f"One rank in {lanes.stride} is shown."
    if lanes.finest_seconds:
        yield f"Bursts and calls shorter than {lanes.finest_seconds:.2g} s are merged."
    if arrows.count < arrows.total:
        yield f"Only {arrows.count:,} of the {arrows.total:,} messages have arrows."
    if lanes.finest_seconds or arrows.count < arrows.total:
        yield "For more detail, report on a window of time with --from and --to."
        yield "To see everything, use solvemeter export perfetto."


@dataclass(frozen=True)
class _Timeline:
    """What a timeline shows between the two times `bounds_seconds`."""

    lanes: Lanes
    faults: pl.DataFrame
    power: Sequence[PowerCurve]
    bounds_seconds: tuple[float, float]

    def figure(self) -> Figure:
        """Draw the lanes with the faults, above a panel of the power if there is any.

        The lanes are a raster image, whatever the number of bursts.
        """
        lanes, (first, last) = self.lanes.lanes, self.bounds_seconds
        heights = [min(7, 1.4 + 0.35 * len(lanes)), *([_POWER_INCHES] if self.power else [])]
        figure = Figure((WIDTH_INCHES, sum(heights)), layout="constrained")
        axes, *below = figure.subplots(
            len(heights), squeeze=False, sharex=True, height_ratios=heights
        ).flat
        image = np.array([self._pixels(lane) for lane in lanes])
        extent = first, last, len(lanes) - 0.5, -0.5
        # With more lanes than the figure has room for, averaging keeps each of them visible.
        method = "hanning" if len(lanes) > _SHARP_LANES else "nearest"
        axes.imshow(image, aspect="auto", interpolation=method, extent=extent)
        if len(lanes) <= 40:
            axes.hlines(np.arange(len(lanes) - 1) + 0.5, first, last, "white", linewidth=2)
        titles = dict(enumerate(lane.title for lane in lanes))
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda row, _: titles.get(round(row), "")))
        key: list[tuple[str, Artist]] = [(name, Patch(color=each)) for name, each in self._key]
        for seconds, row in self._fault_places:
            axes.add_line(Line2D([seconds], [row], **_FAULT_MARK))
        key += [("fault", Line2D([], [], **_FAULT_MARK))] * bool(self._fault_places)
        outside_legend(figure, [mark for _, mark in key], [name for name, _ in key])
        for each in below:
            draw_power(each, self.power)
        axes.set(xlim=(first, last), ylabel="Rank", xlabel=None if below else "Time (s)")
        return figure

    def data(self, arrows: Arrows, places: Sequence[Place]) -> dict[str, Any]:
        """Return the JSON data from which timeline.js draws. The lanes' arrays are joined."""
        lanes, messages, rows = self.lanes.lanes, arrows.messages, self.lanes.lane_of_rank
        codes, labels = np.unique(np.concatenate([x.labels for x in lanes]), return_inverse=True)
        fractions = np.concatenate([lane.fractions[:, self._activities] for lane in lanes])
        colours = [_CALL_COLOURS.get(ACTIVITIES[each]) for each in self._activities]
        return {
            "span": self.bounds_seconds,
            "phases": [(name, _phase_colour(i)) for i, name in enumerate(self.lanes.phases)],
            "activities": [*zip((ACTIVITIES[i] for i in self._activities), colours, strict=True)],
            "labels": [_label_text(*self.lanes.label(code, places)) for code in codes.tolist()],
            "key": self._key,
            "faultColour": _FAULT_COLOUR,
            "faults": self._fault_places,
            "lanes": [(x.rank, x.title, x.description, len(x.labels)) for x in lanes],
            "pieces": {
                "edges": _packed(np.concatenate([lane.edges_seconds for lane in lanes]), "<f8"),
                "fractions": _packed(np.round(255 * fractions), "u1"),
                "phases": _packed(np.concatenate([lane.phases for lane in lanes]), "<u2"),
                "labels": _packed(labels, "<u4"),
            },
            "isThinned": arrows.count < arrows.total,
            "arrows": {
                "sources": _packed([rows[rank] for rank in messages["source"].tolist()], "<u2"),
                "targets": _packed([rows[rank] for rank in messages["target"].tolist()], "<u2"),
                "sent": _packed(messages["send_seconds"], "<f8"),
                "received": _packed(messages["receive_seconds"], "<f8"),
                "bytes": _packed(messages["bytes"], "<f8"),
            },
            "power": [
                {
                    "name": curve.component,
                    "colour": colour(index),
                    "isEstimate": curve.component == ESTIMATE,
                    "edges": _packed(curve.edges_seconds, "<f8"),
                    "watts": _packed(curve.watts, "<f8"),
                }
                for index, curve in enumerate(self.power)
            ],
        }

    @cached_property
    def _activities(self) -> list[int]:
        """The indices of computation and of the other `ACTIVITIES` that occur."""
        occurs = np.any([lane.fractions.any(axis=0) for lane in self.lanes.lanes], axis=0)
        return [index for index in range(len(ACTIVITIES)) if occurs[index] or not index]

    @cached_property
    def _key(self) -> list[tuple[str, str]]:
        """The name and the colour of each entry in the legend."""
        phases = [(name, _phase_colour(i)) for i, name in enumerate(self.lanes.phases)]
        calls = [
            each for each in _CALL_COLOURS.items() if ACTIVITIES.index(each[0]) in self._activities
        ]
        return phases[:_NAMED_PHASES] + calls

    @cached_property
    def _fault_places(self) -> list[tuple[float, int]]:
        """The time and the lane index of each loss of a rank that the timeline shows."""
        rows = {str(rank): row for rank, row in self.lanes.lane_of_rank.items()}
        first, last = self.bounds_seconds
        faults = self.faults.to_dicts()
        losses = ((f["time_seconds"], rank) for f in faults for rank in f["ranks"].split(","))
        return [(at, rows[rank]) for at, rank in losses if rank in rows and first <= at <= last]

    @cached_property
    def _darkness(self) -> tuple[Floats, Floats]:
        """The difference from white of each phase's colour, and of each kind of call's."""
        phases = [to_rgb(_phase_colour(index)) for index in range(len(self.lanes.phases))]
        calls = [to_rgb(_CALL_COLOURS[kind]) for kind in ACTIVITIES[1:]]
        return 1 - np.array(phases), 1 - np.array(calls)

    def _pixels(self, lane: Lane) -> np.ndarray:
        """Return a lane's row of pixels. Each mixes its colours in proportion to their time."""
        edges, (of_phases, of_calls) = lane.edges_seconds, self._darkness
        darkness = lane.fractions[:, :1] * of_phases[lane.phases] + lane.fractions[:, 1:] @ of_calls
        totals = np.vstack([np.zeros(3), np.cumsum(darkness * np.diff(edges)[:, None], axis=0)])
        columns = np.linspace(*self.bounds_seconds, _PIXEL_COLUMNS + 1)
        means = np.diff([np.interp(columns, edges, each) for each in totals.T]) / np.diff(columns)
        return np.round(255 * (1 - means.T).clip(0, 1)).astype(np.uint8)


def draw_power(axes: Axes, power: Sequence[PowerCurve]) -> None:
    """Plot power curves against time, with a dashed line for an estimate."""
    for curve in power:
        style = "--" if curve.component == ESTIMATE else "-"
        edges = curve.edges_seconds
        axes.stairs(curve.watts, edges, baseline=None, label=curve.component, ls=style, lw=1.5)
    axes.set(xlabel="Time (s)", ylabel="Power (W)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, frameon=False)


def _phase_colour(index: int) -> str:
    """Return a colour of the palette, mixed with white."""
    red, green, blue = (0.55 + 0.45 * each for each in to_rgb(colour(index)))
    return to_hex((red, green, blue))


def _label_text(name: str, place: Place) -> str:
    return printable(name if place == Place() else f"{name} at {place}")


def _packed(values: np.ndarray | list[int], dtype: str) -> str:
    """Encode an array of the given binary type as compressed base64 text, for timeline.js."""
    return base64.b64encode(zlib.compress(np.asarray(values).astype(dtype).tobytes())).decode()
