"""Recording one rank's measurements in its run's spool, on a clock that all nodes share."""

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
from solvemeter.harness.assembly.bursts import MAX_NAMES
from solvemeter.harness.counters.perf import uncounted_threads
from solvemeter.harness.interception.library import await_termination, interposer
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.job_cpu import JobCpu, mark_descendants
from solvemeter.harness.nodes.limits import restore_abandoned
from solvemeter.harness.nodes.sampling import NodeSampling
from solvemeter.harness.nodes.session_agent import SessionAgent, SessionAgentSettings
from solvemeter.harness.recording.bursts import Bursts
from solvemeter.harness.records.configuration import (
    NO_LIMITS,
    MeasurementOptions,
    ProgramConfig,
    RunConfig,
)
from solvemeter.harness.records.result import Blas
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import SAMPLES, Spool

_ROUND_TRIPS = 16
# A change of phase samples the memory only if this long has passed since the last sample.
_MEMORY_INTERVAL_NS = 10**7
# A process records its CPU time whenever its age has grown by this fraction, in case it is killed.
_USAGE_FRACTION = 0.01
# The states of SIGTERM, as in interception/native/termination.c.
_HANDLED_BY_PROGRAM, _TO_TERMINATE = 1, 2
_QUICK_SWITCH_SECONDS = 1e-5


