"""The timeline of what each rank did, drawn above the power.

`lanes_of` reduces a run's bursts and MPI calls to a bounded number of pieces. `draw_timeline` draws
them as a figure, and `timeline_data` packs them for the zoomable version in timeline.js.
"""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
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

from solvemeter.analysis.report.drawing import WIDTH_INCHES, colour, outside_legend
from solvemeter.analysis.traces.power import PowerCurve
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.job import ESTIMATE
from solvemeter.harness.records.result import NO_PART

_MAX_LANES = 1024
#: The number of pieces in all lanes together, and the number that each lane gets at least.
_PIECES, _MIN_PIECES_EACH = 120_000, 200
_MIXTURE = "several bursts and calls"

_PIXEL_COLUMNS, _NAMED_PHASES, _POWER_INCHES = 1300, 22, 1.4
_MPI_COLOUR, _FAULT_COLOUR = "#22262b", "#e0001a"
_FAULT_MARK: dict[str, Any] = {"marker": "X", "ms": 10, "ls": "", "c": _FAULT_COLOUR, "mec": "w"}


@dataclass(frozen=True)
class _Lane:
    """A thread's row in a timeline, as consecutive pieces between `edges_seconds`.

    A piece is a burst, an MPI call, or several of them that are too short to show separately.
    `computing` and `in_mpi` are the fractions of each piece's time, and the rest of it was not
    recorded. `phases` and `labels` are indices into the lists of the same names in `_Lanes`.
    """

    rank: int
    thread: int
    edges_seconds: Floats
    computing: Floats
    in_mpi: Floats
    phases: np.ndarray
    labels: np.ndarray

    @property
    def title(self) -> str:
        """The lane's label: "RANK" for a rank's first thread, and "RANK.THREAD" for others."""
        return f"{self.rank}.{self.thread}" if self.thread else str(self.rank)


@dataclass(frozen=True)
class _Lanes:
    """The rows of a timeline, with the names of their phases and of their pieces.

    Only every `stride`-th rank is included. Bursts and calls shorter than `finest_seconds` may be
    merged, and it is None if none are.
    """

    lanes: list[_Lane]
    phases: list[str]
    labels: list[str]
    stride: int
    finest_seconds: float | None

    @property
    def span_seconds(self) -> tuple[float, float]:
        edges = [lane.edges_seconds for lane in self.lanes]
        return min(each[0] for each in edges), max(each[-1] for each in edges)


