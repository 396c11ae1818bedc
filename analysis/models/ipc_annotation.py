"""Writing predictions back into a Paraver trace, as new event types."""

import tempfile
from pathlib import Path

import h5py
import polars as pl

from solvemeter.analysis.bursts import CYCLES, INSTRUCTIONS
from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.paraver.labels import companion
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.jobs.schema import Row, with_columns_present
from solvemeter.analysis.loading import load
from solvemeter.analysis.models.ipc import IpcModel
from solvemeter.analysis.models.ipc_evaluation import errors_percent
from solvemeter.errors import InputError
from solvemeter.harness.storage.atomic import replacing
from solvemeter.text import numbered_lines

EVENT_TYPES = {
    92000001: "Predicted IPC (thousandths)",
    92000002: "Predicted duration (ns)",
    92000003: "Absolute error of the predicted IPC (thousandths of the measured)",
}


def annotate(model: IpcModel, source: Path, output: Path, force: bool) -> Row:
    """`source` is a trace, or one of our runs. Returns the errors, where cycles were counted."""
    prv, pcf, row = paraver_export.trace_files(output, force)
    with tempfile.TemporaryDirectory() as folder:
        trace, imported = source, Path(folder, "trace.h5")
        if source.is_file() and h5py.is_hdf5(source):
            trace = paraver_export.write(source, Path(folder, "run.prv"), force=False)[0]
        import_trace(trace, imported, Reading())
        bursts = _predict(model, load(imported, ["bursts"]).tables["bursts"], source)
        with replacing(prv) as temporary:
            _copy_with_events(trace, temporary, bursts)
        labels = "".join(f"0 {number} {label}\n" for number, label in EVENT_TYPES.items())
        for path, addition in ((pcf, f"\n\nEVENT_TYPE\n{labels}"), (row, "")):
            original = companion(trace, path.suffix)
            if original.exists() or addition:
                with replacing(path) as temporary:
                    content = original.read_bytes() if original.exists() else b""
                    temporary.write_bytes(content + addition.encode())
    judged = bursts.filter(pl.col("ipc") > 0)
    errors = errors_percent(judged, judged["predicted_ipc"].to_numpy()) if len(judged) else {}
    unknown = dict.fromkeys(("per_burst", "time_weighted", "total_time"))
    return unknown | errors | {"bursts": len(bursts), "output": str(prv)}


def _predict(model: IpcModel, bursts: pl.DataFrame, source: Path) -> pl.DataFrame:
    bursts = with_columns_present(bursts, INSTRUCTIONS, CYCLES).filter(pl.col(INSTRUCTIONS) > 0)
    if bursts.is_empty():
        raise InputError(f"{source} has no hardware counters: a prediction needs {INSTRUCTIONS}")
    bursts = bursts.with_columns(
        predicted_ipc=model.predict(bursts), seconds=pl.col("end_seconds") - pl.col("start_seconds")
    )
    own_clock = pl.when(pl.col(CYCLES) > 0).then(pl.col(CYCLES) / pl.col("seconds"))
    clock = own_clock.otherwise(model.cycles_per_second)
    cycles = pl.col(INSTRUCTIONS) / pl.col("predicted_ipc")
    return bursts.with_columns(predicted_seconds=cycles / clock)


def _copy_with_events(trace: Path, output: Path, bursts: pl.DataFrame) -> None:
    """A burst's events follow its state record, and return to 0 at the thread's next state."""
    error = abs(pl.col("predicted_ipc") / pl.col("ipc") - 1)
    values = (pl.col("predicted_ipc") * 1000, pl.col("predicted_seconds") * 1e9, error * 1000)
    whole = (value.round().cast(pl.Int64, strict=False) for value in values)
    pairs = [pl.format(f"{n}:{{}}", value) for n, value in zip(EVENT_TYPES, whole, strict=True)]
    joined = pl.concat_str(pairs, separator=":", ignore_nulls=True)
    due = bursts.sort("line").select("line", events=joined).iter_rows()
    due_line, events = next(due)
    zeros, marked = ":".join(f"{number}:0" for number in EVENT_TYPES), set[str]()
    with output.open("w") as file:
        for number, line in numbered_lines(trace):
            file.write(f"{line}\n")
            if not line.lstrip().startswith("1:"):
                continue
            place = line.split(":")[1:6]
            thread = ":".join(place[1:4])
            if number == due_line:
                file.write(f"2:{':'.join(place)}:{events}\n")
                marked.add(thread)
                due_line, events = next(due, (0, ""))
            elif thread in marked:
                file.write(f"2:{':'.join(place)}:{zeros}\n")
                marked.remove(thread)
