"""Predicting how long a recorded run would take on another network, other cores or another CPU."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from solvemeter.analysis.traces.calls import Calls, Role
from solvemeter.analysis.traces.cores import ranks_per_cpu
from solvemeter.analysis.traces.dependencies import Dependencies, why_no_waits
from solvemeter.analysis.traces.replay import Network, Overhead, fit_network, replay
from solvemeter.analysis.traces.span import EVERYTHING, Selection, Span
from solvemeter.errors import InputError
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.storage.hdf5 import enum_names
from solvemeter.harness.storage.run_file import burst_columns, read_bursts_in_blocks, read_run

# One-sided transfers keep their time, if that changes the result by less than this fraction.
_NEGLIGIBLE_FRACTION = 0.02
# A burst waits for a core for at most a container's period of throttling. To that, each rank on its
# node adds one time slice, and this many times the burst's CPU time.
_THROTTLED_SECONDS, _SLICE_SECONDS, _UNFAIRNESS = 0.1, 0.01, 4
# If the ranks can have used less than this fraction of their cores, brief sleeps decide the time.
_LEAST_BUSY_FRACTION = 0.4
_ONE_SIDED = re.compile("MPI_(R?(put|get|accumulate)|Fetch_and_op|Compare_and_swap)", re.IGNORECASE)
_OWN_CORES = (
    "each burst lasts its CPU time, so brief sleeps and system calls that block are left out too"
)
_SHARED_CORES = (
    "the ranks shared cores, and do so in the replay too; --own-cores gives each rank its own"
)
_UNKNOWN_NETWORK = (
    "no transfer of the run shows its own {0}, so a better {0} gives no gain, and a worse one "
    "counts only where it exceeds the recorded time"
)


class TimePrediction(Struct, frozen=True):
    """The result of a replay. The fields are the keys of `predict time --json`.

    `seconds` is predicted, and `recorded_seconds` is what the same span took. The recorded latency
    and bandwidth are estimated from the run, and are None if it had no suitable transfers.
    `network` says between what the latency and the bandwidth apply: "ranks" or "nodes".
    """

    seconds: float
    recorded_seconds: float
    latency_seconds: float | None
    bandwidth_bytes_per_second: float | None
    recorded_latency_seconds: float | None
    recorded_bandwidth_bytes_per_second: float | None
    network: str
    own_cores: bool
    is_partial: bool
    notes: list[str]


def require_replayable(path: Path, own_cores: bool) -> None:
    """Raise `InputError` if a run's file lacks what a replay needs."""
    run, columns = read_run(path, ["ranks"]), burst_columns(path)
    if "start_seconds" not in columns:
        raise InputError(f"{path} has no timeline of bursts to replay; use solvemeter trace")
    if reason := why_no_waits(path, run):
        raise InputError(f"{path} cannot be replayed: {reason}")
    if own_cores and "cpu_seconds" not in columns:
        raise InputError(f"--own-cores needs the CPU time of each burst, which {path} lacks")
    is_solve = run.kind == "solve"
    threads = run.provenance.blas_threads if is_solve else getattr(run.result, "threads", None)
    if own_cores and (threads or 1) > 1:
        raise InputError(f"--own-cores needs ranks of one thread, but those of {path} had several")


