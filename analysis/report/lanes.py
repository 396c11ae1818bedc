"""Reducing a run's bursts, MPI calls and OpenMP work to the bounded rows of a timeline."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from solvemeter.analysis.traces.places import Place
from solvemeter.analysis.traces.reading import timeline_frames
from solvemeter.analysis.traces.span import TICK_SECONDS, Span, end_of_run
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.interception.calls import ALL_THREADS, FILE_CALLS, OTHER_THREADS
from solvemeter.harness.records.result import NO_PART
from solvemeter.harness.storage.run_file import count_rows, read_in_blocks, read_run

#: The kinds of call, each with a pattern for its functions' names. The first that matches counts.
CALL_KINDS = {
    "MPI file I/O": FILE_CALLS,
    "MPI one-sided": "MPI_(Win_|R?(put|get|accumulate)|Fetch_and_op|Compare_and_swap)",
    "MPI wait or test": "MPI_(Wait|Test|Request_get_status|Parrived)",
    "MPI point-to-point": "MPI_(I?[bsrmp]?(send|recv|probe)|Start|Pready)",
    "MPI collective": "MPI_I?(Neighbor_)?(All|Barrier|Bcast|Reduce|Scan|Exscan|Gather|Scatter)",
    "other call or wait": "",
}
#: What a lane's time can go into.
ACTIVITIES = "computing", *CALL_KINDS
_IDLE = len(ACTIVITIES)

_MAX_LANES = 1024
#: The number of pieces in all lanes together, and the number that each lane gets at least.
_PIECES, _MIN_PIECES_EACH = 120_000, 200
#: The labels that every timeline has, and their codes.
_FIXED_LABELS, _MIXTURE, _NOTHING = ("several bursts and calls", ""), 0, 1
_OPENMP_WORK = "OpenMP work"
_LANE_KEY = "rank", "is_openmp", "thread"


@dataclass(frozen=True)
class Lane:
    """A thread's row in a timeline, as consecutive pieces between `edges_seconds`.

    A piece is a burst, an MPI call, a gap, or several of them that are too short to show
    separately. `fractions` has a row for each piece, with its shares of the `ACTIVITIES`. `phases`
    and `labels` are codes that `Lanes` explains. The lane of an OpenMP thread has only its work in
    parallel regions.
    """

    rank: int
    is_openmp: bool
    thread: int
    edges_seconds: Floats
    fractions: Floats
    phases: NDArray[np.intp]
    labels: NDArray[np.intp]

    @property
    def title(self) -> str:
        """The label at the axis: "3" for a rank, "3.1" for a further thread, "3 t1" for OpenMP."""
        if self.is_openmp:
            return f"{self.rank} t{self.thread}"
        return f"{self.rank}.{self.thread}" if self.thread else str(self.rank)

    @property
    def description(self) -> str:
        if self.is_openmp:
            return f"rank {self.rank}, OpenMP thread {self.thread}"
        return f"rank {self.rank}" + f", thread {self.thread}" * bool(self.thread)


@dataclass(frozen=True)
class Lanes:
    """The rows of a timeline, with the names of their phases and of their pieces.

    Only every `stride`-th rank is included. Bursts and calls shorter than `finest_seconds` may be
    merged, and it is None if none are.
    """

    lanes: list[Lane]
    phases: list[str]
    names: list[str]
    stride: int
    finest_seconds: float | None

    @property
    def span_seconds(self) -> tuple[float, float]:
        edges = [lane.edges_seconds for lane in self.lanes]
        return min(each[0] for each in edges), max(each[-1] for each in edges)

    @property
    def lane_of_rank(self) -> dict[int, int]:
        """The index of each rank's first lane."""
        return {lane.rank: row for row, lane in reversed(list(enumerate(self.lanes)))}

    def label(self, code: int, places: Sequence[Place]) -> tuple[str, Place]:
        """Return the name and the place in the program that a piece's label stands for."""
        site, name = divmod(code, len(self.names))
        return self.names[name], places[site] if site else Place()


def kind_of_call(name: str) -> str:
    """Return the key of `CALL_KINDS` for the function that ends a burst."""
    kinds = (kind for kind, names in CALL_KINDS.items() if re.match(names, name, re.IGNORECASE))
    return next(kinds)


