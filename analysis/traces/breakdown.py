"""Where and why a run lost its time: the figures that `show` and `report` give for its bursts."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from solvemeter.analysis.traces.calls import Calls, TooManyBursts
from solvemeter.analysis.traces.dependencies import Dependencies, why_no_waits
from solvemeter.analysis.traces.findings import Breakdown, CallSite, Extent, RankTotal
from solvemeter.analysis.traces.hotspots import computation_samples, find_hotspots, why_no_hotspots
from solvemeter.analysis.traces.loss import Loss
from solvemeter.analysis.traces.losses import MAX_LOSSES, MpiLosses
from solvemeter.analysis.traces.replay import ideal_seconds
from solvemeter.analysis.traces.span import EVERYTHING, TICK_SECONDS, Selection, Span, find_span
from solvemeter.analysis.traces.threads import thread_efficiencies, thread_losses
from solvemeter.analysis.traces.traffic import Route, find_traffic
from solvemeter.analysis.traces.waits import WAIT_KINDS, Causes, CriticalPath, Totals
from solvemeter.errors import InputError
from solvemeter.harness.efficiency import pop_efficiencies
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.records.result import INTERRUPTED, ParallelResult, PhaseRow
from solvemeter.harness.storage.hdf5 import Table
from solvemeter.harness.storage.run_file import RunFile, burst_columns, count_rows, read_run

_FACTORS = "serialisation_efficiency", "transfer_efficiency"
_EFFICIENCIES = [
    name for name in ParallelResult.__struct_fields__ if name.endswith(("efficiency", "balance"))
]
_OF_WAITS = "waits", "mpi_time"
_OF_CAUSES = "losses", "critical_path", *_FACTORS
_OF_TRAFFIC = "messages", "message_sizes"


def break_down(path: Path, selection: Selection = EVERYTHING) -> Breakdown:
    """Analyse a run's bursts, within the span of its efficiencies or within a selection.

    Raise `InputError` if the selection covers nothing.
    """
    run = read_run(path, ["phases", "ranks"])
    result = Breakdown(dict.fromkeys((*_EFFICIENCIES, *_FACTORS)))
    stored = "threads", "threads_estimated", *(() if selection else _EFFICIENCIES)
    result.efficiencies |= {name: getattr(run.result, name, None) for name in stored}
    everything = "call_sites", "hotspots", "by_rank", *_OF_WAITS, *_OF_CAUSES, *_OF_TRAFFIC
    if "start_seconds" not in burst_columns(path) or not count_rows(path, "bursts"):
        if selection:
            raise InputError(f"{path} has no timeline of bursts, in which to select {selection}")
        result.withhold("the file has no timeline of bursts", *everything)
        return result
    _check_tables(path, run, result)

    try:
        calls = Calls(path, selection)
    except TooManyBursts as error:
        result.withhold(str(error), "call_sites", "hotspots", "by_rank", *_OF_WAITS, *_OF_CAUSES)
        calls = None
    span = calls.span if calls else find_span(path, selection)
    if not span.seconds:
        result.withhold("the record ends before the span that the efficiencies cover", *everything)
        return result
    result.span = _extent(run, selection, span)
    with ThreadPoolExecutor(1) as pool:  # The kernels that analyse the calls release the GIL.
        traffic = None if "messages" in result.unanswered else pool.submit(find_traffic, path, span)
        totals = calls and _analyse_calls(calls, selection, result)
    if traffic:
        result.messages, result.message_sizes = traffic.result()
    if calls and totals:
        result.by_rank = _rank_totals(calls, totals, result.messages)
    return result


def _check_tables(path: Path, run: RunFile, result: Breakdown) -> None:
    """Withhold the figures for which a run's file lacks the tables."""
    if reason := why_no_waits(path, run):
        result.withhold(reason, *_OF_WAITS, *_OF_CAUSES)
        if not (count_rows(path, "communicators") or count_rows(path, "messages")):
            result.withhold(reason, *_OF_TRAFFIC)
    if not count_rows(path, "sites"):
        origin = "an imported trace" if run.kind == "trace" else "from an earlier solvemeter"
        result.withhold(f"the file has no call sites, since it is {origin}", "call_sites")


def _extent(run: RunFile, selection: Selection, span: Span) -> Extent:
    """Return the bounds, the time and the energy of a span."""
    edges, phases = np.concatenate(list(span.edges.values())), run.rows(PhaseRow)
    joules = None
    if phases and run.result.energy_complete is not False:
        starts, ends = (run.tables["phases"][name] for name in ("start_seconds", "end_seconds"))
        # The phases of the run are those of its first rank.
        inside = span.overlap(np.full(len(starts), min(span.edges)), starts, ends)
        is_used = inside > 0
        watts = run.tables["phases"]["energy_joules"][is_used] / (ends - starts)[is_used]
        if is_used.any() and np.isfinite(watts).all():
            joules = float(np.average(watts, weights=inside[is_used])) * span.seconds
    is_partial = span.is_cut_off or bool(getattr(run.result, "restarts", 0))
    bounds = float(edges.min()), float(edges.max())
    return Extent(selection.phase, *bounds, span.seconds, joules, is_partial)


