import click

from solvemeter.harness.launch.signals import catching
from solvemeter.harness.nodes.limits import restore_abandoned

# The job that has just been killed may still hold the node for a moment.
_PATIENCE_SECONDS = 1


@click.command("restore")
def command() -> None:
    """Undo the CPU frequency and power cap that a killed job of yours left on this node."""
    with catching():
        if failed := restore_abandoned(_PATIENCE_SECONDS):
            raise OSError(f"cannot restore {', '.join(failed)}; the old values stay on record")