def lane_frames(path: Path, span: Span | None) -> Iterator[pl.DataFrame]:
    """Yield a run's bursts and its OpenMP threads' work in blocks, cut to a span if one is given.

    An interval of work has the columns of a burst whose call takes no time.
    """
    end_seconds = end_of_run(read_run(path, ["phases"]))
    frames: Iterable[pl.DataFrame] = timeline_frames(path, ("phase", "part", "site"), end_seconds)
    if count_rows(path, "thread_work"):  # These bursts would show the same work again.
        is_shown = ~pl.col("call").cast(pl.String).is_in([OTHER_THREADS, ALL_THREADS])
        frames = (frame.filter(is_shown) for frame in frames)
    for frame in frames:
        yield _within(frame, span)
    columns = "rank", "thread", "start_seconds", "end_seconds", "site"
    names = {"phase": pl.lit(_OPENMP_WORK), "part": pl.lit("parallel region"), "call": pl.lit("")}
    for block in read_in_blocks(path, "thread_work", columns):
        work = pl.DataFrame(block).with_columns(is_openmp=True, call_seconds=0.0, **names)
        yield _within(work, span)


def _within(bursts: pl.DataFrame, span: Span | None) -> pl.DataFrame:
    """Return the bursts that lie in a span with their calls, cut at the span's first and last time.

    The other edges of a span are those of phases, and so are edges of bursts too.
    """
    if not span:
        return bursts
    starts, ends, calls = bursts["start_seconds", "end_seconds", "call_seconds"].to_numpy().T
    is_inside = span.overlap(bursts["rank"].to_numpy(), starts, ends + calls) > TICK_SECONDS
    edges = np.concatenate(list(span.edges.values()))
    starts, ends, returns = np.clip([starts, ends, ends + calls], edges.min(), edges.max())
    cut = bursts.with_columns(start_seconds=starts, end_seconds=ends, call_seconds=returns - ends)
    return cut.filter(is_inside)


