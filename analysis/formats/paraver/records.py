"""Bursts as the lines of a .prv file."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver

PHASE_TYPE = 1000
STATES = {
    1: "Running",
    5: "Synchronization",
    8: "Wait/WaitAll",
    13: "Group Communication",
    15: "Others",
}
_COLLECTIVE = re.compile("(?i)bcast|barrier|reduce|gather|scatter|alltoall|scan")
_POINT_TO_POINT = re.compile("(?i)send|recv|wait|test|probe")
# At one time, what ends a burst comes before what begins the next.
_ORDER = ("time", "task", "thread", "burst")


@dataclass(frozen=True)
class Numbers:
    """What the trace calls each counter, MPI call and phase."""

    counters: dict[str, int]
    calls: dict[str, int]
    phases: dict[str, int]


def type_and_state(call: str) -> tuple[int, int]:
    if _COLLECTIVE.search(call):
        return paraver.COLLECTIVE, 5 if "barrier" in call.lower() else 13
    if _POINT_TO_POINT.search(call):
        return paraver.POINT_TO_POINT, 8 if "wait" in call.lower() else 15
    return paraver.OTHER_MPI, 15


def with_nanoseconds(bursts: pl.DataFrame) -> pl.DataFrame:
    """When each starts and ends, and when its call has returned."""
    times = {"start": pl.col("start_seconds"), "end": pl.col("end_seconds")}
    times["returned"] = times["end"] + pl.col("call_seconds")
    in_ns = {name: (time * 1e9).round().cast(pl.Int64).clip(0) for name, time in times.items()}
    return bursts.with_columns(**in_ns)


def lines_in_order(windows: Iterable[pl.DataFrame], numbers: Numbers) -> Iterator[pl.DataFrame]:
    """The `windows` follow each other in time. Their bursts have a `task` and a `cpu`."""
    waiting, count = None, 0
    for window in windows:
        bursts = with_nanoseconds(window.sort("start_seconds", maintain_order=True))
        records = _records(bursts.with_columns(burst=pl.int_range(pl.len()) + count), numbers)
        records = records if waiting is None else pl.concat([waiting, records])
        records = records.sort(_ORDER, maintain_order=True)
        # No later burst starts before this window's last.
        due = records["time"].search_sorted(bursts["start"][-1])
        yield records[:due].select("text")
        # A slice would keep the text of the whole window alive.
        waiting = pl.DataFrame(records[due:].rows(), records.schema, orient="row")
        count += len(bursts)
    if waiting is not None:
        yield waiting.select("text")


def _records(bursts: pl.DataFrame, numbers: Numbers) -> pl.DataFrame:
    def looked_up(column: str, values: dict[str, int]) -> pl.Expr:
        known = pl.col(column).cast(pl.String) if column in bursts.columns else pl.lit("")
        return known.replace_strict(
            [*values], [*values.values()], default=None, return_dtype=pl.Int64
        )

    def lines(kind: int, time: str, *fields: pl.Expr) -> pl.DataFrame:
        tail = pl.concat_str(fields, separator=":", ignore_nulls=True)
        text = pl.format(f"{kind}:{{}}:{{}}:{{}}", "place", time, "tail")
        chosen = bursts.with_columns(tail=tail).filter(pl.col("tail") != "")
        return chosen.select(pl.col(time).alias("time"), *_ORDER[1:], text=text)

    types, states = ({call: type_and_state(call)[i] for call in numbers.calls} for i in (0, 1))
    bursts = bursts.with_columns(
        place=pl.format("{}:1:{}:{}", "cpu", "task", pl.col("thread") + 1),
        type=looked_up("call", types),
        state=looked_up("call", states),
        call=looked_up("call", numbers.calls),
        phase=looked_up("phase", numbers.phases).fill_null(0),
    )
    counters = numbers.counters.items()
    counts = [pl.format(f"{n}:{{}}", pl.col(name).cast(pl.Int64)) for name, n in counters]
    # Nothing is counted inside MPI, so each burst's counters start from a reading of zero.
    openings = [pl.when(pl.col(name).is_not_null()).then(pl.lit(f"{n}:0")) for name, n in counters]
    return pl.concat(
        [
            lines(1, "start", pl.format(f"{{}}:{paraver.RUNNING}", "end")),
            lines(2, "start", pl.format(f"{PHASE_TYPE}:{{}}", "phase"), *openings),
            lines(2, "end", pl.format("{}:{}", "type", "call"), *counts),
            lines(1, "end", pl.format("{}:{}", "returned", "state")),
            lines(2, "returned", pl.format("{}:0", "type")),
        ]
    )
