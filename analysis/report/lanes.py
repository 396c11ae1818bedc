"""Each thread's time in a bounded number of pieces, for drawing."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import polars as pl

from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.storage.rows import NO_PART

MOST_LANES = 1024
_PIECES, _LEAST_PIECES_EACH = 120_000, 200
_MIXTURE = "several bursts and calls"


@dataclass(frozen=True)
class Lane:
    """A piece is a burst or a call, or else a stretch of those that are too short to keep apart.

    `computing` and `in_mpi` are its shares; the rest of it is unrecorded. `phases` and `labels`
    index the names of the `Lanes`.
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
        return f"{self.rank}.{self.thread}" if self.thread else str(self.rank)


@dataclass(frozen=True)
class Lanes:
    """Of every `stride`-th rank. `finest_seconds` is None if every burst and call is a piece."""

    lanes: list[Lane]
    phases: list[str]
    labels: list[str]
    stride: int
    finest_seconds: float | None

    @property
    def span_seconds(self) -> tuple[float, float]:
        edges = [lane.edges_seconds for lane in self.lanes]
        return min(each[0] for each in edges), max(each[-1] for each in edges)


def lanes_of(read: Callable[[], Iterable[pl.DataFrame]], phase_order: list[str]) -> Lanes:
    """`read` gives the `timeline_frames`, and is called twice."""
    threads, drawn_phases, names = _survey(map(_named, read()))
    stride = -(-threads["rank"].n_unique() // MOST_LANES)
    threads = threads.filter((pl.col("rank").rank("dense") - 1) % stride == 0)
    phases = [each for each in dict.fromkeys([*phase_order, *drawn_phases]) if each in drawn_phases]
    labels = [_MIXTURE, *sorted(names - {_MIXTURE})]
    pieces = max(_PIECES // len(threads), _LEAST_PIECES_EACH)
    cell_seconds = 2 * threads.select(pl.max("end") - pl.min("start")).item() / pieces
    sketches = {
        (rank, thread): _Sketch(cell_seconds if 2 * count > pieces else 0)
        for rank, thread, count in threads["rank", "thread", "count"].rows()
    }
    for frame in map(_named, read()):
        coded = frame.sort("start_seconds", maintain_order=True).with_columns(
            pl.col("phase").cast(pl.Enum(phases)).to_physical(),
            pl.col("part", "call").cast(pl.Enum(labels)).to_physical(),
        )
        for key, own in coded.partition_by("rank", "thread", as_dict=True).items():
            if key in sketches:
                sketches[key].add(own)
    lanes = [sketch.lane(*key) for key, sketch in sketches.items()]
    is_blended = any(sketch.cell_seconds for sketch in sketches.values())
    return Lanes(lanes, phases, labels, stride, cell_seconds if is_blended else None)


def shares_between(lane: Lane, edges_seconds: Floats) -> Iterator[Floats]:
    """Of computing, and then of MPI."""
    for shares in (lane.computing, lane.in_mpi):
        totals = np.append(0, np.cumsum(shares * np.diff(lane.edges_seconds)))
        yield np.diff(np.interp(edges_seconds, lane.edges_seconds, totals)) / np.diff(edges_seconds)


def _named(bursts: pl.DataFrame) -> pl.DataFrame:
    """An imported trace has no phases, and only a run with labels has parts."""
    defaults = {"phase": pl.lit("computing"), "part": pl.lit(NO_PART)}
    bursts = bursts.with_columns(**{n: d for n, d in defaults.items() if n not in bursts.columns})
    bursts = bursts.with_columns(pl.col("phase", "part", "call").cast(pl.String))
    return bursts.with_columns(pl.col("part").replace(NO_PART, "computing"))


def _survey(frames: Iterable[pl.DataFrame]) -> tuple[pl.DataFrame, dict[str, None], set[str]]:
    """Each thread's count of bursts and its span; the phases; and the parts and calls."""
    extents, phases, names = [], dict[str, None](), set[str]()
    for frame in frames:
        span = {"start": pl.min("start_seconds"), "end": pl.max("end_seconds")}
        extents.append(frame.group_by("rank", "thread").agg(count=pl.len(), **span))
        phases |= dict.fromkeys(frame["phase"].unique(maintain_order=True))
        names.update(frame["part"].unique(), frame["call"].unique())
    threads = pl.concat(extents).group_by("rank", "thread")
    totals = threads.agg(pl.sum("count"), pl.min("start"), pl.max("end"))
    return totals.sort("rank", "thread"), phases, names


class _Sketch:
    """A lane in the making. With `cell_seconds`, it keeps the first and last edge in each cell.

    Each edge has its time and number, the seconds of computing and of MPI so far, and the phase
    and label of the piece that follows it.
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

    def lane(self, rank: int, thread: int) -> Lane:
        end_seconds = max(self._last_seconds, self._returned_seconds)
        end = np.vstack([end_seconds, self._count, self._spent_seconds, 0, 0])
        times, numbers, *spent, phases, labels = self._thinned(np.hstack([*self._edges, end]))
        computing, in_mpi = (np.diff(spent) / np.maximum(np.diff(times), 1e-12)).clip(0, 1)
        labels = np.where(np.diff(numbers) == 1, labels[:-1], 0).astype(int)
        return Lane(rank, thread, times, computing, in_mpi, phases[:-1].astype(int), labels)

    def _thinned(self, edges: Floats) -> Floats:
        if not self.cell_seconds:
            return edges
        changes = np.diff(edges[0] // self.cell_seconds) > 0
        return edges[:, np.append(True, changes) | np.append(changes, True)]
