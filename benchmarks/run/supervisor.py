"""The supervisor, which launches a run's ranks from outside MPI and restarts them if need be.

Open MPI terminates a job that loses a host, even under ULFM. So, as with SCR and FTI, a process
outside MPI starts the job again. The supervisor follows each attempt through the launcher's output,
and writes the result file however the run ends.
"""

import math
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

import psutil
from msgspec import structs

from solvemeter.benchmarks.run import restarts
from solvemeter.benchmarks.run.launch_settings import LaunchSettings
from solvemeter.benchmarks.run.outputs import RunOutputs
from solvemeter.benchmarks.run.problem import Problem
from solvemeter.benchmarks.run.reporting import EventReporter, Reporter, parse_event, rank_command
from solvemeter.benchmarks.run.restarts import Attempt
from solvemeter.errors import InputError
from solvemeter.harness.assembly.history import History
from solvemeter.harness.assembly.saving import save
from solvemeter.harness.launch import openmpi, processes
from solvemeter.harness.launch.allocation import is_this_host
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.launch.signals import Signals
from solvemeter.harness.machine import node_name
from solvemeter.harness.nodes import agents
from solvemeter.harness.records.configuration import NO_LIMITS
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import SAMPLES, SETTLING_SECONDS, Spool
from solvemeter.harness.storage.output import SavedResult
from solvemeter.solvers.resilience.disk import every_checkpoint_in

_POLL_SECONDS = 0.05
_EXIT_GRACE_SECONDS = 3
_MIN_ANSWER_SECONDS = 5
# If a node's agent takes longer than this to start, the ranks sample that node.
_AGENTS_START_SECONDS = 10


class FinishedRun(NamedTuple):
    """The end of a supervised run: its saved result, its status, and any interrupting signal."""

    saved: SavedResult
    status: str
    signal: int | None


