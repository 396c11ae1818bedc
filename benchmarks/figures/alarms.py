"""How often `diff` raises a false alarm, and how often it finds a change, in seeded simulations."""

from collections.abc import Callable

import click
import numpy as np

from solvemeter.analysis.comparison.configurations import TIMES_AND_ENERGIES
from solvemeter.analysis.comparison.table_ratios import Moments, table_ratios
from solvemeter.benchmarks.cli import printing

REPETITIONS, NOISE, CHANGE = 5, 0.03, 1.1
TRACED_REPETITIONS, PHASE_CHANGE = 3, 2.5
#: A traced program's phases, each with its seconds and the deviation of their logarithm.
PHASES = {"main": (0.6, 0.1), "startup": (2.0, 0.3), "shutdown": (0.1, 0.3)}
#: Each gives noise of deviation 1, for configurations by repetitions.
NOISES: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda random, shape: random.normal(size=shape),
    "skewed": lambda random, shape: random.exponential(size=shape) - 1,
    "heavy-tailed": lambda random, shape: random.standard_t(3, shape) / np.sqrt(3),
    "uneven": lambda random, shape: (
        random.normal(size=shape) * np.geomspace(0.2, 1.8, shape[0])[:, None]
    ),
}


def simulate(configurations: int, noise: str, seed: int) -> tuple[bool, bool]:
    """Return whether a table with no change raises an alarm, and whether one change is found.

    Each of the four metrics has its own noise, which is the hardest case.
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
    """Return whether an unchanged trace raises an alarm, and whether a slower phase is found.

    Each job is one of three repetitions, with the phases of `PHASES`. Its time is their sum.
    """
    random, shape = np.random.default_rng(seed), (configurations, TRACED_REPETITIONS)

    def seconds(usual: float, deviation: float) -> np.ndarray:
        sides = [NOISES[noise](random, shape) for _ in ("before", "after")]
        return usual * np.exp(deviation * np.stack(sides, axis=1))

    phases = {name: seconds(*figures) for name, figures in PHASES.items()}
    watts, changed = seconds(100, NOISE), int(random.integers(configurations))

    def verdicts() -> list[str]:
        whole = np.sum([*phases.values()], axis=0)
        of_jobs = [_moments(np.log(values)) for values in (whole, whole * watts)]
        of_phases = [_moments(np.log(values)) for values in phases.values()]
        return [ratio.verdict for ratio in table_ratios(of_phases, of_jobs)]

    is_alarm = set(verdicts()) != {"unresolved"}
    phases["main"][changed, 1] *= PHASE_CHANGE
    return is_alarm, verdicts()[changed] == "higher"


def _moments(logarithms: np.ndarray) -> Moments:
    """Summarise an array whose axes are the configuration, the side and the repetition."""
    configurations, sides, repetitions = logarithms.shape
    counts = np.full((configurations, sides), repetitions)
    variances = logarithms.var(axis=2, ddof=1)
    return Moments(logarithms.mean(axis=2), variances, counts, np.zeros(configurations))


@click.command()
@click.option("--tables", default=4000, show_default=True)
def main(tables: int) -> None:
    """Simulate solves of which one grows by 10%, and traces of which one phase grows by 150%."""
    cases = [(count, "normal") for count in (1, 5, 20, 100)] + [(20, n) for n in [*NOISES][1:]]
    rows = []
    for jobs, simulation in (("solves", simulate), ("traces", simulate_phases)):
        for count, noise in cases:
            shares = np.mean([simulation(count, noise, seed) for seed in range(tables)], axis=0)
            rows.append([jobs, noise, count, *(f"{share:.1%}" for share in shares)])
    headings = ["Jobs", "Noise", "Configurations", "Tables with a false alarm", "Found"]
    printing.print_table(headings, rows, text_columns=2)


if __name__ == "__main__":
    main()
