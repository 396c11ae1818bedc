"""The rows of the job table for the shares that a cluster's nodes have recorded.

A share is one job's energy on one node; harness/accounting/shares.py declares its fields.
"""

import math
from collections.abc import Sequence

import numpy as np
import polars as pl
from msgspec.structs import asdict

from solvemeter.analysis.jobs.schema import END, START, job_frame, type_of
from solvemeter.harness.accounting.shares import Share
from solvemeter.harness.storage.hdf5 import storable

BEGAN = "began_unix_seconds"
#: The columns that `nodes_of_shares` needs.
NODE_INPUTS = (
    "node",
    "job_id",
    START,
    END,
    "energy_joules",
    "node_energy_joules",
    "energy_scope",
    "has_gaps",
)
# These columns tell one share from another. The idle rest of a node has no `job_id`.
_IDENTITY = ("node", "job_id", START)

_TYPES: dict[str, type[pl.DataType]] = {
    **{name: type_of(name) for name in Share.__struct_fields__},
    **dict.fromkeys(("scheduler", "node", "state", "hook_call"), pl.String),
    "has_gaps": pl.Boolean,
}
del _TYPES["gpus"], _TYPES["component_joules"]
_DESCRIPTION = ("array_task", "name", "user", "account", "queue", "cluster")
_COMPONENTS = r"^(cpu|memory|socket|module|gpu\d+)_energy_joules$"
# A share that begins this long after all others of its id belongs to a new run, not a slow prolog.
_LONGEST_PROLOG_SECONDS = 1800


def share_frame(shares: Sequence[Share]) -> pl.DataFrame:
    """Return a table of shares, with a column for each component's energy."""
    rows = [
        {name: storable(v) if isinstance(v, str) else v for name, v in asdict(share).items()}
        | {f"{name}_energy_joules": joules for name, joules in share.component_joules.items()}
        for share in shares
    ]
    for row in rows:
        del row["gpus"], row["component_joules"]
    return combine_shares([job_frame(rows, _TYPES)])