def predict_time(
    path: Path,
    network: Network,
    selection: Selection = EVERYTHING,
    own_cores: bool = False,
    burst_seconds: Floats | None = None,
    span: Span | None = None,
) -> TimePrediction:
    """Replay a run, and return the time of its span.

    What is unknown of `network` is taken from the run's own. With `own_cores`, each burst lasts
    only as long as it had a core. `burst_seconds` has another length for each of the file's bursts,
    or NaN to leave it. `span` replaces the selection by stretches that differ among the ranks.
    Raise `InputError` if the run cannot be replayed.
    """
    require_replayable(path, own_cores)
    calls = Calls(path, selection, until_cut=True)
    calls.span = span or calls.span
    if not calls.span.seconds:
        raise InputError(f"the record of {path} ends before there is anything to replay")
    dependencies = Dependencies(calls, all_on_network=own_cores)
    if calls.has_several_mpi_threads():
        raise InputError(f"{path} cannot be replayed: several threads of a rank spent time in MPI")

    work, notes = None, []
    if own_cores:
        work = _work_on_own_cores(calls)
        notes.append(_OWN_CORES)
    elif ranks_per_cpu(calls.run) > 1:
        notes.append(_SHARED_CORES)
    if burst_seconds is not None:
        lengths = _in_order(calls, burst_seconds)
        work = np.where(np.isnan(lengths), calls.records["work"] if work is None else work, lengths)

    recorded = fit_network(dependencies, own_cores)
    wanted = network.completed_by(recorded)
    for name in "latency", "bandwidth":
        if getattr(network, name) is not None and getattr(recorded, name) is None:
            notes.append(_UNKNOWN_NETWORK.format(name))
    overhead = Overhead.DROP_PREEMPTION if own_cores else Overhead.KEEP
    seconds = replay(dependencies, recorded, wanted, overhead, work)
    if _one_sided_change(calls, recorded, wanted) > _NEGLIGIBLE_FRACTION * seconds:
        raise InputError(
            f"{path} cannot be replayed on that network: the time of its one-sided transfers, such "
            "as MPI_Put, would change, and their targets are not recorded"
        )
    if calls.span.is_cut_off:
        notes.append("the record was cut off, so the times cover only its part of the run")
    between = "nodes" if dependencies.between_nodes else "ranks"
    times, is_partial = (seconds, calls.span.seconds), calls.span.is_cut_off
    networks = wanted.latency, wanted.bandwidth, recorded.latency, recorded.bandwidth
    return TimePrediction(*times, *networks, between, own_cores, is_partial, notes)


def _work_on_own_cores(calls: Calls) -> NDArray[np.float32]:
    """Return how long each burst would last if its rank had a core to itself.

    That is its CPU time, unless it was off the CPU for longer than waiting for a core can explain.
    It then slept or blocked, as in file I/O, and loses only the other ranks' turns. Raise
    `InputError` if briefer sleeps, which cannot be told from waits for a core, fill the run.
    """
    blocks = read_bursts_in_blocks(calls.path, ["cpu_seconds"])
    on_cpu = np.concatenate([block["cpu_seconds"].astype(np.float32) for block in blocks])
    elapsed = calls.records["work"]
    on_cpu = np.minimum(elapsed, _in_order(calls, on_cpu))
    ranks_on_node = max(Counter(calls.run.tables["ranks"]["node"]).values())
    longest = _THROTTLED_SECONDS + ranks_on_node * (_SLICE_SECONDS + _UNFAIRNESS * on_cpu)
    load = float(np.maximum(ranks_per_cpu(calls.run), 1))
    work = np.where(elapsed > longest, elapsed - float(np.nan_to_num(load - 1)) * on_cpu, on_cpu)

    is_counted = calls.records["role"] != Role.STARTING
    in_mpi = (calls.records["left"] - calls.records["entered"]).sum(where=is_counted)
    kept, recorded = (each.sum(dtype=float, where=is_counted) + in_mpi for each in (work, elapsed))
    if load * kept < _LEAST_BUSY_FRACTION * recorded:
        raise InputError(
            f"--own-cores cannot be applied to {calls.path}: its ranks left their cores idle for "
            "most of the time, as they do when they sleep or wait for files"
        )
    return work


def _one_sided_change(calls: Calls, recorded: Network, wanted: Network) -> float:
    """Return the most seconds by which another network could change a rank's one-sided transfers.

    Each is taken to need a round trip, and the time for its bytes.
    """
    per_message, per_byte = np.abs(np.subtract(wanted.costs()[:2], recorded.costs()[:2]))
    if not ((per_message or per_byte) and any(map(_ONE_SIDED.match, calls.names))):
        return 0
    by_rank = np.zeros(calls.ranks.max() + 1)
    for block in read_bursts_in_blocks(calls.path, ("rank", "end_seconds", "call", "call_bytes")):
        is_one_sided = np.array([bool(_ONE_SIDED.match(n)) for n in enum_names(block["call"])])
        is_counted = is_one_sided[block["call"]]
        is_counted &= calls.span.contains(block["rank"], block["end_seconds"])
        seconds = 2 * per_message + per_byte * np.nan_to_num(block.get("call_bytes", 0))
        by_rank += np.bincount(block["rank"], seconds * is_counted, len(by_rank))
    return float(by_rank.max())


def _in_order(calls: Calls, values: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return a value for each of the file's bursts in the order of the calls' records."""
    ordered = np.empty(len(values), np.float32)
    ordered[calls.rows_of_bursts(np.arange(len(values)))] = values
    return ordered
