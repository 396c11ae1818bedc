"""The size of the machine, in an SWF header."""

import polars as pl

#: What a note says after `MaxProcs` or `MaxNodes`, where that is not the machine's own.
LOWER_BOUND = "is a lower bound, from what the jobs used"


def most_processors_in_use(fields: pl.DataFrame) -> int:
    """At any one time, or by any one job."""
    start = pl.col("submit").cast(pl.Float64) + pl.col("wait").fill_null(0)
    held = pl.col("processors").cast(pl.Int64)
    runs = fields.lazy().drop_nulls(["submit", "run"])
    changes = [runs.select(held, time=start), runs.select(-held, time=start + pl.col("run"))]
    by_time = pl.concat(changes).group_by("time").sum().sort("time")
    peak = by_time.select(held.cum_sum().max()).collect(engine="streaming").item()
    return max(peak or 0, fields.select(held.max()).item() or 0)


def stated_processors(header: pl.Series) -> int | None:
    sizes = header.str.extract(r"MaxProcs: *(\d+)").drop_nulls()
    is_bound = header.str.contains(f"MaxProcs {LOWER_BOUND}", literal=True).any()
    return int(sizes[0]) if len(sizes) and not is_bound else None
