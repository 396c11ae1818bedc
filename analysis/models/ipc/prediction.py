"""A saved model of IPC, applied to the bursts of a file.

Writing predictions back into a Paraver trace, as new event types.
"""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import polars as pl

from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.paraver.labels import companion, trace_files
from solvemeter.analysis.formats.tables import as_safe_csv
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.models.ipc.bursts import (
    bursts_of,
    cpus_of,
    describe_lacking,
    multiplexing_notes,
    require_imported,
)
from solvemeter.analysis.models.ipc.model import PART, IpcModel
from solvemeter.analysis.models.origin import UNKNOWN_MACHINE, require_right_name, require_stand_in
from solvemeter.analysis.traces.bursts import has_timeline
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import creating
from solvemeter.text import numbered_lines

_PREDICTED = pl.col("predicted_ipc")
#: Each with its label and its value.
EVENT_TYPES = {
    92000001: ("Predicted IPC (thousandths)", _PREDICTED * 1000),
    92000002: ("Predicted duration (ns)", pl.col("predicted_seconds") * 1e9),
    92000003: (
        "Absolute error of the predicted IPC (thousandths of the measured)",
        abs(_PREDICTED / pl.col("ipc") - 1) * 1000,
    ),
    92000004: ("Low end of the IPC's 90% interval (thousandths)", pl.col("low_ipc") * 1000),
    92000005: ("High end of the IPC's 90% interval (thousandths)", pl.col("high_ipc") * 1000),
    92000006: ("Outside the model's range (1 if so)", pl.col("outside_range").cast(float)),
}


def annotate(trace: Path, predicted: pl.DataFrame, files: Sequence[Path]) -> None:
    """`files` are the .prv, .pcf and .row to write. Each predicted burst has its `line`."""
    prv, pcf, row = files
    _copy_with_events(trace, prv, predicted)
    labels = "".join(f"0 {number} {label}\n" for number, (label, _) in EVENT_TYPES.items())
    for path, suffix, addition in ((pcf, ".pcf", f"\n\nEVENT_TYPE\n{labels}"), (row, ".row", "")):
        original = companion(trace, suffix)
        if original.exists() or addition:
            content = original.read_bytes() if original.exists() else b""
            path.write_bytes(content + addition.encode())


def _copy_with_events(trace: Path, output: Path, bursts: pl.DataFrame) -> None:
    """A burst's events follow its state record, and return to 0 at the thread's next state."""
    pairs = [
        pl.format(f"{number}:{{}}", value.round().cast(pl.Int64, strict=False))
        for number, (_, value) in EVENT_TYPES.items()
    ]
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


_TABLE_COLUMNS = (
    *("application", "rank", "thread", "line", "start_seconds", "seconds", INSTRUCTIONS, CYCLES),
    *("ipc", "predicted_ipc", "low_ipc", "high_ipc", "predicted_seconds", "outside_range"),
)
_LISTED_APPLICATIONS = 5


def output_files(output: Path) -> list[Path]:
    """Return every file that `predict_file` writes for this output's name."""
    return [output] if _is_table(output) else trace_files(output)


def _is_table(output: Path) -> bool:
    return output.suffix.lower() == ".csv"


def predict_file(
    model: IpcModel,
    source: Path,
    output: Path,
    force: bool,
    application: str | None,
    stand_in: str | None,
) -> tuple[pl.DataFrame, int, Path, list[str]]:
    """Predict the bursts of `source`, and write them to a CSV file or into a copy of the trace.

    Returns the predicted bursts, the number of those refused, the file written, and notes.
    """
    is_table, files = _is_table(output), output_files(output)
    notes: list[str] = []
    with creating(files, force) as drafts, tempfile.TemporaryDirectory() as folder:
        trace, imported = source, Path(folder, "trace.h5")
        if source.is_file() and h5py.is_hdf5(source):
            bursts = bursts_of(source, application)
            notes += multiplexing_notes(bursts)
            notes += require_same_cpu(model, bursts, stand_in)
            if not (is_table or has_timeline(bursts)):
                raise InputError(f"{source} is a table, and so makes no trace; give -o NAME.csv")
            if not is_table:
                paraver_export.write(source, trace_files(trace := Path(folder, "run.prv")))
                import_trace(trace, imported, Reading(), bursts["application"][0])
                bursts = bursts_of(imported, name=source)
        else:
            require_imported(source, reads_traces=True)
            import_trace(trace, imported, Reading(), application)
            bursts = bursts_of(imported, name=source)
            notes += require_same_cpu(model, bursts, stand_in)
        predicted = predict_or_refuse(model, bursts, notes)
        if is_table:
            columns = [name for name in _TABLE_COLUMNS if name in predicted.columns]
            as_safe_csv(predicted.select(*columns, f"^{PART}.*$")).write_csv(drafts[0])
        else:
            annotate(trace, predicted, drafts)
    return predicted, len(bursts) - len(predicted), files[0], notes


def describe_other_cpu(model: IpcModel, bursts: pl.DataFrame) -> str | None:
    """Say which other CPUs than the model's the bursts ran on, where both are known."""
    others = [cpu for cpu in cpus_of(bursts) if cpu != model.cpu]
    if model.cpu is None or not others:
        return None
    return f"the model is of {model.cpu}, and the bursts ran on {' and '.join(others)}"


def require_same_cpu(model: IpcModel, bursts: pl.DataFrame, stand_in: str | None) -> list[str]:
    """Refuse bursts of another CPU unless `stand_in` names the model's. Returns any warning."""
    source = model.cpu or UNKNOWN_MACHINE
    if mismatch := describe_other_cpu(model, bursts):
        return [require_stand_in(mismatch, source, stand_in)]
    require_right_name(source, stand_in)
    return []


def predict_or_refuse(model: IpcModel, bursts: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    predicted, lacking = model.predict(bursts), describe_lacking(bursts, model.needed_counters())
    if predicted.is_empty():
        raise InputError(
            f"{bursts['trace'][0]} does not have what the model was trained on: {lacking}; "
            "record those, or train a model on files with its counters"
        )
    if lacking:
        notes.append(f"{lacking}; {len(bursts) - len(predicted):,} get no prediction")
    notes += cautions(model, predicted)
    return predicted


def cautions(model: IpcModel, predicted: pl.DataFrame) -> Iterator[str]:
    if not model.applications:
        yield "a model of format 1 has no intervals and does not know its range; train it again"
        return
    if outside := predicted["outside_range"].sum():
        names = ", ".join(
            name for name in model.fit.ranges if model.fit.outside(predicted, [name]).any()
        )
        yield f"{outside:,} bursts are outside the model's range of {names}, and are marked"
    if unseen := sorted(set(predicted["application"].unique()) - set(model.applications)):
        names = ", ".join(unseen[:_LISTED_APPLICATIONS]) + ", ..." * bool(
            unseen[_LISTED_APPLICATIONS:]
        )
        yield f"the model was not trained on {names}, so their intervals are the wide ones"
        if not model.applications[1:]:
            yield (
                f"it knows only {model.applications[0]}, so those intervals are untested: they are "
                "the spread of its IPC"
            )
