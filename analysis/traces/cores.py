"""Whether a run's ranks or threads had to share cores."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from ClusterShell.RangeSet import RangeSet

from solvemeter.analysis.traces.span import find_span
from solvemeter.harness.storage.run_file import RunFile, read_bursts_in_blocks, read_run

#: Ranks that were on a CPU for this fraction of their computation count as never having left it.
ALWAYS_ON_CPU = 0.95
_BURST_COLUMNS = "rank", "thread", "start_seconds", "end_seconds", "cpu_seconds"


def note_on_shared_cores(path: Path) -> str | None:
    """Return a sentence for the reader if a run with bursts had more ranks or threads than CPUs."""
    run = read_run(path, ["ranks"])
    load, threads = ranks_per_cpu(run), confined_threads(run, getattr(run.result, "threads", None))
    # The bursts are read only if the answer depends on them.
    on_cpu = _on_cpu(path) if load <= 1 < load * threads else np.nan
    if not shares_cores(load, threads, on_cpu):
        return None
    who = "Threads" if threads > 1 else "Ranks"
    return (
        f"{who} outnumbered cores by up to {load * threads:.3g} to 1, so the efficiencies and "
        "waits include waiting for a core."
    )


def shares_cores(load: float, threads: float, on_cpu: float) -> bool:
    """Return whether a run had more ranks or threads than the CPUs that it was confined to.

    `load` is from `ranks_per_cpu`, and `threads` from `confined_threads`. `on_cpu` is the fraction
    of their computation for which the ranks' first threads ran. An OpenMP runtime may bind that
    thread alone to one CPU, so too many threads count only if it also lost its CPU.
    """
    return load > 1 or (load * threads > 1 and on_cpu < ALWAYS_ON_CPU)


def confined_threads(run: RunFile, threads: int | None) -> int:
    """Return a rank's number of `threads`, or 1 if the others ran outside its recorded binding.

    They did if a rank used more CPU time than those CPUs have. `run` must have its table of ranks.
    """
    columns = (run.tables["ranks"].get(name, ()) for name in ("binding", "cpu_seconds"))
    elapsed = run.result.seconds or np.inf
    for binding, cpu_seconds in zip(*columns, strict=False):
        if binding and ALWAYS_ON_CPU * cpu_seconds > len(RangeSet(binding)) * elapsed:
            return 1
    return threads or 1


def ranks_per_cpu(run: RunFile) -> float:
    """Return the highest ratio of ranks to the CPUs that they were confined to, or NaN.

    `run` must have been read with its table of ranks.
    """
    table, by_node = run.tables["ranks"], defaultdict(list)
    columns = (table.get(name, ()) for name in ("node", "binding", "role"))
    for node, binding, role in zip(*columns, strict=False):
        if binding and role != "standby":
            by_node[node].append(frozenset(RangeSet(binding).intiter()))
    ratios = (
        sum(own <= cpus for own in bindings) / len(cpus)
        for bindings in by_node.values()
        for cpus in {*bindings, frozenset().union(*bindings)}
    )
    return max(ratios, default=np.nan)


def _on_cpu(path: Path) -> float:
    """Return the fraction of their computation for which a run's first threads ran, or NaN."""
    span, cpu_seconds, seconds = find_span(path), 0.0, 0.0
    for block in read_bursts_in_blocks(path, _BURST_COLUMNS):
        starts, ends = block["start_seconds"], block["end_seconds"]
        is_used = span.contains(block["rank"], (starts + ends) / 2) & (block.get("thread", 0) == 0)
        cpu_seconds += np.where(is_used, block.get("cpu_seconds", np.nan), 0).sum()
        seconds += (ends - starts)[is_used].sum()
    return cpu_seconds / seconds if seconds else np.nan
