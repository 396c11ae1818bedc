"""The rates of the job table, all by one count of a solve's operations."""

import polars as pl

from solvemeter.harness.efficiency import nominal_flops

RATES = ("gflops", "gflops_per_watt")
#: The columns that `with_current_rates` needs.
BEHIND_THE_RATES = ("size", "nrhs", "solve_seconds", "gflops")
_SIZE = pl.col("size").cast(pl.Float64)
GIGAFLOP_OF_A_SOLVE = nominal_flops(_SIZE, pl.col("nrhs").fill_null(1)) / 1e9


def with_current_rates(jobs: pl.DataFrame) -> pl.DataFrame:
    """Correct the rates of stored solves that counted only the first of their right-hand sides."""
    if not set(BEHIND_THE_RATES) <= set(jobs.columns):
        return jobs
    counted_gigaflop = pl.col("gflops") * pl.col("solve_seconds")
    with_one_rhs = nominal_flops(_SIZE) / 1e9
    counted_one = (counted_gigaflop / with_one_rhs - 1).abs() < 1e-9
    factor = pl.when(counted_one).then(GIGAFLOP_OF_A_SOLVE / with_one_rhs).otherwise(1)
    return jobs.with_columns(pl.col(name) * factor for name in RATES if name in jobs.columns)
