import click

from solvemeter.harness.nodes.limits import restore_abandoned


@click.command("restore")
def command() -> None:
    """Undo the CPU frequency and power cap that a killed job left on this node."""
    restore_abandoned()
