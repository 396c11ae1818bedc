"""What `advise` prints, as text and as JSON."""

import math
from typing import Any

from solvemeter.analysis.comparison.configurations import describe
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.models.advice.crossings import Map, Stretch
from solvemeter.analysis.models.advice.question import Strategy
from solvemeter.analysis.models.advice.recommendation import Advice, Option
from solvemeter.analysis.uncertainty import Estimate, as_columns, digits
from solvemeter.benchmarks.cli import printing

_PRINTED_SIZES = 6
#: The settings of the measured jobs that `run` takes as flags, whatever system it solves.
_RUN_SETTINGS = ("precision", "threads", "nrhs", "placement")
_WORDS = {
    None: "no solve ends",
    "none": "an unprotected solve",
    "checkpoints": "checkpoints in memory",
    "checksums": "checksums",
    "disk": "checkpoints on disk",
}


def as_document(advice: Advice, chart: Map) -> dict[str, Any]:
    return {
        "best": advice.best,
        "rivals": advice.rivals,
        "best_for_energy": advice.best_for_energy,
        "best_if_job_ends": advice.best_if_job_ends,
        "failure": advice.question.failure,
        "precision": advice.settings.get("precision"),
        "settings": advice.settings,
        "ranks_per_node": advice.layout.ranks_per_node,
        "ranks_per_node_source": advice.layout_source or "given",
        "options": [_record(advice, name, option) for name, option in advice.options.items()],
        "energy_is_estimate": advice.energy_is_estimate,
        "map": [
            {"size": size, **vars(stretch)}
            for size in chart.sizes
            for stretch in chart.stretches(size)
        ],
        "jobs_used": advice.jobs_used,
        "jobs_unused": dict(advice.unused.most_common()),
        "notes": advice.notes,
    }


def _record(advice: Advice, protection: str, option: Option) -> dict[str, Any]:
    strategy, spare_ranks, nodes = option.strategy, None, None
    if strategy and option.survives is not None:
        spare_ranks = advice.layout.spare_ranks(strategy.solver, strategy.tolerance)
        nodes = advice.layout.nodes(strategy.solver, strategy.tolerance)
    return {
        "protection": protection,
        "solver": strategy and strategy.solver,
        "tolerance": strategy and strategy.tolerance,
        "spare_ranks": spare_ranks,
        "nodes": nodes,
        **as_columns("expected_seconds", option.seconds),
        **as_columns("expected_joules", option.joules),
        **as_columns("restart_seconds", option.restart_seconds),
        "chance_of_loss": option.chance_of_loss,
        "is_measured": option.is_measured,
        "survives": option.survives,
        "least_tolerance": option.least_tolerance,
        "not_offered_because": option.reason,
    }


def print_advice(advice: Advice, chart: Map) -> None:
    _print_question(advice)
    _print_options(advice)
    _print_verdict(advice)
    _print_map(advice, chart)


def _print_question(advice: Advice) -> None:
    asked, baseline = advice.question, advice.options["none"]
    solve = f"n = {asked.size:,} on {printing.counted(asked.ranks, 'rank')}"
    failures = f"a {asked.failure} failure every {digits(asked.mtbf_seconds)} s on average"
    if precision := advice.settings.get("precision"):
        solve += f" in {precision} precision"
    print(f"Estimates for {solve}, with {failures}")
    if others := describe(advice.settings, advice.settings.keys() - {"precision"}):
        print(f"They hold for the measured jobs' settings: {others}.")
    source = (
        f" ({advice.layout_source}; --ranks-per-node gives yours)" if advice.layout_source else ""
    )
    print(f"A node holds {printing.counted(advice.layout.ranks_per_node, 'rank')}{source}.")
    if asked.restart_seconds is None and baseline.restart_seconds:
        source = baseline.pricings[0].measured.restart.source
        print(f"A restart takes {digits(baseline.restart_seconds.value)} s ({source}).")
    print()


def _print_options(advice: Advice) -> None:
    best = advice.options.get(advice.best or "", Option())
    time, energy = _metric("seconds", best.seconds), _metric("joules", best.joules)
    rows = []
    for name, option in advice.options.items():
        record = _record(advice, name, option)
        seconds = _spell(time, option.seconds) or "never ends"
        if option.reason:
            is_lost = option.survives is False
            seconds = "does not survive" if is_lost else "not known"
        shape = [record[key] for key in ("solver", "tolerance", "spare_ranks", "nodes")]
        figures = [seconds, _spell(energy, option.joules), _percent(option.chance_of_loss)]
        rows.append([name, *shape, *figures])
    source = ", from CPU time" * advice.energy_is_estimate
    headings = ["Protection", "Solver", "Tolerance", "Spares", "Nodes"]
    headings += [f"Expected time ({time.unit})", f"Expected energy ({energy.unit}{source})"]
    printing.print_table([*headings, "Chance of losing all"], rows, text_columns=2)
    print()
    for name, option in advice.options.items():
        if option.reason:
            print(f"Not offered, {_WORDS[name]}: {option.reason}.")


