"""The replay, against a naive simulation of the same program on the other network."""

import math
from pathlib import Path

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solvemeter.analysis.traces.replay import Network
from solvemeter.analysis.traces.span import Selection
from solvemeter.analysis.traces.what_if import predict_time

from support.bursts import COSTS, stacked_rows, table
from support.commands import refusal, result_of, solvemeter
from support.simulation import seconds_of, write_run

approx = pytest.approx
RECORDED = 2e-6, 1e10
LARGE = 10**6


def ping_pong(size, times=1, work=0):
    there, back = [(work, 1, "Send", 1, size), (0, 2, "Recv", 1)], [(0, 2, "Recv", 0)]
    return [there * times, [*back, (work, 1, "Send", 0, size)] * times]


@st.composite
def programs(draw):
    """All ranks take their steps in one common order, so none can deadlock."""
    ranks = draw(st.integers(2, 5))
    program = [[] for _ in range(ranks)]
    # These exchanges show the recorded network.
    for size in (0, LARGE):
        for steps, more in zip(program, ping_pong(size, 4), strict=False):
            steps += more
    work = st.integers(0, 50).map(lambda units: units * 1e-4)
    for kind in draw(st.lists(st.sampled_from([0, LARGE, "Allreduce", "Bcast"]), max_size=20)):
        one, other, *_ = draw(st.permutations(range(ranks)))
        if isinstance(kind, int):
            program[one].append((draw(work), 3, "Send", other, kind))
            program[other].append((draw(work), 4, "Recv", one))
        else:
            for steps in program:
                steps.append((draw(work), 5, kind, *[one] * (kind == "Bcast")))
    return program


@settings(max_examples=25)
@given(programs(), st.sampled_from([0, 1e-6, 3e-3]), st.sampled_from([1e8, 1e11, math.inf]))
def test_a_replay_gives_the_time_of_a_run_on_that_network(program, latency, bandwidth):
    prediction = predict_time(write_run(program, *RECORDED), Network(latency, bandwidth))
    assert prediction.seconds == approx(seconds_of(program, latency, bandwidth), 1e-5, 1e-9)
    assert prediction.recorded_seconds == approx(seconds_of(program, *RECORDED))
    own = prediction.recorded_latency_seconds, prediction.recorded_bandwidth_bytes_per_second
    assert own == approx(RECORDED, rel=1e-4)


def test_the_command_keeps_what_is_not_given_and_says_what_the_run_cannot_show():
    write_run(ping_pong(8, 10, work=1e-3), *RECORDED)
    result = result_of("predict time t.h5 --latency 1e-3")
    assert result["seconds"] == approx(20 * 2e-3)
    assert result["bandwidth_bytes_per_second"] is None
    done = solvemeter("predict time t.h5 --bandwidth 8e3")
    assert "0.04 s by a replay" in done.stdout
    assert "no transfer of the run shows its own bandwidth" in done.stderr
    for options in ("--latency -1", "--latency nan", "--bandwidth 0", "--stand-in x"):
        assert options.split()[0] in refusal(f"predict time t.h5 {options}")


def test_on_several_nodes_only_the_messages_between_them_use_the_network():
    program = [
        [(0, 1, "Send", 1, 8)],
        [(0, 2, "Recv", 0), (0, 1, "Send", 2, 8)],
        [(0, 2, "Recv", 1)],
    ]
    for nodes, hops in (("aaa", 2), ("aab", 1), ("aba", 2)):
        path = write_run([[(1, 3, "Start"), *steps] for steps in program], *RECORDED, nodes=nodes)
        assert predict_time(path, Network(latency=1)).seconds == approx(1 + hops, abs=1e-4)


def test_only_a_message_above_the_eager_limit_starts_with_a_handshake():
    write_run(ping_pong(LARGE, 5), *RECORDED)
    for option, latencies in (("", 3), (f"--eager-limit {LARGE}", 1), ("--eager-limit inf", 1)):
        result = result_of(f"predict time t.h5 --latency 1 --bandwidth inf {option}")
        assert result["seconds"] == approx(10 * latencies, rel=1e-3)


def test_the_last_rank_in_a_small_collective_operation_finds_the_others_data_there():
    program = [[(work, 1, "Allreduce")] * 10 for work in (0, 1)]
    prediction = predict_time(write_run(program, 0.01), Network(0.25))
    assert prediction.seconds == approx(10.25)
    assert prediction.recorded_latency_seconds == approx(0.01)


