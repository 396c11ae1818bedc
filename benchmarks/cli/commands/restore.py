"""`solvemeter restore`: undoing the power limits that a killed job left on a node."""

import click

from solvemeter.harness.launch.signals import catching_signals
from solvemeter.harness.nodes.limits import restore_abandoned

# The job that has just been killed may still hold the node's lock for a moment.
_PATIENCE_SECONDS = 1


@click.command("restore")
def command() -> None:
    """Undo the CPU frequency and power cap that a killed job of yours left on this node.

    This is needed only if a job that had --cpu-frequency or --power-cap was killed together with
    the process that guards its limits. It suits a scheduler's task epilogue.
    """
    with catching_signals():
        if failed := restore_abandoned(_PATIENCE_SECONDS):
            raise OSError(f"cannot restore {', '.join(failed)}; the old values stay on record")
