from collections.abc import Sequence
from pathlib import Path

import click

from solvemeter.analysis.jobs.selection import RAN_TO_THE_END, TARGETS
from solvemeter.analysis.models import ipc_evaluation, job_evaluation
from solvemeter.analysis.models.ipc import IpcModel, training_bursts
from solvemeter.analysis.models.job_evaluation import STUDY_MODELS, evaluate, scores_of
from solvemeter.analysis.models.job_features import SPLITS, held_out
from solvemeter.analysis.models.job_predictor import JobPredictor
from solvemeter.benchmarks.cli import options, printing
from solvemeter.errors import InputError
from solvemeter.harness.storage.atomic import require_output

_MODELS = ("default", *STUDY_MODELS)
_shared_options = options.stacked(
    click.argument("files", type=options.PATH, nargs=-1, required=True),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Of the splits."),
    options.output_option("Save the model, fitted on all of the data, as JSON."),
    options.force_option,
    options.json_option,
)


@click.group("train")
def command() -> None:
    """Fit and evaluate a model of jobs, or of bursts."""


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
@options.plot_option("Histograms of the errors")
@_shared_options
def jobs(
    files: Sequence[Path],
    split: str,
    model: str,
    statuses: Sequence[str],
    where: Sequence[tuple[str, str]],
    plot: Path | None,
    seed: int,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Predict energy, runtime and power from what is known before a job runs."""
    if output and model in STUDY_MODELS:
        raise InputError("the study's models are for comparison; only the default one can be saved")
    options.require_plot(plot, force, files)
    if output:
        require_output(output, force, files)
    selection = job_evaluation.training_jobs(files, statuses, where)
    is_test = held_out(selection.jobs, split, seed)
    for text in selection.notes:
        printing.note(text)
    evaluations = {
        name: {target: evaluate(name, target, selection.jobs, is_test, seed) for target in TARGETS}
        for name in (_MODELS if model == "all" else [model])
    }
    if output:
        JobPredictor.fit(selection).save(output)
    if plot:
        from solvemeter.analysis.report.drawing import save_figure
        from solvemeter.analysis.report.error_figure import error_histograms

        save_figure(error_histograms(evaluations, selection.energy_is_estimate), plot)

    scores = {
        name: {target: scores_of(each, target, selection) for target, each in by_target.items()}
        for name, by_target in evaluations.items()
    }
    if as_json:
        printing.print_json(scores.get(model, scores))
        return
    print(f"Split by {split}: trained on {(~is_test).sum():,} jobs, tested on {is_test.sum():,}")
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
@_shared_options
def ipc(
    files: Sequence[Path],
    tests: Sequence[Path],
    seed: int,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Predict a burst's IPC. FILES are runs, imported traces, or campaigns' folders."""
    if output:
        require_output(output, force, [*files, *tests])
    if both := set(map(Path.resolve, tests)) & set(map(Path.resolve, files)):
        raise InputError(f"{both.pop()} is a test file, so it must not be trained on")
    notes: list[str] = []
    bursts = training_bursts(files, notes)
    test_bursts = training_bursts(tests, notes) if tests else None
    for text in notes:
        printing.note(text)
    rows = list(ipc_evaluation.evaluate(bursts, test_bursts, seed))
    if output:
        IpcModel.fit(bursts).save(output)
    if as_json:
        printing.print_json(rows)
        return
    print("Errors in per cent: of IPC per burst, of IPC weighted by time, and of total useful time")
    headings = ["Evaluation", "Case", "Model", "Bursts", "Per burst", "By time", "Total time"]
    printing.print_table(headings, (row.values() for row in rows), text_columns=3)
