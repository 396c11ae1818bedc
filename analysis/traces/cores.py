"""Whether a run's ranks had to share cores."""

from collections import defaultdict

import numpy as np
from ClusterShell.RangeSet import RangeSet

from solvemeter.harness.storage.run_file import RunFile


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
