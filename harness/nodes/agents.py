"""Sampling of a job's nodes from outside its ranks: the local node directly, and others by agents.

An agent is a process that prints its node's samples. The process that owns the run reads that
output and writes it to the spool, so the nodes need no shared directory and no open port.
"""

import json
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from queue import SimpleQueue

import msgspec
from msgspec import Struct

from solvemeter.errors import InputError
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.allocation import short_name
from solvemeter.harness.launch.launched import RANK_VARIABLES
from solvemeter.harness.launch.launchers import Launch, Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.launch.signals import Signals
from solvemeter.harness.machine import cpu_description, node_name
from solvemeter.harness.meters.base import DiscoverySettings
from solvemeter.harness.meters.job_cpu import JobCpu
from solvemeter.harness.meters.sampler import DISCOVERY_SECONDS, READING_SECONDS
from solvemeter.harness.nodes.limits import RESTORE_COMMAND, limits_applied
from solvemeter.harness.nodes.sampling import NodeSampling
from solvemeter.harness.records.configuration import NO_LIMITS, MeasurementOptions, PowerLimits
from solvemeter.harness.spool.directory import SAMPLES, Spool, file_name
from solvemeter.harness.spool.events import Origin

#: The prefixes of an agent's output lines: its messages, and the error that keeps it from starting.
_PREFIX, ERROR_PREFIX = "@agent ", "@refusal "
# An agent's first message is of this kind, and describes its node's CPU.
_CPU = "cpu"
# This prefix removes the launcher's rank variables, so that a command does not take itself for a
# rank. It also keeps a launcher that copies its program to the nodes from copying Python.
_NOT_A_RANK = ("env", *(f"-u{name}" for name in RANK_VARIABLES))
_HEARTBEAT_SECONDS = 0.05
_START_SECONDS, _LAST_SAMPLE_SECONDS, _PROBE_SECONDS, _RESTORE_SECONDS = 120, 4, 10, 30
_AFTER_SIGNAL_SECONDS = 0.3
_MAX_FAILED_STARTS = 2

#: The command for each successive start of the agents, with the hosts that were lost before it.
_Launches = Iterator[tuple[Launch, list[str]]]


class AgentSettings(Struct, frozen=True):
    """The settings with which each node of a run is sampled and its power limits are set.

    `token` identifies the run's output. `job_variable` names the environment variable that marks
    the processes whose CPU time is to be measured.
    """

    token: str
    options: MeasurementOptions
    limits: PowerLimits = NO_LIMITS
    job_variable: str | None = None


@contextmanager
def sampling_this_node(
    settings: AgentSettings, write: Callable[[str], object], job_cpu: JobCpu | None = None
) -> Iterator[None]:
    """Apply the power limits to this node and sample its meters during the block.

    Each line of the sample log is passed to `write`, and the limits are restored afterwards. If
    another process of the run is sampling the node, first wait until it stops, and print empty
    lines to stdout meanwhile.
    """
    sampling = NodeSampling(settings.token)
    while not sampling.take_node():
        os.write(1, b"\n")  # This raises, and ends the wait, once the pipe's reader is gone.
        time.sleep(_HEARTBEAT_SECONDS)
    with limits_applied(settings.limits), job_cpu.watching() if job_cpu else nullcontext():
        meter = job_cpu.meter() if job_cpu else None
        search = DiscoverySettings.of_this_process(settings.options, settings.limits, meter)
        sampling.start(search, write, is_patient=True)
        try:
            yield
        finally:
            sampling.stop()


def run_agent(settings: AgentSettings) -> None:
    """Print this node's samples and clock to stdout until terminated or the pipe is closed.

    The node is held at the requested frequency and power cap meanwhile.
    """

    def emit(line: str | None) -> None:
        os.write(1, f"{_PREFIX}{json.dumps([node_name(), time.monotonic_ns(), line])}\n".encode())

    emit(json.dumps([_CPU, cpu_description()]))
    job_cpu = JobCpu(settings.job_variable) if settings.job_variable else None
    with sampling_this_node(settings, emit, job_cpu):
        while True:
            emit(None)
            time.sleep(_HEARTBEAT_SECONDS)


