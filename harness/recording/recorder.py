"""Everything that one rank appends to its run's spool.

One clock for the whole job.
"""

import os
import secrets
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import psutil
from mpi4py import MPI

from solvemeter.errors import HarnessError
from solvemeter.harness import machine
from solvemeter.harness.assembly.bursts import MOST_NAMES
from solvemeter.harness.interception.library import await_termination, interposer
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.job_cpu import JobCpu, mark_descendants
from solvemeter.harness.nodes.limits import restore_abandoned
from solvemeter.harness.nodes.sampling import NodeSampling
from solvemeter.harness.nodes.session_agent import SessionAgent, SessionOrders
from solvemeter.harness.recording.bursts import Bursts
from solvemeter.harness.records.configuration import MeasurementOptions, ProgramConfig
from solvemeter.harness.records.result import Blas
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import SAMPLES, Spool

_ROUND_TRIPS = 16


def find_origin_ns(comm: MPI.Intracomm, nodes: list[str], first_origin_ns: int) -> int:
    """The reading of this node's monotonic clock when rank 0's read `first_origin_ns`. Collective.

    The ranks of a node share its clock. Nodes learn it from each other along a binomial tree, each
    from the shortest of several round trips.
    """
    leaders = sorted({node: rank for rank, node in reversed(list(enumerate(nodes)))}.values())
    origin_ns = first_origin_ns
    if comm.rank in leaders:
        position, reach = leaders.index(comm.rank), 1
        while reach < len(leaders):
            if position < reach and position + reach < len(leaders):
                _serve_time(comm, leaders[position + reach], origin_ns)
            elif reach <= position < 2 * reach:
                origin_ns = _request_time(comm, leaders[position - reach])
            reach *= 2
    return int(comm.allgather(origin_ns)[nodes.index(nodes[comm.rank])])


def _serve_time(comm: MPI.Intracomm, client: int, origin_ns: int) -> None:
    for _ in range(_ROUND_TRIPS):
        comm.recv(source=client)
        comm.send(time.monotonic_ns() - origin_ns, client)