class Recorder:
    """The recorder of one rank's phases, bursts and memory, and possibly of its node's meters.

    Create one on each rank, `attach` it, enter phases, and finally `stop` and `close` it. The first
    rank's phases are the job's phases. The first rank of each node samples that node, unless
    another process does. On SIGTERM a thread calls `on_termination`, and the process then
    terminates.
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
        self.name, self._pid = secrets.token_hex(6), os.getpid()
        self.is_first = self.is_first_of_node = self.was_signalled = self._has_stopped = False
        self.repetition = self._counted_repetitions = self._phase_began_ns = 0
        self.phase: str | None = None
        self._phases: set[str] = set()
        self._assignment: tuple[int, int, str] | None = None
        self._began_ns = self._usage_at_ns = self._memory_at_ns = time.monotonic_ns()
        self._process = psutil.Process()
        self._byte_nanoseconds, self._is_session = 0, isinstance(options, ProgramConfig)
        #: The lock that a thread holds while it finishes the record, so that no other thread does.
        self.ending_lock = threading.RLock()
        self.bursts = Bursts(spool, self.name, options, whole_process=blas.blas_threads != 1)
        self._sampling, self._agent = NodeSampling(spool.header.output.token), SessionAgent()
        self._watching = ExitStack()
        place = machine.node_name(), sys.argv, machine.binding(), machine.cpu_description()
        facts = *self._clocks(), time.time_ns(), self._pid, *place, attempt
        spool.record(events.Joined(*facts))
        spool.record(events.Software(self.name, MPI.Get_library_version()[:200], blas), False)
        self._is_closed = False
        interposer().solvemeter_watch_termination()
        self._watcher = threading.Thread(target=self._await_termination, daemon=True)
        with uncounted_threads():
            spool.start_ticking(self._tick)
            self._watcher.start()

    @property
    def is_forked_child(self) -> bool:
        return os.getpid() != self._pid

    def attach(self, comm: MPI.Intracomm, has_deadline: bool = False) -> None:
        """Synchronise with rank 0's clock, and start sampling each node from its first rank.

        Collective. From now on, the phases of rank 0 of `comm` are the job's phases. Call this
        again whenever the set of processes changes. With `has_deadline`, as in a recovery, a slow
        meter's first reading is not awaited.
        """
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
            with uncounted_threads():
                gpus = None if None in visible else ",".join(visible)
                self._sample_node(gpus, list(pids), is_patient=not has_deadline)
        comm.Barrier()

    def record_rank(self, rank: int, ranks: int, role: str = "compute") -> None:
        """Record this process's rank, the number of ranks and its role, if they have changed."""
        if (rank, ranks, role) != self._assignment:
            self._assignment = rank, ranks, role
            self.spool.record(events.Seated(self.name, time.monotonic_ns(), *self._assignment))

    def measure_idle(self, comm: MPI.Intracomm) -> None:
        """Sleep for the configured idle time, so that the nodes' idle power is sampled.

        Collective. The idle time precedes the first phase, so it adds nothing to the run's totals.
        """
        if self._options.idle_seconds:
            self._sample_now()
            began = self.spool.now_seconds()
            time.sleep(self._options.idle_seconds)
            self._sample_now()
            if self.is_first:
                self.spool.record(events.Idled(began, self.spool.now_seconds()))
            comm.Barrier()

    def enter_phase(self, phase: str) -> None:
        """Record that this rank enters a phase. The first call starts the recording of bursts.

        A node's first rank asks for a sample of the meters, at a limited rate, and a new repetition
        switches the counters. Entering the current phase again does nothing. Raise `HarnessError`
        if there are too many phase names.
        """
        if phase == self.phase or self._has_stopped or self.is_forked_child:
            return
        if phase not in self._phases and len(self._phases) == MAX_NAMES:
            raise HarnessError(f"a run can have at most {MAX_NAMES} phase names; reuse them")
        if not self._phases:
            self.bursts.start()
        self._phases.add(phase)
        with self.bursts.paused():
            # The counters start before the mark, so that their cost is not part of the new phase.
            if self.repetition == self._counted_repetitions:
                self.bursts.count(self.repetition)
                self._counted_repetitions += 1
            mark = events.Mark(*self._clocks(), phase, self.repetition)
            self.phase, self._phase_began_ns = phase, mark.time_ns
            is_sampled = self._sample_now()
            # If all ranks wrote immediately, they would wait for each other at their node's file.
            self.spool.record(mark, at_once=is_sampled and self.is_first)
            self.bursts.mark_phase_in_trace(mark.time_ns, phase)
            if mark.time_ns - self._memory_at_ns > _MEMORY_INTERVAL_NS:
                self._sample_memory()

    def enter_part(self, part: str, step: int | None) -> None:
        if not self.is_forked_child:
            self.bursts.enter_part(part, step)

    def next_repetition(self) -> None:
        self.repetition, self.phase = self.repetition + 1, None

    def stop(self, comm: MPI.Intracomm) -> None:
        """End the last phase, take the last samples, and record that this rank has finished.

        Collective. It may be called again.
        """
        with self.bursts.paused():
            comm.Barrier()
            clocks = self._clocks()
        if not self._has_stopped:
            self._has_stopped = True
            self.bursts.mark_phase_in_trace(clocks[1])
            self.bursts.stop()
            self._sample_now()
            self._sample_memory()
            mean_bytes = self._byte_nanoseconds / (self._memory_at_ns - self._began_ns)
            memory = machine.peak_memory_bytes(), mean_bytes
            self.spool.record(events.Left(*clocks, *memory))
        comm.Barrier()  # So that every node's last sample is later than the first rank's end.
        self._stop_sampling()

    def record_before_abort(self) -> None:
        """Record the latest logs, CPU time and samples, since the job is about to be terminated."""
        self.bursts.announce_logs()
        self.spool.record(events.Usage(*self._clocks()))
        self._sample_now()

    def watch_signal(self) -> int:
        """Return the state of SIGTERM, and record the signal if the program's own handler got it.

        The state is 0 if no SIGTERM has arrived, and otherwise `_HANDLED_BY_PROGRAM` or
        `_TO_TERMINATE`. The call also puts solvemeter's handler back in front of any that the
        program has installed.
        """
        state: int = 0 if self._is_closed else interposer().solvemeter_watch_termination()
        if state == _HANDLED_BY_PROGRAM and not self.was_signalled:
            self.was_signalled = True
            self.spool.record(events.Signalled("SIGTERM"))
        return state

    def close(self) -> None:
        """Stop recording and sampling, close the files, and restore the handling of SIGTERM."""
        self.bursts.stop()
        self._stop_sampling()
        if self.bursts.file:
            self.bursts.file.close()
        with self.ending_lock:
            self._is_closed = True
            self.spool.close()
            interposer().solvemeter_stop_watching()
        self._watcher.join()

    def _clocks(self) -> tuple[str, int, int]:
        """Return the first fields of a `Clocked` event: process name, clock and CPU time.

        The clock is the node's monotonic one. Both times are in nanoseconds.
        """
        return self.name, time.monotonic_ns(), time.process_time_ns()

    def _sample_node(self, gpus: str | None, ranks: list[int], is_patient: bool) -> None:
        """Start sampling this rank's node. A session uses a separate agent process if it can.

        `gpus` is the joined CUDA_VISIBLE_DEVICES of the node's ranks, or None for all GPUs, and
        `ranks` has their process ids. Any frequency or power limits that a dead job has left are
        restored first.
        """
        restore_abandoned()
        spool, options, meter = self.spool, self._options.measurement_options(), None
        journal = spool.journal(machine.node_name(), SAMPLES)
        if self._is_session:
            files = str(journal.path), str(spool.header_path) if self.is_first else None
            job = spool.header.output, options, gpus, ranks
            self._sampling.stop()
            if self._agent.start(SessionAgentSettings(*job, *files), journal):
                return
            if not self._sampling.take_node():
                return
            job_cpu = JobCpu(ranks=ranks)
            self._watching.enter_context(job_cpu.watching())
            meter = job_cpu.meter()
        limits = self._options.limits if isinstance(self._options, RunConfig) else NO_LIMITS
        search = DiscoverySettings(options, gpus, limits, meter)
        self._sampling.start(search, journal.write, is_patient)

    def _stop_sampling(self) -> None:
        self._sampling.stop()
        self._watching.close()
        with self.ending_lock:
            self._agent.stop()

    def _sample_now(self) -> bool:
        """Ask for an extra sample of the node's meters, and return whether the request was made.

        Only a node's first rank asks, and at a limited rate. The call does not wait for the sample.
        """
        return self.is_first_of_node and self._sampling.sample_now()

    def _sample_memory(self) -> None:
        """Add the resident memory, weighted by the time since the last call, to a running sum."""
        earlier_ns, self._memory_at_ns = self._memory_at_ns, time.monotonic_ns()
        resident_bytes = self._process.memory_info().rss
        self._byte_nanoseconds += resident_bytes * (self._memory_at_ns - earlier_ns)

    def _tick(self) -> None:
        """Check for SIGTERM, and record any new threads' logs and, if it is due, the CPU time.

        The spool calls this periodically.
        """
        # The lock prevents the signal handler from being reinstalled while `close` removes it.
        if self.ending_lock.acquire(blocking=False):
            self.watch_signal()
            self.ending_lock.release()
        now_ns = time.monotonic_ns()
        is_due = now_ns - self._usage_at_ns > _USAGE_FRACTION * (now_ns - self._began_ns)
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
        """Save the measurements after a SIGTERM, and then let the signal terminate the process."""
        interposer().solvemeter_cancel_deadline()
        # The program's main thread keeps running meanwhile, and must not monopolise the GIL.
        sys.setswitchinterval(_QUICK_SWITCH_SECONDS)
        with self.ending_lock:
            try:
                self.record_before_abort()
                self._on_termination()
            finally:
                interposer().solvemeter_stop_watching()


