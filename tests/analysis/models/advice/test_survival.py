from itertools import product

import pytest

from solvemeter.analysis.jobs.schema import job_frame, with_columns_present
from solvemeter.analysis.models.advice.question import Layout, measured_ranks_per_node
from solvemeter.benchmarks.planner import SolverPlanner
from solvemeter.benchmarks.run import hosts
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.solvers.distribution.shapes import squarest_grid


@pytest.mark.parametrize("solver", ["lu", "ime"])
def test_a_tolerance_survives_a_node_exactly_where_run_exposes_no_host(solver):
    outcomes = set()
    for ranks, per_node, tolerance in product((1, 4, 6, 7, 36), (1, 2, 3, 8, 48), (1, 2, 3, 8)):
        config = RunConfig(solver=solver, size=500, grid=squarest_grid(ranks), tolerance=tolerance)
        problem, layout = Problem.of(config), Layout(SolverPlanner(), ranks, per_node)
        nodes = {f"node{number}": per_node for number in range(layout.nodes(solver, tolerance))}
        job = Placement(problem.plan.ranks, hosts=nodes, cores_per_node=per_node)
        host_of_process = job.host_of_each_rank()
        order = hosts.order_processes(problem, host_of_process)
        exposed = hosts.exposed_hosts(problem, [host_of_process[process] for process in order])
        survives = layout.failures_survived(solver, tolerance) > 0
        assert survives == (not exposed), (ranks, per_node, tolerance)
        outcomes.add(survives)
    assert outcomes == {True, False}


def test_the_least_tolerance_for_nodes_of_48():
    """IMe's rows of 24 + 2 ranks are dealt over 13 nodes. LU's one group fills each node."""
    layout = Layout(SolverPlanner(), 576, 48)
    assert (layout.least_tolerance("ime"), layout.least_tolerance("lu")) == (2, 48)
    assert Layout(SolverPlanner(), 1024, 128).least_tolerance("lu") is None


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"ranks": 2, "nodes": 1}, 2),
        ({"ranks": 2, "nodes": 1, "cores_per_node": 48, "threads": 4}, 12),
        ({"ranks": 100, "nodes": 3}, 34),
        ({"ranks": 100, "nodes": 3, "ranks_by_host": "n101:48,n102:48,n103:4"}, 48),
        ({"ranks": 4, "nodes": 4, "cores_per_node": 48}, 1),
    ],
)
def test_the_ranks_per_node_are_those_of_the_jobs(job, expected):
    jobs = job_frame([{"threads": 1} | job])
    jobs = with_columns_present(jobs, "ranks_by_host", "cores_per_node", "compute_ranks")
    assert measured_ranks_per_node(jobs)[0] == expected