def lanes_of(read: Callable[[], Iterable[pl.DataFrame]], phase_order: list[str]) -> _Lanes:
    """Reduce a run's bursts to the rows of a timeline, with a bounded number of ranks and pieces.

    `read` returns the blocks of bursts, as `timeline_frames` yields them, and is called twice.
    `phase_order` gives the order of the phases, and so their colours.
    """
    threads, drawn_phases, names = _survey(map(_with_default_labels, read()))
    stride = -(-threads["rank"].n_unique() // _MAX_LANES)
    threads = threads.filter((pl.col("rank").rank("dense") - 1) % stride == 0)
    phases = [each for each in dict.fromkeys([*phase_order, *drawn_phases]) if each in drawn_phases]
    labels = [_MIXTURE, *sorted(names - {_MIXTURE})]
    pieces = max(_PIECES // len(threads), _MIN_PIECES_EACH)
    cell_seconds = 2 * threads.select(pl.max("end") - pl.min("start")).item() / pieces
    builders = {
        (rank, thread): _LaneBuilder(cell_seconds if 2 * count > pieces else 0)
        for rank, thread, count in threads["rank", "thread", "count"].rows()
    }
    for frame in map(_with_default_labels, read()):
        coded = frame.sort("start_seconds", maintain_order=True).with_columns(
            pl.col("phase").cast(pl.Enum(phases)).to_physical(),
            pl.col("part", "call").cast(pl.Enum(labels)).to_physical(),
        )
        for key, own in coded.partition_by("rank", "thread", as_dict=True).items():
            if key in builders:
                builders[key].add(own)
    lanes = [builder.lane(*key) for key, builder in builders.items()]
    is_blended = any(builder.cell_seconds for builder in builders.values())
    return _Lanes(lanes, phases, labels, stride, cell_seconds if is_blended else None)


def _with_default_labels(bursts: pl.DataFrame) -> pl.DataFrame:
    """Give every burst a phase and a part as text, with "computing" where it has none.

    An imported trace has no phases, and only a run that labels the parts of its steps has parts.
    """
    defaults = {"phase": pl.lit("computing"), "part": pl.lit(NO_PART)}
    bursts = bursts.with_columns(**{n: d for n, d in defaults.items() if n not in bursts.columns})
    bursts = bursts.with_columns(pl.col("phase", "part", "call").cast(pl.String))
    return bursts.with_columns(pl.col("part").replace(NO_PART, "computing"))


def _survey(frames: Iterable[pl.DataFrame]) -> tuple[pl.DataFrame, dict[str, None], set[str]]:
    """Scan blocks of bursts for the threads and the names that a timeline will show.

    Return a table of each thread's number of bursts and time span, the phases in order of
    appearance, and the names of all parts and MPI calls.
    """
    extents, phases, names = [], dict[str, None](), set[str]()
    for frame in frames:
        span = {"start": pl.min("start_seconds"), "end": pl.max("end_seconds")}
        extents.append(frame.group_by("rank", "thread").agg(count=pl.len(), **span))
        phases |= dict.fromkeys(frame["phase"].unique(maintain_order=True))
        names.update(frame["part"].unique(), frame["call"].unique())
    threads = pl.concat(extents).group_by("rank", "thread")
    totals = threads.agg(pl.sum("count"), pl.min("start"), pl.max("end"))
    return totals.sort("rank", "thread"), phases, names


class _LaneBuilder:
    """A builder that makes one lane from successive blocks of a thread's bursts.

    If `cell_seconds` is not 0, time is divided into cells of that length, and only the first and
    last edge in each cell are kept. Each edge has its time and number, the cumulative seconds of
    computing and of MPI, and the phase and label of the piece that follows it.
    """

    def __init__(self, cell_seconds: float) -> None:
        self.cell_seconds, self._edges = cell_seconds, list[Floats]()
        self._last_seconds = self._returned_seconds = -np.inf
        self._count, self._spent_seconds = 0, np.zeros((2, 1))

    def add(self, bursts: pl.DataFrame) -> None:
        starts, ends, calls = bursts["start_seconds", "end_seconds", "call_seconds"].to_numpy().T
        times = np.column_stack([starts, ends]).ravel()
        times = np.maximum.accumulate(np.maximum(times, self._last_seconds))
        lengths = np.zeros((2, len(times)))
        lengths[0, ::2], lengths[1, 1::2] = ends - starts, calls
        spent = np.cumsum(np.hstack([self._spent_seconds, lengths]), axis=1)
        numbers = self._count + np.arange(len(times))
        names = bursts["phase"].to_numpy().repeat(2), bursts["part", "call"].to_numpy().ravel()
        self._edges.append(self._thinned(np.vstack([times, numbers, spent[:, :-1], *names])))
        self._last_seconds, self._returned_seconds = times[-1], ends[-1] + calls[-1]
        self._count, self._spent_seconds = self._count + len(times), spent[:, -1:].copy()

    def lane(self, rank: int, thread: int) -> _Lane:
        end_seconds = max(self._last_seconds, self._returned_seconds)
        end = np.vstack([end_seconds, self._count, self._spent_seconds, 0, 0])
        times, numbers, *spent, phases, labels = self._thinned(np.hstack([*self._edges, end]))
        computing, in_mpi = (np.diff(spent) / np.maximum(np.diff(times), 1e-12)).clip(0, 1)
        labels = np.where(np.diff(numbers) == 1, labels[:-1], 0).astype(int)
        return _Lane(rank, thread, times, computing, in_mpi, phases[:-1].astype(int), labels)

    def _thinned(self, edges: Floats) -> Floats:
        """Keep only the first and last edge in each span of `cell_seconds`, or all if that is 0.

        Each column of `edges` is the start or end of a burst, with its time in the first row.
        """
        if not self.cell_seconds:
            return edges
        changes = np.diff(edges[0] // self.cell_seconds) > 0
        return edges[:, np.append(True, changes) | np.append(changes, True)]


def draw_timeline(lanes: _Lanes, faults: pl.DataFrame, power: Sequence[PowerCurve]) -> Figure:
    """Draw a run's timeline with its faults, above a panel of its power if it has any.

    The lanes are a raster image, whatever the number of bursts. Each pixel mixes the colours of
    computing and of MPI in proportion to their time.
    """
    count, (first, last) = len(lanes.lanes), _span_seconds(lanes, power)
    edges = np.linspace(first, last, _PIXEL_COLUMNS + 1)
    palette = np.array([to_rgb(colour(i)) for i in range(len(lanes.phases))])
    image = np.ones((count, _PIXEL_COLUMNS, 3))
    for row, lane in zip(image, lanes.lanes, strict=True):
        computing, in_mpi = (fractions[:, None] for fractions in _fractions_between(lane, edges))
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
    key: dict[str, Artist] = {
        name: Patch(color=each) for name, each in _legend_colours(lanes).items()
    }
    for seconds, place in _fault_places(lanes, faults):
        axes.add_line(Line2D([seconds], [place], **_FAULT_MARK))
        key["fault"] = Line2D([], [], **_FAULT_MARK)
    outside_legend(figure, list(key.values()), list(key))
    for each in below:
        draw_power(each, power)
    axes.set(xlim=(first, last), ylabel="Rank", xlabel=None if below else "Time (s)")
    return figure


def draw_power(axes: Axes, power: Sequence[PowerCurve]) -> None:
    """Plot power curves against time, with a dashed line for an estimate."""
    for curve in power:
        style = "--" if curve.component == ESTIMATE else "-"
        edges = curve.edges_seconds
        axes.stairs(curve.watts, edges, baseline=None, label=curve.component, ls=style, lw=1.5)
    axes.set(xlabel="Time (s)", ylabel="Power (W)", ylim=(0, 1.1 * axes.get_ylim()[1]))
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, frameon=False)


def timeline_data(
    lanes: _Lanes, faults: pl.DataFrame, power: Sequence[PowerCurve]
) -> dict[str, Any]:
    """Return the lanes, faults and power as the JSON data from which timeline.js draws."""
    return {
        "span": _span_seconds(lanes, power),
        "phases": [{"name": name, "colour": colour(i)} for i, name in enumerate(lanes.phases)],
        "labels": lanes.labels,
        "key": list(_legend_colours(lanes).items()),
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


def _fractions_between(lane: _Lane, edges_seconds: Floats) -> Iterator[Floats]:
    """Yield two arrays: a lane's fractions of time computing and in MPI, between adjacent edges."""
    for fractions in (lane.computing, lane.in_mpi):
        totals = np.append(0, np.cumsum(fractions * np.diff(lane.edges_seconds)))
        yield np.diff(np.interp(edges_seconds, lane.edges_seconds, totals)) / np.diff(edges_seconds)


def _span_seconds(lanes: _Lanes, power: Sequence[PowerCurve]) -> tuple[float, float]:
    times = [*lanes.span_seconds, *(c.edges_seconds[end] for c in power for end in (0, -1))]
    return float(min(times)), float(max(*times, min(times) + 1e-6))


def _legend_colours(lanes: _Lanes) -> dict[str, str]:
    """Return the colour of each entry in the timeline's legend."""
    named = {name: colour(index) for index, name in enumerate(lanes.phases[:_NAMED_PHASES])}
    return named | {"in MPI or waiting": _MPI_COLOUR}


def _fault_places(lanes: _Lanes, faults: pl.DataFrame) -> list[tuple[float, int]]:
    """Return the time and the lane index of each loss of a rank that the timeline shows."""
    places = {lane.title: place for place, lane in enumerate(lanes.lanes)}
    losses = (
        (f["time_seconds"], rank) for f in faults.to_dicts() for rank in f["ranks"].split(",")
    )
    return [(seconds, places[rank]) for seconds, rank in losses if rank in places]


def _packed(values: np.ndarray, dtype: str) -> str:
    """Encode an array as base64 text of the given binary type, for timeline.js."""
    return base64.b64encode(values.astype(dtype).tobytes()).decode()
