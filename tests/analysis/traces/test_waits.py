"""Wait states, their causes and the critical path, on simulated programs."""

from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

from solvemeter.analysis.report.lanes import lane_frames, lanes_of
from solvemeter.analysis.traces.breakdown import break_down
from solvemeter.analysis.traces.span import Selection, find_span
from solvemeter.harness.storage import hdf5

from support.commands import FIXTURES, refusal, result_of, solvemeter
from support.simulation import START, WATTS, write_run

approx = pytest.approx
LATE_SENDER = [[(3, 1, "Send", 1, 8)] * 4, [(1, 2, "Recv", 0)] * 4]
# Each rank works only when the one before it has finished, and then all meet.
CHAIN = [
    [(1, 1, "Send", 1, 8), (0, 3, "Allreduce")] * 2,
    [(0, 2, "Recv", 0), (1, 1, "Send", 2, 8), (0, 3, "Allreduce")] * 2,
    [(0, 2, "Recv", 1), (1, 3, "Allreduce")] * 2,
]


@pytest.mark.parametrize("phase", [None, "sum"])
def test_the_span_does_not_depend_on_the_blocks_in_which_it_is_read(phase, monkeypatch):
    path = write_run(CHAIN, phase_of={1: "sum", 3: "sum"})
    whole = find_span(path, Selection(phase)).edges
    for rows in (1, 2, 5):
        monkeypatch.setattr(hdf5, "_BLOCK_ROWS", rows)
        edges = find_span(path, Selection(phase)).edges
        assert all(edges[rank].tolist() == whole[rank].tolist() for rank in range(3))


def caused(result):
    return [rank.caused_wait_seconds for rank in result.by_rank]


def test_a_late_sender_is_charged_with_the_wait_and_its_energy():
    result = break_down(write_run(LATE_SENDER))
    assert result.waits == approx({"late_sender": 8, "late_receiver": 0, "collective": 0})
    (loss,) = result.losses
    assert (loss.kind, loss.ranks, loss.place.line) == ("late_sender", (0,), 1)
    assert (loss.seconds, loss.energy_joules) == approx((4, 4 * WATTS))
    assert "before MPI_Send at main (app.c:1)" in loss.description
    assert "wait in MPI_Recv at main (app.c:2)" in loss.description
    waiting, sending = result.call_sites
    assert (waiting.call, waiting.line, waiting.calls) == ("MPI_Recv", 2, 4)
    assert (waiting.wait_seconds, sending.caused_wait_seconds) == approx((8, 8))
    assert [rank.critical_path_seconds for rank in result.by_rank] == approx([12, 0])


def test_a_sample_that_makes_a_short_burst_late_does_not_make_its_line_guilty():
    # Both ranks run line 1 for 100 µs, and rank 1 then runs line 2 for 10 µs. A sample takes 20 µs.
    steps, work = 600, np.repeat([[100e-6], [110e-6]], 601, axis=1)
    samples = [(step, 1) for step in range(0, steps, 3)]
    samples += [(steps + 1 + step, 1) for step in range(1, steps, 3)]
    samples += [(steps + 1 + step, 2) for step in range(2, steps, 9)]
    work.flat[[row for row, _ in samples]] += 20e-6
    program = [[(seconds, 3, "Allreduce") for seconds in rank[:steps]] for rank in work]
    assert break_down(write_run(program, samples=sorted(samples))).losses[0].place.line == 2


@pytest.mark.parametrize(("size", "waited"), [(8, 0), (10**6, 2)])
def test_only_a_send_that_blocks_has_a_late_receiver(size, waited):
    result = break_down(write_run([[(1, 1, "Send", 1, size)], [(3, 2, "Recv", 0)]]))
    assert result.waits == approx({"late_sender": 0, "late_receiver": waited, "collective": 0})
    assert result.losses[0].ranks == (1,)
    assert result.losses[0].seconds == approx(1)


def test_a_chain_is_serialisation_and_not_imbalance_or_transfer():
    result = break_down(write_run(CHAIN))
    wanted = {"load_balance": 1, "serialisation_efficiency": 1 / 3, "transfer_efficiency": 1}
    assert {name: result.efficiencies[name] for name in wanted} == approx(wanted)
    assert result.waits == approx({"late_sender": 6, "late_receiver": 0, "collective": 6})
    assert [rank.critical_path_seconds for rank in result.by_rank] == approx([2, 2, 2])
    assert sum(loss.seconds for loss in result.losses) == approx(4)


