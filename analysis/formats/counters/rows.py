"""The row format that all counter readers share, and the mapping of events to PAPI presets.

A reader yields frames with the columns `application`, `line`, `seconds` and `node_concurrency`, any
of the other `METADATA_COLUMNS`, and a column of counts for each event.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import polars as pl

from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError

MAX_EVENTS = 200
#: The columns of a frame that are not counts, with their types.
METADATA_COLUMNS = {
    "application": pl.String,
    "line": pl.UInt32,
    "seconds": pl.Float64,
    "node_concurrency": pl.Float64,
    "measured_on": pl.String,
    "region": pl.String,
    "counted_share": pl.Float64,
}
_BATCH_ROWS = 20_000

#: The perf and vendor events that are equivalent to each PAPI preset on every CPU that has them, in
#: order of preference. The kernel's `cache-misses`, `branches` and L1 events are not listed,
#: because their meaning depends on the CPU.
_EVENTS_OF_PRESETS = {
    INSTRUCTIONS: "INSTRUCTIONS INSTR_RETIRED_ANY RETIRED_INSTRUCTIONS INST_RETIRED_ANY "
    "INST_RETIRED_ANY_P INST_RETIRED INSTRUCTIONS_RETIRED EX_RET_INSTR PM_RUN_INST_CMPL",
    CYCLES: "CYCLES CPU_CYCLES CPU_CLK_UNHALTED_CORE CPU_CLK_UNHALTED_THREAD CPU_CLOCKS_UNHALTED "
    "CPU_CLK_UNHALTED_THREAD_P CPU_CLK_UNHALTED LS_NOT_HALTED_CYC PM_RUN_CYC ACTUAL_CPU_CLOCK",
    "PAPI_REF_CYC": "REF_CYCLES CPU_CLK_UNHALTED_REF CPU_CLK_UNHALTED_REF_TSC",
    "PAPI_BR_INS": "BR_INST_RETIRED_ALL_BRANCHES RETIRED_BRANCH_INSTR EX_RET_BRN BR_RETIRED",
    "PAPI_BR_MSP": "BRANCH_MISSES BR_MISP_RETIRED_ALL_BRANCHES RETIRED_MISP_BRANCH_INSTR "
    "EX_RET_BRN_MISP BR_MIS_PRED_RETIRED",
    "PAPI_LD_INS": "MEM_INST_RETIRED_ALL_LOADS LD_RETIRED",
    "PAPI_SR_INS": "MEM_INST_RETIRED_ALL_STORES ST_RETIRED",
    "PAPI_L1_DCM": "L1D_REPLACEMENT L1D_CACHE_REFILL",
}


@dataclass
class CounterRow:
    """The hardware counts of one interval or code region, keyed by event.

    `measured_on` names the CPU, socket or thread. `counted_share` is the smallest fraction of the
    time for which any of the counters was running; below 1, the counters were multiplexed.
    """

    line: int
    seconds: float | None = None
    measured_on: str | None = None
    region: str | None = None
    counted_share: float | None = None
    counts: dict[str, float | None] = field(default_factory=dict)


def match_presets(events: Iterable[str]) -> dict[str, str]:
    """Map event names to the equivalent PAPI presets, leaving out events that have none.

    If several events match a preset, only the preferred event gets it.

    >>> match_presets(["cache-misses", "inst_retired.any", "instructions", "papi_l3_tcm"])
    {'papi_l3_tcm': 'PAPI_L3_TCM', 'instructions': 'PAPI_TOT_INS'}
    """
    spelled = {re.sub("[.-]", "_", event.upper()): event for event in events}
    chosen = {name: event for name, event in spelled.items() if re.fullmatch(r"PAPI_\w+", name)}
    for preset, names in _EVENTS_OF_PRESETS.items():
        for name in filter(spelled.__contains__, names.split()):
            chosen.setdefault(preset, spelled[name])
    return {event: preset for preset, event in chosen.items()}


def check_event_count(count: int, path: Path) -> None:
    """Raise `InputError` if `count`, the number of events in a file, exceeds `MAX_EVENTS`."""
    if count > MAX_EVENTS:
        raise InputError(f"{path} has {count:,} counters, and the limit is {MAX_EVENTS}")


def application_from_filename(path: Path) -> str:
    """Return the default application name for a counter file: its name up to the first dot."""
    return path.name.split(".")[0]


def to_frames(rows: Iterator[CounterRow], path: Path, application: str) -> Iterator[pl.DataFrame]:
    """Collect counter rows into frames with a column per event.

    The columns `measured_on`, `region` and `counted_share` are left out of a frame in which no row
    has a value for them.
    """
    while batch := list(islice(rows, _BATCH_ROWS)):
        events = dict.fromkeys((event for row in batch for event in row.counts), pl.Float64)
        check_event_count(len(events), path)
        records = [{"application": application, **vars(row), **row.counts} for row in batch]
        frame = pl.DataFrame(records, METADATA_COLUMNS | events)
        optional = ("measured_on", "region", "counted_share")
        yield frame.drop(name for name in optional if not frame[name].count())
