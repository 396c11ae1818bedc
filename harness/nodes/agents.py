"""Sampling every node of an allocation.

An agent on each node prints its samples, so the nodes need no shared folder and no open port.
"""

import json
import os
import shutil
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from queue import SimpleQueue

import psutil
from msgspec.structs import asdict

from solvemeter.errors import InputError
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launch, plan_launch
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.nodes.node_run import SampledNode
from solvemeter.harness.storage.configuration import MeasurementOptions

_PREFIX = "@agent "
_HEARTBEAT_SECONDS = 0.05
_START_SECONDS, _LAST_SAMPLE_SECONDS = 120, 4


def run_agent(options: MeasurementOptions) -> None:
    """Print this node's samples and clock, until ended or no longer heard."""
    identity = node_name(), os.getpid(), psutil.cpu_count()

    def emit(line: str | None) -> None:
        os.write(1, f"{_PREFIX}{json.dumps([*identity, time.monotonic_ns(), line])}\n".encode())

    Sampler(Search.of_this_process(options), emit)
    while True:
        emit(None)
        time.sleep(_HEARTBEAT_SECONDS)


class Agents:
    """The listening side. A second agent on a node is ignored, so that each node counts once."""

    def __init__(self, lines: "SimpleQueue[str | None]") -> None:
        self._nodes: dict[str, SampledNode] = {}
        self._pids: dict[str, int] = {}
        self._lags_ns: dict[str, int] = {}
        self._sampling: set[str] = set()
        self._other_output: deque[str] = deque(maxlen=5)
        self._lock = threading.Lock()
        self._listener = threading.Thread(target=self._listen, args=(lines,), daemon=True)
        self._listener.start()

    def await_nodes(self, count: int) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while len(self._sampling) < count:
            if time.monotonic() > deadline or not self._listener.is_alive():
                output_end = f" ({' '.join(self._other_output)})" if self._other_output else ""
                raise InputError(
                    f"only {len(self._sampling)} of {count} nodes could be sampled{output_end}; "
                    "give a --node-launcher that starts one process on each"
                )
            time.sleep(_HEARTBEAT_SECONDS)

    def finish(self, origin_ns: int) -> list[SampledNode]:
        """Wait for a later sample of every sensor. `origin_ns` is the run's zero on this clock."""
        ended_ns = time.monotonic_ns()
        while time.monotonic_ns() - ended_ns < _LAST_SAMPLE_SECONDS * 1e9:
            with self._lock:
                if self._has_samples_after(ended_ns):
                    break
            time.sleep(_HEARTBEAT_SECONDS)
        with self._lock:
            nodes, self._nodes = self._nodes, {}
        for name, node in nodes.items():
            node.origin_ns = origin_ns - self._lags_ns[name]
        return [nodes[name] for name in sorted(nodes)]

    def _has_samples_after(self, time_ns: int) -> bool:
        return all(
            series.times_ns and series.times_ns[-1] + self._lags_ns[name] > time_ns
            for name, node in self._nodes.items()
            for series in node.samples.series.values()
        )

    def _listen(self, lines: "SimpleQueue[str | None]") -> None:
        for text in iter(lines.get, None):
            received_ns = time.monotonic_ns()
            try:
                name, pid, cpus, sent_ns, line = json.loads(text.partition(_PREFIX)[2])
            except ValueError:
                self._other_output.append(text.strip())
                continue
            if self._pids.setdefault(name, pid) != pid:
                continue
            with self._lock:
                node = self._nodes.setdefault(name, SampledNode(name, cpus))
                # The quickest line bounds the difference of the clocks best.
                lag_ns = received_ns - sent_ns
                self._lags_ns[name] = min(lag_ns, self._lags_ns.get(name, lag_ns))
                if line is None:
                    self._sampling.add(name)
                else:
                    node.samples.add(line)


@contextmanager
def sampling_nodes(
    launcher: Sequence[str], count: int, options: MeasurementOptions
) -> Iterator[Agents]:
    """`launcher` starts its arguments once on each node; by default, srun or mpiexec does."""
    launch = Launch(list(launcher), {})
    if not launcher:
        has_slurm = "SLURM_JOB_ID" in os.environ and shutil.which("srun")
        launch = plan_launch(Placement(count, "agents", count), "srun" if has_slurm else None)
    command = [*launch.command, *processes.SOLVEMETER, "agent", json.dumps(asdict(options))]
    with processes.streaming(command, launch.environment, start_new_session=True) as (_, lines):
        agents = Agents(lines)
        agents.await_nodes(count)
        yield agents