class Supervisor:
    """The process outside MPI that starts and restarts a run's ranks, and writes its result."""

    def __init__(
        self,
        problem: Problem,
        job: Placement,
        outputs: RunOutputs,
        reporter: Reporter,
        signals: Signals,
    ) -> None:
        self._spool, self._solution = outputs
        self._config, self._job, self._reporter = problem.config, job, reporter
        self._launcher = Launcher.from_options(problem.config)
        self._attempts: list[Attempt] = []
        self._signals = signals
        self._began = time.monotonic()
        self._spool.record(events.Planned(-1, problem.planned_result()))

    def run(self) -> FinishedRun:
        """Make attempts until the run has a final status, and write its result file.

        The file is written even if the ranks fail or die. Raises `InputError` if the ranks of the
        first attempt refuse the input.
        """
        spool = self._spool
        spool.start_ticking()
        # The file is written before the launchers are terminated, which may take seconds.
        with ExitStack() as launchers:
            with ExitStack() as sampling_here:
                sampling = (
                    None if spool.is_guest else self._start_sampling(sampling_here, launchers)
                )
                while not (status := self._run_attempt(launchers.enter_context(ExitStack()))):
                    pass
                number = self._signals.received[0] if status == INTERRUPTED else None
                if sampling:
                    sampling.await_last_samples(is_hurried=number is not None)
            saved = save(spool)
        problems = tuple(self._attempts[-1].problems) if self._attempts else ()
        return FinishedRun(
            structs.replace(saved, problems=saved.problems + problems), status, number
        )

    def _start_sampling(self, here: ExitStack, launchers: ExitStack) -> agents.Agents | None:
        """Start sampling the nodes from outside MPI, and return the agents if any were started.

        This covers the times at which no rank can sample: before MPI has started, and between
        attempts. A run on this host alone is sampled by this process. A run on other hosts gets
        agents only if it can be restarted or has power limits, which the sampler of each node
        applies. This process's sampling stops when `here` closes, and the agents stop when
        `launchers` closes.
        """
        spool, job, limits = self._spool, self._job, self._config.limits
        options = self._config.measurement_options()
        orders = agents.AgentSettings(spool.header.output.token, options, limits)
        if all(map(is_this_host, job.hosts)):
            write = spool.journal(node_name(), SAMPLES).write
            here.enter_context(agents.sampling_this_node(orders, write))
        elif restarts.can_restart(self._config) or limits != NO_LIMITS:
            hosts = {host: job.hosts[host] for host in job.ranks_by_host}
            starts = agents.launches_on_hosts(
                self._launcher, Placement(len(hosts), "agents", hosts)
            )
            sampling = launchers.enter_context(agents.sampling_by_agents(spool, orders, starts))
            if limits != NO_LIMITS:
                sampling.await_nodes(len(hosts), self._signals)
            with suppress(InputError):
                sampling.await_nodes(len(hosts), self._signals, _AGENTS_START_SECONDS)
            return sampling
        return None

    def _run_attempt(self, launcher: ExitStack) -> str | None:
        """Launch the ranks once, and return the run's final status, or None to restart it.

        The launcher's process is registered in `launcher` for cleanup. Before a restart, lost hosts
        are dropped from the job. Raises `InputError` if the ranks of the first attempt refuse the
        input.
        """
        spool, config, number = self._spool, self._config, len(self._attempts)
        attempt, earlier_checkpoints = Attempt(), self._checkpoints()
        self._attempts.append(attempt)
        spool.record(events.AttemptBegan(spool.now_seconds()))
        if not self._signals.received:
            self._launch_ranks(attempt, launcher)
        ended_seconds = spool.now_seconds()
        if not self._signals.received:
            launcher.close()
        if attempt.refusal and number == 0:
            raise InputError(attempt.refusal)
        if (status := self._read_outcome(attempt)) and restarts.is_outcome_final(config, attempt):
            return status

        attempt.gained_checkpoint = self._checkpoints() != earlier_checkpoints
        self._drop_lost_hosts(attempt)
        if self._signals.sleep(SETTLING_SECONDS):  # A batch system may signal the ranks first.
            spool.record(events.Signalled(self._signals.received[0].name))
            spool.record(events.Ended(spool.now_seconds(), INTERRUPTED, None, number))
            time.sleep(SETTLING_SECONDS)
            return self._read_outcome(attempt) or INTERRUPTED
        for host in attempt.lost_hosts if restarts.has_lost_hosts(self._attempts) else ():
            spool.record(events.HostLost(host))
        decision = restarts.decide(config, self._attempts)
        if decision.status:
            spool.record(events.Ended(ended_seconds, decision.status, decision.cause, number))
            return status or decision.status
        spool.record(events.Restarted(ended_seconds, decision.cause))
        self._reporter.note(f"{decision.cause}; starting again")
        # Until the ranks have loaded the system, the checkpoints may be those of another run.
        if config.checkpoint_dir and attempt.has_loaded_system:
            self._config = structs.replace(config, resume=True)
        return None

    def _launch_ranks(self, attempt: Attempt, launcher: ExitStack) -> None:
        """Start the launcher, and follow its output until the attempt ends or fails to start."""
        config, job, start = self._config, self._job, self._launcher.plan(self._job)
        command = [*start.command, *rank_command(EventReporter(), config, self._launch_settings())]
        environment = start.environment | (openmpi.LOG_STATES if job.ulfm else {})
        if not job.hosts:
            # Killed ranks leave temporary files behind, so give them a directory that is removed.
            scratch = tempfile.TemporaryDirectory(prefix="solvemeter-", ignore_cleanup_errors=True)
            environment["TMPDIR"] = launcher.enter_context(scratch)
        began = checked = time.monotonic()

        def keep_waiting() -> bool:
            nonlocal checked
            if self._signals.received or attempt.has_started_mpi or attempt.has_reported_progress:
                return not self._signals.received
            # A launcher waits for ever for a host that falls silent while MPI starts.
            if time.monotonic() - checked > restarts.host_check_seconds(config):
                self._drop_lost_hosts(attempt)
                checked, waited = time.monotonic(), time.monotonic() - began
                if attempt.lost_hosts or waited > restarts.start_timeout_seconds(config):
                    attempt.failed_in_start = True
                    attempt.error = f"MPI had not started after {waited:.0f} s"
            return not attempt.failed_in_start

        stream = launcher.enter_context(processes.streaming(command, environment))
        _follow_output(*stream, attempt, self._spool, self._reporter, keep_waiting)

    def _read_outcome(self, attempt: Attempt) -> str | None:
        """Return the status that the ranks recorded for a finished solve, or None if there is none.

        If there is one, `attempt` gains the error and whether the solve was unrecoverable after a
        loss that was not injected. The spool is read because the ranks may have died before they
        could report the status.
        """
        history = History(self._spool)
        if not (history.ended and history.ended.is_verdict):
            return None
        status, logs = history.ended.status, history.fault_logs().values()
        from_outside = any(not loss.injected for log in logs for loss in log.losses)
        attempt.has_outcome = True
        attempt.has_outside_loss = status == "unrecoverable" and from_outside
        attempt.error = attempt.crash or history.ended.error or ""
        return status

    def _launch_settings(self) -> LaunchSettings:
        job, number = self._job, len(self._attempts) - 1
        places = tuple(job.hosts), job.ranks_by_host if job.hosts else {}
        earlier = number, time.monotonic() - self._began if number else 0.0
        return LaunchSettings(self._spool.header, self._solution, True, True, *places, *earlier)

    def _checkpoints(self) -> list[Path]:
        directory = self._config.checkpoint_dir
        return every_checkpoint_in(Path(directory)) if directory else []

    def _drop_lost_hosts(self, attempt: Attempt) -> None:
        """Probe the hosts, and move those that do not answer from the job to `attempt.lost_hosts`.

        Probing may take a while, so a signal cuts it short.
        """
        hosts, answers = self._job.hosts, []
        seconds = max(self._config.recovery_timeout_seconds / 2, _MIN_ANSWER_SECONDS)
        prober = threading.Thread(
            target=lambda: answers.append(self._launcher.reachable_hosts(hosts, seconds)),
            daemon=True,
        )
        if hosts and not self._signals.received:
            prober.start()
        while prober.is_alive() and not self._signals.sleep(SETTLING_SECONDS):
            pass
        for living in answers[:1]:
            self._job, attempt.has_hosts_left = replace(self._job, hosts=living), bool(living)
            attempt.lost_hosts += [host for host in hosts if host not in living]


