"""Applying a saved IPC model to a file, and writing the predictions as CSV or Paraver events."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import h5py
import numpy as np
import polars as pl
from numpy.typing import NDArray

from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.paraver.labels import companion_file, trace_files
from solvemeter.analysis.formats.tables import as_safe_csv
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.models.ipc.bursts import (
    bursts_of,
    cpus_of,
    describe_lacking,
    multiplexing_notes,
    require_imported,
)
from solvemeter.analysis.models.ipc.model import STACK_PART_PREFIX, IpcModel
from solvemeter.analysis.models.origin import (
    UNKNOWN_MACHINE,
    require_stand_in,
    require_stand_in_name,
)
from solvemeter.analysis.traces.bursts import has_timeline
from solvemeter.analysis.traces.events import CYCLES, INSTRUCTIONS
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import creating
from solvemeter.text import numbered_lines

_PREDICTED = pl.col("predicted_ipc")
#: The Paraver event types that are added to a trace, each with its label and its value.
_EVENT_TYPES = {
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

_TABLE_COLUMNS = (
    *("application", "rank", "thread", "line", "start_seconds", "seconds", INSTRUCTIONS, CYCLES),
    *("ipc", "predicted_ipc", "low_ipc", "high_ipc", "predicted_seconds", "outside_range"),
)
_LISTED_APPLICATIONS = 5
_NOTABLE_FRACTION = 0.001


def predict_file(
    model: IpcModel,
    source: Path,
    output: Path,
    force: bool,
    application: str | None,
    stand_in: str | None,
) -> tuple[pl.DataFrame, int, Path, list[str]]:
    """Predict the IPC of the bursts in `source`, and write a CSV file or an annotated trace.

    The output is a Paraver trace unless its name ends in .csv. `application` overrides the recorded
    name. Bursts from another CPU raise `InputError` unless `stand_in` names the model's CPU. Return
    the predicted bursts, the number of bursts without a prediction, the file written, and the notes
    for the user.
    """
    is_table, files = _is_table(output), output_files(output)
    notes: list[str] = []
    with creating(files, force) as temporary_files, tempfile.TemporaryDirectory() as folder:
        trace, imported = source, Path(folder, "trace.h5")
        if source.is_file() and h5py.is_hdf5(source):
            bursts = bursts_of(source, application)
            notes += multiplexing_notes(bursts)
            notes += _require_same_cpu(model, bursts, stand_in)
            if not (is_table or has_timeline(bursts)):
                raise InputError(
                    f"{source} has no timeline to write a trace from; give -o NAME.csv"
                )
            if not is_table:
                paraver_export.write(source, trace_files(trace := Path(folder, "run.prv")))
                import_trace(trace, imported, ImportContext(), bursts["application"][0])
                bursts = bursts_of(imported, name=source)
        else:
            require_imported(source, reads_traces=True)
            import_trace(trace, imported, ImportContext(), application)
            bursts = bursts_of(imported, name=source)
            notes += _require_same_cpu(model, bursts, stand_in)
        predicted = predict_or_refuse(model, bursts, notes)
        if is_table:
            columns = [name for name in _TABLE_COLUMNS if name in predicted.columns]
            as_safe_csv(predicted.select(*columns, f"^{STACK_PART_PREFIX}.*$")).write_csv(
                temporary_files[0]
            )
        else:
            _write_annotated_trace(trace, predicted, temporary_files)
    return predicted, len(bursts) - len(predicted), files[0], notes


def predict_lengths(
    model: IpcModel,
    path: Path,
    own_cores: bool,
    application: str | None,
    stand_in: str | None,
    notes: list[str],
) -> NDArray[np.float64]:
    """Return the predicted seconds of each burst of a run, or NaN where there is no prediction.

    With `own_cores`, a burst's clock rate is taken from its CPU time and not its wall time. The
    other parameters are those of `predict_file`, and warnings are appended to `notes`.
    """
    bursts = bursts_of(path, application).with_row_index("row")
    if own_cores:
        bursts = bursts.with_columns(seconds=pl.min_horizontal("seconds", "cpu_seconds"))
    notes += multiplexing_notes(bursts) + _require_same_cpu(model, bursts, stand_in)
    predicted = predict_or_refuse(model, bursts, notes)
    predicted = predicted.filter(pl.col("predicted_seconds").is_finite())
    kept = 1 - predicted["seconds"].to_numpy().sum() / bursts["seconds"].to_numpy().sum()
    if kept >= _NOTABLE_FRACTION:
        notes.append(f"bursts without a prediction keep their length: {kept:.1%} of the time")
    seconds = np.full(len(bursts), np.nan)
    seconds[predicted["row"].to_numpy()] = predicted["predicted_seconds"].to_numpy()
    return seconds


def output_files(output: Path) -> list[Path]:
    """Return an IPC prediction's output paths: one CSV file, or a trace's .prv, .pcf and .row."""
    return [output] if _is_table(output) else trace_files(output)


def predict_or_refuse(model: IpcModel, bursts: pl.DataFrame, notes: list[str]) -> pl.DataFrame:
    """Return the bursts that have the model's counters, each with its prediction.

    Warnings are appended to `notes`. Raise `InputError` if no burst has the counters.
    """
    predicted, lacking = model.predict(bursts), describe_lacking(bursts, model.needed_counters())
    if predicted.is_empty():
        raise InputError(
            f"{bursts['trace'][0]} does not have what the model was trained on: {lacking}; "
            "record those, or train a model on files with its counters"
        )
    if lacking:
        notes.append(f"{lacking}; {len(bursts) - len(predicted):,} get no prediction")
    notes += _prediction_warnings(model, predicted)
    return predicted


def describe_other_cpu(model: IpcModel, bursts: pl.DataFrame) -> str | None:
    """Return a message if the bursts are known to come from another CPU than the model's."""
    others = [cpu for cpu in cpus_of(bursts) if cpu != model.cpu]
    if model.cpu is None or not others:
        return None
    return f"the model was trained on {model.cpu}, but the bursts ran on {' and '.join(others)}"


