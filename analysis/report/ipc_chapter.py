"""The chapters on what the counters of bursts explain of their IPC."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import polars as pl

from solvemeter.analysis.models.ipc.bursts import (
    MOST_HELD_BURSTS,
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
    **{"application": "Application", "bursts": "Bursts", "time_weighted": "Error by time (%)"},
    **{"per_burst": "Error per burst (%)", "coverage": "Time inside the 90% interval (%)"},
}


@one_native_thread()
def held_out_chapter(paths: Sequence[Path]) -> Chapter:
    """Each burst is predicted by a model that was trained without it."""
    title, notes = f"IPC of {_named(paths)}", list[str]()
    try:
        bursts = training_bursts(paths, notes)
    except InputError as error:
        return Chapter(title, [f"there is no model of IPC, since {error}"])
    trial = Trial(bursts, choose_features(bursts, notes))
    has_others = trial.complete["application"].n_unique() > 1
    predicted = trial.held_out("application" if has_others else None)
    without = "its application" if has_others else "its trace, or its stretch of the only one"
    method = f"Each burst is predicted by a model that was trained without {without}."
    return Chapter(title, notes, [*_blocks(predicted, method)])


@one_native_thread()
def saved_model_chapter(paths: Sequence[Path], model_path: Path) -> Chapter:
    model, notes = IpcModel.load(model_path), list[str]()
    frames = [bursts_of(path, most=MOST_HELD_BURSTS // len(paths)) for path in paths]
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
    method += "Its errors flatter it on bursts that trained it."
    return Chapter(f"IPC of {_named(paths)}", notes, [*_blocks(predicted, method), *_costs(model)])


def _named(paths: Sequence[Path]) -> str:
    return f"{len(paths)} files" if paths[1:] else paths[0].name


def _blocks(predicted: pl.DataFrame, method: str) -> Iterator[Block]:
    if len(judged := predicted.filter(pl.col("ipc") > 0)):
        errors = model_figures.errors_by_application(judged)
        yield Block(
            "Predicted against measured IPC", method, figure=model_figures.agreement_figure(judged)
        )
        table = [*_HEADINGS.values()], errors[[*_HEADINGS]].rows()
        figure = model_figures.errors_figure(errors)
        yield Block("Error by application", "", *table, figure, finding=_finding(errors))
    if model_figures.has_stack(predicted):
        text = "The stack is a model's estimate. The gap up or down to the measured line is what "
        text += "the counters do not explain."
        yield Block("Where the cycles go", text, figure=model_figures.stack_figure(predicted))


def _finding(errors: pl.DataFrame) -> str:
    worst, percent = errors.select("application", "time_weighted").row(0)
    if len(errors) == 1:
        return f"Weighted by time, the predicted IPC of {worst} errs by {digits(percent)}%."
    median = float(np.median(errors["time_weighted"]))
    return (
        f"Weighted by time, the predicted IPC errs by a median {digits(median)}% "
        f"over {len(errors):,} applications, and by {digits(percent)}% for the worst, {worst}."
    )


def _costs(model: IpcModel) -> Iterator[Block]:
    if stack := model.fit.stack:
        text = f"Fitted, not measured. The {BASE} is for each instruction; contention is for each "
        text += "miss and each doubling of the node's computing ranks."
        yield Block("What an event costs", text, ["Term", "Cycles"], [*stack.costs.items()])
