"""Everything that one process measures during a run."""

import os
import time

import numpy as np
import psutil
from mpi4py import MPI

from solvemeter.harness import machine
from solvemeter.harness.energy.curve import Floats
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sample_log import NodeSamples
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.recording.bursts import Bursts
from solvemeter.harness.recording.clock import find_origin_ns
from solvemeter.harness.recording.logbook import Logbook
from solvemeter.harness.spool.journal import SampleFile
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.result import Blas

_MEMORY_GAP_NS = 10**7


class Recorder:
    """Make one on each process and `attach` it; enter phases; `stop`; save it; `close`.

    The first process of each node reads that node's meters. Its samples go to the logbook, so that
    another process can take over if it dies. `nodes` has all on which the job has ever been.
    """

    def __init__(
        self, options: MeasurementOptions, blas: Blas, logbook: Logbook | None = None
    ) -> None:
        self.options, self.node, self.blas = options, machine.node_name(), blas
        self.logbook, self.nodes = logbook or Logbook.within(), list[str]()
        self.bursts = Bursts(options, whole_process=blas.blas_threads != 1)
        self.timeline = Timeline(time.time())
        self.origin_ns = time.monotonic_ns()
        self.repetition = 0
        self.phase: str | None = None
        self.reads_meters = False
        self._sampler: Sampler | None = None
        self._sample_file: SampleFile | None = None
        self._cpu_marks: list[tuple[int, float]] = []
        self._memory_marks = [(self.origin_ns, 0)]
        self._usage: tuple[float, float, int] | None = None

    def continue_from(self, timeline: Timeline, nodes: list[str]) -> None:
        """Those of an earlier try at the job. Call it before `attach`."""
        self.timeline, self.nodes = timeline, nodes
        age_seconds = time.time() - timeline.origin_unix_seconds
        self.origin_ns = time.monotonic_ns() - int(age_seconds * 1e9)

    def attach(self, comm: MPI.Intracomm) -> None:
        """Take rank 0's clock and timeline. Collective; call it again if the processes change."""
        self.timeline, earlier_nodes = comm.bcast((self.timeline, self.nodes))
        places = comm.allgather((self.node, os.environ.get("CUDA_VISIBLE_DEVICES")))
        nodes = [node for node, _ in places]
        self.nodes = list(dict.fromkeys([*earlier_nodes, *nodes]))
        self.origin_ns = find_origin_ns(comm, nodes, self.origin_ns)
        self.reads_meters |= nodes.index(self.node) == comm.rank
        if self.reads_meters and self._sampler is None:
            visible = [gpus for node, gpus in places if node == self.node]
            gpus = None if None in visible else ",".join(visible)
            self.logbook = self.logbook.made_here()
            self._sample_file = self.logbook.sample_file(self.node)
            self._sample_file.append("\n")  # A sampler that died may have torn its last line.
            self._sampler = Sampler(Search(self.options, gpus), self._sample_file.append)
            self._sampler.set_origin(self.origin_ns)
        comm.Barrier()

    def now_seconds(self) -> float:
        return (time.monotonic_ns() - self.origin_ns) / 1e9

    def measure_idle(self, comm: MPI.Intracomm) -> None:
        """Collective. The baseline lies before the first phase, so it adds nothing to the total."""
        if self.options.idle_seconds and not self.timeline.phases:
            self._sample_now()
            began = self.now_seconds()
            time.sleep(self.options.idle_seconds)
            self._sample_now()
            self.timeline.idle_span = began, self.now_seconds()
            comm.Barrier()

    def enter_phase(self, phase: str) -> None:
        if phase != self.phase and self._usage is None:
            self._mark()
            # It may first have to start counters, which is no part of the phase.
            self.bursts.enter_phase(phase, self.repetition)
            self.timeline.begin(phase, self.repetition, self.now_seconds())
            self.phase = phase

    def enter_part(self, part: str, step: int | None) -> None:
        self.bursts.enter_part(part, step)

    def next_repetition(self) -> None:
        self.repetition, self.phase = self.repetition + 1, None

    def stop(self, comm: MPI.Intracomm) -> None:
        """End the last phase, and take the last samples. Collective; may be called again."""
        with self.bursts.paused():
            comm.Barrier()
        self.bursts.stop()
        if self.timeline.end_seconds is None:
            self.timeline.end_seconds = self.now_seconds()
        self.usage()
        self.timeline = comm.bcast(self.timeline)
        self._stop_sampler()

    def samples(self) -> NodeSamples:
        samples = NodeSamples(self._sample_file.lines() if self._sample_file else ())
        samples.origin_ns = self.origin_ns
        return samples

    def interval_cpu_seconds(self) -> Floats:
        """This process's CPU time, all threads and time in MPI included, in each interval."""
        marks_ns, cpu_seconds = np.array(self._cpu_marks).T
        marks_seconds = (marks_ns - self.origin_ns) / 1e9
        return np.diff(np.interp(self.timeline.boundaries, marks_seconds, cpu_seconds))

    def usage(self) -> tuple[float, float, int]:
        """CPU seconds, and mean and peak bytes of memory, as they were at the first `stop`."""
        if self._usage is None:
            self._mark()
            # Resident memory at the end of each phase is weighted by the phase's length.
            marks_ns, resident_bytes = np.array(self._memory_marks, float).T
            mean_bytes = float(np.average(resident_bytes[1:], weights=np.diff(marks_ns)))
            self._usage = time.process_time(), mean_bytes, machine.peak_memory_bytes()
        return self._usage

    def close(self, keep_samples: bool = False) -> None:
        self.bursts.close()
        self._stop_sampler()
        if self.reads_meters and not keep_samples:
            self.logbook.discard_samples(self.node)

    def _mark(self) -> None:
        now_ns = time.monotonic_ns()
        self._cpu_marks.append((now_ns, time.process_time()))
        if now_ns - self._memory_marks[-1][0] > _MEMORY_GAP_NS or not self._memory_marks[1:]:
            self._memory_marks.append((now_ns, psutil.Process().memory_info().rss))
        self._sample_now()

    def _sample_now(self) -> None:
        if self._sampler:
            self._sampler.sample_now()

    def _stop_sampler(self) -> None:
        if self._sampler and self._sample_file:
            self._sampler.stop()
            self._sample_file.close()
        self._sampler = None
