"""Finding the functions in which a run computed, from its samples of the instruction pointer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from solvemeter.analysis.traces.places import Place, read_places
from solvemeter.analysis.traces.span import Span, runs_of
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.records.configuration import TracedCommandConfig
from solvemeter.harness.records.samples import (
    BLAS_LIBRARY,
    BLAS_WAITING,
    IN_KERNEL,
    MPI_LIBRARY,
    NO_SAMPLES_OF,
    OPENMP_LIBRARY,
    YIELDING,
)
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import count_rows, read_in_blocks, read_run

_CALL_COLUMNS = "rank", "thread", "end_seconds", "call_seconds", "calls", "site"


class Hotspot(Struct, frozen=True):
    """The CPU time that a run's computation spent in one function, over all ranks and threads.

    `seconds` is an estimate from samples. `file` and `line` are those of the function's hottest
    line. What is unknown is None.
    """

    function: str
    seconds: float
    file: str | None = None
    line: int | None = None
    library: str | None = None

    @property
    def place(self) -> Place:
        return Place(self.function, self.file, self.line, self.library)


def computation_samples(path: Path, span: Span) -> Table | None:
    """Return the rows of a run's table `code_samples` that are computation within a span.

    Left out are the samples inside an MPI call of their thread, in the interposer, in an OpenMP
    runtime, and in a BLAS thread that waits. Return None if the run has no samples.
    """
    blocks = list(_computation_in_blocks(path, span, read_places(path)))
    if not blocks:
        return None
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def find_hotspots(path: Path, span: Span) -> list[Hotspot] | None:
    """Return the functions in which a run computed within a span, the longest first.

    Return None if the run has no samples; `why_no_hotspots` has the reason.
    """
    if not count_rows(path, "code_samples"):
        return None
    places = read_places(path)
    seconds = np.zeros(len(places))
    for block in _computation_in_blocks(path, span, places):
        seconds += np.bincount(block["site"], block["seconds"], len(places))
    # Two files may each have a private function of the same name. A few addresses of a function
    # have no file, and those go with the rest of it.
    files = {(place.function, place.library): place.file for place in places if place.file}
    sites_by_function = defaultdict(list)
    for site in np.flatnonzero(seconds):
        key = places[site].function, places[site].library
        sites_by_function[*key, places[site].file or files.get(key)].append(site)
    hotspots = []
    for (function, library, _), sites in sites_by_function.items():
        hottest = places[max(sites, key=lambda site: (bool(places[site].line), seconds[site]))]
        total = float(seconds[sites].sum())
        name = function or "(unknown code)"
        hotspots.append(Hotspot(name, total, hottest.file, hottest.line, library))
    return sorted(hotspots, key=lambda hotspot: -hotspot.seconds)


def why_no_hotspots(path: Path) -> str:
    """Return the reason why a run has no samples of its code."""
    run = read_run(path)
    if not isinstance(run.configuration, TracedCommandConfig):
        return "only `solvemeter trace` samples a program's code"
    if not run.configuration.code_sample_hertz:
        return "the program's code was not sampled"
    notes = (note for note in run.result.notes if note.startswith(NO_SAMPLES_OF))
    return next(notes, "the ranks did not run long enough to be sampled")


def _computation_in_blocks(path: Path, span: Span, places: Sequence[Place]) -> Iterator[Table]:
    """Yield the samples of computation. Each block of the stored table gives one, even if empty."""
    libraries = [PurePosixPath(place.library or "").name for place in places]
    functions = [place.function or "" for place in places]
    in_mpi = _matching(MPI_LIBRARY, libraries)
    is_idle = _matching(OPENMP_LIBRARY, libraries) | _matching(YIELDING, functions)
    is_idle |= _matching(BLAS_LIBRARY, libraries) & _matching(BLAS_WAITING, functions)
    in_kernel = np.array([function == IN_KERNEL for function in functions])
    library_codes = np.unique(libraries, return_inverse=True)[1]
    calls = _Calls(path)
    for block in read_in_blocks(path, "code_samples"):
        sites, threads, times = block["site"], block["thread"], block["time_seconds"]
        is_kept = span.contains(block["rank"], times) & ~in_mpi[sites]
        # The samples around time in the kernel tell if the thread was waiting, or is MPI's own.
        # Thread 0 often goes from a barrier straight to I/O, so there both must show waiting.
        around = sites[np.array(list(_nearest_rows(block, ~in_kernel[sites])))]
        is_helping = (is_idle | in_mpi)[around].any(axis=0)
        is_kept &= ~np.where(threads == 0, is_idle[around].all(axis=0), is_helping)
        for rank, rows in runs_of(block["rank"]):
            for thread, of_thread in calls.of_rank(rank).items():
                own = rows.start + np.flatnonzero(threads[rows] == thread)
                call = np.searchsorted(of_thread["end_seconds"], times[own], "right") - 1
                is_in_call = (call >= 0) & ~(times[own] >= _returns(of_thread, call))
                # One row stands for a series of polls, between which the program's own code runs.
                is_between_polls = of_thread["calls"][call] > 1
                callers = of_thread["site"][call]
                is_between_polls &= library_codes[sites[own]] == library_codes[callers]
                is_between_polls &= (callers > 0) & ~in_kernel[sites[own]]
                is_kept[own[is_in_call & ~is_between_polls]] = False
        yield {name: column[is_kept] for name, column in block.items()}


def _matching(pattern: re.Pattern[str], names: Sequence[str]) -> NDArray[np.bool_]:
    return np.array([bool(pattern.match(name)) for name in names], bool)


def _nearest_rows(samples: Table, is_wanted: NDArray[np.bool_]) -> Iterator[NDArray[np.intp]]:
    """Yield for each row its thread's last wanted row up to it, and then its first from it on.

    A row that has no such row in the block stands for itself.
    """
    in_order = np.lexsort((samples["thread"], samples["rank"]))
    rows = np.arange(len(in_order))
    for order in in_order, in_order[::-1]:
        nearest = np.empty_like(rows)
        nearest[order] = order[np.maximum.accumulate(np.where(is_wanted[order], rows, 0))]
        is_own = [samples[name][nearest] == samples[name] for name in ("rank", "thread")]
        yield np.where(np.all(is_own, axis=0), nearest, rows)


def _returns(calls: Table, rows: NDArray[np.intp]) -> Floats:
    """Return when some calls returned. That is NaN for a call that never did."""
    return calls["end_seconds"][rows] + calls["call_seconds"][rows]


class _Calls:
    """A reader of a run's MPI calls that holds one rank at a time. Ranks are read in order."""

    def __init__(self, path: Path) -> None:
        self._pieces = (
            (rank, {name: column[rows] for name, column in block.items()})
            for block in read_in_blocks(path, "bursts", _CALL_COLUMNS)
            for rank, rows in runs_of(block["rank"])
        )
        self._next = next(self._pieces, None)
        self._rank, self._threads = -1, dict[int, Table]()

    def of_rank(self, rank: int) -> dict[int, Table]:
        """Return the rows of the table of bursts for each thread of a rank."""
        if rank == self._rank:
            return self._threads
        pieces = defaultdict(list)
        while self._next and self._next[0] <= rank:
            of_rank, piece = self._next
            for thread, rows in runs_of(piece["thread"]) if of_rank == rank else ():
                pieces[thread].append({name: column[rows] for name, column in piece.items()})
            self._next = next(self._pieces, None)
        self._rank = rank
        self._threads = {
            thread: {name: np.concatenate([each[name] for each in own]) for name in own[0]}
            for thread, own in pieces.items()
        }
        return self._threads
