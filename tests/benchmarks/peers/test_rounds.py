"""How `compare` chooses and counts, on competitors whose true rates are known."""

import numpy as np
import pytest

from solvemeter.benchmarks.peers.compare import compare, paired_ratio
from solvemeter.benchmarks.peers.competitors import Case, Timing


class Machine:
    """It drifts by a third over 40 timings, and each timing has 3% of noise of its own."""

    def __init__(self, seed):
        self.draw, self.timings = np.random.default_rng(seed), 0

    def speed(self):
        self.timings += 1
        return (1 + np.sin(self.timings / 13) / 6) * self.draw.lognormal(0, 0.03)


class Simulated:
    def __init__(self, machine, rates_by_block, lucky_block=None):
        self.machine, self.rates, self.lucky_block = machine, rates_by_block, lucky_block

    def explore(self, case, blocks):
        return [self.time(block, 1 + (block == self.lucky_block)) for block in blocks]

    def repeat(self, case, like):
        return [self.time(timing.block) for timing in like]

    def time(self, block, luck=1):
        return Timing(self.rates[block] * self.machine.speed() * luck, block, None, None)


def results(competitors, blocks, rounds, resolution=None):
    case = Case(100, (1, 2), "double")
    return compare(case, competitors, blocks, rounds, resolution, lambda activity: None)


def test_a_difference_of_3_percent_is_resolved_on_a_machine_that_drifts_by_a_third():
    for seed in range(10):
        machine = Machine(seed)
        competitors = {"lu": Simulated(machine, {8: 100}), "ime": Simulated(machine, {8: 97})}
        _, ime = results(competitors, [8], 1000, resolution=0.01)
        ratio = ime.wall_ratios["lu"]
        assert 6 <= len(ime.gflops_by_round) < 1000
        assert 0.95 < ratio.median < ratio.high < 1


def test_one_lucky_timing_does_not_choose_the_setting():
    competitor = Simulated(Machine(0), {8: 70, 16: 100, 32: 80, 64: 50}, lucky_block=8)
    assert results({"lu": competitor}, [8, 16, 32, 64], 1)[0].block == 16


@pytest.mark.parametrize("rounds", [6, 7, 17, 40])
def test_the_interval_holds_the_true_median_95_times_in_100(rounds):
    samples = np.random.default_rng(rounds).lognormal(0, 1, (2000, rounds))
    ratios = [paired_ratio(sample, np.ones(rounds)) for sample in samples]
    assert 0.945 < np.mean([ratio.low < 1 < ratio.high for ratio in ratios]) < 0.99
