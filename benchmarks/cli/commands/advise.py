from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.models.advice.crossings import map_crossings
from solvemeter.analysis.models.advice.evidence import read_evidence
from solvemeter.analysis.models.advice.question import MOST_SIZE, Question
from solvemeter.analysis.models.advice.recommendation import advise
from solvemeter.benchmarks.cli import advice_text, options, printing
from solvemeter.benchmarks.planner import SolverPlanner

_MOST_SECONDS = 1e12
_RANK_COUNTS = click.IntRange(1, 10**7)


@click.command("advise")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option("--size", type=click.IntRange(1, MOST_SIZE), required=True, metavar="N")
@click.option(
    "--ranks",
    type=_RANK_COUNTS,
    required=True,
    metavar="P",
    help="Compute ranks. Spares come on top.",
)
@click.option(
    "--ranks-per-node",
    type=_RANK_COUNTS,
    metavar="COUNT",
    help="The most ranks on one node, spares included.  [default: as in the measured jobs]",
)
@click.option(
    "--mtbf",
    "mtbf_seconds",
    type=options.number_between(1e-6, _MOST_SECONDS),
    required=True,
    metavar="SECONDS",
    help="The mean time between failures of the whole job.",
)
@click.option(
    "--failure",
    type=click.Choice(["node", "process"]),
    default="node",
    show_default=True,
    help="What a failure takes: all ranks of one node, or one process.",
)
@click.option(
    "--restart-seconds",
    type=options.number_between(0, _MOST_SECONDS),
    metavar="SECONDS",
    help="The time to start the job again and load its matrix, with any wait in the queue.  "
    "[default: as measured, with no queue]",
)
@click.option(
    "--tolerance",
    type=click.IntRange(1),
    help="Which measured tolerance to judge.  [default: the least that survives a failure]",
)
@options.where_option
@options.plot_options("the expected times, and the map of where they cross")
@options.force_option
@options.json_option
def command(
    files: Sequence[Path],
    where: Where,
    plot: Path | None,
    width_inches: float | None,
    force: bool,
    as_json: bool,
    **asked: Any,
) -> None:
    """Say which protection is cheapest for one solve whose nodes may fail.

    The choices are none, LU's checkpoints in memory, IMe's checksums, and checkpoints on disk.
    FILES are datasets or runs that measured them; those with a tolerance need some faults too.
    """
    picture = options.claim_plot(plot, force, files)
    advice = advise(read_evidence(files, where, SolverPlanner()), Question(**asked))
    chart = map_crossings(advice)
    for text in advice.notes:
        printing.note(text)
    if picture:
        from solvemeter.analysis.report.advice_figure import draw_advice
        from solvemeter.analysis.report.export import save_figure

        save_figure(draw_advice(advice, chart), picture, width_inches)
    if as_json:
        printing.print_json(advice_text.as_document(advice, chart))
    else:
        advice_text.print_advice(advice, chart)
