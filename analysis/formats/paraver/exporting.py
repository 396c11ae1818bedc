"""A run as a Paraver trace: .prv, .pcf and .row."""

import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.paraver import labels as paraver
from solvemeter.analysis.loading import load
from solvemeter.errors import InputError
from solvemeter.harness.storage.atomic import replacing, require_writable
from solvemeter.harness.storage.run_file import read_run

_PHASE_TYPE, _FIRST_NATIVE_TYPE, _FIRST_OWN_CALL = 1000, 42001000, 1000
_STATES = {
    1: "Running",
    5: "Synchronization",
    8: "Wait/WaitAll",
    13: "Group Communication",
    15: "Others",
}
_COLLECTIVE = re.compile("(?i)bcast|barrier|reduce|gather|scatter|alltoall|scan")
_POINT_TO_POINT = re.compile("(?i)send|recv|wait|test|probe")


def trace_files(output: Path, force: bool) -> list[Path]:
    """The .prv, .pcf and .row that `output` stands for, if they may be written."""
    paths = [paraver.companion(output, suffix) for suffix in (".prv", ".pcf", ".row")]
    for path in paths:
        require_writable(path, force)
    return paths


def write(source: Path, output: Path, force: bool) -> list[Path]:
    paths = prv, pcf, row = trace_files(output, force)
    data = load(source, ["bursts", "ranks", "events"])
    bursts = data.tables.get("bursts", pl.DataFrame())
    if bursts.is_empty():
        raise InputError(f"{source} has no bursts; give the file of a run")
    if "thread" not in bursts.columns:
        bursts = bursts.with_columns(thread=0)
    threads = dict(bursts.group_by("rank").agg(pl.max("thread") + 1).rows())
    ranks = data.tables["ranks"].select("rank", "node").sort("rank").with_row_index("task", 1)
    nodes = {name: len(tasks) for (name,), tasks in ranks.group_by("node", maintain_order=True)}
    ranks = ranks.with_columns(
        node_number=pl.col("node").replace_strict(list(nodes), list(range(1, len(nodes) + 1)))
    )
    ranks = ranks.sort("node_number", "task").with_row_index("cpu", 1).sort("task")

    recorded = dict.fromkeys(data.tables["events"].get_column("event", default=pl.Series()))
    events = [name for name in recorded if name in bursts.columns]
    counters = {e: paraver.PRESETS.get(e, _FIRST_NATIVE_TYPE + i) for i, e in enumerate(events)}
    names = sorted(name for name in bursts["call"].unique() if name.startswith("MPI"))
    calls = {name: paraver.CALLS.get(name, _FIRST_OWN_CALL + i) for i, name in enumerate(names)}
    phases = bursts.get_column("phase", default=pl.Series()).unique(maintain_order=True).to_list()
    records = _records(bursts.join(ranks["rank", "task", "cpu"], "rank"), counters, calls, phases)

    made = datetime.fromisoformat(read_run(source).provenance.clock_origin or "1970-01-01")
    cpus = ",".join(map(str, nodes.values()))
    tasks = ",".join(
        f"{threads.get(rank, 1)}:{n}" for rank, n in ranks["rank", "node_number"].rows()
    )
    layout = f"{len(nodes)}({cpus}):1:{len(ranks)}({tasks}),0"
    with replacing(prv) as temporary, temporary.open("wb") as file:
        header = f"#Paraver ({made:%d/%m/%Y at %H:%M}):{records['end'].max()!s}_ns:{layout}\n"
        file.write(header.encode())
        records.select("text").write_csv(file, include_header=False, quote_style="never")
    levels = {
        "CPU": [f"{cpu}.{node}" for cpu, node in ranks.sort("cpu").select("cpu", "node").rows()],
        "NODE": list(nodes),
        "THREAD": [
            f"rank {rank}" + (f", thread {thread}" if thread else "")
            for rank in ranks["rank"]
            for thread in range(threads.get(rank, 1))
        ],
    }
    rows = []
    for level, items in levels.items():
        rows += [f"LEVEL {level} SIZE {len(items)}", *items, ""]
    for path, lines in ((pcf, _labels(counters, calls, phases)), (row, rows)):
        with replacing(path) as temporary:
            temporary.write_text("".join(" ".join(line.splitlines()) + "\n" for line in lines))
    return paths


