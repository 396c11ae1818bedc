"""Measure how often `diff` raises a false alarm or finds a real change, in seeded simulations.

The script simulates solves of which one becomes 10% slower, and traces of which one phase becomes
150% slower. It then counts how often `--fail-if-slower` fails unchanged code, in a quarter as many
comparisons. The results are in docs/explanation/performance.md. Run it from the checkout's root:

    python -m tests.soaks.false_alarms
"""

from collections.abc import Callable
from itertools import product

import click
import numpy as np

from solvemeter.analysis.comparison import gate
from solvemeter.analysis.comparison.changes import Change
from solvemeter.analysis.comparison.configurations import TIMES_AND_ENERGIES
from solvemeter.analysis.comparison.ratio_intervals import Moments, table_ratios
from solvemeter.benchmarks.cli import printing

REPETITIONS, NOISE, CHANGE = 5, 0.03, 1.1
TRACED_REPETITIONS, PHASE_CHANGE = 3, 2.5
#: A traced program's phases, each with its usual seconds and the standard deviation of their log.
PHASES = {"main": (0.6, 0.1), "startup": (2.0, 0.3), "shutdown": (0.1, 0.3)}
#: The kinds of job on which the gate is tested. A command is like a trace, but reports no phases.
GATED_JOBS = ("solves", "traces", "commands")
GATE_PERCENTS = (5, 50)
#: Generators of noise with a standard deviation of about 1, shaped (configurations, repetitions).
NOISES: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda random, shape: random.normal(size=shape),
    "skewed": lambda random, shape: random.exponential(size=shape) - 1,
    "heavy-tailed": lambda random, shape: random.standard_t(3, shape) / np.sqrt(3),
    "uneven": lambda random, shape: (
        random.normal(size=shape) * np.geomspace(0.2, 1.8, shape[0])[:, None]
    ),
}


def simulate(configurations: int, noise: str, seed: int) -> tuple[bool, bool]:
    """Simulate one `diff` of solves, and return whether it gave a false alarm and found a change.

    The same data are compared twice: unchanged, and with one configuration's time increased. Each
    of the four metrics has its own noise, which is the hardest case.
    """
    random, shape = np.random.default_rng(seed), (configurations, REPETITIONS)
    changed = int(random.integers(configurations))
    noises = [[NOISES[noise](random, shape) for _ in range(2)] for _ in TIMES_AND_ENERGIES]
    logarithms = np.log(1 + NOISE * np.array(noises).clip(-30)).transpose(0, 2, 1, 3)

    def verdicts() -> list[str]:
        metrics = [_moments(metric) for metric in logarithms]
        return [ratio.verdict for ratio in table_ratios(metrics)]

    is_alarm = set(verdicts()) != {"unresolved"}
    logarithms[0, changed, 1] += np.log(CHANGE)
    return is_alarm, verdicts()[changed] == "higher"


def simulate_phases(configurations: int, noise: str, seed: int) -> tuple[bool, bool]:
    """Simulate one `diff` of traces, and return whether it gave a false alarm and found a change.

    The same data are compared twice: unchanged, and with one phase of one configuration slowed
    down. Each configuration has three repetitions, and a job's time is the sum of its `PHASES`.
    """
    random, shape = np.random.default_rng(seed), (configurations, TRACED_REPETITIONS)

    def seconds(usual: float, deviation: float) -> np.ndarray:
        sides = [NOISES[noise](random, shape) for _ in ("before", "after")]
        return usual * np.exp(deviation * np.stack(sides, axis=1))

    phases = {name: seconds(*timing) for name, timing in PHASES.items()}
    watts, changed = seconds(100, NOISE), int(random.integers(configurations))

    def verdicts() -> list[str]:
        whole = np.sum([*phases.values()], axis=0)
        of_jobs = [_moments(np.log(values)) for values in (whole, whole * watts)]
        of_phases = [_moments(np.log(values)) for values in phases.values()]
        return [ratio.verdict for ratio in table_ratios(of_phases, of_jobs)]

    is_alarm = set(verdicts()) != {"unresolved"}
    phases["main"][changed, 1] *= PHASE_CHANGE
    return is_alarm, verdicts()[changed] == "higher"


