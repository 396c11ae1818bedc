"""The names and choices that `show` and `report` share when they present a run's breakdown."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from solvemeter.analysis.traces.findings import Breakdown, Extent, RankTotal
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.span import Selection


class Term(NamedTuple):
    """A figure's name, as it stands within a sentence, and a phrase that says what it measures."""

    name: str
    meaning: str


#: POP's efficiencies, by their keys in `Breakdown.efficiencies`.
EFFICIENCIES = {
    "parallel_efficiency": Term("parallel", "The share of the time spent computing"),
    "mpi_parallel_efficiency": Term("MPI", "The share of the ranks' time spent outside MPI"),
    "load_balance": Term("load balance", "Low if some ranks have more work than others"),
    "communication_efficiency": Term("communication", "Low if the busiest rank is often in MPI"),
    "serialisation_efficiency": Term("serialisation", "Low if ranks wait for each other in turn"),
    "transfer_efficiency": Term("transfer", "Low if moving data takes long"),
    "file_io_efficiency": Term("file I/O", "Low if MPI's file access takes long"),
    "openmp_parallel_efficiency": Term("OpenMP", "Low if threads are idle outside MPI"),
    "openmp_serial_efficiency": Term("serial", "Low if much runs outside parallel regions"),
    "openmp_load_balance": Term("load balance", "Low if some threads have more work than others"),
    "openmp_scheduling_efficiency": Term("scheduling", "Low if the runtime or locks take long"),
}
#: The kinds of time in MPI, by their keys in `Breakdown.mpi_time`.
MPI_TIME = {
    "late_sender": Term("late senders", "Waiting for a message that had not yet been sent"),
    "late_receiver": Term("late receivers", "Waiting to send until the receiver was ready"),
    "collective": Term("waiting in collectives", "Waiting for other ranks to join an operation"),
    "transfer": Term("transfer", "Moving data, and MPI's own work"),
    "file_io": Term("file I/O", "Accessing files through MPI"),
    "unfinished": Term("calls that never returned", "In a call when the run ended"),
}
#: The headings for the times in a `RankTotal`.
RANK_TIMES = {
    "useful_seconds": "Computing",
    "mpi_seconds": "In MPI",
    "wait_seconds": "Waiting",
    "caused_wait_seconds": "Waits caused",
    "critical_path_seconds": "Critical path",
}
_OF_MPI = "load_balance", "communication_efficiency", "file_io_efficiency"
_FACTORS = {
    "parallel_efficiency": ("mpi_parallel_efficiency", "openmp_parallel_efficiency"),
    "mpi_parallel_efficiency": _OF_MPI,
    "communication_efficiency": ("serialisation_efficiency", "transfer_efficiency"),
    "openmp_parallel_efficiency": (
        *("openmp_serial_efficiency", "openmp_load_balance", "openmp_scheduling_efficiency"),
    ),
}
_LISTED_LOSSES = 3
#: A loss below this fraction of the span is not worth a reader's time.
LEAST_LOSS = 0.002


def efficiency_factors(efficiencies: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return POP's tree for a run: each known efficiency that has factors, with the known ones.

    The root comes first. A run without threads has no level for MPI and OpenMP, and one without
    file I/O has no factor for it. Where threads computed outside OpenMP, the root has only its
    factor for MPI, and so is not the product of what is listed.
    """
    known = {key for key in EFFICIENCIES if efficiencies.get(key) is not None}
    if efficiencies.get("file_io_efficiency") == 1:
        known.remove("file_io_efficiency")
    factors = dict(_FACTORS)
    if "parallel_efficiency" in known and (efficiencies.get("threads") or 1) == 1:
        factors["parallel_efficiency"] = factors.pop("mpi_parallel_efficiency")
        known.discard("openmp_parallel_efficiency")
    tree = {key: [f for f in of_key if f in known] for key, of_key in factors.items()}
    return {key: of_key for key, of_key in tree.items() if key in known and of_key}


def largest_losses(breakdown: Breakdown, span: Extent) -> list[Loss]:
    """Return the three largest losses, without those that are too small to matter."""
    losses = [loss for loss in breakdown.losses or () if loss.seconds > LEAST_LOSS * span.seconds]
    return losses[:_LISTED_LOSSES]


def by_guilt(ranks: list[RankTotal]) -> list[RankTotal]:
    """Sort ranks by the waits that they caused, or else by their computation, the most first."""
    return sorted(ranks, key=lambda rank: (-(rank.caused_wait_seconds or 0), -rank.useful_seconds))


def covered_text(span: Extent) -> str:
    """Describe a span, as in "the phase halo from 2.013 s to 3.5 s"."""
    digits = max(3, 1 - math.floor(math.log10(span.seconds)))
    bounds = (round(seconds, digits) for seconds in (span.start_seconds, span.end_seconds))
    return str(Selection(span.phase, *bounds))


def unanswered_by_reason(unanswered: Mapping[str, str]) -> dict[str, str]:
    """Return each reason why figures are missing, with their names, such as "waits, MPI time"."""
    figures = defaultdict(list)
    for figure, reason in unanswered.items():
        figures[reason].append(figure.replace("_", " ").replace("mpi", "MPI"))
    return {reason: ", ".join(names) for reason, names in figures.items()}