def _type_and_state(call: str) -> tuple[int, int]:
    if _COLLECTIVE.search(call):
        return paraver.COLLECTIVE, 5 if "barrier" in call.lower() else 13
    if _POINT_TO_POINT.search(call):
        return paraver.POINT_TO_POINT, 8 if "wait" in call.lower() else 15
    return paraver.OTHER_MPI, 15


def _records(
    bursts: pl.DataFrame, counters: dict[str, int], calls: dict[str, int], phases: list[str]
) -> pl.DataFrame:
    """In time order. At one time, what ends a burst comes before what begins the next."""

    def nanoseconds(seconds: pl.Expr) -> pl.Expr:
        return (seconds * 1e9).round().cast(pl.Int64).clip(0)

    def by_call(values: list[int]) -> pl.Expr:
        return pl.col("call").replace_strict([*calls], values, default=None, return_dtype=pl.Int64)

    def lines(kind: int, time: str, end: str, *fields: pl.Expr) -> pl.DataFrame:
        tail = pl.concat_str(fields, separator=":", ignore_nulls=True)
        place = "cpu", "task", pl.col("thread") + 1
        text = pl.format(f"{kind}:{{}}:1:{{}}:{{}}:{{}}:{{}}", *place, time, tail)
        return bursts.filter(tail != "").select("burst", time=time, end=end, text=text)

    following = pl.col("start_seconds").shift(-1).over("rank").fill_null(pl.col("end_seconds"))
    returned = following
    if "call_seconds" in bursts.columns:
        returned = pl.col("end_seconds") + pl.col("call_seconds").fill_null(0)
    types, states = ([_type_and_state(call)[i] for call in calls] for i in (0, 1))
    bursts = bursts.sort("rank", "thread", "start_seconds", maintain_order=True)
    bursts = bursts.with_row_index("burst").with_columns(
        start=nanoseconds(pl.col("start_seconds")),
        end=nanoseconds(pl.col("end_seconds")),
        returned=nanoseconds(returned),
        type=by_call(types),
        phase=pl.col("phase").cast(pl.Enum(phases)).to_physical() + 1 if phases else 0,
    )
    counts = [pl.format(f"{n}:{{}}", pl.col(name).cast(pl.Int64)) for name, n in counters.items()]
    # Nothing is counted inside MPI, so each burst's counters start from a reading of zero.
    openings = [
        pl.when(pl.col(e).is_not_null()).then(pl.lit(f"{n}:0")) for e, n in counters.items()
    ]
    parts = [
        lines(1, "start", "end", pl.format(f"{{}}:{paraver.RUNNING}", "end")),
        lines(2, "start", "start", pl.format(f"{_PHASE_TYPE}:{{}}", "phase"), *openings),
        lines(2, "end", "end", pl.format("{}:{}", "type", by_call(list(calls.values()))), *counts),
        lines(1, "end", "returned", pl.format("{}:{}", "returned", by_call(states))),
        lines(2, "returned", "returned", pl.format("{}:0", "type")),
    ]
    return pl.concat(parts).sort("time", "burst", maintain_order=True)


def _labels(counters: dict[str, int], calls: dict[str, int], phases: list[str]) -> Iterator[str]:
    yield from ("DEFAULT_OPTIONS", "", "LEVEL THREAD", "UNITS NANOSEC", "", "STATES")
    yield from (f"{number} {name}" for number, name in _STATES.items())
    if counters:
        yield from ("", "EVENT_TYPE", *(f"7 {number} {name}" for name, number in counters.items()))
    kinds = {
        paraver.POINT_TO_POINT: "Point-to-point",
        paraver.COLLECTIVE: "Collective Comm",
        paraver.OTHER_MPI: "Other",
    }
    for event_type, kind in kinds.items():
        yield from ("", "EVENT_TYPE", f"9 {event_type} MPI {kind}", "VALUES", "0 Outside MPI")
        yield from (f"{n} {c}" for c, n in calls.items() if _type_and_state(c)[0] == event_type)
    yield from ("", "EVENT_TYPE", f"0 {_PHASE_TYPE} Phase", "VALUES")
    yield from (f"{number} {phase}" for number, phase in enumerate(phases, 1))
