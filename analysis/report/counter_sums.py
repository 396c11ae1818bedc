"""The table of a run's counters by phase."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from solvemeter.analysis.burst_blocks import burst_frames
from solvemeter.analysis.bursts import RATIOS
from solvemeter.analysis.report.page import Block
from solvemeter.harness.storage.run_file import burst_columns


def counters_block(path: Path, asked: Iterable[str]) -> Block:
    columns = burst_columns(path)
    if not (counted := [event for event in dict.fromkeys(asked) if event in columns]):
        return Block("Counters", "No event was counted, so the bursts have times only.")
    terms, ratios = {event: pl.col(event) for event in counted}, {}
    for name, (counter, others) in RATIOS.items():
        if {counter, *others} <= set(counted):  # Over the bursts that counted all of its events.
            total = pl.sum_horizontal(others, ignore_nulls=False)
            has_all = total.is_not_null() & pl.col(counter).is_not_null()
            terms[f"{name} over"] = pl.when(has_all).then(counter)
            terms[f"{name} under"] = pl.when(has_all).then(total)
            ratios[name] = pl.col(f"{name} over") / pl.col(f"{name} under")

    phase = pl.col("phase") if "phase" in columns else pl.lit("all").alias("phase")
    blocks = burst_frames(path, ["phase", *counted])
    sums = _by_phase(pl.concat(_by_phase(each.select(phase, **terms)) for each in blocks))
    known = {name: ratio for name, ratio in ratios.items() if sums[f"{name} under"].sum()}
    table = sums.select(*(pl.col(event).cast(pl.Int64, strict=False) for event in counted), **known)
    text = "Sums over the bursts in which each event was counted, and ratios of those sums."
    rows = [[column.name, *column] for column in table]
    return Block("Counters", text, ["", *sums["phase"]], rows)


def _by_phase(terms: pl.DataFrame) -> pl.DataFrame:
    """The sum of nothing is unknown."""
    names = terms.drop("phase").columns
    sums = (pl.when(pl.count(name) > 0).then(pl.sum(name)) for name in names)
    return terms.group_by("phase", maintain_order=True).agg(*sums)
