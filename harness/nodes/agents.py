"""Sampling every node of an allocation.

An agent on each node prints its samples, so the nodes need no shared folder and no open port.
"""

import json
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import psutil
from msgspec.structs import asdict

from solvemeter.errors import InputError
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.launchers import Launch, Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.nodes.limits import RESTORE_COMMAND, holding
from solvemeter.harness.nodes.node_run import SampledNode
from solvemeter.harness.storage.configuration import NO_LIMITS, MeasurementOptions, PowerLimits

_PREFIX, REFUSAL = "@agent ", "@refusal "
_HEARTBEAT_SECONDS = 0.05
_START_SECONDS, _LAST_SAMPLE_SECONDS, _ANSWER_SECONDS, _RESTORE_SECONDS = 120, 4, 10, 30


def run_agent(options: MeasurementOptions, limits: PowerLimits) -> None:
    """Print this node's samples and clock, until ended or no longer heard."""
    identity = node_name(), os.getpid(), psutil.cpu_count()

    def emit(line: str | None) -> None:
        os.write(1, f"{_PREFIX}{json.dumps([*identity, time.monotonic_ns(), line])}\n".encode())

    with holding(limits):
        Sampler(Search.of_this_process(options, limits), emit)
        while True:
            emit(None)
            time.sleep(_HEARTBEAT_SECONDS)


class Agents:
    """The listening side. A second agent on a node is ignored, so that each node counts once."""

    def __init__(self) -> None:
        self._nodes: dict[str, SampledNode] = {}
        self._pids: dict[str, int] = {}
        self._lags_ns: dict[str, int] = {}
        self._sampling: set[str] = set()
        self._other_output: deque[str] = deque(maxlen=5)
        self._refusal = ""
        self._lock = threading.Lock()
        self.has_begun = self.has_finished = False

    def await_nodes(self, count: int, listener: threading.Thread) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while len(self._sampling) < count:
            if time.monotonic() > deadline or not listener.is_alive() or self._refusal:
                if self._refusal:
                    raise InputError(self._refusal)
                output_end = f" ({' '.join(self._other_output)})" if self._other_output else ""
                raise InputError(
                    f"only {len(self._sampling)} of {count} nodes could be sampled{output_end}; "
                    "give a --node-launcher that starts one process on each"
                )
            time.sleep(_HEARTBEAT_SECONDS)
        self.has_begun = True

    def finish(self, origin_ns: int) -> list[SampledNode]:
        """Wait for a later sample of every sensor. `origin_ns` is the run's zero on this clock."""
        ended_ns = time.monotonic_ns()
        while time.monotonic_ns() - ended_ns < _LAST_SAMPLE_SECONDS * 1e9:
            with self._lock:
                if all(self._has_samples_after(name, ended_ns) for name in self._nodes):
                    break
            time.sleep(_HEARTBEAT_SECONDS)
        with self._lock:
            self.has_finished = True
        for name, node in self._nodes.items():
            node.samples.origin_ns = origin_ns - self._lags_ns[name]
            node.is_lost = (node.samples.last_ns or 0) + self._lags_ns[name] < ended_ns
        return [self._nodes[name] for name in sorted(self._nodes)]

    def listen(self, lines: "SimpleQueue[str | None]") -> None:
        """Until the agents end. Others may then take over."""
        self._pids.clear()
        for text in iter(lines.get, None):
            received_ns = time.monotonic_ns()
            try:
                name, pid, cpus, sent_ns, line = json.loads(text.partition(_PREFIX)[2])
            except ValueError:
                self._other_output.append(text.strip())
                self._refusal = self._refusal or text.partition(REFUSAL)[2].strip()
                continue
            with self._lock:
                if self.has_finished or self._pids.setdefault(name, pid) != pid:
                    continue
                node = self._nodes.setdefault(name, SampledNode(name, cpus))
                # The quickest line bounds the difference of the clocks best.
                lag_ns = received_ns - sent_ns
                self._lags_ns[name] = min(lag_ns, self._lags_ns.get(name, lag_ns))
                if line is None:
                    self._sampling.add(name)
                else:
                    node.samples.add(line)

    def _has_samples_after(self, name: str, time_ns: int) -> bool:
        return all(
            series.times_ns and series.times_ns[-1] + self._lags_ns[name] > time_ns
            for series in self._nodes[name].samples.series.values()
        )


@contextmanager
def sampling_by_command(
    node_launcher: Sequence[str], count: int, options: MeasurementOptions, limits: PowerLimits
) -> Iterator[Agents]:
    """`node_launcher` starts its arguments once on each of `count` nodes."""
    with _sampling(iter([Launch(list(node_launcher), {})]), count, options, limits) as agents:
        yield agents


@contextmanager
def sampling_hosts(
    launcher: Launcher, job: Placement, options: MeasurementOptions, limits: PowerLimits
) -> Iterator[Agents]:
    """An mpiexec ends every agent when it loses a host, so they start again on the others."""

    def launches(job: Placement) -> Iterator[Launch]:
        yield launcher.plan(job)
        living = launcher.living(job.hosts, _ANSWER_SECONDS)
        if 0 < len(living) < len(job.hosts):
            yield from launches(Placement(len(living), "agents", living))

    with _sampling(launches(job), job.ranks, options, limits) as agents:
        yield agents


@contextmanager
def _sampling(
    launches: Iterator[Launch], count: int, options: MeasurementOptions, limits: PowerLimits
) -> Iterator[Agents]:
    agent = [*processes.SOLVEMETER, "agent", json.dumps([asdict(options), asdict(limits)])]
    agents = Agents()
    with ExitStack() as running:

        def start(launch: Launch) -> "SimpleQueue[str | None]":
            command, environment = [*launch.command, *agent], launch.environment
            if limits != NO_LIMITS:
                # srun kills its tasks outright, and with them whatever they would have restored.
                restore = [*launch.command, *RESTORE_COMMAND]
                running.callback(processes.output_of, restore, environment, _RESTORE_SECONDS)
            stream = processes.streaming(command, environment, start_new_session=True)
            return running.enter_context(stream)[1]

        def listen(lines: "SimpleQueue[str | None]") -> None:
            agents.listen(lines)
            while agents.has_begun and not agents.has_finished and (launch := next(launches, None)):
                agents.listen(start(launch))

        listener = threading.Thread(target=listen, args=(start(next(launches)),), daemon=True)
        listener.start()
        try:
            agents.await_nodes(count, listener)
            yield agents
        finally:
            agents.has_finished = True
