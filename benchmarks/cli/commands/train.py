"""`solvemeter train`: the commands that train and evaluate a model of jobs or of bursts."""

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
from solvemeter.analysis.models.jobs.targets import choose_target, with_target
from solvemeter.analysis.models.jobs.training import training_jobs
from solvemeter.analysis.models.threads import one_native_thread
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.planner import default_grid
from solvemeter.errors import InputError
from solvemeter.harness.storage.output import SavedResult

_MAX_TEST_BURSTS = 10**6
_MODELS = ("default", *STUDY_MODELS)
_shared_options = options.stacked(
    click.argument("files", type=options.PATH, nargs=-1, required=True),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**32 - 1),
        default=0,
        show_default=True,
        metavar="SEED",
        help="The seed for random choices in training and testing, such as which data is held out.",
    ),
    options.output_option(
        "Save the model in this JSON file, after fitting it again with no data held out. By "
        "default the model is only evaluated."
    ),
    options.force_option,
    options.json_option,
)


@click.group("train")
def command() -> None:
    """Train and evaluate a model of job costs, or of the IPC of bursts.

    Each subcommand prints the model's errors on data that was held out from training. With -o, it
    also saves a model for `solvemeter predict`, which is trained with nothing held out.
    """
    click.get_current_context().with_resource(one_native_thread())