def test_the_latency_is_not_fitted_to_the_nearest_member_of_a_tree():
    program = [[(work, 1, "Allreduce")] * 10 for work in (0.1, 0.1, 0.1, 1)]
    with h5py.File(write_run(program, 0.01), "r+") as file:
        # In this tree, rank 0 is one step from the late rank, and rank 1 is two.
        file["bursts/call_seconds"][:10] -= 0.01
        file["bursts/call_seconds"][11:21] += 0.01
    assert predict_time(Path("t.h5"), Network()).recorded_latency_seconds == approx(0.01)


def test_the_latency_is_not_fitted_to_steps_that_no_member_took():
    program = [[(work, 1, "Allreduce")] * 10 for work in (1, 0, 0)]
    assert predict_time(write_run(program, 0.01), Network()).recorded_latency_seconds is None


def test_a_late_ranks_data_reaches_each_other_rank_by_recursive_doubling():
    program = [[(float(rank == late), 1, "Allreduce") for late in range(8)] for rank in range(8)]
    # Each late rank's data must reach the next late rank, and the last one's must reach all.
    steps = 1 + 2 + 1 + 3 + 1 + 2 + 1 + 3
    prediction = predict_time(write_run(program, *RECORDED), Network(0.1))
    assert prediction.seconds == approx(8 + 0.1 * steps)


def test_one_sided_transfers_are_refused_if_the_network_would_change_their_time():
    program = [[*steps, *[(0.01, 3, "Put", 1e-6)] * 100] for steps in ping_pong(8)]
    write_run(program, *RECORDED)
    assert result_of("predict time t.h5 --latency 1e-5")["seconds"] == approx(1, rel=1e-3)
    assert "one-sided transfers" in refusal("predict time t.h5 --latency 1e-3")


@pytest.mark.slow
def test_a_model_of_ipc_gives_the_bursts_their_lengths():
    result_of("train ipc --model stack -o m.json", table(stacked_rows()))
    counts = {"PAPI_TOT_INS": 1e9, "PAPI_TOT_CYC": 2e9, "PAPI_BR_MSP": 1e7, "PAPI_L3_TCM": 2e6}
    write_run(ping_pong(8, 5, work=1), counts=counts)
    cycles = COSTS["base"] * 1e9 + COSTS["PAPI_BR_MSP"] * 1e7
    cycles += COSTS["PAPI_L3_TCM"] * 2e6  # The ranks take turns, so they do not contend.
    seconds = result_of("predict time t.h5 --model m.json")["seconds"]
    assert seconds == approx(10 * cycles / 2e9, rel=0.03)


def test_a_solve_with_several_threads_to_a_rank_cannot_be_given_its_own_cores():
    solvemeter("run --size 200 --grid 1x2 --threads 2 --meters none -o t.h5")
    assert "needs ranks of one thread" in refusal("predict time t.h5 --own-cores")


def test_ranks_that_sleep_briefly_but_mostly_cannot_be_given_their_own_cores():
    with h5py.File(write_run([[(0.01, 1, "Allreduce")] * 9] * 2, cpu_share=0.05), "r+") as file:
        file["ranks/binding"], file["ranks/role"] = ["0", "1"], ["compute"] * 2
    assert "left their cores idle" in refusal("predict time t.h5 --own-cores")


def test_a_synchronous_send_takes_a_round_trip():
    with h5py.File(
        write_run([steps[::2] for steps in ping_pong(LARGE, 5)], *RECORDED), "r+"
    ) as file:
        file["messages/synchronous"][:], file["messages/bytes"][:] = True, 8
    assert predict_time(Path("t.h5"), Network(1)).seconds == approx(10, rel=1e-3)


def test_calls_that_were_quicker_than_the_fitted_network_keep_their_time():
    with h5py.File(write_run(ping_pong(8, 50), 1e-3), "r+") as file:
        file["messages/bytes"][::10] = LARGE  # These had no handshake.
    prediction = predict_time(Path("t.h5"), Network())
    assert prediction.seconds == approx(prediction.recorded_seconds, rel=0.01)


def test_with_their_own_cores_ranks_still_sleep():
    path = write_run(ping_pong(8, 5, work=1), cpu_share=0.001)
    assert predict_time(path, Network(0, math.inf), own_cores=True).seconds == approx(10)


def test_with_their_own_cores_the_bursts_last_their_cpu_time():
    path = write_run(ping_pong(8, 5, work=1), cpu_share=0.25)
    assert predict_time(path, Network(0, math.inf), own_cores=True).seconds == approx(2.5)


def lengthen_receives(path, seconds, count):
    """Makes the last receives return that much later, and the bursts after them shorter."""
    with h5py.File(path, "r+") as file:
        receives = sorted(file["messages/receive_burst"])[-count:]
        file["bursts/call_seconds"][receives] += seconds
        file["bursts/start_seconds"][[row + 1 for row in receives]] += seconds


