"""Writing predictions back into a Paraver trace, as new event types."""

from collections.abc import Sequence
from pathlib import Path

import polars as pl

from solvemeter.analysis.formats.paraver.labels import companion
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
