"""The sections on where a run's time went: by kind, by call site, by function and by rank.

Each table has a bounded number of rows, and says what it leaves out.
"""

from collections.abc import Iterator, Sequence, Sized

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from solvemeter.analysis.report.drawing import colour, new_figure, outside_legend
from solvemeter.analysis.report.opening import amount, capitalised, place_text
from solvemeter.analysis.report.page import Block, Share, Wrapping, aligned
from solvemeter.analysis.traces.findings import Breakdown, CallSite, RankTotal
from solvemeter.analysis.traces.hotspots import Hotspot
from solvemeter.analysis.traces.presenting import (
    MPI_TIME,
    RANK_TIMES,
    by_guilt,
    unanswered_by_reason,
)

_LISTED_PLACES, _LISTED_ON_PATH, _LISTED_RANKS = 15, 8, 16
# A smaller share would be shown as 0.0%.
_LEAST_SHARE = 0.0005
_RANK_TRAFFIC = {
    "messages_sent": "Messages sent",
    "bytes_sent": "Bytes sent",
    "bytes_received": "Bytes received",
}


def place_blocks(breakdown: Breakdown) -> Iterator[Block]:
    """Yield the sections on the time in MPI, the call sites, the hotspots and the critical path."""
    if breakdown.mpi_time and any(breakdown.mpi_time.values()):
        yield _mpi_time(breakdown.mpi_time)
    if breakdown.call_sites:
        yield _call_sites(breakdown.call_sites)
    if breakdown.hotspots:
        yield _hotspots(breakdown.hotspots)
    if breakdown.critical_path and any(breakdown.critical_path.values()):
        yield _critical_path(breakdown.critical_path, breakdown)


def _mpi_time(seconds: dict[str, float]) -> Block:
    total = sum(seconds.values())
    rows = [
        [capitalised(name), seconds[kind], Share(seconds[kind] / total), meaning]
        for kind, (name, meaning) in MPI_TIME.items()
        if seconds[kind] or kind != "unfinished"
    ]
    text = f"Together, the ranks spent {amount('seconds', total)} in MPI."
    return Block("Time in MPI", text, ["Kind", "Time (s)", "Share", "Meaning"], aligned(rows))


def _call_sites(sites: Sequence[CallSite]) -> Block:
    total = sum(site.seconds for site in sites) or 1
    rows = [
        [
            *(site.call, place_text(site.place), site.calls, site.seconds),
            *(Share(site.seconds / total), site.wait_seconds, site.caused_wait_seconds),
        ]
        for site in sites[:_LISTED_PLACES]
    ]
    text = "The values are summed over all ranks. A wait is caused by the call, or the computation"
    text += f" before it, that made another rank late.{_left_out(sites, rows, 'call sites')}"
    headings = ["Call", "From", "Calls", "Time (s)", "Share", "Waiting (s)", "Waits caused (s)"]
    return Block("Call sites", text, headings, aligned(rows))


def _hotspots(hotspots: Sequence[Hotspot]) -> Block:
    total = sum(hotspot.seconds for hotspot in hotspots) or 1
    rows = [
        [
            place_text(hotspot.place),
            Wrapping((hotspot.library or "").rpartition("/")[2]),
            *(hotspot.seconds, Share(hotspot.seconds / total)),
        ]
        for hotspot in hotspots[:_LISTED_PLACES]
    ]
    text = "The times are estimates from samples of all ranks and threads. A line, where it is"
    text += f" known, is the function's hottest.{_left_out(hotspots, rows, 'functions')}"
    return Block(
        "Hotspots", text, ["Function", "Library", "CPU time (s, estimate)", "Share"], aligned(rows)
    )


