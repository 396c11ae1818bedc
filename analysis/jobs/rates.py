"""The rates of the job table, all by one count of a solve's operations."""

import polars as pl

from solvemeter.flops import RATES, nominal_flops, rate_correction

#: The columns that `with_current_rates` needs.
BEHIND_THE_RATES = ("size", "nrhs", "solve_seconds", "gflops")
_SIZE, _NRHS = pl.col("size").cast(pl.Float64), pl.col("nrhs").fill_null(1)
GIGAFLOP_OF_A_SOLVE = nominal_flops(_SIZE, _NRHS) / 1e9


def with_current_rates(jobs: pl.DataFrame) -> pl.DataFrame:
    """Correct a dataset's rates where they counted only the first of several right-hand sides."""
    if not set(BEHIND_THE_RATES) <= set(jobs.columns):
        return jobs
    factor = rate_correction(pl.col("gflops"), pl.col("solve_seconds"), _SIZE, _NRHS).fill_null(1)
    return jobs.with_columns(pl.col(name) * factor for name in RATES if name in jobs.columns)