def lanes_of(read: Callable[[], Iterable[pl.DataFrame]], phase_order: list[str]) -> Lanes | None:
    """Reduce a run's bursts to the rows of a timeline, with a bounded number of lanes and pieces.

    `read` returns the blocks of bursts, as `lane_frames` yields them, and is called twice.
    `phase_order` gives the order of the phases, and so their colours. The result is None if there
    are no bursts.
    """
    threads, drawn_phases, drawn_names = _survey(map(_with_defaults, read()))
    if threads.is_empty():
        return None
    stride = -(-len(threads) // _MAX_LANES)
    threads = threads.filter((pl.col("rank").rank("dense") - 1) % stride == 0)
    phases = [each for each in dict.fromkeys([*phase_order, *drawn_phases]) if each in drawn_phases]
    names = [*_FIXED_LABELS, *sorted(drawn_names - set(_FIXED_LABELS))]
    activities = pl.Series([ACTIVITIES.index(kind_of_call(name)) for name in names])
    pieces = max(_PIECES // len(threads), _MIN_PIECES_EACH)
    cell_seconds = 2 * threads.select(pl.max("end") - pl.min("start")).item() / pieces
    builders = {
        tuple(key): _LaneBuilder(cell_seconds if 2 * count > pieces else 0)
        for *key, count in threads[*_LANE_KEY, "count"].rows()
    }
    part, call = (pl.col(each).cast(pl.Enum(names)).to_physical() for each in ("part", "call"))
    site = pl.col("site").cast(pl.Int64).clip(0) * len(names)
    for frame in map(_with_defaults, read()):
        coded = frame.select(
            *(*_LANE_KEY, "start_seconds", "end_seconds", "call_seconds"),
            phase=pl.col("phase").cast(pl.Enum(phases)).to_physical(),
            burst_label=part + site * pl.col("is_openmp"),
            call_label=call + site,
            activity=pl.lit(activities).gather(call),
        ).sort("start_seconds", maintain_order=True)
        for key, own in coded.partition_by(_LANE_KEY, as_dict=True).items():
            if key in builders:
                builders[key].add(own)
    lanes = [builder.lane(*key) for key, builder in builders.items()]
    is_blended = any(builder.cell_seconds for builder in builders.values())
    return Lanes(lanes, phases, names, stride, cell_seconds if is_blended else None)


def _with_defaults(bursts: pl.DataFrame) -> pl.DataFrame:
    """Give every burst a site, and a phase and a part as text, with "computing" where it has none.

    An imported trace has no phases, and only a run that labels the parts of its steps has parts.
    """
    defaults = {"phase": "computing", "part": NO_PART, "site": 0, "is_openmp": False}
    bursts = bursts.with_columns(**{n: pl.lit(d) for n, d in defaults.items() if n not in bursts})
    bursts = bursts.with_columns(pl.col("phase", "part", "call").cast(pl.String))
    return bursts.with_columns(pl.col("part").replace(NO_PART, "computing"))


def _survey(frames: Iterable[pl.DataFrame]) -> tuple[pl.DataFrame, dict[str, None], set[str]]:
    """Scan blocks of bursts for the threads and the names that a timeline will show.

    Return a table of each thread's number of bursts and time span, the phases in order of
    appearance, and the names of all parts and MPI calls.
    """
    extents, phases, names = [], dict[str, None](), set[str]()
    span = {"start": pl.min("start_seconds"), "end": pl.max("end_seconds")}
    for frame in frames:
        extents.append(frame.group_by(_LANE_KEY).agg(count=pl.len(), **span))
        phases |= dict.fromkeys(frame["phase"].unique(maintain_order=True))
        names.update(frame["part"].unique(), frame["call"].unique())
    threads = pl.concat(extents, how="vertical_relaxed").group_by(_LANE_KEY)
    totals = threads.agg(pl.sum("count"), pl.min("start"), pl.max("end"))
    return totals.sort(_LANE_KEY), phases, names


class _LaneBuilder:
    """A builder that makes one lane from successive blocks of a thread's bursts.

    If `cell_seconds` is not 0, time is divided into cells of that length. The pieces that start in
    a cell are merged, except for the last, which may reach far beyond it.
    """

    def __init__(self, cell_seconds: float) -> None:
        self.cell_seconds = cell_seconds
        self._end_seconds: float | None = None
        # For each block, the pieces' starts, phases, labels, and seconds in each activity.
        self._pieces: list[tuple[np.ndarray, ...]] = []

    def add(self, bursts: pl.DataFrame) -> None:
        """Add three pieces for each burst: any gap before it, the burst itself, and its call."""

        def pieces_of(*values: np.ndarray | int) -> np.ndarray:
            return np.column_stack(np.broadcast_arrays(*values)).ravel()

        own = {name: column.to_numpy() for name, column in bursts.to_dict().items()}
        starts, ends = own["start_seconds"], own["end_seconds"]
        first = starts[0] if self._end_seconds is None else self._end_seconds
        edges = np.append(first, pieces_of(starts, ends, ends + own["call_seconds"]))
        edges = np.maximum.accumulate(edges)
        self._end_seconds, seconds = edges[-1], np.diff(edges)
        activities = pieces_of(_IDLE, 0, own["activity"])
        labels = pieces_of(_NOTHING, own["burst_label"], own["call_label"])
        shown = np.flatnonzero((seconds > TICK_SECONDS / 2) | (activities == 0))
        is_first = self._starts_a_piece(edges[shown])
        firsts, cells = shown[is_first], (is_first.cumsum() - 1) * (_IDLE + 1) + activities[shown]
        spent = np.bincount(cells, seconds[shown], len(firsts) * (_IDLE + 1)).reshape(-1, _IDLE + 1)
        labels = _merged_labels(labels[shown], is_first)
        self._pieces.append((edges[firsts], own["phase"][firsts // 3], labels, spent[:, :_IDLE]))

    def lane(self, rank: int, is_openmp: bool, thread: int) -> Lane:
        starts, phases, labels, spent = map(np.concatenate, zip(*self._pieces, strict=True))
        is_first = self._starts_a_piece(starts)
        edges = np.append(starts[is_first], [self._end_seconds])
        spent = np.add.reduceat(spent, np.flatnonzero(is_first))
        fractions = (spent / np.maximum(np.diff(edges), 1e-12)[:, None]).clip(0, 1)
        labels = _merged_labels(labels, is_first)
        return Lane(rank, is_openmp, thread, edges, fractions, phases[is_first], labels)

    def _starts_a_piece(self, starts: Floats) -> NDArray[np.bool_]:
        """Return which pieces are not merged into the one before them."""
        if not self.cell_seconds:
            return np.ones(len(starts), bool)
        changes = np.diff(np.floor(starts / self.cell_seconds)) > 0
        return np.append(True, changes) | np.append(changes, True)


def _merged_labels(labels: np.ndarray, is_first: NDArray[np.bool_]) -> np.ndarray:
    """Return the label of each group of pieces. Only a piece that stays alone keeps its own."""
    return np.where(np.append(is_first[1:], True), labels, _MIXTURE)[is_first]
