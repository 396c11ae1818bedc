"""The output of `solvemeter advise`, as text and as JSON."""

import math
from typing import Any

from solvemeter.analysis.comparison.configurations import describe
from solvemeter.analysis.comparison.metrics import Metric
from solvemeter.analysis.models.advice.crossings import MtbfRange, ProtectionMap
from solvemeter.analysis.models.advice.question import Strategy
from solvemeter.analysis.models.advice.recommendation import Advice, Option
from solvemeter.analysis.uncertainty import Estimate, as_columns, digits
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.planner import grid_to_give

_PRINTED_SIZES = 6
#: The measured jobs' settings that are options of `run`, whichever system it solves.
_RUN_SETTINGS = ("precision", "pivoting", "threads", "nrhs", "placement", "rtol")
#: What the output calls each protection. None means that no protection lets the solve finish.
_PROTECTION_NAMES = {
    None: "no solve finishes",
    "none": "an unprotected solve",
    "checkpoints": "checkpoints in memory",
    "checksums": "checksums",
    "reconstruction": "exact state reconstruction",
    "disk": "checkpoints on disk",
}


def as_document(advice: Advice, chart: ProtectionMap) -> dict[str, Any]:
    """Return the JSON document of `advise`: the advice, and the map of quickest protections."""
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
        "options": [_option_row(advice, name, option) for name, option in advice.options.items()],
        "energy_is_estimate": advice.energy_is_estimate,
        "map": [
            {"size": size, **vars(stretch)}
            for size in chart.sizes
            for stretch in chart.mtbf_ranges(size)
        ],
        "jobs_used": advice.jobs_used,
        "jobs_unused": dict(advice.unused.most_common()),
        "notes": advice.notes,
    }


def _option_row(advice: Advice, protection: str, option: Option) -> dict[str, Any]:
    """Return the resources and expected costs of one protection, under their JSON keys."""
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


def print_advice(advice: Advice, chart: ProtectionMap) -> None:
    """Print each protection's expected costs, the recommendation, and the best choice by MTBF."""
    _print_question(advice)
    _print_options(advice)
    _print_recommendation(advice)
    _print_map(advice, chart)


def _print_question(advice: Advice) -> None:
    """Print the solve, the failure rate and the assumptions that the estimates are for."""
    asked, baseline = advice.question, advice.options["none"]
    solve = f"n = {asked.size:,} on {printing.counted(asked.ranks, 'rank')}"
    failures = f"a {asked.failure} failure every {digits(asked.mtbf_seconds)} s on average"
    if precision := advice.settings.get("precision"):
        solve += f" in {precision} precision"
    print(f"Estimates for {solve}, with {failures}")
    if others := describe(advice.settings, advice.settings.keys() - {"precision"}):
        print(f"They hold for the measured jobs' settings: {others}.")
    source = (
        f" ({advice.layout_source}; change it with --ranks-per-node)"
        if advice.layout_source
        else ""
    )
    print(f"A node holds {printing.counted(advice.layout.ranks_per_node, 'rank')}{source}.")
    if asked.restart_seconds is None and baseline.restart_seconds:
        source = baseline.estimators[0].measured.restart.source
        print(f"A restart takes {digits(baseline.restart_seconds.value)} s ({source}).")
    print()


def _print_options(advice: Advice) -> None:
    """Print a table of each protection's expected costs, and the reason for each not offered."""
    best = advice.options.get(advice.best or "", Option())
    time, energy = _metric("seconds", best.seconds), _metric("joules", best.joules)
    rows = []
    for name, option in advice.options.items():
        row = _option_row(advice, name, option)
        seconds = _format_estimate(time, option.seconds) or "never finishes"
        if option.reason:
            is_lost = option.survives is False
            seconds = "does not survive" if is_lost else "not known"
        shape = [row[key] for key in ("solver", "tolerance", "spare_ranks", "nodes")]
        results = [
            seconds,
            _format_estimate(energy, option.joules),
            _percent(option.chance_of_loss),
        ]
        rows.append([name, *shape, *results])
    source = ", from CPU time" * advice.energy_is_estimate
    headings = ["Protection", "Solver", "Tolerance", "Spares", "Nodes"]
    headings += [f"Expected time ({time.unit})", f"Expected energy ({energy.unit}{source})"]
    printing.print_table([*headings, "Chance of losing all"], rows, text_columns=2)
    print()
    for name, option in advice.options.items():
        if option.reason:
            print(f"Not offered, {_PROTECTION_NAMES[name]}: {option.reason}.")