def test_a_wait_for_a_rank_that_was_itself_waiting_goes_to_the_first_cause():
    program = [
        [(5, 1, "Send", 1, 8)],
        [(1, 2, "Recv", 0), (0, 3, "Send", 2, 8)],
        [(1, 2, "Recv", 1)],
    ]
    assert caused(break_down(write_run(program))) == approx([8, 0, 0])


def test_the_work_that_differs_is_blamed_and_not_the_longest_or_the_last():
    def steps(uneven):
        return [(uneven, 1, "Start"), (10, 2, "Allreduce")]

    result = break_down(write_run([steps(1) + steps(4), steps(3) + steps(1)]))
    (loss,) = result.losses
    assert (loss.kind, loss.place.line, loss.seconds) == ("imbalance", 1, approx(2.5))
    assert caused(result) == approx([3, 2])


def test_ranks_that_finish_early_wait_for_the_first_cause_too():
    program = [[(0, 2, "Recv", 1), (0.5, 3, "Start")], [(4, 1, "Send", 0, 8)], [(0.1, 3, "Start")]]
    first = break_down(write_run(program)).losses[0]
    assert (first.ranks, first.place.line) == ((1,), 1)
    assert first.seconds == approx(8 / 3, abs=0.2)


def test_the_cause_is_found_behind_many_cheap_calls():
    cheap = [(1e-6, 2, "Start", 1e-6)] * 600 + [(0, 3, "Allreduce")]
    first = break_down(write_run([[(work, 1, "Start"), *cheap] for work in (1, 3)])).losses[0]
    assert (first.place.line, first.seconds) == (1, approx(1, abs=1e-3))


def test_the_slowest_worker_causes_the_most_waiting():
    master = [*((0, 2, "Recv", worker) for worker in (1, 2, 3)), (0, 3, "Allreduce")]
    workers = [[(work, 1, "Send", 0, 8), (0, 3, "Allreduce")] for work in (1, 2, 3)]
    assert caused(break_down(write_run([master, *workers], 1e-9))) == approx([0, 1, 2, 3], abs=1e-6)


@pytest.mark.parametrize(("work", "waited"), [(2, 2), (0.005, 0)])
def test_a_message_that_stalls_until_its_sender_next_calls_mpi_has_a_late_sender(work, waited):
    sender, receiver = [(0, 1, "Isend"), (work, 2, "Wait", 1e-3)], [(0, 3, "Wait", work + 1e-3)]
    result = break_down(write_run([sender, receiver], ends=[(0, 1, 3, 3)]))
    assert result.waits["late_sender"] == approx(waited)


def test_a_send_whose_completion_is_unknown_waits_where_its_receiver_was_late():
    sender, receiver = [(0, 1, "Isend"), (1, 2, "Wait", 2.001)], [(3, 3, "Wait", 1e-3)]
    result = break_down(write_run([sender, receiver], ends=[(0, -1, 3, 3)]))
    assert result.waits["late_receiver"] == approx(2)


def test_a_job_that_hung_shows_the_call_in_which_it_was_stuck():
    program = [[(1, 1, "Allreduce"), (0, 2, "Wait", 9)], [(2, 1, "Allreduce"), (1, 3, "Start")]]
    with h5py.File(write_run(program, status="interrupted"), "r+") as file:
        for column in file["bursts"].values():  # Neither rank reaches MPI_Finalize.
            column[:4] = column[:][[0, 1, 3, 4]]
            column.resize((4,))
        file["bursts/call_seconds"][1] = float("nan")
        for end in ("burst", "done_burst"):
            file["collectives"][end][:] = [0, 2]
    result = result_of("show t.h5")
    assert (result["span"]["is_partial"], result["parallel_efficiency"]) == (True, None)
    assert (result["call_sites"][0]["line"], result["losses"][0]["kind"]) == (2, "unfinished")
    assert result["losses"][0]["description"].startswith("Rank 0 stayed in MPI_Wait")
    assert "partial" in solvemeter("show t.h5").stdout
    assert result_of("show t.h5 --phase main")["parallel_efficiency"] == approx(4 / 6)
    late = result_of("show t.h5 --from 8 --to 9")
    assert (late["mpi_time"]["unfinished"], late["parallel_efficiency"]) == (approx(1), None)
    stuck = lanes_of(partial(lane_frames, Path("t.h5"), None), []).lanes[0]
    assert np.diff(stuck.edges_seconds)[-1] == approx(9)


