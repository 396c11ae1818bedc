"""`solvemeter advise`: which protection is cheapest at a given rate of failures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.models.advice.crossings import map_crossings
from solvemeter.analysis.models.advice.evidence import read_evidence
from solvemeter.analysis.models.advice.question import MAX_SIZE, Question
from solvemeter.analysis.models.advice.recommendation import advise
from solvemeter.benchmarks.cli import advice_text, options, printing
from solvemeter.benchmarks.planner import SolverPlanner

_MAX_SECONDS = 1e12
_RANK_COUNTS = click.IntRange(1, 10**7)


@click.command("advise")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option(
    "--size",
    type=click.IntRange(1, MAX_SIZE),
    metavar="N",
    help="The number of equations of the solve that you plan. It is required, unless you give "
    "--poisson.",
)
@click.option(
    "--poisson",
    type=click.IntRange(1, 10_000),
    metavar="SIDE",
    help="The side of the Poisson problem that you plan, in place of --size.",
)
@click.option(
    "--ranks",
    type=_RANK_COUNTS,
    required=True,
    metavar="P",
    help="The number of compute ranks. Spare ranks are additional, and count in the energy.",
)
@click.option(
    "--ranks-per-node",
    type=_RANK_COUNTS,
    metavar="COUNT",
    help="The largest number of ranks on one node, spares included. By default it is taken from "
    "the measured jobs.",
)
@click.option(
    "--mtbf",
    "mtbf_seconds",
    type=options.number_between(1e-6, _MAX_SECONDS),
    required=True,
    metavar="SECONDS",
    help="The mean time between failures (MTBF) of the whole job, which is a node's MTBF divided "
    "by the number of nodes.",
)
@click.option(
    "--failure",
    type=click.Choice(["node", "process"]),
    default="node",
    show_default=True,
    help="What one failure destroys: all ranks of one node, or one process.",
)
@click.option(
    "--restart-seconds",
    type=options.number_between(0, _MAX_SECONDS),
    metavar="SECONDS",
    help="The time to start the job again and load its matrix, with any wait in the queue. "
    "By default it is estimated from the measured jobs, and includes no wait.",
)
@click.option(
    "--tolerance",
    type=click.IntRange(1),
    metavar="COUNT",
    help="The tolerance to evaluate, which must be among those measured. The default is the "
    "smallest one that survives a failure.",
)
@options.where_option
@options.plot_options("the expected times, and a map of the quickest protection by MTBF and size,")
@options.force_option
@options.json_option
def command(
    files: Sequence[Path],
    size: int | None,
    poisson: int | None,
    where: Where,
    plot: Path | None,
    width_inches: float | None,
    force: bool,
    as_json: bool,
    **asked: Any,
) -> None:
    """Find the cheapest protection for a solve whose nodes may fail.

    From measured solves, this estimates the expected time and energy of four choices: no
    protection, LU's checkpoints in memory, IMe's checksums, and checkpoints on disk. For CG, the
    two choices in memory are checkpoints and exact state reconstruction.

    FILES are datasets or runs that measured those choices. For a protection with a tolerance, they
    must include jobs that recovered from a fault.
    """
    plot_output = options.reserve_plot(plot, force, files)
    if (size is None) == (poisson is None):
        raise click.UsageError("give either --size or --poisson")
    evidence = read_evidence(files, where, SolverPlanner(), is_poisson=poisson is not None)
    advice = advise(evidence, Question(size or (poisson or 0) ** 3, **asked))
    chart = map_crossings(advice)
    for text in advice.notes:
        printing.note(text)
    if plot_output:
        from solvemeter.analysis.report.advice_figure import draw_advice
        from solvemeter.analysis.report.export import save_figure

        save_figure(draw_advice(advice, chart), plot_output, width_inches)
    if as_json:
        printing.print_json(advice_text.as_document(advice, chart))
    else:
        advice_text.print_advice(advice, chart)
