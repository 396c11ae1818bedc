"""`solvemeter predict ipc`: applying a saved model of the IPC of bursts."""

from pathlib import Path

import click

from solvemeter.analysis.formats.paraver.labels import companion_file
from solvemeter.analysis.models.ipc.evaluation import errors_percent
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.models.ipc.prediction import output_files, predict_file
from solvemeter.analysis.models.origin import describe_machine
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.options import stand_in_option
from solvemeter.benchmarks.cli.printing import note, number
from solvemeter.harness.storage.output import require_not_input


@click.command("ipc")
@click.argument("model", type=options.PATH)
@click.argument("trace", type=options.PATH)
@options.output_option(
    "The file to write. A .prv name gets a copy of the trace with the predictions as events, and "
    "its .pcf and .row files. A .csv name gets a row for each burst.",
    required=True,
)
@options.application_option
@stand_in_option
@options.plot_options("the predictions, their errors and the bursts' CPI stacks")
@options.force_option
@options.json_option
def command(
    model: Path,
    trace: Path,
    output: Path,
    application: str | None,
    stand_in: str | None,
    plot: Path | None,
    width_inches: float | None,
    force: bool,
    as_json: bool,
) -> None:
    """Predict the instructions per cycle (IPC) and duration of each burst, with 90% intervals.

    MODEL is a file that `solvemeter train ipc` saved. TRACE is a Paraver trace, a run, or an
    imported table of counters. Bursts that lack one of the model's counters are refused and
    counted.
    """

    labels = (companion_file(trace, suffix) for suffix in (".pcf", ".row")) if trace.name else ()
    inputs, outputs = [model, trace, *filter(Path.exists, labels)], output_files(output)
    for path in outputs:
        require_not_input(path, inputs)
    plot_output = options.reserve_plot(plot, force, [*inputs, *outputs])
    predictor = IpcModel.load(model)
    bursts, refused, written, notes = predict_file(
        predictor, trace, output, force, application, stand_in
    )
    for text in notes:
        note(text)
    if plot_output:
        from solvemeter.analysis.report.export import save_figure
        from solvemeter.analysis.report.model_figures import overview_figure

        save_figure(
            overview_figure(bursts, f"{trace.name}, predicted by {model.name}"),
            plot_output,
            width_inches,
        )
    marks = bursts["outside_range"]
    result = errors_percent(bursts) | {"bursts": len(bursts), "refused_bursts": refused}
    result |= {"outside_bursts": marks.sum() if marks.count() else None, "output": str(written)}
    result |= {"trained_on": {"machine": predictor.cpu}}
    if as_json:
        printing.print_json(result)
        return
    errors = (number(result[key], "%") for key in ("per_burst", "time_weighted", "total_time"))
    facts = {
        "Trained on": describe_machine(predictor.cpu),
        "Bursts": f"{len(bursts):,} predicted, {refused:,} refused",
        "Error": "{} per burst, {} weighted by time, {} of total useful time".format(*errors),
        "Intervals": f"contain the measured IPC for {number(result['coverage'], '%')} of the time",
        "File": str(written),
    }
    if result["coverage"] is None:
        del facts["Intervals"]
    printing.print_facts(facts.items())
