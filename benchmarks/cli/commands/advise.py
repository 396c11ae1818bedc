from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.jobs.columns import Where
from solvemeter.analysis.uncertainty import Estimate, as_columns, digits
from solvemeter.benchmarks.advice.advice import MOST_SIZE, Advice, Map, Option, Question, advise
from solvemeter.benchmarks.advice.evidence import SOLVERS
from solvemeter.benchmarks.cli import options, printing

_MOST_SECONDS = 1e12
_PRINTED_SIZES = 6


@click.command("advise")
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option("--size", type=click.IntRange(1, MOST_SIZE), required=True, metavar="N")
@click.option(
    "--ranks",
    type=click.IntRange(1, 10**7),
    required=True,
    metavar="P",
    help="Compute ranks. Spares come on top.",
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
    "--restart-seconds",
    type=options.number_between(0, _MOST_SECONDS),
    default=0,
    metavar="SECONDS",
    help="What starting an unprotected solve again costs, queue included.  [default: 0]",
)
@click.option("--tolerance", type=click.IntRange(1), help="[default: the least that was measured]")
@options.where_option
@options.plot_option("The expected times, and the map of where they cross")
@options.force_option
@options.json_option
def command(
    files: Sequence[Path], where: Where, plot: Path | None, force: bool, as_json: bool, **asked: Any
) -> None:
    """Say which protection is cheapest for one solve: none, LU's checkpoints or IMe's checksums.

    FILES are datasets or runs, with both solvers, with and without a tolerance, and some faults.
    """
    picture = options.claim_plot(plot, force, files)
    advice = advise(files, where, Question(**asked))
    chart = advice.map()
    for text in advice.notes:
        printing.note(text)
    if picture:
        from solvemeter.analysis.report.drawing import save_figure
        from solvemeter.benchmarks.advice.picture import draw_advice

        save_figure(draw_advice(advice, chart), picture)
    if as_json:
        printing.print_json(_document(advice, chart))
    else:
        _print_options(advice)
        _print_map(advice, chart)


def _document(advice: Advice, chart: Map) -> dict[str, Any]:
    def record(name: str, option: Option | None) -> dict[str, Any]:
        figures: dict[str, Any] = {"protection": name}
        for unit in ("seconds", "joules"):
            figures |= as_columns(f"expected_{unit}", getattr(option, unit, None))
        others = {key: getattr(option, key, None) for key in ("spare_ranks", "chance_of_loss")}
        return figures | others | {"is_measured": option is not None}

    return {
        **{"best": advice.best, "rivals": advice.rivals, "best_for_energy": advice.best_for_energy},
        "options": [record(name, advice.options.get(name)) for name in SOLVERS],
        "energy_is_estimate": advice.energy_is_estimate,
        "map": [
            {"size": size, "from_mtbf_seconds": least, "best": name}
            for size in chart.sizes
            for least, name in chart.ranges(size)
        ],
        "notes": advice.notes,
    }


def _print_options(advice: Advice) -> None:
    asked, best = advice.question, advice.options.get(advice.best or "")
    solve = f"n = {asked.size:,} on {printing.counted(asked.ranks, 'rank')}"
    print(f"Estimates for {solve}, with a failure every {digits(asked.mtbf_seconds)} s on average")
    time = _metric("seconds", best.seconds if best else None)
    energy = _metric("joules", best.joules if best else None)
    rows = []
    for name, option in advice.options.items():
        seconds = str(time.scaled(option.seconds)) if option.seconds else "never ends"
        joules = option.joules and str(energy.scaled(option.joules))
        chance = None if option.chance_of_loss is None else f"{100 * option.chance_of_loss:.2g}%"
        rows.append([name, option.measured.solver, option.spare_ranks, seconds, joules, chance])
    source = ", from CPU time" * advice.energy_is_estimate
    headings = ["Protection", "Solver", "Spares", f"Expected time ({time.unit})"]
    headings += [f"Expected energy ({energy.unit}{source})", "Chance of losing all"]
    printing.print_table(headings, rows, text_columns=2)
    rivals = " or ".join(map(_words, advice.rivals))
    doubt = f", though the noise does not rule out {rivals}" if rivals else ""
    among = " of those measured" * (len(advice.options) < len(SOLVERS))
    print(f"\nQuickest{among}: {_words(advice.best)}{doubt}.", end="")
    print(f" Least energy: {_words(advice.best_for_energy)}." if advice.best_for_energy else "")


def _words(protection: str | None) -> str:
    return "no protection" if protection == "none" else protection or "no solve ends"


def _metric(unit: str, typical: Estimate | None) -> Metric:
    return Metric.suiting(unit, typical.value if typical else None, False)


def _print_map(advice: Advice, chart: Map) -> None:
    rows, stride = [], max(1, len(chart.sizes) // _PRINTED_SIZES)
    for size in sorted({advice.question.size, *chart.sizes[::stride]}):
        (_, first), *others = chart.ranges(size)
        stretches = [f"from {digits(least)} s {_words(name)}" for least, name in others]
        rows.append([f"{size:,}", "; ".join([_words(first), *stretches])])
    print()
    printing.print_table(["Size", "The quickest, as failures become rarer"], rows, text_columns=2)
