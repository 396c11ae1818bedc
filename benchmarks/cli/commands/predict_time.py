"""`solvemeter predict time`: replaying a run on another network, other cores or another CPU."""

import math
from pathlib import Path

import click
from msgspec.structs import replace

from solvemeter.analysis.traces.replay import EAGER_BYTES, Network
from solvemeter.analysis.traces.span import Selection
from solvemeter.analysis.traces.what_if import TimePrediction, predict_time, require_replayable
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import describe_network, number
from solvemeter.errors import InputError


@click.command("time")
@click.argument("file", type=options.PATH)
@click.option(
    "--latency",
    type=options.number_between(0, 1000, "seconds"),
    metavar="SECONDS",
    help="The one-way time of a small message. By default, that of the recorded run is used.",
)
@click.option(
    "--bandwidth",
    type=options.number_between(1, math.inf, "bytes per second"),
    metavar="BYTES_PER_SECOND",
    help="The bandwidth of each rank's link, or inf. By default, that of the recorded run is used.",
)
@click.option(
    "--eager-limit",
    type=options.number_between(0, math.inf, "bytes"),
    default=EAGER_BYTES,
    show_default=True,
    metavar="BYTES",
    help="A larger message starts with a handshake, which takes two more latencies. Give inf for a "
    "network that needs none.",
)
@click.option(
    "--own-cores",
    is_flag=True,
    help="Give each rank a core, for a run whose ranks shared cores. Each burst then lasts its "
    "CPU time.",
)
@click.option(
    "--model",
    type=options.PATH,
    metavar="FILE",
    help="Take the bursts' lengths from this model of `solvemeter train ipc`. By default, they "
    "keep their recorded lengths.",
)
@options.application_option
@options.stand_in_option
@options.selection_options
@options.json_option
def command(
    file: Path,
    latency: float | None,
    bandwidth: float | None,
    eager_limit: float,
    own_cores: bool,
    model: Path | None,
    application: str | None,
    stand_in: str | None,
    selection: Selection,
    as_json: bool,
) -> None:
    """Replay a run's MPI calls on another machine, and predict its time.

    FILE is a run with bursts, such as one of `solvemeter trace`. The time is that of the span which
    the run's efficiencies cover. If the run had several nodes, --latency and --bandwidth apply
    between them, and otherwise between all ranks.

    \b
    solvemeter predict time app.h5 --latency 20e-6 --bandwidth 1.25e9
    """
    lengths, notes = None, list[str]()
    if model:
        from solvemeter.analysis.models.ipc.model import IpcModel
        from solvemeter.analysis.models.ipc.prediction import predict_lengths

        require_replayable(file, own_cores)
        fitted = IpcModel.load(model)
        lengths = predict_lengths(fitted, file, own_cores, application, stand_in, notes)
    elif application or stand_in:
        raise InputError("--application and --stand-in apply to a model, so they need --model")
    network = Network(latency, bandwidth, eager_limit)
    prediction = predict_time(file, network, selection, own_cores, lengths)
    prediction = replace(prediction, notes=notes + prediction.notes)
    for text in prediction.notes:
        printing.note(text)
    if as_json:
        printing.print_json(prediction)
    else:
        _print_prediction(prediction, model, selection)


def _print_prediction(prediction: TimePrediction, model: Path | None, selection: Selection) -> None:
    new = describe_network(prediction.latency_seconds, prediction.bandwidth_bytes_per_second)
    old = describe_network(
        prediction.recorded_latency_seconds, prediction.recorded_bandwidth_bytes_per_second
    )
    ratio = number(prediction.seconds / prediction.recorded_seconds)
    bursts = "their CPU time" if prediction.own_cores else "as recorded"
    span = selection or "the span that the efficiencies cover"
    printing.print_facts(
        [
            ("Predicted", f"{number(prediction.seconds, 's')} by a replay, {ratio} times as long"),
            ("Recorded", f"{number(prediction.recorded_seconds, 's')} for {span}"),
            ("Network", f"{new}, between {prediction.network}"),
            ("Run's network", f"{old}, estimated from its messages"),
            ("Bursts", f"predicted by {model}" if model else bursts),
        ]
    )
