"""The rates of the job table, all by one count of a solve's operations."""

import polars as pl

from solvemeter.harness.efficiency import nominal_flops

RATES = ("gflops", "gflops_per_watt")
#: The columns that `with_current_rates` needs.
BEHIND_THE_RATES = ("size", "nrhs", "solve_seconds", "gflops")
GIGAFLOP_OF_A_SOLVE = (
    nominal_flops(pl.col("size").cast(pl.Float64), pl.col("nrhs").fill_null(1)) / 1e9
)


def with_current_rates(jobs: pl.DataFrame) -> pl.DataFrame:
    """Correct the rates of stored solves that counted only the first of their right-hand sides."""
    if not set(BEHIND_THE_RATES) <= set(jobs.columns):
        return jobs
    counted_gigaflop = pl.col("gflops") * pl.col("solve_seconds")
    factor = pl.when(pl.col("nrhs") > 1).then(GIGAFLOP_OF_A_SOLVE / counted_gigaflop).otherwise(1)
    return jobs.with_columns(pl.col(name) * factor for name in RATES if name in jobs.columns)
