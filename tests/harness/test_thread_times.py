"""The division of threads' time, on made-up timelines whose answers can be worked out by hand."""

import math

import numpy as np
import pytest

from solvemeter.harness.efficiency import ThreadSeconds, hybrid_efficiencies
from solvemeter.harness.other_threads import computation_outside, count_other_threads, kinds_of
from solvemeter.harness.records.result import SiteRow
from solvemeter.harness.thread_times import Intervals, RankThreads, Regions


def table(names, rows):
    return {
        name: np.array(column) for name, column in zip(names, zip(*rows, strict=True), strict=False)
    }


def intervals(*pairs):
    return Intervals(*np.array(pairs, float).T)


def regions_of(*rows):
    """Each row has a region's start, end, threads and level."""
    names = "start_seconds", "end_seconds", "threads", "level", "site"
    return Regions.of(table(names, [(*row, 0) for row in rows]))


@pytest.mark.parametrize(
    ("rows", "threads"),
    [
        ([(0, 1, 4, 1), (1, 2, 2, 1)], [4, 2]),
        ([(0, 9, 2, 1), (1, 3, 3, 2), (2, 4, 3, 2)], [6]),
        ([(0, 9, 2, 1), (1, 3, 3, 2), (3, 4, 3, 2)], [4]),
        ([(0, 2, 2, 1), (1, 3, 3, 1)], [5]),
    ],
)
def test_the_threads_of_regions_that_overlap(rows, threads):
    assert regions_of(*rows).threads.tolist() == threads


@pytest.mark.parametrize(
    ("span", "outside_mpi", "useful", "serial", "imbalance"),
    [([(0, 10)], 9, 11, 5, 2), ([(0, 3)], 3, 3, 3, 0), ([(3, 5), (7, 9)], 3, 4, 1, 1)],
)
def test_totals_within_a_span(span, outside_mpi, useful, serial, imbalance):
    # Two threads are in a region from 4 s to 8 s, and MPI takes the next second.
    work = table(("thread", "start_seconds", "end_seconds"), [(0, 4, 8), (1, 4, 6)])
    timeline = intervals((0, 8), (9, 10)), regions_of((4, 8, 2, 1)), work
    totals = RankThreads(intervals(*span), *timeline, {}, 2, False).totals()
    assert totals == (2, outside_mpi, useful, serial, imbalance, False)


def test_each_rank_counts_with_its_own_threads():
    ranks = [ThreadSeconds(4, 8, 20, serial=6, imbalance=4), ThreadSeconds(1, 10, 10)]
    hybrid, openmp, *factors = hybrid_efficiencies(ranks, 10).values()
    assert (hybrid, openmp, math.prod(factors)) == pytest.approx((0.6, 0.6 / 0.9, 0.6 / 0.9))


SITES = {
    "w": SiteRow("work", library="/app"),
    "y": SiteRow("sched_yield", library="/libc.so.6"),
    "m": SiteRow("progress", library="/libmpi.so.40"),
    "k": SiteRow("(kernel)"),
    "n": SiteRow("(not sampled)"),
}


@pytest.mark.parametrize(
    ("lanes", "threads"),
    [
        (["w" * 40], 0),
        (["w" * 40, "w" * 40], 2),
        (["w" * 10, " " * 15 + "w" * 25, " " * 15 + "w" * 25], 2),
        (["w" * 40, "w" * 20, " " * 20 + "w" * 20], 2),
        (["w" * 40, "w"], 0),
        (["w" * 40, "nn" + "kykw" * 9], 0),
        (["w" * 40, "mww" * 13], 0),
        (["w" * 40, *["nn"] * 8], 0),
    ],
    ids=["alone", "pair", "joined", "successive", "negligible", "spin", "mpi-helper", "new-pool"],
)
def test_which_threads_outside_openmp_count(lanes, threads):
    # Each letter of a lane is a sample of 10 ms.
    rows = [
        (thread, step / 100, 0.01, list(SITES).index(letter))
        for thread, lane in enumerate(lanes)
        for step, letter in enumerate(lane)
        if letter != " "
    ]
    samples = table(("thread", "time_seconds", "seconds", "site"), rows)
    kinds = kinds_of(list(SITES.values()))
    computation = computation_outside(Regions.of({}), intervals((0, 1)), samples, kinds)
    assert count_other_threads(computation, 0.4) == threads