def find_origin_ns(comm: MPI.Intracomm, nodes: list[str], first_origin_ns: int) -> int:
    """Synchronise the nodes' clocks, and return this node's reading at the job's time zero.

    Collective. Time zero is when rank 0's monotonic clock read `first_origin_ns`, and `nodes` has
    the node of each rank. The ranks of a node share its clock. Nodes pass the time on along a
    binomial tree, each using the shortest of several round trips.
    """
    leaders = sorted({node: rank for rank, node in reversed(list(enumerate(nodes)))}.values())
    origin_ns = first_origin_ns
    if comm.rank in leaders:
        position, stride = leaders.index(comm.rank), 1
        while stride < len(leaders):
            if position < stride and position + stride < len(leaders):
                _serve_time(comm, leaders[position + stride], origin_ns)
            elif stride <= position < 2 * stride:
                origin_ns = _request_time(comm, leaders[position - stride])
            stride *= 2
    return int(comm.allgather(origin_ns)[nodes.index(nodes[comm.rank])])


def _serve_time(comm: MPI.Intracomm, client: int, origin_ns: int) -> None:
    """Answer the rank `client`'s requests for the current time on the job's clock."""
    for _ in range(_ROUND_TRIPS):
        comm.recv(source=client)
        comm.send(time.monotonic_ns() - origin_ns, client)


def _request_time(comm: MPI.Intracomm, server: int) -> int:
    """Ask the rank `server` for the job's time, and return this node's clock at time zero."""
    trips = []
    for _ in range(_ROUND_TRIPS):
        asked_ns = time.monotonic_ns()
        comm.send(None, server)
        job_ns = comm.recv(source=server)
        answered_ns = time.monotonic_ns()
        trips.append((answered_ns - asked_ns, (asked_ns + answered_ns) // 2 - job_ns))
    return int(min(trips)[1])
