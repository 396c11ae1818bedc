"""`solvemeter predict`: the group of the commands that make predictions."""

import click

from solvemeter.analysis.models.threads import one_native_thread
from solvemeter.benchmarks.cli.lazy_group import LazyGroup

_COMMANDS = {
    "ipc": "Predict the IPC and duration of each burst of a trace.",
    "jobs": "Predict the energy, runtime and power of jobs.",
    "time": "Predict a traced program's time on another machine.",
}


@click.group("predict", cls=LazyGroup, summaries=_COMMANDS, prefix="predict_")
def command() -> None:
    """Make predictions with a model that `solvemeter train` saved, or by replaying a trace.

    \b
    solvemeter predict jobs model.json --size 30000 --deadline 120
    solvemeter predict ipc ipc.json trace.prv -o predicted.prv
    solvemeter predict time app.h5 --latency 20e-6
    """
    click.get_current_context().with_resource(one_native_thread())