def simulate_gate(jobs: str, configurations: int, repetitions: int, seed: int) -> list[bool]:
    """Simulate `--fail-if-slower` on unchanged code, and return whether it fails at each limit.

    The limits are `GATE_PERCENTS`, and either non-zero exit code counts. `jobs` is one of
    `GATED_JOBS`. For "solves", a solve with the noise `NOISE` takes the place of the phase `main`.
    """
    random, shape = np.random.default_rng(seed), (configurations, 2, repetitions)
    parts = PHASES | ({"main": (PHASES["main"][0], NOISE)} if jobs == "solves" else {})
    seconds = {
        name: usual * random.lognormal(0, deviation, shape)
        for name, (usual, deviation) in parts.items()
    }
    metrics = {"runtime_seconds": np.sum([*seconds.values()], axis=0)}
    if jobs == "solves":
        metrics["solve_seconds"] = seconds["main"]
    for name, times in [*metrics.items()]:
        watts = 100 * random.lognormal(0, NOISE, shape)
        metrics[name.replace("seconds", "joules")] = times * watts
    phases = seconds if jobs == "traces" else {}

    moments = {name: _moments(np.log(values)) for name, values in (metrics | phases).items()}
    ratios = table_ratios(*([moments[name] for name in family] for family in (metrics, phases)))
    changes = [
        Change(
            number=number,
            configuration={},
            label="",
            conditions=None,
            metric=f"phase_{name}_seconds" if name in phases else name,
            phase=name if name in phases else None,
            before=np.exp(moments[name].means[number, 0]),
            ratio=ratio,
            jobs=(repetitions, repetitions),
            is_estimate=False,
            caveat=None,
        )
        for (name, number), ratio in zip(
            product(moments, range(configurations)), ratios, strict=True
        )
    ]
    allowed_ratios = (1 + percent / 100 for percent in GATE_PERCENTS)
    return [
        bool(gate.slowdowns(changes, allowed) or gate.large_unresolved_rises(changes, allowed))
        for allowed in allowed_ratios
    ]


def _moments(logarithms: np.ndarray) -> Moments:
    """Summarise an array whose axes are the configuration, the side and the repetition."""
    configurations, sides, repetitions = logarithms.shape
    counts = np.full((configurations, sides), repetitions)
    variances = logarithms.var(axis=2, ddof=1)
    return Moments(logarithms.mean(axis=2), variances, counts, np.zeros(configurations))


def _print_gate_alarms(tables: int) -> None:
    rows = []
    for jobs, count, repetitions in product(GATED_JOBS, (1, 5, 20), (3, 5)):
        stops = [simulate_gate(jobs, count, repetitions, seed) for seed in range(tables)]
        rows.append([jobs, count, repetitions, *(f"{rate:.1%}" for rate in np.mean(stops, 0))])
    stopped = (f"Stopped at {percent}%" for percent in GATE_PERCENTS)
    printing.print_table(["Jobs", "Configurations", "Repetitions", *stopped], rows, text_columns=1)


@click.command(help=__doc__)
@click.option("--tables", default=4000, show_default=True, help="Comparisons for each case.")
def main(tables: int) -> None:
    cases = [(count, "normal") for count in (1, 5, 20, 100)] + [(20, n) for n in [*NOISES][1:]]
    rows = []
    for jobs, simulation in (("solves", simulate), ("traces", simulate_phases)):
        for count, noise in cases:
            rates = np.mean([simulation(count, noise, seed) for seed in range(tables)], axis=0)
            rows.append([jobs, noise, count, *(f"{rate:.1%}" for rate in rates)])
    headings = ["Jobs", "Noise", "Configurations", "Tables with a false alarm", "Found"]
    printing.print_table(headings, rows, text_columns=2)
    print()
    _print_gate_alarms(max(1, tables // 4))


if __name__ == "__main__":
    main()
