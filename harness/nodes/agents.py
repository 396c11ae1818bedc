"""Sampling a job's nodes from outside its processes: this node itself, and others by agents.

An agent prints its node's samples, and the run's owner puts them into the spool. So the nodes need
no shared folder and no open port.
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
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.job_cpu import JobCpu
from solvemeter.harness.nodes.limits import RESTORE_COMMAND, holding
from solvemeter.harness.nodes.sampling import NodeSampling
from solvemeter.harness.records.configuration import NO_LIMITS, MeasurementOptions, PowerLimits
from solvemeter.harness.spool.directory import SAMPLES, Spool, file_name
from solvemeter.harness.spool.events import Origin

_PREFIX, REFUSAL = "@agent ", "@refusal "
_HEARTBEAT_SECONDS = 0.05
_START_SECONDS, _LAST_SAMPLE_SECONDS, _ANSWER_SECONDS, _RESTORE_SECONDS = 120, 4, 10, 30
_HURRIED_SECONDS = 0.3
_MOST_FRUITLESS_STARTS = 2

#: Each start of the agents, with the hosts that have been lost until then.
Starts = Iterator[tuple[Launch, list[str]]]


class Orders(Struct, frozen=True):
    """What to do on each node. `job_variable` marks the processes whose CPU time is wanted."""

    token: str
    options: MeasurementOptions
    limits: PowerLimits = NO_LIMITS
    job_variable: str | None = None


@contextmanager
def sampling_this_node(
    orders: Orders, write: Callable[[str], object], job_cpu: JobCpu | None = None
) -> Iterator[None]:
    """Hold this node at its limits and sample it, as soon as no other process of the run does."""
    sampling = NodeSampling(orders.token)
    while not sampling.take_node():
        os.write(1, b"\n")  # This fails once nobody listens any more.
        time.sleep(_HEARTBEAT_SECONDS)
    with holding(orders.limits), job_cpu.watching() if job_cpu else nullcontext():
        meter = job_cpu.meter() if job_cpu else None
        sampling.start(Search.of_this_process(orders.options, orders.limits, meter), write)
        try:
            yield
        finally:
            sampling.stop()


def run_agent(orders: Orders) -> None:
    """Print this node's samples and clock, until ended or no longer heard."""

    def emit(line: str | None) -> None:
        os.write(1, f"{_PREFIX}{json.dumps([node_name(), time.monotonic_ns(), line])}\n".encode())

    job_cpu = JobCpu(orders.job_variable) if orders.job_variable else None
    with sampling_this_node(orders, emit, job_cpu):
        while True:
            emit(None)
            time.sleep(_HEARTBEAT_SECONDS)