def _request_time(comm: MPI.Intracomm, server: int) -> int:
    trips = []
    for _ in range(_ROUND_TRIPS):
        asked_ns = time.monotonic_ns()
        comm.send(None, server)
        job_ns = comm.recv(source=server)
        answered_ns = time.monotonic_ns()
        trips.append((answered_ns - asked_ns, (asked_ns + answered_ns) // 2 - job_ns))
    return int(min(trips)[1])


_MEMORY_GAP_NS = 10**7
# The CPU time of a process that is killed is known up to this share of its age.
_USAGE_SHARE = 0.01
# These are the states of native/termination.c.
_HANDLED_BY_PROGRAM, _TO_TERMINATE = 1, 2
_QUICK_SWITCH_SECONDS = 1e-5


class Recorder:
    """The record of one rank's phases, bursts and memory, and perhaps its node's samples.

    Make one on each rank and `attach` it, enter the phases, and then `stop` and `close` it. The
    first rank gives the job its phases, and the first of each node samples that node unless another
    process does. On SIGTERM a thread calls `on_termination`, and the process then ends.
    """

    def __init__(
        self,
        spool: Spool,
        options: MeasurementOptions,
        blas: Blas,
        on_termination: Callable[[], None],
        attempt: int = 0,
    ) -> None:
        self.spool, self._options, self._on_termination = spool, options, on_termination
        self.name, self._pid, self._threads = secrets.token_hex(6), os.getpid(), blas.blas_threads
        self.is_first = self.is_first_of_node = self.was_signalled = self._has_stopped = False
        self.repetition = self._counted_repetitions = self._phase_began_ns = 0
        self.phase: str | None = None
        self._phases: set[str] = set()
        self._seat: tuple[int, int, str] | None = None
        self._began_ns = self._usage_at_ns = self._memory_at_ns = time.monotonic_ns()
        self._byte_nanoseconds, self._is_session = 0, isinstance(options, ProgramConfig)
        #: Held by the thread that is ending the record, so that no other does so too.
        self.ending = threading.RLock()
        self.bursts = Bursts(spool, self.name, options, whole_process=blas.blas_threads != 1)
        self._sampling, self._agent = NodeSampling(spool.header.output.token), SessionAgent()
        self._watching = ExitStack()
        place = machine.node_name(), sys.argv, machine.binding(), machine.cpu_description()
        facts = *self._clocks(), time.time_ns(), self._pid, *place, attempt
        spool.record(events.Joined(*facts))
        spool.record(events.Software(self.name, MPI.Get_library_version()[:200], blas), False)
        self._is_closed = False
        interposer().solvemeter_watch_termination()
        spool.start_ticking(self._tick)
        self._watcher = threading.Thread(target=self._await_termination, daemon=True)
        self._watcher.start()

    @property
    def is_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def attach(self, comm: MPI.Intracomm) -> None:
        """Take rank 0's clock. Collective; call it again if the processes change."""
        spool, node = self.spool, machine.node_name()
        places = comm.allgather((node, os.environ.get("CUDA_VISIBLE_DEVICES"), self._pid))
        nodes = [each for each, *_ in places]
        if comm.rank == 0 and not self._phases:
            spool.record(events.Spread(list(dict.fromkeys(nodes))))
            spool.find_origin()
        spool.origin_ns = find_origin_ns(comm, nodes, spool.origin_ns)
        if comm.rank == 0 and not self.is_first:
            self.is_first = spool.gives_heartbeat = True
            spool.record(events.Leads(self.name, self._phase_began_ns or time.monotonic_ns()))
        if nodes.index(node) == comm.rank and not self.is_first_of_node:
            self.is_first_of_node = True
            spool.record(events.Origin(node, spool.origin_ns, by_mpi=True))
        _, visible, pids = zip(*(place for place in places if place[0] == node), strict=True)
        if self._is_session:
            mark_descendants(pids[0])
        if self.is_first_of_node and not self._has_stopped and self._sampling.take_node():
            self._sample_node(None if None in visible else ",".join(visible), list(pids))
        comm.Barrier()

    def take_seat(self, rank: int, ranks: int, role: str = "compute") -> None:
        if (rank, ranks, role) != self._seat:
            self._seat = rank, ranks, role
            self.spool.record(events.Seated(self.name, time.monotonic_ns(), *self._seat))

    def measure_idle(self, comm: MPI.Intracomm) -> None:
        """Collective. The baseline lies before the first phase, so it adds nothing to the total."""
        if self._options.idle_seconds:
            self._sample_now()
            began = self.spool.now_seconds()
            time.sleep(self._options.idle_seconds)
            self._sample_now()
            if self.is_first:
                self.spool.record(events.Idled(began, self.spool.now_seconds()))
            comm.Barrier()

    def enter_phase(self, phase: str) -> None:
        if phase == self.phase or self._has_stopped or self.is_forked_child:
            return
        if phase not in self._phases and len(self._phases) == MOST_NAMES:
            raise HarnessError(f"a run can have {MOST_NAMES} phase names; use them repeatedly")
        if not self._phases:
            self.bursts.start()
        self._phases.add(phase)
        with self.bursts.paused():
            if self.repetition == self._counted_repetitions:  # Starting them is in no phase.
                self.bursts.count(self.repetition)
                self._counted_repetitions += 1
            mark = events.Mark(*self._clocks(), phase, self.repetition)
            self.phase, self._phase_began_ns = phase, mark.time_ns
            is_sampled = self._sample_now()
            # Ranks that all wrote at once would wait for each other at their node's file.
            self.spool.record(mark, at_once=is_sampled and self.is_first)
            self.bursts.tell_trace(mark.time_ns, phase)
            if mark.time_ns - self._memory_at_ns > _MEMORY_GAP_NS:
                self._weigh_memory()

    def enter_part(self, part: str, step: int | None) -> None:
        if not self.is_forked_child:
            self.bursts.enter_part(part, step)

    def next_repetition(self) -> None:
        self.repetition, self.phase = self.repetition + 1, None

    def stop(self, comm: MPI.Intracomm) -> None:
        """End the last phase, and take the last samples. Collective; may be called again."""
        with self.bursts.paused():
            comm.Barrier()
            clocks = self._clocks()
        if not self._has_stopped:
            self._has_stopped = True
            self.bursts.tell_trace(clocks[1])
            self.bursts.stop()
            self._sample_now()
            self._weigh_memory()
            mean_bytes = self._byte_nanoseconds / (self._memory_at_ns - self._began_ns)
            memory = machine.peak_memory_bytes(), mean_bytes
            self.spool.record(events.Left(*clocks, *memory))
            if self.is_first and self._threads not in (None, 1) and self.bursts.counters.sets:
                note = "the counters see only the one that calls MPI"
                self.spool.record(events.Noted(f"BLAS has {self._threads} threads, and {note}"))
        comm.Barrier()  # So that every node's last sample is later than the first rank's end.
        self._stop_sampling()

    def cut_short(self) -> None:
        """Bring the record up to date at once, since the job is about to be ended."""
        self.bursts.announce_logs()
        self.spool.record(events.Usage(*self._clocks()))
        self._sample_now()

    def watch_signal(self) -> int:
        """Record a SIGTERM that the program has handled itself, and return the signal's state."""
        state: int = 0 if self._is_closed else interposer().solvemeter_watch_termination()
        if state == _HANDLED_BY_PROGRAM and not self.was_signalled:
            self.was_signalled = True
            self.spool.record(events.Signalled("SIGTERM"))
        return state

    def close(self) -> None:
        self.bursts.stop()
        self._stop_sampling()
        if self.bursts.file:
            self.bursts.file.close()
        with self.ending:
            self._is_closed = True
            self.spool.close()
            interposer().solvemeter_stop_watching()
        self._watcher.join()

    def _clocks(self) -> tuple[str, int, int]:
        return self.name, time.monotonic_ns(), time.process_time_ns()

    def _sample_node(self, gpus: str | None, ranks: list[int]) -> None:
        """Sample the node that this rank has taken. A session has its agent do so, if it can."""
        restore_abandoned()
        spool, options, meter = self.spool, self._options.measurement_options(), None
        journal = spool.journal(machine.node_name(), SAMPLES)
        if self._is_session:
            files = str(journal.path), str(spool.header_path) if self.is_first else None
            job = spool.header.output, options, gpus, ranks
            self._sampling.stop()
            if self._agent.start(SessionOrders(*job, *files), journal):
                return
            if not self._sampling.take_node():
                return
            job_cpu = JobCpu(ranks=ranks)
            self._watching.enter_context(job_cpu.watching())
            meter = job_cpu.meter()
        self._sampling.start(Search(options, gpus, job_cpu=meter), journal.write)

    def _stop_sampling(self) -> None:
        self._sampling.stop()
        self._watching.close()
        with self.ending:
            self._agent.stop()

    def _sample_now(self) -> bool:
        return self.is_first_of_node and self._sampling.sample_now()

    def _weigh_memory(self) -> None:
        """Count the resident memory at the end of a phase for all the time since the last."""
        earlier_ns, self._memory_at_ns = self._memory_at_ns, time.monotonic_ns()
        resident_bytes = psutil.Process().memory_info().rss
        self._byte_nanoseconds += resident_bytes * (self._memory_at_ns - earlier_ns)

    def _tick(self) -> None:
        if self.ending.acquire(blocking=False):  # The watch must not start again as it is closed.
            self.watch_signal()
            self.ending.release()
        now_ns = time.monotonic_ns()
        is_due = now_ns - self._usage_at_ns > _USAGE_SHARE * (now_ns - self._began_ns)
        if is_due and not self._has_stopped:
            self._usage_at_ns = now_ns
            self.spool.record(events.Usage(*self._clocks()))
        self.bursts.announce_logs()

    def _await_termination(self) -> None:
        while not self._is_closed:
            await_termination()
            if self.watch_signal() == _TO_TERMINATE:
                self._terminate()

    def _terminate(self) -> None:
        """Save what can be saved, and let SIGTERM take its course."""
        interposer().solvemeter_cancel_deadline()
        # The program's main thread goes on meanwhile, and must not keep the interpreter to itself.
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
        with self.ending:
            try:
                self.cut_short()
                self._on_termination()
            finally:
                interposer().solvemeter_stop_watching()
