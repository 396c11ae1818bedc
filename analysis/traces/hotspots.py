"""Finding the functions in which a run computed, from its samples of the instruction pointer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from solvemeter.analysis.traces.calls import Calls, Role
from solvemeter.analysis.traces.places import Place, hottest_line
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
from solvemeter.harness.storage.hdf5 import Table, joined, rows_of
from solvemeter.harness.storage.run_file import count_rows, read_in_blocks, read_run

# Of a run with more samples than this, a random choice is analysed.
_MAX_SAMPLES = 4_000_000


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


def computation_samples(calls: Calls) -> Table | None:
    """Return the rows of a run's table `code_samples` that are computation.

    Left out are the samples inside an MPI call of their thread, in the interposer, in an OpenMP
    runtime, and in a BLAS thread that waits. If there are very many, each row that is kept has the
    `seconds` of several. Return None if the run has no samples; `why_no_hotspots` has the reason.
    The added column `call_site` has the site of the call that ends a sample's burst, or -1.
    """
    if not (count := count_rows(calls.path, "code_samples")):
        return None
    random, chance, blocks = np.random.default_rng(0), min(_MAX_SAMPLES / count, 1), []
    for block in _computation_in_blocks(calls):
        block = rows_of(block, random.random(len(block["site"])) < chance)
        blocks.append(block | {"seconds": block["seconds"] / chance})
    return joined(blocks)


def find_hotspots(calls: Calls, samples: Table) -> list[Hotspot]:
    """Return the functions in which a run computed within its span, the longest first."""
    places, is_inside = (
        calls.all_places,
        calls.span.contains(samples["rank"], samples["time_seconds"]),
    )
    seconds = np.bincount(samples["site"], samples["seconds"] * is_inside, len(places))
    # Two files may each have a private function of the same name. A few addresses of a function
    # have no file, and those go with the rest of it.
    files = {(place.function, place.library): place.file for place in places if place.file}
    sites_by_function = defaultdict(list)
    for site in np.flatnonzero(seconds).tolist():
        key = places[site].function, places[site].library
        sites_by_function[*key, places[site].file or files.get(key)].append(site)
    hotspots = []
    for (function, library, _), sites in sites_by_function.items():
        hottest = hottest_line({places[site]: seconds[site] for site in sites})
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


def _computation_in_blocks(calls: Calls) -> Iterator[Table]:
    """Yield the samples of computation. Each block of the stored table gives one, even if empty."""
    places = calls.all_places
    libraries = [PurePosixPath(place.library or "").name for place in places]
    functions = [place.function or "" for place in places]
    in_mpi = _matching(MPI_LIBRARY, libraries)
    is_idle = _matching(OPENMP_LIBRARY, libraries) | _matching(YIELDING, functions)
    is_idle |= _matching(BLAS_LIBRARY, libraries) & _matching(BLAS_WAITING, functions)
    in_kernel = np.array([function == IN_KERNEL for function in functions])
    libraries += (PurePosixPath(place.library or "").name for place in calls.places)
    of_sites, of_calls = np.split(np.unique(libraries, return_inverse=True)[1], [len(places)])
    is_known = np.array([place.library is not None for place in calls.places])
    for block in read_in_blocks(calls.path, "code_samples"):
        sites, threads, times = block["site"], block["thread"], block["time_seconds"]
        is_kept = ~in_mpi[sites]
        # The samples around time in the kernel tell if the thread was waiting, or is MPI's own.
        # Thread 0 often goes from a barrier straight to I/O, so there both must show waiting.
        around = sites[np.array(list(_nearest_rows(block, ~in_kernel[sites])))]
        is_helping = (is_idle | in_mpi)[around].any(axis=0)
        is_kept &= ~np.where(threads == 0, is_idle[around].all(axis=0), is_helping)
        rows = calls.rows_at(block["rank"], threads, times)
        call = calls.records[rows]
        is_in_call = (rows >= 0) & (call["entered"] <= times)
        block["call_site"] = np.where(rows < 0, -1, call["site"])
        # One row stands for a series of polls, between which the program's own code runs.
        is_between_polls = (call["role"] == Role.WATCH) & is_known[call["site"]] & ~in_kernel[sites]
        is_between_polls &= of_sites[sites] == of_calls[call["site"]]
        yield rows_of(block, is_kept & (~is_in_call | is_between_polls))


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
