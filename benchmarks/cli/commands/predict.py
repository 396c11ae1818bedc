"""`solvemeter predict`: the group of the commands that make predictions."""

from importlib import import_module

import click

from solvemeter.analysis.models.threads import one_native_thread

_NAMES = ("ipc", "jobs", "time")


class _Subcommands(click.Group):
    """A group that imports only the subcommand in use, since the models are slow to import."""

    def list_commands(self, context: click.Context) -> list[str]:
        return list(_NAMES)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        return import_module(f"{__name__}_{name}").command if name in _NAMES else None


@click.group("predict", cls=_Subcommands)
def command() -> None:
    """Make predictions with a model that `solvemeter train` saved, or by replaying a trace.

    \b
    solvemeter predict jobs model.json --size 30000 --deadline 120
    solvemeter predict ipc ipc.json trace.prv -o predicted.prv
    solvemeter predict time app.h5 --latency 20e-6
    """
    click.get_current_context().with_resource(one_native_thread())