def _print_recommendation(advice: Advice) -> None:
    doubt = f", though {_either(advice.rivals)} may be quicker" if advice.rivals else ""
    is_partial = any(each.reason and each.survives is not False for each in advice.options.values())
    among = " of those measured" if is_partial else ""
    sentence = f"Quickest{among}: {_PROTECTION_NAMES[advice.best]}{doubt}."
    if advice.best_for_energy:
        sentence += f" Least energy: {_PROTECTION_NAMES[advice.best_for_energy]}."
    print(sentence)

    if strategy := advice.options.get(advice.best or "", Option()).strategy:
        _print_how_to_run(advice, strategy)


def _print_how_to_run(advice: Advice, strategy: Strategy) -> None:
    """Print the options of `solvemeter run` that the recommended protection's estimates assume."""
    protection, solver, tolerance = strategy
    needs_spread_ranks = strategy.is_in_memory and advice.layout.node_fails
    settings = {name: advice.settings[name] for name in _RUN_SETTINGS if name in advice.settings}
    if needs_spread_ranks:
        settings.pop("placement", None)
    measured = advice.options[protection].estimators[0].measured
    grid = grid_to_give(advice.question.size, advice.layout.compute_ranks, measured.grids)
    if measured.iterations:
        settings |= {"protection": protection} if strategy.is_in_memory else {}
    elif grid:
        settings["grid"] = grid
    if measured.block:
        settings["block"] = measured.block
    flags = [f"--solver {solver}", *(f"--{name} {value}" for name, value in settings.items())]
    flags += [f"--tolerance {tolerance}"] if tolerance else []
    flags += ["--fault-mode kill"] if strategy.is_in_memory else []
    flags += ["--checkpoint-dir DIR"] if protection == "disk" else []
    if protection in ("checkpoints", "disk"):
        flags.append(f"--mtbf {advice.question.mtbf_seconds:g}")
    if not needs_spread_ranks:
        print(f"Run it with {' '.join(flags)}.")
        return
    nodes = advice.layout.nodes(solver, tolerance)
    print(f"Run it with {' '.join(flags)}, on {nodes:,} nodes or more and without --placement.")
    print(
        "If a failure also takes the node's MPI daemon, Open MPI terminates the job. "
        f"The quickest in that case: {_PROTECTION_NAMES[advice.best_if_job_ends]}."
    )


def _print_map(advice: Advice, chart: ProtectionMap) -> None:
    """Print, for several sizes, the ranges of MTBF in which a protection is clearly the quickest.

    Between those ranges, the predictions cannot decide. Nothing is printed if the map has only one
    protection.
    """

    def describe_range(stretch: MtbfRange) -> str:
        low, high = stretch.clear_from_mtbf_seconds, stretch.clear_to_mtbf_seconds
        if low is None or high is None:
            return ""
        end = "" if high == chart.mtbfs_seconds[-1] else f" to {digits(high)} s"
        return f"{_PROTECTION_NAMES[stretch.best]} from {digits(low)} s{end}"

    if len(chart.protections) == 1:
        return
    rows, stride = [], max(1, len(chart.sizes) // _PRINTED_SIZES)
    for size in sorted({advice.question.size, *chart.sizes[::stride]}):
        ranges = "; ".join(filter(None, map(describe_range, chart.mtbf_ranges(size))))
        rows.append([f"{size:,}", ranges or "too close to call"])
    print()
    printing.print_table(["Size", "Clearly the quickest, by MTBF"], rows, text_columns=2)


def _either(protections: list[str]) -> str:
    return " or ".join(_PROTECTION_NAMES[name] for name in protections)


def _metric(unit: str, typical: Estimate | None) -> Metric:
    """Return a metric whose display unit suits a typical value in `unit`, "seconds" or "joules"."""
    return Metric.for_typical_value(unit, typical.value if typical else None, False)


def _format_estimate(metric: Metric, estimate: Estimate | None) -> str | None:
    """Format a value and its interval in the metric's display unit, without naming the unit.

    An interval with no upper end reads as "(3 or more)". None is returned unchanged.
    """
    if estimate is None:
        return None
    scaled = metric.scaled(estimate)
    if scaled.low is not None and scaled.high == math.inf:
        return f"{digits(scaled.value)} ({digits(scaled.low)} or more)"
    return str(scaled)


def _percent(chance: float | None) -> str | None:
    """Format a probability as a percentage with two digits, or as a bound if it is near 0 or 1.

    >>> [_percent(chance) for chance in (0.9999, 0.093, 2e-9, 0)]
    ['>99%', '9.3%', '<0.01%', '0%']
    """
    if chance is None:
        return None
    if chance > 0.99:
        return ">99%"
    return "<0.01%" if 0 < chance < 1e-4 else f"{100 * chance:.2g}%"