def _follow_output(
    launcher: "subprocess.Popen[str]",
    lines: "SimpleQueue[str | None]",
    attempt: Attempt,
    spool: Spool,
    reporter: Reporter,
    keep_waiting: Callable[[], bool],
) -> None:
    """Read the launcher's output until the attempt ends, and record its events in `attempt`.

    Progress is passed on to `reporter`. Reading stops as soon as `keep_waiting` returns False. If
    the launcher has exited by then, any processes that it left behind are killed.
    """
    other_output, process_tree = deque[str](maxlen=50), list[psutil.Process]()
    exit_deadline = math.inf

    def should_read() -> bool:
        return time.monotonic() < exit_deadline and keep_waiting()

    for line in _lines(launcher, lines, should_read):
        if crash := openmpi.CRASH_LINE.search(line):
            attempt.crash = f"a rank crashed: {crash[1].lower()}"
        match parse_event(line):
            case ["started"]:
                attempt.has_started_mpi, process_tree = True, processes.descendants(launcher)
            case ["progress", phase, fraction]:
                attempt.has_reported_progress = True
                attempt.has_loaded_system |= phase in ("encode", "solve")
                reporter.progress(phase, fraction)
            case ["spool", journal, missing]:
                spool.take_lines({journal: [missing]})
            case ["finish", problems]:
                attempt.problems = problems
                exit_deadline = min(exit_deadline, time.monotonic() + _EXIT_GRACE_SECONDS)
            case ["refuse", message]:
                attempt.refusal = message
                return
            case ["fail", status, error]:
                attempt.status, attempt.error = status, error
                return
            case _ if openmpi.DEATH_LINE.search(line) and not attempt.has_reported_progress:
                attempt.failed_in_start = True
                attempt.error = "a process died while MPI was starting"
                return
            case _ if not line.strip() or openmpi.STATE_LINE.search(line):
                pass
            case _ if os.environ.get("SOLVEMETER_TRACEBACK"):
                sys.stderr.write(line)
            case _:
                other_output.append(line)
    if launcher.poll() is not None:
        # When Open MPI loses another host, it leaves this host's ranks running.
        processes.kill_all(process_tree)
    output_end = processes.output_tail("".join(other_output))
    no_result = f"the ranks ended without a result: {output_end}"
    attempt.error = attempt.error or attempt.crash or no_result


def _lines(
    launcher: "subprocess.Popen[str]",
    lines: "SimpleQueue[str | None]",
    keep_waiting: Callable[[], bool],
) -> Iterator[str]:
    """Yield the launcher's lines of output, until it has exited or `keep_waiting` returns False.

    The end of the file is not awaited, since the launcher's children may keep its output open.
    """
    while keep_waiting():
        has_ended = launcher.poll() is not None
        try:
            line = lines.get(timeout=_POLL_SECONDS)
        except Empty:
            if has_ended:
                return
            continue
        if line is None:
            with suppress(subprocess.TimeoutExpired):
                launcher.wait(_EXIT_GRACE_SECONDS)
            return
        yield line
