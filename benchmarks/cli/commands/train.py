from collections.abc import Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import click

from solvemeter.analysis.jobs.schema import Row
from solvemeter.analysis.jobs.selection import RAN_TO_THE_END, TARGETS
from solvemeter.analysis.models.ipc import evaluation
from solvemeter.analysis.models.ipc.bursts import (
    choose_features,
    describe_lacking,
    run_files,
    training_bursts,
)
from solvemeter.analysis.models.ipc.calibration import Calibration
from solvemeter.analysis.models.ipc.fit import KINDS
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.models.ipc.prediction import describe_other_cpu
from solvemeter.analysis.models.jobs.evaluation import STUDY_MODELS, evaluate, scores_of
from solvemeter.analysis.models.jobs.features import SPLITS, held_out
from solvemeter.analysis.models.jobs.predictor import JobPredictor
from solvemeter.analysis.models.jobs.training import training_jobs
from solvemeter.analysis.models.threads import one_native_thread
from solvemeter.benchmarks.cli import options, printing
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import Kept

_MOST_TEST_BURSTS = 10**6
_MODELS = ("default", *STUDY_MODELS)
_shared_options = options.stacked(
    click.argument("files", type=options.PATH, nargs=-1, required=True),
    click.option(
        "--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Of splits and draws."
    ),
    options.output_option("Save the model, fitted on all of the data, as JSON."),
    options.force_option,
    options.json_option,
)


@click.group("train")
def command() -> None:
    """Fit and evaluate a model of jobs, or of bursts."""
    click.get_current_context().with_resource(one_native_thread())