def _require_same_cpu(model: IpcModel, bursts: pl.DataFrame, stand_in: str | None) -> list[str]:
    """Raise `InputError` for bursts from another CPU, unless `stand_in` names the model's CPU.

    Return the stand-in warning in a list, which is empty if there is no mismatch. A `stand_in` that
    names another CPU than the model's is refused even without a mismatch.
    """
    source = model.cpu or UNKNOWN_MACHINE
    if mismatch := describe_other_cpu(model, bursts):
        return [require_stand_in(mismatch, source, stand_in)]
    require_stand_in_name(source, stand_in)
    return []


def _prediction_warnings(model: IpcModel, predicted: pl.DataFrame) -> Iterator[str]:
    """Yield warnings on bursts outside the model's range and on applications new to the model."""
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
                f"the model was trained only on {model.applications[0]}, so its intervals for "
                "other applications are untested: they are the spread of IPC in training"
            )


def _is_table(output: Path) -> bool:
    return output.suffix.lower() == ".csv"


def _write_annotated_trace(trace: Path, predicted: pl.DataFrame, files: Sequence[Path]) -> None:
    """Write a copy of a Paraver trace with the predictions added as events.

    `files` are the .prv, .pcf and .row files to write; the .row is skipped if `trace` has none.
    `predicted` must have the `line` of each burst in the trace.
    """
    prv, pcf, row = files
    _copy_with_events(trace, prv, predicted)
    labels = "".join(f"0 {number} {label}\n" for number, (label, _) in _EVENT_TYPES.items())
    for path, suffix, addition in ((pcf, ".pcf", f"\n\nEVENT_TYPE\n{labels}"), (row, ".row", "")):
        original = companion_file(trace, suffix)
        if original.exists() or addition:
            content = original.read_bytes() if original.exists() else b""
            path.write_bytes(content + addition.encode())


def _copy_with_events(trace: Path, output: Path, bursts: pl.DataFrame) -> None:
    """Copy a .prv file, adding a record of prediction events after each burst's state record.

    The events return to 0 at the thread's next state record that has no prediction.
    """
    pairs = [
        pl.format(f"{number}:{{}}", value.round().cast(pl.Int64, strict=False))
        for number, (_, value) in _EVENT_TYPES.items()
    ]
    joined = pl.concat_str(pairs, separator=":", ignore_nulls=True)
    due = bursts.sort("line").select("line", events=joined).iter_rows()
    due_line, events = next(due)
    zeros, marked = ":".join(f"{number}:0" for number in _EVENT_TYPES), set[str]()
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
