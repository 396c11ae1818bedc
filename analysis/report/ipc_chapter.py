"""The report's chapters on how well hardware counters predict the IPC of bursts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.models.ipc.bursts import (
    MAX_HELD_BURSTS,
    bursts_of,
    choose_features,
    training_bursts,
)
from solvemeter.analysis.models.ipc.evaluation import Trial
from solvemeter.analysis.models.ipc.fit import BASE
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.models.ipc.prediction import describe_other_cpu, predict_or_refuse
from solvemeter.analysis.models.origin import describe_machine
from solvemeter.analysis.models.threads import one_native_thread
from solvemeter.analysis.report import model_figures
from solvemeter.analysis.report.page import Block, Chapter
from solvemeter.analysis.uncertainty import digits
from solvemeter.errors import InputError
from solvemeter.harness.storage.run_file import count_bursts

_HEADINGS = {
    **{
        "application": "Application",
        "bursts": "Bursts",
        "time_weighted": "Time-weighted error (%)",
    },
    **{"per_burst": "Error per burst (%)", "coverage": "Time inside the 90% interval (%)"},
}


@one_native_thread()
def held_out_chapter(paths: Sequence[Path]) -> Chapter:
    """Build the chapter on IPC prediction for these files, by cross-validation on their bursts.

    Each burst is predicted by a model that was trained without its application or, if there is only
    one, without its trace or its section of the only trace. If the files are unfit for training,
    the chapter has only a note that says why.
    """
    title, notes = f"IPC of {_named(paths)}", list[str]()
    try:
        bursts = training_bursts(paths, notes)
    except InputError as error:
        return Chapter(title, [f"no model of IPC could be trained: {error}"])
    trial = Trial(bursts, choose_features(bursts, notes))
    has_others = trial.complete["application"].n_unique() > 1
    predicted = trial.held_out("application" if has_others else None)
    method = "Each burst is predicted by a model that was trained without its "
    if has_others:
        method += "application."
    else:
        method += "trace or, if there is only one trace, without its section of that trace."
    return Chapter(title, notes, [*_blocks(predicted, method)])


@one_native_thread()
def saved_model_chapter(paths: Sequence[Path], model_path: Path) -> Chapter:
    """Build the chapter on how well a saved model predicts the IPC of the bursts in these files.

    Raises `InputError` if the model was trained on another CPU, or if no burst has its counters.
    """
    model, notes = IpcModel.load(model_path), list[str]()
    frames = [bursts_of(path, max_bursts=MAX_HELD_BURSTS // len(paths)) for path in paths]
    for path, frame in zip(paths, frames, strict=True):
        if len(frame) < count_bursts(path):
            notes.append(f"{path}: a weighted sample of {len(frame):,} bursts is used")
    bursts = pl.concat(frames, how="diagonal_relaxed")
    if mismatch := describe_other_cpu(model, bursts):
        raise InputError(
            f"{mismatch}; leave --model out, or use: solvemeter predict ipc --stand-in"
        )
    predicted = predict_or_refuse(model, bursts, notes)
    method = f"The model is {model_path.name}, trained on {describe_machine(model.cpu)}. "
    method += "If these bursts were used in its training, the errors shown are optimistic."
    return Chapter(f"IPC of {_named(paths)}", notes, [*_blocks(predicted, method), *_costs(model)])


def _named(paths: Sequence[Path]) -> str:
    return f"{len(paths)} files" if paths[1:] else paths[0].name


def _blocks(predicted: pl.DataFrame, method: str) -> Iterator[Block]:
    """Yield the sections on predicted against measured IPC, on the errors, and on the CPI stack.

    `method` is the caption that says how the predictions were made.
    """
    if len(measured := predicted.filter(pl.col("ipc") > 0)):
        errors = model_figures.errors_by_application(measured)
        yield Block(
            "Predicted against measured IPC",
            method,
            figure=model_figures.agreement_figure(measured),
        )
        table = [*_HEADINGS.values()], errors[[*_HEADINGS]].rows()
        figure = model_figures.errors_figure(errors)
        yield Block("Error by application", "", *table, figure, finding=_finding(errors))
    if model_figures.has_stack(predicted):
        text = "The stacked areas show how the model attributes cycles to events. The gap between "
        text += "the stack and the measured line is the part that the counters do not explain."
        yield Block("Where the cycles go", text, figure=model_figures.stack_figure(predicted))


def _finding(errors: pl.DataFrame) -> str:
    worst, percent = errors.select("application", "time_weighted").row(0)
    if len(errors) == 1:
        return f"The predicted IPC of {worst} has a time-weighted error of {digits(percent)}%."
    median = float(np.median(errors["time_weighted"]))
    return (
        f"Over {len(errors):,} applications, the median time-weighted error of the predicted IPC "
        f"is {digits(median)}%. The largest error is {digits(percent)}%, for {worst}."
    )


def _costs(model: IpcModel) -> Iterator[Block]:
    """Yield the table of the model's fitted cycles for each event, if it has a CPI stack."""
    if stack := model.fit.stack:
        text = (
            f"These costs are fitted, not measured. The {BASE} cost is per instruction. A "
            "contention cost is per cache miss, for each doubling of the ranks that compute on "
            "the node."
        )
        yield Block("What an event costs", text, ["Term", "Cycles"], [*stack.costs.items()])
