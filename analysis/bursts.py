"""What follows from a run's bursts and their counters."""

import polars as pl

from solvemeter.analysis.concurrency import node_concurrency
from solvemeter.analysis.events import CYCLES, INSTRUCTIONS

_LOADS, _STORES = "PAPI_LD_INS", "PAPI_SR_INS"

#: Each is a counter over the sum of some others.
RATIOS = {
    "ipc": (INSTRUCTIONS, [CYCLES]),
    "load_ratio": (_LOADS, [INSTRUCTIONS]),
    "store_ratio": (_STORES, [INSTRUCTIONS]),
    "branch_ratio": ("PAPI_BR_INS", [INSTRUCTIONS]),
    "l1_misses_per_access": ("PAPI_L1_DCM", [_LOADS, _STORES]),
    "l3_misses_per_access": ("PAPI_L3_TCM", [_LOADS, _STORES]),
    "l1_misses_per_instruction": ("PAPI_L1_DCM", [INSTRUCTIONS]),
    "l3_misses_per_instruction": ("PAPI_L3_TCM", [INSTRUCTIONS]),
}


def with_ratios(bursts: pl.DataFrame) -> pl.DataFrame:
    """Each is null where a counter is missing."""

    def ratio(counter: str, others: list[str]) -> pl.Expr:
        if not {counter, *others} <= set(bursts.columns):
            return pl.lit(None, pl.Float64)
        total = pl.sum_horizontal(others, ignore_nulls=False)
        return pl.when(total > 0).then(pl.col(counter) / total)

    return bursts.with_columns(**{name: ratio(*terms) for name, terms in RATIOS.items()})


def with_derived_columns(bursts: pl.DataFrame, ranks: pl.DataFrame) -> pl.DataFrame:
    """Adds the `RATIOS` and `node_concurrency`."""
    if bursts.is_empty():
        return bursts
    bursts = with_ratios(bursts)
    if not has_timeline(bursts):
        return bursts
    return bursts.with_columns(node_concurrency=node_concurrency(bursts, [bursts], ranks))


def has_timeline(bursts: pl.DataFrame) -> bool:
    """The rows of a table of counters have no ranks and no start, and bring their concurrency."""
    return "start_seconds" in bursts.columns