@command.command()
@click.option("--split", type=options.choice(*SPLITS), default="config", show_default=True)
@click.option(
    "--model",
    type=options.choice(*_MODELS, "all"),
    default="default",
    help="The others are the study's.",
)
@click.option(
    "--status", "statuses", type=options.names, default=",".join(RAN_TO_THE_END), show_default=True
)
@options.where_option
@options.plot_options("histograms of the errors")
@_shared_options
def jobs(
    files: Sequence[Path],
    split: str,
    model: str,
    statuses: Sequence[str],
    where: Sequence[tuple[str, str]],
    plot: Path | None,
    width_inches: float | None,
    seed: int,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Predict energy, runtime and power from what is known before a job runs."""
    if output and model in STUDY_MODELS:
        raise InputError("the study's models are for comparison; only the default one can be saved")
    picture = options.claim_plot(plot, force, [*files, *filter(None, [output])])
    claimed = options.claim(output, force, files) if output else None
    selection = training_jobs(files, statuses, where)
    is_test = held_out(selection.jobs, split, seed)
    for text in selection.notes:
        printing.note(text)
    evaluations = {
        name: {target: evaluate(name, target, selection.jobs, is_test, seed) for target in TARGETS}
        for name in (_MODELS if model == "all" else [model])
    }
    kept = claimed.keep(JobPredictor.fit(selection).save) if claimed else Kept(None)
    scores = {
        name: {
            target: scores_of(each, target, selection.energy_is_estimate)
            for target, each in by_target.items()
        }
        for name, by_target in evaluations.items()
    }
    if as_json:
        printing.print_json(scores.get(model, scores))
    else:
        counts = f"trained on {(~is_test).sum():,} jobs, tested on {is_test.sum():,}"
        print(f"Jobs of {selection.origin.describe()}")
        print(f"Split by {split}: {counts}")
        _print_job_errors(scores)
    kept.require_in_place()
    if picture:
        from solvemeter.analysis.report.export import save_figure
        from solvemeter.analysis.report.model_figures import error_histograms

        save_figure(
            error_histograms(evaluations, selection.energy_is_estimate), picture, width_inches
        )


def _print_job_errors(scores: Mapping[str, Mapping[str, Row]]) -> None:
    lines = []
    for name, by_target in scores.items():
        for target, row in by_target.items():
            unit = f"{row['unit']}, estimate" if row["of_estimates"] else row["unit"]
            figures = (row.get(key) for key in ("rmse", "mae", "mape", "coverage", "depth"))
            lines.append([name, f"{target} ({unit})", *figures])
    headings = ["Model", "Target", "RMSE", "MAE", "MAPE %", "In the 90% interval, %", "Depth"]
    printing.print_table(headings, lines, text_columns=2)


@command.command()
@click.option(
    "--test", "tests", type=options.PATH, multiple=True, help="Never trained on. Repeatable."
)
@click.option(
    "--model",
    "kind",
    type=options.choice(*KINDS),
    default="default",
    help="The default is a CPI stack, with trees where they help.",
)
@options.plot_options("predictions, errors and stacks of held-out bursts")
@_shared_options
def ipc(
    files: Sequence[Path],
    tests: Sequence[Path],
    kind: str,
    plot: Path | None,
    width_inches: float | None,
    seed: int,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Predict a burst's IPC. FILES are runs, imported traces and tables, or campaigns' folders."""
    inputs = [*files, *tests, *run_files([*files, *tests])]
    picture = options.claim_plot(plot, force, [*inputs, *filter(None, [output])])
    claimed = options.claim(output, force, inputs) if output else None
    if both := set(map(Path.resolve, run_files(tests))) & set(map(Path.resolve, run_files(files))):
        raise InputError(f"{both.pop()} is a test file, so it must not be trained on")
    notes: list[str] = []
    bursts = training_bursts(files, notes)
    trial = evaluation.Trial(bursts, choose_features(bursts, notes), kind, seed)
    test_bursts = training_bursts(tests, notes, _MOST_TEST_BURSTS) if tests else None
    for each in (bursts,) if test_bursts is None else (bursts, test_bursts):
        for (trace,), own in each.group_by("trace", maintain_order=True):
            if lacking := describe_lacking(own, trial.features):
                notes.append(f"{trace}: {lacking}, and are left out")
    for text in dict.fromkeys(notes):
        printing.note(text)
    model = trial.train()
    if test_bursts is not None and (mismatch := describe_other_cpu(model, test_bursts)):
        printing.note(f"the test files show how the model fares on another CPU: {mismatch}")
    rows, hardest, predicted = trial.evaluate(model, test_bursts)
    kept = claimed.keep(model.save) if claimed else Kept(None)
    if as_json:
        printing.print_json(rows)
    else:
        _print_ipc_errors(rows)
        _print_ipc_model(model)
    kept.require_in_place()
    if picture:
        from solvemeter.analysis.report.export import save_figure
        from solvemeter.analysis.report.model_figures import overview_figure

        title = f"Predictions of bursts that were not trained on: {hardest}"
        save_figure(overview_figure(predicted, title), picture, width_inches)


def _print_ipc_errors(rows: Sequence[Row]) -> None:
    print("Errors of IPC weighted by time, in per cent. The last three columns are the default's:")
    print(
        "its error per burst, that of the total useful time, and the time inside its 90% interval"
    )
    lines = []
    for labels, group in groupby(rows, itemgetter("evaluation", "case", "bursts")):
        *_, default = models = list(group)
        figures = (default[key] for key in ("per_burst", "total_time", "coverage"))
        lines.append([*labels, *(row["time_weighted"] for row in models), *figures])
    names = (row["model"] for row in models)
    headings = ["Evaluation", "Case", "Bursts", *names, "Per burst", "Total time", "Inside"]
    printing.print_table(headings, lines, text_columns=2)


def _describe_form(model: IpcModel, calibration: Calibration) -> str:
    if model.fit.stack is None or calibration.plain_share == 1:
        return "trees alone"
    form = "the stack"
    if calibration.tree_share and model.fit.trees is not None:
        form += f" with {calibration.tree_share:.0%} of the trees' correction"
    return f"the mean of trees alone and {form}" if calibration.plain_share else form


def _print_ipc_model(model: IpcModel) -> None:
    uses = {"A trained application": model.known, "Any other": model.unseen}
    lines = [[use, _describe_form(model, each), each.factor] for use, each in uses.items()]
    printing.print_section(["Model for", "Form", "Interval, × and ÷"], lines, "", False)
    if model.fit.stack:
        printing.print_section(["Term", "Cycles, fitted"], model.fit.stack.costs.items(), "", False)
