"""How often `diff` raises a false alarm, and how often it finds a change, in seeded simulations."""

from collections.abc import Callable

import click
import numpy as np

from solvemeter.analysis.comparison.configurations import TIMES_AND_ENERGIES
from solvemeter.analysis.comparison.table_ratios import Moments, table_ratios
from solvemeter.benchmarks.cli import printing

REPETITIONS, NOISE, CHANGE = 5, 0.03, 1.1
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
    """Whether a table with no change raises an alarm, and whether one change in it is found.

    Each of the four metrics has its own noise, which is the hardest case.
    """
    random, shape = np.random.default_rng(seed), (configurations, REPETITIONS)
    changed = int(random.integers(configurations))
    noises = [[NOISES[noise](random, shape) for _ in range(2)] for _ in TIMES_AND_ENERGIES]
    logarithms = np.log(1 + NOISE * np.array(noises).clip(-30)).transpose(0, 2, 1, 3)

    def verdicts() -> list[str]:
        counts, least = np.full((configurations, 2), REPETITIONS), np.zeros(configurations)
        metrics = [
            Moments(m.mean(axis=2), m.var(axis=2, ddof=1), counts, least) for m in logarithms
        ]
        return [ratio.verdict for ratio in table_ratios(metrics)]

    is_alarm = set(verdicts()) != {"unresolved"}
    logarithms[0, changed, 1] += np.log(CHANGE)
    return is_alarm, verdicts()[changed] == "higher"


@click.command()
@click.option("--tables", default=4000, show_default=True)
def main(tables: int) -> None:
    """Five repetitions with 3% noise, and one solve time that grows by 10%."""
    cases = [(count, "normal") for count in (1, 5, 20, 100)] + [(20, n) for n in [*NOISES][1:]]
    rows = []
    for count, noise in cases:
        shares = np.mean([simulate(count, noise, seed) for seed in range(tables)], axis=0)
        rows.append([noise, count, *(f"{share:.1%}" for share in shares)])
    printing.print_table(["Noise", "Configurations", "Tables with a false alarm", "Found"], rows)


if __name__ == "__main__":
    main()