def _critical_path(seconds: dict[str, float], breakdown: Breakdown) -> Block:
    total = sum(seconds.values())
    computing, in_mpi = (amount("seconds", seconds[k]) for k in ("useful_seconds", "mpi_seconds"))
    text = "The critical path is the chain of bursts and calls that set the elapsed time, so only"
    text += f" savings on it shorten the run. It has {computing} of computing and {in_mpi} in MPI."
    if ranks := breakdown.by_rank:
        rank = max(ranks, key=lambda each: each.critical_path_seconds or 0)
        share = (rank.critical_path_seconds or 0) / total
        text += f" Rank {rank.rank} has the most of it, {share:.0%}."
    on_path = [(s, own) for s in breakdown.call_sites or () if (own := s.critical_path_seconds)]
    steps = [(site.call, place_text(site.place), own) for site, own in on_path]
    rest = total - sum(own for _, own in on_path)
    if steps and rest > _LEAST_SHARE * total:
        steps.append(("none", "computation up to the end of a phase or a part", rest))
    longest = sorted(steps, key=lambda step: -step[2])[:_LISTED_ON_PATH]
    rows = [[*step, Share(step[2] / total)] for step in longest]
    if rows:
        text += " Each row has a call together with the computation before it."
        text += _left_out(steps, rows, "rows")
    return Block("Critical path", text, ["Call", "From", "Time (s)", "Share"], aligned(rows))


def ranks_block(ranks: list[RankTotal]) -> Block:
    """Build the section on each rank's time and traffic. With many ranks, the table has a few."""
    titles = {name: f"{title} (s)" for name, title in RANK_TIMES.items()} | _RANK_TRAFFIC
    known = {name: title for name, title in titles.items() if getattr(ranks[0], name) is not None}
    text, listed = "The times are those of the thread that started MPI.", ranks
    text += " The traffic is point-to-point only." * ("bytes_sent" in known)
    if len(ranks) > _LISTED_RANKS:
        listed = by_guilt(ranks)[:_LISTED_RANKS]
        most = "caused the most waiting" if "caused_wait_seconds" in known else "computed longest"
        text += f" The table has the {len(listed)} of the {len(ranks):,} ranks that {most}, and"
        text += " solvemeter show --json has them all."
    rows = [[rank.rank, rank.node, *(getattr(rank, name) for name in known)] for rank in listed]
    figure = _ranks_figure(ranks) if len(ranks) > 1 else None
    return Block("Ranks", text, ["Rank", "Node", *known.values()], aligned(rows), figure)


def _ranks_figure(ranks: Sequence[RankTotal]) -> Figure:
    """Plot each rank's time as a stack, and beside it the waits that each rank caused."""
    edges = np.arange(max(rank.rank for rank in ranks) + 2) - 0.5

    def seconds(name: str) -> np.ndarray:
        values = np.full(len(edges) - 1, np.nan)
        values[[rank.rank for rank in ranks]] = [getattr(rank, name) or 0 for rank in ranks]
        return values

    figure, (stack, *further) = new_figure(1 + (ranks[0].caused_wait_seconds is not None))
    computing, waiting = seconds("useful_seconds"), seconds("wait_seconds")
    layers = {"computing": computing, "in MPI": seconds("mpi_seconds")}
    if ranks[0].wait_seconds is not None:
        layers |= {"in MPI, not waiting": layers.pop("in MPI") - waiting, "waiting": waiting}
    tops = np.cumsum([0 * computing, *layers.values()], axis=0)
    for index, name in enumerate(layers):
        stack.stairs(
            tops[index + 1], edges, baseline=tops[index], fill=True, label=name, color=colour(index)
        )
    outside_legend(figure, *stack.get_legend_handles_labels())
    stack.set(ylabel="Time (s)")
    for axes in further:
        # The outline keeps one rank among a thousand visible.
        caused = seconds("caused_wait_seconds")
        axes.stairs(caused, edges, fill=True, facecolor=colour(5), edgecolor=colour(5), linewidth=1)
        axes.set(ylabel="Waits caused (s)")
    for axes in (stack, *further):
        axes.set(xlabel="Rank", ylim=(0, None))
        axes.margins(x=0.01)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def unanswered_block(unanswered: dict[str, str]) -> Block:
    """Build the section that says which figures a file cannot give, and why."""
    sentences = (
        f"{capitalised(names)} cannot be given: {reason}."
        for reason, names in unanswered_by_reason(unanswered).items()
    )
    return Block("What the file cannot answer", "\n".join(sentences))


def _left_out(everything: Sized, rows: Sized, what: str) -> str:
    """Return a sentence to append to a table's caption, if the table has only its first rows."""
    if len(rows) == len(everything):
        return ""
    return f" These are the {len(rows)} longest of {len(everything):,} {what}."