def _analyse_calls(calls: Calls, selection: Selection, result: Breakdown) -> Totals:
    """Fill in the figures that come from a run's calls alone, and return the calls' totals."""
    dependencies = None if "waits" in result.unanswered else Dependencies(calls)
    totals = Totals(calls)
    if calls.has_several_mpi_threads():
        result.withhold("several threads of a rank spent time in MPI", *_OF_CAUSES)
    elif selection and _has_every_rank(calls.run) and not calls.span.goes_past_cut:
        sums = {name: column[calls.main_lanes].tolist() for name, column in totals.by_lane.items()}
        result.efficiencies |= pop_efficiencies(sums["work"], calls.span.seconds, sums["file_io"])
        result.efficiencies |= thread_efficiencies(calls.path, calls.span)

    if dependencies:
        _divide_mpi_time(dependencies, totals, result)
    else:
        del totals.by_site["waits"], totals.by_lane["waits"]
    del dependencies  # Their memory is needed for the causes.
    if samples := computation_samples(calls):
        result.hotspots = find_hotspots(calls, samples)
    else:
        result.withhold(why_no_hotspots(calls.path), "hotspots")
    if "losses" not in result.unanswered:
        _find_causes(calls, totals, samples, result)
    if "call_sites" not in result.unanswered:
        result.call_sites = _call_sites(calls, totals)
    return totals


def _divide_mpi_time(dependencies: Dependencies, totals: Totals, result: Breakdown) -> None:
    """Fill in the parts of the time in MPI, and the factors of the communication efficiency."""
    result.waits = {kind: float(totals.by_site[kind].sum()) for kind in WAIT_KINDS}
    result.mpi_time = result.waits | {
        "transfer": float(totals.by_site["own"][totals.is_mpi & ~totals.is_file_io].sum()),
        "file_io": float(totals.by_site["own"][totals.is_file_io].sum()),
        "unfinished": float(totals.by_site["unfinished"][totals.is_mpi].sum()),
    }
    if (communication := result.efficiencies["communication_efficiency"]) is None:
        advice = "; select a phase, or a window that begins in it" * _has_every_rank(
            dependencies.calls.run
        )
        result.withhold(f"the record is partial{advice}", *_FACTORS)
        return
    transfer = ideal_seconds(dependencies) / dependencies.calls.span.seconds
    transfer = min(max(transfer, communication), 1)
    result.efficiencies["serialisation_efficiency"] = communication / transfer
    result.efficiencies["transfer_efficiency"] = transfer


def _find_causes(calls: Calls, totals: Totals, samples: Table | None, result: Breakdown) -> None:
    """Fill in the losses and the critical path, and add their columns to the totals."""
    causes, path = Causes(calls), CriticalPath(calls)
    computing, in_mpi = float(path.by_burst.sum()), float(path.by_call.sum())
    result.critical_path = {"useful_seconds": computing, "mpi_seconds": in_mpi}
    losses = [*MpiLosses(calls, totals, causes, samples)]
    result.losses = _largest_with_energy(
        losses + thread_losses(calls.path, calls.span), result.span
    )
    caused = (causes.by_burst + causes.by_call).sum(axis=1)
    totals.by_site |= {"caused": caused, "critical": path.by_burst + path.by_call}
    totals.by_lane |= {"caused": causes.by_lane, "critical": path.by_lane}


def _has_every_rank(run: RunFile) -> bool:
    """Return whether all ranks of one MPI job have a record, though it may have been cut off."""
    if getattr(run.result, "load_balance", None) is not None:
        return True
    is_one_job = run.tables["ranks"]["rank"].size == getattr(run.result, "ranks", None)
    return is_one_job and run.result.status in (INTERRUPTED, "failed")


def _largest_with_energy(losses: list[Loss], span: Extent | None) -> list[Loss]:
    """Return the largest losses, each with its share of the span's energy."""
    losses = sorted(losses, key=lambda loss: -loss.seconds)[:MAX_LOSSES]
    if not span or span.energy_joules is None:
        return losses
    watts = span.energy_joules / span.seconds
    return [replace(loss, energy_joules=loss.seconds * watts) for loss in losses]


def _values(columns: Mapping[str, Floats], row: int, *names: str) -> list[Any]:
    """Return one row's values in some columns, with None for a column that is missing."""
    return [float(columns[name][row]) if name in columns else None for name in names]


def _call_sites(calls: Calls, totals: Totals) -> list[CallSite]:
    """Return the call sites that have calls or time in the span, the longest first."""
    sums = totals.by_site
    is_used = totals.is_mpi & ((sums["calls"] > 0) | (sums["call"] > TICK_SECONDS))
    sites = (
        CallSite(
            calls.names[site],
            *(place.function, place.file, place.line, place.library, place.offset),
            int(sums["calls"][site]),
            *_values(sums, site, "call", "waits", "caused", "critical"),
        )
        for site, place in enumerate(calls.places)
        if is_used[site]
    )
    return sorted(sites, key=lambda site: -site.seconds)


def _rank_totals(calls: Calls, totals: Totals, routes: list[Route] | None) -> list[RankTotal]:
    ranks = calls.run.tables["ranks"]
    nodes = dict(zip(ranks["rank"].tolist(), ranks["node"], strict=True))
    traffic: dict[int, list[Any]] = {rank: [None if routes is None else 0] * 3 for rank in nodes}
    for route in routes or ():
        traffic[route.source][0] += route.messages
        traffic[route.source][1] += route.bytes
        traffic[route.target][2] += route.bytes
    sums = dict(totals.by_lane)
    for name in sums.keys() & {"call", "waits"}:
        sums[name] = np.bincount(calls.ranks, sums[name])[calls.ranks]
    columns = "work", "call", "waits", "caused", "critical"
    lanes = zip(calls.main_lanes.tolist(), calls.ranks[calls.main_lanes].tolist(), strict=True)
    return [
        RankTotal(rank, nodes[rank], *_values(sums, lane, *columns), *traffic[rank])
        for lane, rank in lanes
    ]
