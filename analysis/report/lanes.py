"""Each thread's time in a bounded number of pieces, for drawing."""

from collections.abc import Iterator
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


def lanes_of(bursts: pl.DataFrame, phase_order: list[str]) -> Lanes:
    stride = -(-bursts["rank"].n_unique() // MOST_LANES)
    bursts = _completed(bursts).filter((pl.col("rank").rank("dense") - 1) % stride == 0)
    drawn = bursts["phase"].unique(maintain_order=True).to_list()
    phases = [phase for phase in dict.fromkeys([*phase_order, *drawn]) if phase in drawn]
    labels = [_MIXTURE, *sorted({*bursts["part"].unique(), *bursts["call"].unique()} - {_MIXTURE})]
    bursts = bursts.with_columns(
        pl.col("phase").cast(pl.Enum(phases)).to_physical(),
        pl.col("part", "call").cast(pl.Enum(labels)).to_physical(),
    )
    threads = sorted(bursts.partition_by("rank", "thread", as_dict=True).items())
    pieces = max(_PIECES // len(threads), _LEAST_PIECES_EACH)
    seconds = bursts.select(pl.max("end_seconds") - pl.min("start_seconds")).item()
    cell_seconds = 2 * seconds / pieces
    is_crowded = [2 * len(own) > pieces and seconds > 0 for _, own in threads]
    lanes = [
        _lane(own.sort("start_seconds", maintain_order=True), cell_seconds if crowded else 0)
        for (_, own), crowded in zip(threads, is_crowded, strict=True)
    ]
    return Lanes(lanes, phases, labels, stride, cell_seconds if any(is_crowded) else None)


def shares_between(lane: Lane, edges_seconds: Floats) -> Iterator[Floats]:
    """Of computing, and then of MPI."""
    for shares in (lane.computing, lane.in_mpi):
        totals = np.append(0, np.cumsum(shares * np.diff(lane.edges_seconds)))
        yield np.diff(np.interp(edges_seconds, lane.edges_seconds, totals)) / np.diff(edges_seconds)


def _completed(bursts: pl.DataFrame) -> pl.DataFrame:
    """With the columns that an imported trace, or an earlier release, does not have."""
    following = pl.col("start_seconds").shift(-1).over("rank", order_by="start_seconds")
    defaults = {"thread": pl.lit(0), "phase": pl.lit("computing"), "part": pl.lit(NO_PART)}
    defaults["call_seconds"] = following - pl.col("end_seconds")
    bursts = bursts.with_columns(**{n: d for n, d in defaults.items() if n not in bursts.columns})
    return bursts.select(
        *("rank", "thread", "phase", "call", "start_seconds", "end_seconds"),
        pl.col("part").replace(NO_PART, "computing"),
        pl.col("call_seconds").fill_null(0),
    )


def _lane(bursts: pl.DataFrame, cell_seconds: float) -> Lane:
    rank, thread = bursts["rank", "thread"].row(0)
    starts, ends = bursts["start_seconds"].to_numpy(), bursts["end_seconds"].to_numpy()
    returned = ends + bursts["call_seconds"].to_numpy()
    edges = np.append(np.column_stack([starts, ends]).ravel(), returned[-1])
    edges = np.maximum.accumulate(edges)
    kept = np.arange(len(edges))
    if cell_seconds:  # The first and the last edge in each cell stay, and so do long pieces.
        changes = np.diff(edges // cell_seconds) > 0
        kept = np.flatnonzero(np.append(True, changes) | np.append(changes, True))

    def share(of_bursts: Floats, of_calls: Floats) -> Floats:
        totals = np.append(0, np.cumsum(np.column_stack([of_bursts, of_calls])))
        return (np.diff(totals[kept]) / np.maximum(np.diff(edges[kept]), 1e-12)).clip(0, 1)

    nothing, firsts = np.zeros(len(bursts)), kept[:-1]
    labels = np.where(np.diff(kept) == 1, bursts["part", "call"].to_numpy().ravel()[firsts], 0)
    shares = share(ends - starts, nothing), share(nothing, returned - ends)
    return Lane(rank, thread, edges[kept], *shares, bursts["phase"].to_numpy()[firsts // 2], labels)