class Agents:
    """The owner's end of the agents, which passes their samples and clocks on to the spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._lags_ns: dict[str, int] = {}
        self._last_samples_ns: dict[str, dict[str, int]] = defaultdict(dict)
        self._heard_at_ns: dict[str, int] = {}
        self._other_output: deque[str] = deque(maxlen=5)
        self._refusal = ""
        self.is_listening = self.is_wanted = True
        self.lost_hosts: list[str] = []

    def unheard_lost_hosts(self) -> list[str]:
        """Return the hosts that were lost before their agents had begun."""
        heard = set(map(short_name, list(self._heard_at_ns)))
        return [host for host in self.lost_hosts if short_name(host) not in heard]

    def await_nodes(self, count: int, signals: Signals, seconds: float = _START_SECONDS) -> None:
        """Wait until that many nodes are sampled, or a signal has come. Raises `InputError`."""
        deadline = time.monotonic() + seconds
        while len(self._heard_at_ns) + len(self.unheard_lost_hosts()) < count:
            if signals.sleep(_HEARTBEAT_SECONDS):
                return
            if self._refusal:
                raise InputError(self._refusal)
            if time.monotonic() > deadline or not self.is_listening:
                output_end = f" ({' '.join(self._other_output)})" if self._other_output else ""
                raise InputError(
                    f"only {len(self._heard_at_ns)} of {count} nodes could be sampled{output_end}; "
                    "give a --node-launcher that starts one process on each"
                )

    def await_last_samples(self, is_hurried: bool = False) -> list[str]:
        """Wait for a later sample of every meter. Return the nodes that have fallen silent."""
        ended_ns = time.monotonic_ns()
        # A signal may have ended the agents too, and the next one may be SIGKILL.
        seconds = _HURRIED_SECONDS if is_hurried else _LAST_SAMPLE_SECONDS

        def is_sampled(node: str) -> bool:
            times_ns = list(self._last_samples_ns[node].values())
            return min(times_ns, default=0) + self._lags_ns[node] > ended_ns

        while time.monotonic_ns() - ended_ns < seconds * 1e9 and self.is_listening:
            if all(map(is_sampled, list(self._heard_at_ns))):
                break
            time.sleep(_HEARTBEAT_SECONDS)
        return [
            node
            for node, heard_at_ns in sorted(self._heard_at_ns.items())
            if heard_at_ns < ended_ns and not is_sampled(node)
        ]

    def listen(self, lines: "SimpleQueue[str | None]") -> bool:
        """Take in lines until the agents end. Return whether any agent was heard."""
        was_heard = False
        for text in iter(lines.get, None):
            received_ns = time.monotonic_ns()
            try:
                node, sent_ns, line = json.loads(text.partition(_PREFIX)[2])
                record = json.loads(line or "null")
            except ValueError:
                self._other_output += filter(None, [text.strip()])
                self._refusal = self._refusal or text.partition(REFUSAL)[2].strip()
                continue
            # The quickest line bounds the difference of the clocks best.
            if (lag_ns := received_ns - sent_ns) < self._lags_ns.get(node, lag_ns + 1):
                self._lags_ns[node] = lag_ns
                self._spool.record(Origin(node, self._spool.origin_ns - lag_ns))
            if record is None:
                self._heard_at_ns[node] = received_ns
            elif self.is_wanted:
                self._spool.take_lines({file_name(node, SAMPLES): [line]})
                if record[0] == "sample":
                    self._last_samples_ns[node][record[1]] = record[2]
            was_heard = True
        return was_heard


def launches_by_command(node_launcher: Sequence[str]) -> Starts:
    """Yield the one start of the agents by a command that runs its arguments on every node."""
    yield Launch(list(node_launcher), {}), []


def launches_on_hosts(launcher: Launcher, job: Placement) -> Starts:
    """Yield each start of the agents. An mpiexec ends all of them when it loses a host."""
    hosts = job.hosts
    while True:
        yield launcher.plan(job), [host for host in hosts if host not in job.hosts]
        if not (living := launcher.living(job.hosts, _ANSWER_SECONDS)):
            return
        job = Placement(len(living), "agents", living)


@contextmanager
def sampling_by_agents(spool: Spool, orders: Orders, launches: Starts) -> Iterator[Agents]:
    """Start the agents, and start them again if they end before the block does."""
    # An agent is no rank, whatever its launcher tells it.
    agent = ["env", *(f"-u{name}" for name in RANK_VARIABLES), *processes.SOLVEMETER, "agent"]
    agent.append(json.dumps(msgspec.to_builtins(orders)))
    agents, starting = Agents(spool), threading.Lock()
    with ExitStack() as running:

        def start(launch: Launch, lost_hosts: list[str]) -> "SimpleQueue[str | None]":
            agents.lost_hosts = lost_hosts
            command, environment = [*launch.command, *agent], launch.environment
            if orders.limits != NO_LIMITS:
                # srun kills its tasks outright, and with them whatever they would have restored.
                restore = [*launch.command, *RESTORE_COMMAND]
                running.callback(processes.output_of, restore, environment, _RESTORE_SECONDS)
            stream = processes.streaming(command, environment, start_new_session=True)
            return running.enter_context(stream)[1]

        def listen(lines: "SimpleQueue[str | None]") -> None:
            fruitless_starts = int(not agents.listen(lines))
            while agents.is_wanted and fruitless_starts < _MOST_FRUITLESS_STARTS:
                launch = next(launches, None)
                with starting:
                    if launch is None or not agents.is_wanted:
                        break
                    lines = start(*launch)
                fruitless_starts = 0 if agents.listen(lines) else fruitless_starts + 1
            agents.is_listening = False

        threading.Thread(target=listen, args=(start(*next(launches)),), daemon=True).start()
        try:
            yield agents
        finally:
            with starting:
                agents.is_wanted = False