def _print_verdict(advice: Advice) -> None:
    doubt = f", though {_either(advice.rivals)} may be quicker" if advice.rivals else ""
    is_partial = any(each.reason and each.survives is not False for each in advice.options.values())
    among = " of those measured" if is_partial else ""
    verdict = f"Quickest{among}: {_WORDS[advice.best]}{doubt}."
    if advice.best_for_energy:
        verdict += f" Least energy: {_WORDS[advice.best_for_energy]}."
    print(verdict)

    if strategy := advice.options.get(advice.best or "", Option()).strategy:
        _print_how_to_run(advice, strategy)


def _print_how_to_run(advice: Advice, strategy: Strategy) -> None:
    """Name the flags of `run` that the figures assume."""
    protection, solver, tolerance = strategy
    needs_dealt_ranks = strategy.is_in_memory and advice.layout.node_fails
    settings = {name: advice.settings[name] for name in _RUN_SETTINGS if name in advice.settings}
    if needs_dealt_ranks:
        settings.pop("placement", None)
    if block := advice.options[protection].pricings[0].measured.block:
        settings["block"] = block
    flags = [f"--solver {solver}", *(f"--{name} {value}" for name, value in settings.items())]
    flags += [f"--tolerance {tolerance}"] if tolerance else []
    flags += ["--fault-mode kill"] if strategy.is_in_memory else []
    flags += ["--checkpoint-dir DIR"] if protection == "disk" else []
    if protection in ("checkpoints", "disk"):
        flags.append(f"--mtbf {advice.question.mtbf_seconds:g}")
    if not needs_dealt_ranks:
        print(f"Run it with {' '.join(flags)}.")
        return
    nodes = advice.layout.nodes(solver, tolerance)
    print(f"Run it with {' '.join(flags)}, on {nodes:,} nodes or more and without --placement.")
    print(
        "If a failure also takes the node's MPI daemon, Open MPI ends the job. "
        f"The quickest for that: {_WORDS[advice.best_if_job_ends]}."
    )


def _print_map(advice: Advice, chart: Map) -> None:
    """Print where each protection is clearly the quickest. The ranges between are undecided."""

    def words(stretch: Stretch) -> str:
        least, most = stretch.clear_from_mtbf_seconds, stretch.clear_to_mtbf_seconds
        if least is None or most is None:
            return ""
        end = "" if most == chart.mtbfs_seconds[-1] else f" to {digits(most)} s"
        return f"{_WORDS[stretch.best]} from {digits(least)} s{end}"

    if len(chart.protections) == 1:
        return
    rows, stride = [], max(1, len(chart.sizes) // _PRINTED_SIZES)
    for size in sorted({advice.question.size, *chart.sizes[::stride]}):
        ranges = "; ".join(filter(None, map(words, chart.stretches(size))))
        rows.append([f"{size:,}", ranges or "too close to call"])
    print()
    printing.print_table(["Size", "Clearly the quickest, by MTBF"], rows, text_columns=2)


def _either(protections: list[str]) -> str:
    return " or ".join(_WORDS[name] for name in protections)


def _metric(unit: str, typical: Estimate | None) -> Metric:
    return Metric.suiting(unit, typical.value if typical else None, False)


def _spell(metric: Metric, estimate: Estimate | None) -> str | None:
    if estimate is None:
        return None
    scaled = metric.scaled(estimate)
    if scaled.low is not None and scaled.high == math.inf:
        return f"{digits(scaled.value)} ({digits(scaled.low)} or more)"
    return str(scaled)


def _percent(chance: float | None) -> str | None:
    """Spell a chance with two digits. One that is nearly certain or nearly nil is bounded.

    >>> [_percent(chance) for chance in (0.9999, 0.093, 2e-9, 0)]
    ['>99%', '9.3%', '<0.01%', '0%']
    """
    if chance is None:
        return None
    if chance > 0.99:
        return ">99%"
    return "<0.01%" if 0 < chance < 1e-4 else f"{100 * chance:.2g}%"