def test_with_their_own_cores_ranks_that_waited_pay_for_no_context_switch():
    work, switch = 20e-6, 5e-6
    program = [[*steps, (work, 3, "Startall", 0)] for steps in ping_pong(8, 50, work)]
    lengthen_receives(path := write_run(program, 1e-6), switch, 70)
    seconds = predict_time(path, Network(1e-6, math.inf), own_cores=True).seconds
    assert seconds == approx(100 * (work + 1e-6) - 70 * switch, rel=0.02)


@pytest.mark.parametrize("is_packed", [False, True])
def test_with_their_own_cores_only_contiguous_messages_keep_the_time_of_their_copy(is_packed):
    work, size, bandwidth, copying = 100e-6, 20_000, 1e9, 50e-6
    receives = [(work, 2, "Recv", 0)] * 20 + [(work, 3, "Startall", 0)]
    exchange = ping_pong(size, 4, work)
    program = [exchange[0] + [(0, 1, "Send", 1, size)] * 20, exchange[1] + receives]
    path = write_run(program, 0, bandwidth)
    with h5py.File(path, "r+") as file:
        file["messages/packed"][:] = is_packed
    before = predict_time(path, Network(0, bandwidth), own_cores=True).seconds
    lengthen_receives(path, copying, 20)
    after = predict_time(path, Network(0, bandwidth), own_cores=True).seconds
    assert before - after == approx(20 * copying * is_packed, abs=copying)


def ring_with_probes(late, probes, pieces=10, piece=1e-3):
    """Rank 1 works in pieces, and passes a message on after so many probes, as HPL does."""
    relay = [(0, 2, "Iprobe", 0), *[(piece, 2, "Iprobe", 0)] * probes, (0, 3, "Recv", 0)]
    relay += [(0, 4, "Send", 2, LARGE), ((pieces - probes) * piece, 5, "Startall", 0)]
    return [[(late, 1, "Send", 1, LARGE)], relay, [(0, 6, "Recv", 1), (0.02, 5, "Startall", 0)]]


def record_with_late_sender(program, on_cpu):
    """Writes a run in which rank 0 had its core for only so long before it sent."""
    with h5py.File(path := write_run(program, *RECORDED), "r+") as file:
        file["bursts/cpu_seconds"][0] = on_cpu
    return path


@pytest.mark.parametrize(("late", "probes"), [(0.5e-3, 1), (3.5e-3, 4), (9.5e-3, 10), (0.02, 10)])
def test_with_their_own_cores_ranks_receive_a_message_at_the_first_probe_after_it(late, probes):
    path = record_with_late_sender(ring_with_probes(0.03, 10), late)
    seconds = predict_time(path, Network(*RECORDED), own_cores=True).seconds
    assert seconds == approx(seconds_of(ring_with_probes(late, probes), *RECORDED), rel=1e-3)


def test_work_that_a_probe_puts_off_is_still_done():
    path = record_with_late_sender(ring_with_probes(0.06, 50, pieces=50), 0)
    assert predict_time(path, Network(0, math.inf), own_cores=True).seconds == approx(0.05)


def test_probes_that_ignored_a_waiting_message_put_off_no_work():
    program = ring_with_probes(0, 10)
    prediction = predict_time(write_run(program, *RECORDED), Network(*RECORDED), own_cores=True)
    assert prediction.seconds == approx(seconds_of(program, *RECORDED), rel=1e-3)


def test_the_launch_is_not_replayed():
    steps = (1, 2, "Allreduce")
    program = [[(late, 1, "Init", 3 - late), steps] for late in (0, 2)]
    path = write_run(program, phase_of={1: "startup"})
    for own_cores in (False, True):
        assert predict_time(path, Network(0), own_cores=own_cores).seconds == approx(1)


def test_time_inside_mpi_that_the_network_does_not_explain_stays():
    program = [[(1, 3, "Startall", 0.5), *steps] for steps in ping_pong(8)]
    assert predict_time(write_run(program, *RECORDED), Network(0)).seconds == approx(1.5)


def test_a_phase_is_replayed_within_the_whole_run():
    program = [[(1, 3, "Allreduce"), *steps] for steps in ping_pong(8, 3)]
    path = write_run(program, *RECORDED, phase_of={3: "sum"})
    assert predict_time(path, Network(0.25), Selection("sum")).seconds == approx(1.25)
    assert predict_time(path, Network(0.25), Selection("main")).seconds == approx(1.5)