def test_file_io_is_a_factor_of_its_own_and_keeps_the_waits_that_it_causes():
    program = [[(1, 1, "File_write", seconds), (0, 2, "Allreduce")] for seconds in (2, 0)]
    result = break_down(write_run(program))
    assert result.efficiencies["file_io_efficiency"] == approx(0.5)
    assert result.efficiencies["transfer_efficiency"] == approx(1)
    assert (result.mpi_time["file_io"], result.mpi_time["transfer"]) == approx((2, 0))
    assert (result.losses[0].kind, result.losses[0].seconds) == ("file_io", approx(2))


def test_probes_and_polls_wait_for_the_message_that_they_lead_up_to():
    receiver = [(1, 2, "Iprobe", 1), (0, 3, "Probe", 2), (5, 4, "Recv", 0)]
    result = break_down(write_run([[(4, 1, "Send", 1, 8)], receiver]))
    assert (result.waits["late_sender"], result.mpi_time["transfer"]) == approx((3, 0))
    assert result.efficiencies["transfer_efficiency"] == approx(1)


def test_a_window_or_a_phase_has_its_own_figures():
    balanced = [(0, 1, "Pcontrol", 1e-8), (2, 3, "Allreduce")]
    path = write_run([steps + balanced for steps in LATE_SENDER], 1e-8, phase_of={3: "sum"})
    window = break_down(path, Selection(None, START + 1.5, START + 4.5))
    assert (window.span.seconds, window.span.energy_joules) == approx((3, 3 * WATTS))
    assert window.waits["late_sender"] == approx(2)
    assert window.efficiencies["parallel_efficiency"] == approx(4 / 6)
    assert [(route.messages, route.bytes) for route in window.messages] == [(1, 8)]

    phase = result_of("show t.h5 --phase sum")
    assert (phase["parallel_efficiency"], phase["span"]["seconds"]) == approx((1, 2))
    assert (phase["messages"], list(phase["mpi_calls"])) == ([], ["MPI_Allreduce"])
    assert "its bursts are in main, sum" in refusal("show t.h5 --phase halo")
    assert "lasts from 1 s to 15 s" in refusal("show t.h5 --from 20")
    assert "must be later" in refusal("show t.h5 --from 2 --to 1")


def test_a_phase_blames_the_rank_that_computes_and_not_the_one_that_stays_longest():
    program = [[(work, 1, "Pcontrol", 1e-8), (0, 2, "Allreduce")] for work in (1, 3)]
    path = write_run(program, 1e-8, phase_of={1: "work", 2: "sum"})
    for phase in ("work", "sum"):
        first, *others = break_down(path, Selection(phase)).losses
        assert (first.ranks, first.seconds) == ((1,), approx(1))
        assert sum(loss.seconds for loss in others) < 1e-6


def test_the_order_of_the_ranks_in_the_file_does_not_matter():
    wanted = break_down(path := write_run(CHAIN))
    with h5py.File("t.h5", "r+") as file:
        order = file["bursts/start_seconds"][:].argsort(kind="stable")
        for column in file["bursts"].values():
            column[:] = column[:][order]
        for table in ("messages", "collectives"):
            for name in (name for name in file[table] if name.endswith("burst")):
                file[table][name][:] = order.argsort()[file[table][name][:]]
    assert break_down(path) == wanted


@pytest.mark.parametrize("name", ["traced-v1.h5", "run-v1.h5", "run-v1-sealed.h5"])
def test_a_file_without_the_tables_says_what_it_cannot_answer(name):
    result = result_of("show", FIXTURES / name)
    for key in ("call_sites", "messages", "waits", "hotspots", "transfer_efficiency"):
        assert result[key] is None
        assert result["unanswered"][key]
    assert result["parallel_efficiency"] > 0
    assert "from an earlier solvemeter" in solvemeter("show", FIXTURES / name).stdout
    assert "cannot be replayed" in refusal("predict time", FIXTURES / name)
