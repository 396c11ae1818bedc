from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter.benchmarks.run.hosts import RankAssignment, order_processes, placement_notes
from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.machine import usable_cores
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.run_file import read_run

from support.commands import solvemeter


def problem_of(**settings):
    return Problem.of(RunConfig(size=100, output="run.h5", **settings))


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 3), st.integers(1, 8))
def test_no_host_has_more_of_a_row_than_the_tolerance_if_there_are_enough(
    rows, width, spares, more
):
    problem = problem_of(solver="ime", grid=(rows, width), tolerance=spares)
    names = map(str, range(-(-(width + spares) // spares) + more - 1))
    hosts = Placement(problem.plan.ranks, "span", dict.fromkeys(names, 99)).host_of_each_rank()
    order = order_processes(problem, hosts)
    assert sorted(order) == list(range(problem.plan.ranks))
    held = Counter((hosts[process], problem.plan.position(r)[0]) for r, process in enumerate(order))
    assert max(held.values()) <= spares


@pytest.mark.parametrize(
    ("hosts", "cores", "settings", "note"),
    [
        ("ab", 1, {}, None),
        ("aa", 2, {}, "ranks was 1 on a, 1 on b, but the launcher placed 2 on a"),
        ("aa", 2, {}, "1 of the 2 nodes (b) got no rank"),
        (
            "ab",
            1,
            {"threads": 2},
            "more threads than cores, which slows the solve: a runs 2 threads on 1 core",
        ),
        ("aab", 2, {"tolerance": 1}, "host (a) would take more ranks than a tolerance of 1 covers"),
    ],
)
def test_notes(hosts, cores, settings, note):
    launch = LaunchSettings(None, None, True, True, ("a", "b"), {"a": 1, "b": 1})
    assignments = [RankAssignment(host, set(range(cores))) for host in hosts]
    notes = "; ".join(placement_notes(problem_of(grid=(1, 2), **settings), assignments, launch))
    assert note in notes if note else not notes


@pytest.mark.skipif(usable_cores() < 2, reason="it needs two cores")
@pytest.mark.parametrize(("cores", "bindings"), [(2, 2), (1, 1)])
def test_ranks_are_bound_where_the_cores_suffice(cores, bindings):
    solvemeter(f"run --size 50 --grid 1x2 --cores-per-node {cores} -o run.h5")
    assert len(set(read_run(Path("run.h5"), ("ranks",)).tables["ranks"]["binding"])) == bindings


def test_far_more_ranks_than_cores_are_announced_before_they_start():
    run = "run --size 50 --grid 2x4 --cores-per-node 1 --launcher-option=--no-such-option"
    assert "starting 8 ranks on 1 core, which will be slow;" in solvemeter(run, exit_code=1).stderr
