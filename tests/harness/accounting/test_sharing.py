"""The split of a node's energy among its jobs, against sums worked out by hand."""

import math
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter.harness.accounting.shares import Job
from solvemeter.harness.accounting.sharing import Tally, settle
from solvemeter.harness.meters.base import Sensor
from solvemeter.harness.meters.sample_log import NodeSamples, sample_line, sensor_lines

WATTS = {"node": 1000, "cpu": 200, "gpu0": 300, "gpu1": 100}


def node_samples(watts=WATTS, fails=lambda seconds: False, quantity="energy", frozen_at=100):
    """A node of constant power, whose counters are read every second for 100 s."""
    lines = list(sensor_lines("cray", [Sensor(name, quantity, name) for name in watts]))
    for second in range(101):
        factor = min(second, frozen_at) if quantity == "energy" else 1
        joules = [math.nan if fails(second) else each * factor for each in watts.values()]
        lines.append(sample_line("cray", second * 10**9, joules))
    return NodeSamples(lines)


def job(start, end, cores=None, busy=None, gpus=()):
    """A job that keeps `busy` cores busy, if it has a cgroup."""
    readings = [] if busy is None else [(start, 0), (end, busy * (end - start))]
    described = Job(scheduler="slurm", job_id="1", cores=cores, gpus=gpus)
    return Tally(described, start, start, start, ended=end, cpu_readings=readings)


def shares_of(jobs, samples=None, cuts=(0, 100)):
    """The jobs' shares, followed by the idle rest."""
    idle = Tally(Job(scheduler="slurm"), 0, 0, 0)
    for span in pairwise(cuts):
        settle(samples or node_samples(), jobs, idle, span)
    return [tally.share("n", "ended") for tally in (*jobs, idle)]


@pytest.mark.parametrize(
    ("jobs", "kilojoules", "rules"),
    [
        ([(10, 30, 1), (30, 40.5, 1)], [20, 10.5, 69.5], [None, None]),
        ([(0, 60, 1), (20, 100, 3)], [30, 70, 0], ["cores", "cores"]),
        ([(0, 100, 1, 3), (0, 100, 3, 1)], [75, 25, 0], ["cpu-time", "cpu-time"]),
        ([(0, 100, 1, 3), (0, 100, 3)], [25, 75, 0], ["cores", "cores"]),
        ([(0, 100, 1, 1e-4), (0, 100, 3, 0)], [25, 75, 0], ["cores", "cores"]),
        ([(0, 100, 1), (0, 100)], [50, 50, 0], ["equal", "equal"]),
        ([(0, 100, 1, 1), (0, 100, 1, 0, ("gpu0",))], [70, 30, 0], ["cpu-time", "cpu-time"]),
        (
            [(0, 100, 1, 1), (0, 50, 1, 1), (50, 100, 4)],
            [35, 25, 40, 0],
            ["cpu-time+cores", "cpu-time", "cores"],
        ),
    ],
)
def test_jobs_split_a_node_by_the_first_rule_that_applies(jobs, kilojoules, rules):
    shares = shares_of([job(*each) for each in jobs])
    assert [share.energy_joules / 1000 for share in shares] == pytest.approx(kilojoules)
    assert [share.energy_share for share in shares] == [*rules, None]
    assert not any(share.has_gaps for share in shares)


_times = st.integers(0, 400).map(lambda quarters: quarters / 4)
_jobs = st.tuples(
    st.lists(_times, min_size=2, max_size=2, unique=True).map(sorted),
    st.none() | st.integers(1, 8),
    st.none() | st.floats(0, 8),
    st.sampled_from([(), ("gpu0",), ("gpu0", "gpu1")]),
)


@given(st.lists(_jobs, max_size=5), st.sets(st.integers(1, 99), max_size=3))
def test_shares_add_up_however_the_time_is_cut(jobs, cuts):
    whole, in_pieces = (
        shares_of([job(*span, *rest) for span, *rest in jobs], cuts=(0, *sorted(each), 100))
        for each in ((), cuts)
    )
    joules = [share.energy_joules for share in in_pieces]
    assert joules == pytest.approx([share.energy_joules for share in whole], abs=1e-6)
    assert min(joules) > -1e-6
    assert sum(joules) == pytest.approx(in_pieces[-1].node_energy_joules) == 100 * WATTS["node"]
    for part in ("cpu", "gpu0"):
        assert sum(s.component_joules[part] for s in whole) == pytest.approx(100 * WATTS[part])


@pytest.mark.parametrize(
    ("meter", "span", "kilojoules", "has_gaps"),
    [
        ({"fails": lambda t: 40 < t < 70}, (45, 50), 5, False),  # A counter has counted on.
        ({"fails": lambda t: 40 < t < 48, "quantity": "power"}, (0, 100), 100, False),
        ({"fails": lambda t: 40 < t < 48, "quantity": "power"}, (50, 55), 5, False),
        ({"fails": lambda t: 40 < t < 48, "quantity": "power"}, (30, 50), 12, True),
        ({"fails": lambda t: 40 < t < 48, "quantity": "power"}, (42, 44), None, True),
        ({"fails": lambda t: t > 50}, (0, 100), 50, True),
        ({"frozen_at": 50}, (40, 60), 10, True),
        ({"frozen_at": 50}, (60, 70), None, True),
    ],
)
def test_a_gap_in_the_readings_is_bridged_only_if_short_for_the_job(
    meter, span, kilojoules, has_gaps
):
    share, _ = shares_of([job(*span)], node_samples(**meter), range(0, 101, 5))
    assert share.energy_joules == (kilojoules and pytest.approx(1000 * kilojoules))
    assert share.has_gaps == has_gaps


def test_a_job_is_partial_if_its_gpu_is_metered_only_from_half_way():
    tally, idle = job(0, 100), Tally(Job(scheduler="slurm"), 0, 0, 0)
    settle(node_samples({"cpu": 200}), [tally], idle, (0, 50))
    settle(node_samples({"cpu": 200, "gpu0": 300}), [tally], idle, (50, 100))
    share = tally.share("n", "ended")
    assert (share.energy_joules, share.has_gaps) == (pytest.approx(35_000), True)


def test_a_node_whose_cpus_have_no_meter_has_no_energy():
    share, idle = shares_of([job(0, 50)], node_samples({"gpu0": 300}))
    assert (share.energy_joules, idle.energy_joules, share.component_joules) == (None, None, {})