@command.command(short_help="Train a model of the energy, runtime and power of jobs.")
@click.option(
    "--split",
    type=options.choice(*SPLITS),
    default="config",
    show_default=True,
    help="Which jobs are held out for testing. config holds out 30% of the configurations. random "
    "holds out 30% of the jobs, which separates repetitions and so flatters the model. size and "
    "ranks hold out the largest size or rank count. beyond trains on the lower half of the sizes "
    "and rank counts, and tests on the rest.",
)
@click.option(
    "--model",
    type=options.choice(*_MODELS, "all"),
    default="default",
    help="The model to evaluate. The default is a cost formula that boosted trees correct. tree, "
    "forest and boosting are the models of the C6EnPLS study, which are for comparison and cannot "
    "be saved. all evaluates every model.",
)
@click.option(
    "--status",
    "statuses",
    type=options.name_list,
    default=",".join(RAN_TO_THE_END),
    show_default=True,
    metavar="STATUS,...",
    help="Learn costs only from the jobs with these statuses.",
)
@click.option(
    "--target",
    "columns",
    multiple=True,
    metavar="COLUMN",
    help="Also predict this numeric column of the job table, such as mean_cpu_celsius. Repeat the "
    "option for several. By default only energy, runtime, mean power and peak power are predicted.",
)
@options.where_option
@options.plot_options("histograms of the errors")
@_shared_options
def jobs(
    files: Sequence[Path],
    split: str,
    model: str,
    statuses: Sequence[str],
    columns: Sequence[str],
    where: Sequence[tuple[str, str]],
    plot: Path | None,
    width_inches: float | None,
    seed: int,
    output: Path | None,
    force: bool,
    as_json: bool,
) -> None:
    """Train a model that predicts a job's energy, runtime and power from its settings.

    FILES are datasets or runs, with at least six jobs in all. The errors on the held-out jobs are
    printed as root mean square (RMSE), mean absolute (MAE) and mean absolute percentage (MAPE),
    followed by the importance of each setting for those jobs.
    """
    if output and model in STUDY_MODELS:
        raise InputError("the study's models are for comparison; only the default one can be saved")
    plot_output = options.reserve_plot(plot, force, [*files, *filter(None, [output])])
    reserved = options.reserve_output(output, force, files) if output else None
    selection = training_jobs(files, statuses, where, default_grid)
    further = {text: choose_target(text, selection.jobs) for text in columns}
    is_test = held_out(selection.jobs, split, seed)
    # A further target gets a split of its own, since only a few of the jobs may have it.
    tests = dict.fromkeys(TARGETS, (selection.jobs, is_test))
    for target in (name for name in further.values() if name not in TARGETS):
        known = with_target(selection.jobs, target)[0]
        tests[target] = known, held_out(known, split, seed)
        if len(known) < len(selection.jobs):
            tested = f"and {tests[target][1].sum():,} of those test it"
            selection.notes.append(f"only {len(known):,} of the jobs have {target}, {tested}")
    for text in selection.notes:
        printing.note(text)
    evaluations = {
        name: {target: evaluate(name, target, *test, seed) for target, test in tests.items()}
        for name in (_MODELS if model == "all" else [model])
    }
    kept = SavedResult(None)
    if reserved:
        kept = reserved.save(JobPredictor.fit(selection, list(further.values())).save)
    keys = {name: name for name in TARGETS} | further
    scores = {
        name: {
            key: scores_of(by_target[target], target, selection.energy_is_estimate)
            for key, target in keys.items()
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
        _print_importance(next(iter(scores.values())))
    kept.require_in_place()
    if plot_output:
        from solvemeter.analysis.report.export import save_figure
        from solvemeter.analysis.report.model_figures import error_histograms

        save_figure(
            error_histograms(evaluations, selection.energy_is_estimate), plot_output, width_inches
        )


def _print_job_errors(scores: Mapping[str, Mapping[str, Row]]) -> None:
    """Print the test errors of job models, with a row for each model and predicted quantity.

    `scores` is keyed by the model's name, and then by the quantity.
    """
    columns = {"rmse": "RMSE", "mae": "MAE", "mape": "MAPE %", "coverage": "In the 90% interval, %"}
    if any(name in STUDY_MODELS for name in scores):
        columns["depth"] = "Tree depth"
    lines = []
    for name, by_target in scores.items():
        for target, row in by_target.items():
            unit = ", ".join(filter(None, [row["unit"], "estimate" * row["of_estimates"]]))
            lines.append([name, f"{target} ({unit})" if unit else target, *map(row.get, columns)])
    headings = ["Model", "Target", *columns.values()]
    printing.print_table(headings, lines, text_columns=2)


def _print_importance(scores: Mapping[str, Row]) -> None:
    """Print each setting's share of a model's accuracy, with a column for each target."""
    shares = {target: row["importance"] for target, row in scores.items() if row["importance"]}
    names = dict.fromkeys(name for own in shares.values() for name in own)
    if lines := [
        [name, *(printing.percent(own.get(name)) for own in shares.values())] for name in names
    ]:
        footnote = "A share is how much the held-out error grows if the setting is shuffled."
        printing.print_section(["Importance", *shares], lines, footnote, False)


@command.command(short_help="Train a model of the IPC of bursts.")
@click.option(
    "--test",
    "tests",
    type=options.PATH,
    multiple=True,
    help="Also evaluate the model on this file, which is never trained on. Repeat the option for "
    "several. By default, only held-out parts of FILES are tested.",
)
@click.option(
    "--model",
    "kind",
    type=options.choice(*KINDS),
    default="default",
    help="The kind of model. stack gives each counter event a cost in cycles (a CPI stack), and "
    "xgboost uses boosted trees alone. The default combines the two, using the trees where they "
    "help.",
)
@options.plot_options("the predictions, errors and CPI stacks of held-out bursts")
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
    """Train a model that predicts a burst's instructions per cycle (IPC) from its counters.

    FILES are runs, imported traces, imported tables of counters, or campaigns' directories. They
    must come from one kind of CPU, and have at least 20 bursts with hardware counters.
    """
    inputs = [*files, *tests, *run_files([*files, *tests])]
    plot_output = options.reserve_plot(plot, force, [*inputs, *filter(None, [output])])
    reserved = options.reserve_output(output, force, inputs) if output else None
    if both := set(map(Path.resolve, run_files(tests))) & set(map(Path.resolve, run_files(files))):
        raise InputError(f"{both.pop()} is a test file, so it must not be trained on")
    notes: list[str] = []
    bursts = training_bursts(files, notes)
    trial = evaluation.Trial(bursts, choose_features(bursts, notes), kind, seed)
    test_bursts = training_bursts(tests, notes, _MAX_TEST_BURSTS) if tests else None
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
    kept = reserved.save(model.save) if reserved else SavedResult(None)
    if as_json:
        printing.print_json(rows)
    else:
        _print_ipc_errors(rows)
        _print_ipc_model(model)
    kept.require_in_place()
    if plot_output:
        from solvemeter.analysis.report.export import save_figure
        from solvemeter.analysis.report.model_figures import overview_figure

        title = f"Predictions of bursts that were not trained on: {hardest}"
        save_figure(overview_figure(predicted, title), plot_output, width_inches)


def _print_ipc_errors(rows: Sequence[Row]) -> None:
    """Print a table of the IPC models' test errors, with a row for each case of each evaluation.

    An evaluation is a kind of test, such as holding out an application, and a case is one instance
    of it. Each model has a column for its time-weighted error, and the trained model has three
    more. `rows` has an entry for each case and model, as `Trial.evaluate` returns them.
    """
    print("Each model's error in IPC is weighted by time, and given in per cent.")
    print("The column default is the model that you trained. After it come that model's error per")
    print("burst, its error in the total useful time, and the time inside its 90% interval.")
    lines = []
    for labels, group in groupby(rows, itemgetter("evaluation", "case", "bursts")):
        *_, default = models = list(group)
        errors = (default[key] for key in ("per_burst", "total_time", "coverage"))
        lines.append([*labels, *(row["time_weighted"] for row in models), *errors])
    names = (row["model"] for row in models)
    headings = ["Evaluation", "Case", "Bursts", *names, "Per burst", "Total time", "Inside"]
    printing.print_table(headings, lines, text_columns=2)


def _describe_form(model: IpcModel, calibration: Calibration) -> str:
    """Describe how an IPC model combines its CPI stack and its trees under one calibration."""
    if model.fit.stack is None or calibration.plain_share == 1:
        return "trees alone"
    form = "the stack"
    if calibration.tree_share and model.fit.trees is not None:
        form += f" with {calibration.tree_share:.0%} of the trees' correction"
    return f"the mean of trees alone and {form}" if calibration.plain_share else form


def _print_ipc_model(model: IpcModel) -> None:
    """Print how an IPC model combines its CPI stack and trees, and the width of its intervals.

    Both are given for applications that it was trained on, and for others. If it has a stack, the
    fitted cycles of each term follow.
    """
    uses = {"A trained application": model.known, "Any other": model.unseen}
    lines = [[use, _describe_form(model, each), each.factor] for use, each in uses.items()]
    printing.print_section(["Model for", "Form", "Interval, × and ÷"], lines, "", False)
    if model.fit.stack:
        printing.print_section(["Term", "Cycles, fitted"], model.fit.stack.costs.items(), "", False)