class Agents:
    """The receiver of the agents' output, which writes their samples and clocks to the spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._lags_ns: dict[str, int] = {}
        self._last_samples_ns: dict[str, dict[str, int]] = defaultdict(dict)
        self._heartbeat_ns: dict[str, int] = {}
        # How long the last reading of each node's meters took, or 0 if it failed.
        self._reading_seconds: dict[tuple[str, str], float] = {}
        self._other_output: deque[str] = deque(maxlen=5)
        self._error = ""
        self.is_listening = self.is_wanted = True
        self.lost_hosts: list[str] = []
        #: The description of the CPU of each node whose agent has started.
        self.cpus: dict[str, str] = {}

    def hosts_lost_at_start(self) -> list[str]:
        """Return the hosts that were lost before their agents had sent a first heartbeat."""
        started = set(map(short_name, list(self._heartbeat_ns)))
        return [host for host in self.lost_hosts if short_name(host) not in started]

    def await_nodes(self, count: int, signals: Signals, seconds: float = _START_SECONDS) -> None:
        """Wait until `count` nodes are being sampled or are known to be lost, or a signal arrives.

        Raise `InputError` if an agent reports an error, the agents exit, or `seconds` pass. Once
        all agents have started, the time that they may wait for a slow meter is added to `seconds`.
        """
        deadline = time.monotonic() + seconds
        while len(self._heartbeat_ns) + len(self.hosts_lost_at_start()) < count:
            if signals.sleep(_HEARTBEAT_SECONDS):
                return
            if self._error:
                raise InputError(self._error)
            have_started = len(self.cpus) >= count
            for_meters = (DISCOVERY_SECONDS + READING_SECONDS) * have_started
            if time.monotonic() > deadline + for_meters or not self.is_listening:
                output_end = f" ({' '.join(self._other_output)})" if self._other_output else ""
                raise InputError(
                    f"only {len(self._heartbeat_ns)} of {count} nodes could be sampled"
                    f"{output_end}; give a --node-launcher that starts one process on each node"
                )

    def await_last_samples(self, is_hurried: bool = False) -> list[str]:
        """Wait for one more sample of every meter, and return the nodes that stopped responding.

        The wait lasts at most 4 s plus two readings of the slowest meter. `is_hurried` shortens it,
        for a job that has received a terminating signal.
        """
        ended_ns = time.monotonic_ns()
        slowest = min(max(self._reading_seconds.copy().values(), default=0), READING_SECONDS)
        # A signal may have terminated the agents too, and the next signal may be SIGKILL.
        seconds = _AFTER_SIGNAL_SECONDS if is_hurried else _LAST_SAMPLE_SECONDS + 2 * slowest

        def is_sampled(node: str) -> bool:
            times_ns = list(self._last_samples_ns[node].values())
            return min(times_ns, default=0) + self._lags_ns[node] > ended_ns

        while time.monotonic_ns() - ended_ns < seconds * 1e9 and self.is_listening:
            if all(map(is_sampled, list(self._heartbeat_ns))):
                break
            time.sleep(_HEARTBEAT_SECONDS)
        return [
            node
            for node, heartbeat_ns in sorted(self._heartbeat_ns.items())
            if heartbeat_ns < ended_ns and not is_sampled(node)
        ]

    def listen(self, lines: "SimpleQueue[str | None]") -> bool:
        """Copy the agents' samples and clock offsets from their output to the spool until it ends.

        Return whether any agent sent a message.
        """
        has_messages = False
        for text in iter(lines.get, None):
            received_ns = time.monotonic_ns()
            try:
                node, sent_ns, line = json.loads(text.partition(_PREFIX)[2])
                record = json.loads(line or "null")
            except ValueError:
                self._other_output += filter(None, [text.strip()])
                self._error = self._error or text.partition(ERROR_PREFIX)[2].strip()
                continue
            if record and record[0] == _CPU:
                self.cpus[node] = record[1]
                continue
            # The message with the least delay gives the best estimate of the clock offset.
            if (lag_ns := received_ns - sent_ns) < self._lags_ns.get(node, lag_ns + 1):
                self._lags_ns[node] = lag_ns
                self._spool.record(Origin(node, self._spool.origin_ns - lag_ns))
            if record is None:
                self._heartbeat_ns[node] = received_ns
            elif self.is_wanted:
                self._spool.take_lines({file_name(node, SAMPLES): [line]})
                if record[0] == "sample":
                    _, meter, time_ns, values = record
                    self._last_samples_ns[node][meter] = time_ns
                    # A sample has the time of the middle of its reading, and is sent at the end.
                    seconds = 2 * (sent_ns - time_ns) / 1e9
                    self._reading_seconds[node, meter] = seconds if any(values) else 0
            has_messages = True
        return has_messages


def launches_by_command(node_launcher: Sequence[str]) -> _Launches:
    """Yield a single launch of the agents by `node_launcher`, the user's --node-launcher command.

    That command must run its arguments once on every node. The launch is paired with an empty list
    of lost hosts.
    """
    yield Launch(list(node_launcher), {}), []


def launches_on_hosts(launcher: Launcher, job: Placement) -> _Launches:
    """Yield launches of the agents: first on all hosts, then on those that are still reachable.

    Each launch is paired with the hosts lost so far. Relaunching is needed because mpiexec
    terminates all agents when it loses one host.
    """
    hosts = job.hosts
    while True:
        yield launcher.plan(job), [host for host in hosts if host not in job.hosts]
        if not (reachable := launcher.reachable_hosts(job.hosts, _PROBE_SECONDS)):
            return
        job = Placement(len(reachable), "agents", reachable)


@contextmanager
def sampling_by_agents(
    spool: Spool, settings: AgentSettings, launches: _Launches
) -> Iterator[Agents]:
    """Run a sampling agent on each node during the block, and restart the agents if they exit.

    Each start takes the next command from `launches`. The agents also apply the power limits in
    `settings`, which are restored afterwards. Their samples go to `spool`. Call `await_nodes` on
    the yielded object to wait until sampling has begun.
    """
    agent = [*_NOT_A_RANK, *processes.SOLVEMETER, "agent"]
    agent.append(json.dumps(msgspec.to_builtins(settings)))
    agents, starting = Agents(spool), threading.Lock()
    with ExitStack() as running:

        def start(launch: Launch, lost_hosts: list[str]) -> "SimpleQueue[str | None]":
            agents.lost_hosts = lost_hosts
            command, environment = [*launch.command, *agent], launch.environment
            if settings.limits != NO_LIMITS:
                # srun kills its tasks before they can restore the limits, so do that separately.
                restore = [*launch.command, *_NOT_A_RANK, *RESTORE_COMMAND]
                running.callback(processes.output_of, restore, environment, _RESTORE_SECONDS)
            stream = processes.streaming(command, environment, start_new_session=True)
            return running.enter_context(stream)[1]

        def listen(lines: "SimpleQueue[str | None]") -> None:
            failed_starts = int(not agents.listen(lines))
            while agents.is_wanted and failed_starts < _MAX_FAILED_STARTS:
                launch = next(launches, None)
                with starting:
                    if launch is None or not agents.is_wanted:
                        break
                    lines = start(*launch)
                failed_starts = 0 if agents.listen(lines) else failed_starts + 1
            agents.is_listening = False

        threading.Thread(target=listen, args=(start(*next(launches)),), daemon=True).start()
        try:
            yield agents
        finally:
            with starting:
                agents.is_wanted = False
