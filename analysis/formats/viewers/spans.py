"""A run's timeline as nested spans on each thread: phases, which contain bursts and MPI calls.

The timeline is built from arrays, a block of the run's bursts at a time. kernels/edges.py describes
the records that it consists of.
"""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import ArrayLike, NDArray

from solvemeter.analysis.formats.transfers import notes_on_messages
from solvemeter.analysis.formats.viewers.transfers import AT_CALL_BEGIN, steps_by_block
from solvemeter.analysis.loading import load
from solvemeter.analysis.traces.places import Place, read_places
from solvemeter.analysis.traces.power import POWER_TABLES, PowerCurve, estimated_power, node_power
from solvemeter.analysis.traces.span import runs_of
from solvemeter.errors import InputError
from solvemeter.harness.records.result import NO_PART, FaultRow, counter_column
from solvemeter.harness.storage.hdf5 import Table, enum_names, is_dataset, rows_of
from solvemeter.harness.storage.run_file import read_bursts_in_blocks, read_in_blocks, read_run
from solvemeter.kernels.edges import EDGE, TRANSFER, Kind

Category = Literal["phase", "burst", "call", "fault", "openmp", "message"]
_MAX_POWER_POINTS = 100_000
# The details of each kind of span, with their columns in the table of bursts or of faults.
_OF_FAULT = ("step", "injected", "recovered")
_OF_CALL = {"bytes": "call_bytes", "calls": "calls"}


class Lane(NamedTuple):
    """A line of the timeline, with a thread's bursts and calls or with its work for OpenMP.

    The thread that started MPI has number 0. A call may lie inside a parallel region or the other
    way round, so that thread has a lane of each kind.
    """

    rank: int
    thread: int
    is_openmp: bool = False

    @property
    def name(self) -> str:
        return f"{'OpenMP thread' if self.is_openmp else 'thread'} {self.thread}"


class Region(NamedTuple):
    """What a span is: its category, and the name of its phase, part or MPI function."""

    category: Category
    name: str


#: The region of a burst that is not labelled as a part of a solver step.
COMPUTING = Region("burst", "computing")
_FAULT = Region("fault", "fault")


class Stretch(NamedTuple):
    """A piece of one lane: its edges in time order, and the details and transfers that they name.

    `is_last` says that nothing follows on the lane.
    """

    lane: Lane
    edges: NDArray[np.void]
    values: NDArray[np.float64]
    transfers: NDArray[np.void]
    is_last: bool


@dataclass
class _LaneState:
    """How far a lane has got: its latest time, its open phase, and what is still to come.

    `starts_seconds` has the start of each of the lane's remaining stretches.
    """

    starts_seconds: deque[float] = field(default_factory=deque)
    faults: list[FaultRow] = field(default_factory=list)
    time_ns: int = 0
    phase: int = -1