def combine_shares(frames: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Join tables of shares, and keep only the latest version of each share.

    Of two equal versions, that of the earlier table is kept. A share that its node has closed
    replaces all others, since that of a lost job may have shrunk.
    """
    shares = pl.concat([pl.DataFrame(schema=_TYPES), *frames], how="diagonal_relaxed")
    is_closed, is_cut = pl.col("state").is_in(["ended", "lost"]), pl.col("state") == "cut"
    order = is_closed.alias("is_closed"), END, is_cut
    latest_first = shares.sort(order, descending=True, maintain_order=True)
    return latest_first.unique(_IDENTITY, keep="first").sort(BEGAN, "node", START)


def jobs_of_shares(shares: pl.DataFrame) -> pl.DataFrame:
    """Add up shares into one row of the job table for each run of a job, in order of start.

    A job's energy is complete only if each of its nodes has sampled it from beginning to end.
    """
    shares = shares.filter(pl.col("job_id").is_not_null()).sort("job_id", BEGAN)
    runs = shares.with_columns(run=_run_numbers(shares)).group_by(
        "job_id", "run", maintain_order=True
    )

    state, joules, seen_nodes = pl.col("state"), pl.col("energy_joules"), pl.n_unique("node")
    is_whole = (state == "ended") & ~pl.col("has_gaps") & joules.is_not_null()
    components = shares.select(_COMPONENTS).columns
    jobs = runs.agg(
        pl.col(*_DESCRIPTION, "status", "exit_code").drop_nulls().first(),
        pl.min(BEGAN).alias(START),
        pl.max(END),
        pl.min("energy_scope"),  # "components" comes before "node".
        pl.col("node", "energy_source", "energy_share").drop_nulls(),
        *map(_sum_if_on_every_node, [*components, "cpu_seconds"]),
        source=pl.first("scheduler"),
        nodes=pl.max("nodes"),
        cores=_sum_if_on_every_node("cores"),
        energy_joules=pl.when(joules.count() > 0).then(joules.sum()),
        is_whole=is_whole.all(),
        has_one_share_per_node=(pl.len() == seen_nodes) & (seen_nodes >= pl.max("nodes")),
        has_ended=(state == "ended").any(),
        # A job that gives up a node has ended there, and is seen later on its others.
        is_running=pl.col(END).filter(state == "running").max()
        > pl.col(END).filter(state == "ended").max().fill_null(0),
    )
    has_energy, is_spread = joules.is_not_null(), pl.col("has_one_share_per_node").fill_null(False)
    is_run_again = pl.col("job_id") == pl.col("job_id").shift(-1)
    status = (
        pl.when(pl.col("is_running") & ~is_run_again.fill_null(False))
        .then(pl.lit("running"))
        .when(pl.col("status").is_not_null())
        .then("status")
        .when(is_run_again)
        .then(pl.lit("requeued"))
        .when("has_ended")
        .then(pl.lit("ended"))
        .otherwise(pl.lit("interrupted"))
    )
    jobs = jobs.with_columns(
        status.alias("status"),
        _distinct("energy_source", "+"),
        _distinct("energy_share", "+"),
        hosts=_distinct("node", ","),
        processors=pl.when(is_spread).then(pl.col("cores").round().cast(pl.Int64)),
        runtime_seconds=pl.col(END) - pl.col(START),
        energy_measured=pl.when(has_energy).then(True),
        energy_complete=pl.when(has_energy).then(pl.col("is_whole") & is_spread),
        node_shared=pl.col("energy_share").list.len() > 0,
    )
    has_power = pl.col("energy_complete") & (pl.col("runtime_seconds") > 0)
    jobs = jobs.with_columns(
        pl.when(pl.col("status") != "running").then(END),
        mean_power_watts=pl.when(has_power).then(joules / pl.col("runtime_seconds")),
    )
    return jobs.sort(START, maintain_order=True).select(
        *("job_id", *_DESCRIPTION, "source", "status", "exit_code", START, END, "runtime_seconds"),
        *("nodes", "hosts", "processors", "cpu_seconds", "energy_joules", *sorted(components)),
        *("energy_source", "energy_measured", "energy_complete", "energy_scope", "energy_share"),
        *("node_shared", "mean_power_watts"),
    )


def nodes_of_shares(shares: pl.DataFrame) -> pl.DataFrame:
    """Return each node's sampled time and energy, with its jobs' part and its idle rest."""
    is_idle, joules = pl.col("job_id").is_null(), pl.col("energy_joules")

    def if_measured(total: pl.Expr) -> pl.Expr:
        return pl.when(joules.count() > 0).then(total)

    return (
        shares.group_by("node")
        .agg(
            jobs=pl.col("job_id").drop_nulls().n_unique(),
            sampled_seconds=(pl.col(END) - pl.col(START)).filter(is_idle).sum(),
            energy_joules=if_measured(pl.col("node_energy_joules").filter(is_idle).sum()),
            jobs_energy_joules=if_measured(joules.filter(~is_idle).sum()),
            idle_energy_joules=if_measured(joules.filter(is_idle).sum()),
            energy_scope=pl.min("energy_scope"),
            energy_complete=if_measured(~pl.col("has_gaps").filter(is_idle).any()),
        )
        .sort("node")
    )


def _run_numbers(shares: pl.DataFrame) -> pl.Series:
    """Number the runs of each job id. The shares must be sorted by id, and then by their beginning.

    The nodes' clocks and prologs differ too much to tell runs apart by time alone. A new run begins
    when the job begins again on one of its nodes, or on one more node than it has.
    """
    span = pl.max(BEGAN) - pl.min(BEGAN)
    is_plain = (pl.len() == pl.n_unique("node")) & (span < _LONGEST_PROLOG_SECONDS)
    is_plain &= pl.len() <= pl.max("nodes").fill_null(pl.len())
    doubtful = shares.with_row_index().filter(~is_plain.over("job_id"))
    numbers = np.zeros(len(shares), np.int64)
    for (_,), of_one_id in doubtful.group_by("job_id"):
        run, size, last_seen = 0, 0, math.inf
        nodes, run_of_call = set[str](), dict[object, int]()
        columns = of_one_id.select("index", "node", "hook_call", "nodes", BEGAN, END)
        for index, node, hook_call, job_nodes, began, end in columns.iter_rows():
            if (call := (node, hook_call or index)) not in run_of_call:
                is_late = began > last_seen + _LONGEST_PROLOG_SECONDS
                if node in nodes or len(nodes) == size > 0 or is_late:
                    run, size, nodes = run + 1, 0, set()
                nodes.add(node)
                run_of_call[call], size = run, max(size, job_nodes or 0)
            numbers[index] = run_of_call[call]
            last_seen = end if last_seen == math.inf else max(last_seen, end)
    return pl.Series(numbers)


def _sum_if_on_every_node(column: str) -> pl.Expr:
    """Sum a column over a job's shares, unless some lack it. Not every node needs to have a GPU."""
    values = pl.col(column)
    is_known = values.count() > 0 if column.startswith("gpu") else values.null_count() == 0
    return pl.when(is_known).then(values.sum()).alias(column)


def _distinct(column: str, separator: str) -> pl.Expr:
    """Join the distinct words of a column of lists, whose texts may be joined in the same way."""
    words = pl.col(column).list.join(separator).replace("", None).str.split(separator)
    return words.list.unique().list.sort().list.join(separator)