class _Edges:
    """A builder of one lane's edges, in which each row of a table gives up to one edge of a sort.

    The edges are ordered by row, and within a row as they were added.
    """

    def __init__(self) -> None:
        self._pieces: list[NDArray[np.void]] = []
        self._rows: list[NDArray[np.intp]] = []

    def add(self, rows: NDArray[np.intp], times_ns: NDArray[np.int64], **fields: ArrayLike) -> None:
        """Add an edge for each of `rows`. `times_ns` has a time for every row of the table."""
        piece = np.zeros(len(rows), EDGE)
        for name, values in {"time_ns": times_ns[rows], "row": rows, **fields}.items():
            piece[name] = values
        self._pieces.append(piece)
        self._rows.append(rows)

    def in_order(self, state: _LaneState) -> NDArray[np.void]:
        """Return the edges, with none earlier than the one before, and advance the lane's time."""
        # NumPy copies records many times faster as plain rows of integers.
        words = np.concatenate([piece.view(np.int64) for piece in self._pieces])
        order = np.argsort(np.concatenate(self._rows), kind="stable")
        edges = words.reshape(-1, EDGE.itemsize // 8).take(order, axis=0).view(EDGE).ravel()
        edges["time_ns"] = np.maximum.accumulate(edges["time_ns"].clip(state.time_ns))
        state.time_ns = edges["time_ns"].max(initial=state.time_ns)
        return edges


class RunTimeline:
    """The timeline of a run file, as streams of edges and power curves for trace exporters.

    `nodes` maps each rank to its node. An edge refers to one of `regions` and one of `places`, and
    `keys` names the columns of its details, of which `counters` are the hardware counts at the end
    of a burst. Raises `InputError` if the file has no bursts.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        run = None if is_dataset(self.path) else read_run(self.path, ("ranks", "events", "faults"))
        if not run or not getattr(run.result, "bursts", None):
            raise InputError(f"{self.path} has no bursts; give the file of a run or of a trace")
        ranks = run.tables["ranks"]
        self.nodes = dict(sorted(zip(ranks["rank"].tolist(), ranks["node"], strict=True)))
        self.places = read_places(path) or [Place()]
        self.notes = [*run.result.notes, *notes_on_messages(path)]
        events = run.counted_events()
        self.keys = [*_OF_FAULT, *_OF_CALL, *events]
        self.counters = range(len(self.keys) - len(events), len(self.keys))
        self._columns = ["step", "", "", *_OF_CALL.values(), *map(counter_column, events)]
        self._states: dict[Lane, _LaneState] = defaultdict(_LaneState)
        self._numbers = {COMPUTING: 0, _FAULT: 1}
        self._regions_of: dict[str, NDArray[np.int32]] = {}
        self._block_starts = self._survey_bursts()
        self._survey_work()
        self.regions = list(self._numbers)
        self.lanes = sorted({*self._states, *(Lane(rank, 0) for rank in self.nodes)})
        for fault in sorted(run.rows(FaultRow), key=lambda fault: fault.time_seconds):
            for rank in filter(str.isdigit, fault.ranks.split(",")):
                self._states[Lane(int(rank), 0)].faults.append(fault)

    def power(self) -> list[PowerCurve]:
        """Return the measured power of each node and component, and any estimate for the job."""
        tables = load(self.path, POWER_TABLES).tables
        return [*node_power(tables, _MAX_POWER_POINTS), *estimated_power(tables)]

    def stretches(self, folder: Path, operations: Mapping[str, int]) -> Iterator[Stretch]:
        """Yield the whole timeline in pieces, those of each lane in time order. Call this once.

        `operations` has a code for each collective function whose steps are wanted. `folder` takes
        a temporary file.
        """
        steps = steps_by_block(self.path, self._block_starts, operations, folder)
        blocks = zip(self._block_starts, read_bursts_in_blocks(self.path), steps, strict=True)
        for first, bursts, of_block in blocks:
            order, lanes = _by_lane(bursts)
            # Each step gets the place of its burst among the sorted ones.
            places = np.argsort(order)[of_block["burst"].to_numpy() - first]
            of_block = of_block.with_columns(burst=places).sort("burst", "number")
            places, transfers = of_block["burst"].to_numpy(), _transfers_in(of_block)
            kinds = of_block["kind"].to_numpy()
            for lane, rows in lanes:
                own = slice(*np.searchsorted(places, [rows.start, rows.stop]))
                own_steps = places[own] - rows.start, kinds[own], transfers[own]
                yield self._of_bursts(lane, rows_of(bursts, order[rows]), *own_steps)
        for work in read_in_blocks(self.path, "thread_work"):
            order, lanes = _by_lane(work, is_openmp=True)
            yield from (self._of_work(lane, rows_of(work, order[rows])) for lane, rows in lanes)

    def _survey_bursts(self) -> NDArray[np.int64]:
        """Find the lanes and regions of the bursts, and return the first row of each block."""
        categories: dict[str, Category] = {"phase": "phase", "part": "burst", "call": "call"}
        columns, starts = ("rank", "thread", "start_seconds", *categories), [0]
        for bursts in read_bursts_in_blocks(self.path, columns):
            self._note_starts(bursts)
            starts.append(starts[-1] + len(bursts["rank"]))
            for column in filter(bursts.__contains__, categories):
                names = enum_names(bursts[column])
                regions = self._regions_of.setdefault(column, np.full(len(names), -1, np.int32))
                for code in np.flatnonzero(np.bincount(bursts[column])):
                    if column == "part" and names[code] == NO_PART:
                        regions[code] = self._numbers[COMPUTING]
                    elif column != "call" or names[code].startswith("MPI"):
                        regions[code] = self._number_of(Region(categories[column], names[code]))
        return np.array(starts[:-1])

    def _survey_work(self) -> None:
        """Find the lanes of the OpenMP threads, and name a region after each site of their work."""
        regions = self._regions_of["site"] = np.full(len(self.places), -1, np.int32)
        for work in read_in_blocks(self.path, "thread_work"):
            self._note_starts(work, is_openmp=True)
            for site in np.unique(work["site"].clip(0)):
                name = f"parallel region in {self.places[site]}" if site else "parallel region"
                regions[site] = self._number_of(Region("openmp", name))

    def _note_starts(self, block: Table, is_openmp: bool = False) -> None:
        order, lanes = _by_lane(block, is_openmp)
        for lane, rows in lanes:
            self._states[lane].starts_seconds.append(block["start_seconds"][order[rows.start]])

    def _number_of(self, region: Region) -> int:
        return self._numbers.setdefault(region, len(self._numbers))

    def _of_bursts(
        self,
        lane: Lane,
        bursts: Table,
        step_rows: NDArray[np.intp],
        step_kinds: NDArray[np.int8],
        transfers: NDArray[np.void],
    ) -> Stretch:
        """Return the stretch for some bursts of a lane, with their phases, calls and transfers."""
        state, count = self._states[lane], len(bursts["rank"])
        state.starts_seconds.popleft()
        is_last = not state.starts_seconds
        start, end = bursts["start_seconds"], bursts["end_seconds"]
        # A call of unknown duration lasts until the next burst, or takes no time if there is none.
        following = np.append(start[1:], end[-1] if is_last else state.starts_seconds[0])
        returned = end + bursts.get("call_seconds", np.nan)
        returned_ns = nanoseconds(np.where(np.isnan(returned), following, returned))
        start_ns, end_ns = nanoseconds(start), nanoseconds(end)
        phases, parts, calls = (
            self._regions_of[column][bursts[column]] if column in bursts else np.full(count, none)
            for column, none in (("phase", -1), ("part", self._numbers[COMPUTING]), ("call", -1))
        )
        edges = _Edges()

        def add(
            kind: Kind, where: Any, times_ns: Any, regions: Any, keys: range = range(0)
        ) -> None:
            rows = np.flatnonzero(where)
            has_site = regions is calls and kind == Kind.BEGIN and "site" in bursts
            fields = {"region": regions[rows], "first_key": keys.start, "end_key": keys.stop}
            site = bursts["site"][rows].clip(0, len(self.places) - 1) if has_site else 0
            edges.add(rows, times_ns, kind=kind, site=site, **fields)

        def add_steps(where: NDArray[np.bool_], times_ns: NDArray[np.int64]) -> None:
            steps = np.flatnonzero(where)
            edges.add(step_rows[steps], times_ns, kind=step_kinds[steps], row=steps)

        earlier_phases, state.phase = np.append(state.phase, phases[:-1]), phases[-1]
        at_begin = np.isin(step_kinds, AT_CALL_BEGIN)
        add(Kind.END, (phases != earlier_phases) & (earlier_phases >= 0), start_ns, earlier_phases)
        add(Kind.BEGIN, phases != earlier_phases, start_ns, phases)
        add(Kind.BEGIN, end > start, start_ns, parts, range(1))
        add(Kind.END, end > start, end_ns, parts, self.counters)
        add(Kind.BEGIN, calls >= 0, end_ns, calls, range(len(_OF_FAULT), self.counters.start))
        add_steps(at_begin, end_ns)
        add_steps(~at_begin, returned_ns)
        add(Kind.END, calls >= 0, returned_ns, calls)
        is_final = (np.arange(count) == count - 1) & is_last
        add(Kind.END, is_final & (phases >= 0), end_ns, phases)
        stretch = Stretch(lane, edges.in_order(state), self._values(bursts), transfers, is_last)
        return self._with_faults(stretch, state) if state.faults else stretch

    def _values(self, bursts: Table) -> NDArray[np.float64]:
        """Return the details of some bursts and their calls, with NaN for those to leave out."""
        values = np.full((len(bursts["rank"]), len(self.keys)), np.nan)
        for key, column in enumerate(self._columns):
            if column in bursts:
                values[:, key] = bursts[column]
        calls = values[:, self.keys.index("calls")]
        calls[calls <= 1] = np.nan
        return values

    def _with_faults(self, stretch: Stretch, state: _LaneState) -> Stretch:
        """Return a stretch with the lane's faults up to its end, or with all if it is the last."""
        until_ns = math.inf if stretch.is_last else state.time_ns
        due = [fault for fault in state.faults if nanoseconds(fault.time_seconds) <= until_ns]
        del state.faults[: len(due)]
        faults, values = np.zeros(len(due), EDGE), np.full((len(due), len(self.keys)), np.nan)
        for place, fault in enumerate(due):
            time_ns, row = nanoseconds(fault.time_seconds), len(stretch.values) + place
            faults[place] = time_ns, Kind.INSTANT, self._numbers[_FAULT], 0, row, 0, len(_OF_FAULT)
            values[place, : len(_OF_FAULT)] = [getattr(fault, name) for name in _OF_FAULT]
        places = np.searchsorted(stretch.edges["time_ns"], faults["time_ns"])
        edges = np.insert(stretch.edges, places, faults)
        return stretch._replace(edges=edges, values=np.concatenate([stretch.values, values]))

    def _of_work(self, lane: Lane, work: Table) -> Stretch:
        """Return the stretch for some of a thread's intervals of work in parallel regions."""
        work = rows_of(work, np.argsort(work["start_seconds"], kind="stable"))
        state, edges, sites = self._states[lane], _Edges(), work["site"].clip(0)
        state.starts_seconds.popleft()
        rows, regions = np.arange(len(sites)), self._regions_of["site"][sites]
        start_ns, end_ns = nanoseconds(work["start_seconds"]), nanoseconds(work["end_seconds"])
        edges.add(rows, start_ns, kind=Kind.BEGIN, region=regions, site=sites)
        edges.add(rows, end_ns, kind=Kind.END, region=regions)
        nothing = np.empty((0, len(self.keys))), np.empty(0, TRANSFER)
        return Stretch(lane, edges.in_order(state), *nothing, not state.starts_seconds)


def nanoseconds(seconds: ArrayLike) -> NDArray[np.int64]:
    """Convert times on a run's clock to whole nanoseconds. One before the clock's origin is 0."""
    return np.fmax(np.rint(np.multiply(seconds, 1e9)), 0).astype(np.int64)


def _by_lane(
    block: Table, is_openmp: bool = False
) -> tuple[NDArray[np.intp], list[tuple[Lane, slice]]]:
    """Return the order that sorts a block's rows by lane, and each lane's slice of that order."""
    keys = block["rank"].astype(np.int64) << 32 | block.get("thread", 0)
    order = np.argsort(keys, kind="stable")
    return order, [(Lane(*divmod(k, 2**32), is_openmp), rows) for k, rows in runs_of(keys[order])]


def _transfers_in(steps: pl.DataFrame) -> NDArray[np.void]:
    transfers = np.empty(len(steps), TRANSFER)
    for name in TRANSFER.names or ():
        transfers[name] = steps[name].to_numpy()
    return transfers
