"""Start-to-end energy of any command.

Which nodes a measured command runs on, as far as that can be known beforehand.
"""

import os
import re
import shutil
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.assembly.saving import recording, save, save_so_far
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.allocation import (
    Hosts,
    available_hosts,
    batch_hosts,
    count_batch_nodes,
    is_this_host,
)
from solvemeter.harness.launch.launched import launched_ranks
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.launch.process_tree import Family
from solvemeter.harness.launch.signals import ENDING, Signals, catching
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.job_cpu import JobCpu
from solvemeter.harness.nodes import agents
from solvemeter.harness.records.configuration import NO_LIMITS, CommandConfig, NodeChoice
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import JOB_VARIABLE, SAMPLES, Spool
from solvemeter.harness.storage.output import Kept

_MPIEXEC = re.compile(r"(?:mpiexec|mpirun|prterun|orterun)(?:\.\w+)?")
_UNREAD_PLACEMENT = re.compile(r"rankfile|configfile|^--app$|^--?rf$", re.IGNORECASE)


@dataclass(frozen=True)
class Coverage:
    """The nodes to sample. `mpiexec` is the command's own, where only that knows of the hosts."""

    count: int = 1
    hosts: Hosts | None = None
    mpiexec: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_local(self) -> bool:
        return self.count == 1 and not self.hosts

    def launcher(self) -> Launcher:
        if self.mpiexec:
            return Launcher.find(program=[self.mpiexec])
        return Launcher.find(
            "srun" if "SLURM_JOB_ID" in os.environ and shutil.which("srun") else None
        )

    def placement(self) -> Placement:
        return Placement(self.count, "agents", self.hosts or {})


def cover(command: Sequence[str], nodes: int | None) -> Coverage:
    """`nodes` is the user's count. A batch job holds its nodes, whatever runs on them."""
    own_words = _launcher_words(command)
    if nodes or count_batch_nodes() > 1:
        count = nodes or count_batch_nodes()
        hosts = batch_hosts() or available_hosts(own_words)
        nearest = sorted(hosts, key=lambda host: not is_this_host(host))[:count]
        return Coverage(count, {host: hosts[host] for host in nearest} if count > 1 else None)
    hosts = available_hosts(own_words)
    lack = f"only {node_name()} was metered"
    if any(map(_UNREAD_PLACEMENT.search, own_words)) or (own_words and ":" in command):
        return Coverage(notes=(f"{lack}; the launcher may have used other hosts",))
    if all(map(is_this_host, hosts)):
        return Coverage()
    if not own_words:
        return Coverage(
            notes=(f"{lack}, though MPI knows of {len(hosts)} hosts; --nodes meters more",)
        )
    note = f"every host named to MPI was metered, whether or not it got ranks: {', '.join(hosts)}"
    return Coverage(len(hosts), hosts, command[0], (note,))


def _launcher_words(command: Sequence[str]) -> list[str]:
    """Those up to the program, if the command is an mpiexec."""
    if not _MPIEXEC.fullmatch(Path(command[0]).name):
        return []
    for place, word in enumerate(command[1:], 1):
        # A value may be the name of a program too, as in `--map-by node` or `--mca plm ssh`.
        is_value = re.search(r"-(?:by|to|\w*file|launcher\S*|bootstrap\S*)$", command[place - 1])
        is_value = is_value or re.fullmatch(r"-\S*(?:mca|env)", command[max(0, place - 2)])
        if shutil.which(word) and not is_value:
            return list(command[:place])
    return list(command)


# A command that outlasts its signal by this long may use all of its grace, and then be killed.
_EARLY_SAVE_SECONDS = 0.5


def measure_command(
    config: CommandConfig, output: Path, force: bool, nodes: NodeChoice, keep_stdout_clear: bool
) -> tuple[int, Kept]:
    """Run the command and write the file. The exit code is the command's, as a shell gives it."""
    with catching() as signals, recording(output, force, config) as spool:
        return Measurement(spool, config, nodes).run(signals, keep_stdout_clear)


class Measurement:
    """A command that is run while its nodes are sampled. A signal ends it, and not the record."""

    def __init__(self, spool: Spool, config: CommandConfig, nodes: NodeChoice) -> None:
        if (launched_ranks() or 1) > 1:
            raise InputError("each rank would count its node again; put the launcher after the --")
        if not shutil.which(program := config.command[0]):
            raise InputError(f"cannot run {program}: it is not found, or not executable")
        self._spool, self._config, self._nodes = spool, config, nodes
        self._coverage = cover(config.command, nodes.count)
        self._job_cpu = JobCpu(JOB_VARIABLE + spool.header.output.token)
        self._agents: agents.Agents | None = None
        self._early_save = threading.Timer(_EARLY_SAVE_SECONDS, save_so_far, [spool])
        self._is_ending = False

    def run(
        self,
        signals: Signals,
        keep_stdout_clear: bool,
        environment: processes.Environment | None = None,
    ) -> tuple[int, Kept]:
        spool = self._spool
        spool.record(events.LimitsAsked(self._nodes.limits))
        spool.start_ticking()
        with ExitStack() as agents_running:
            with ExitStack() as sampling_here:
                self._start_sampling(sampling_here, agents_running, signals)
                began_seconds, idle_seconds = spool.now_seconds(), self._config.idle_seconds
                if not signals.sleep(idle_seconds) and idle_seconds:
                    spool.record(events.Idled(began_seconds, spool.now_seconds()))
                if signals.received:
                    exit_code = 128 + signals.received[0]
                else:
                    exit_code = self._run_command(signals, keep_stdout_clear, environment or {})
                self._await_last_samples()
            # A signal counts even if the command, which got it too, was quicker to exit with 0.
            for number in signals.received:
                if number in ENDING or exit_code == 128 + number:
                    spool.record(events.Signalled(number.name))
            signals.listener = lambda _: None
            self._early_save.cancel()
            if self._early_save.is_alive():
                self._early_save.join()
            # Ending the agents may take seconds, which a job that was terminated does not have.
            return exit_code, save(spool)

    def _start_sampling(self, here: ExitStack, by_agents: ExitStack, signals: Signals) -> None:
        spool, nodes, coverage = self._spool, self._nodes, self._coverage
        options = self._config.measurement_options()
        orders = agents.Orders(
            spool.header.output.token, options, nodes.limits, self._job_cpu.variable
        )
        if nodes.launcher or not coverage.is_local:
            try:
                launches = agents.launches_by_command(nodes.launcher)
                if not nodes.launcher:
                    launches = agents.launches_on_hosts(coverage.launcher(), coverage.placement())
                started = by_agents.enter_context(
                    agents.sampling_by_agents(spool, orders, launches)
                )
                started.await_nodes(coverage.count, signals)
                self._agents = started
            except InputError as error:
                if nodes.launcher or not coverage.mpiexec or nodes.limits != NO_LIMITS:
                    raise
                # Hosts that run the command need not have this Python.
                by_agents.close()
                spool.discard_samples()
                coverage = Coverage(notes=(f"only {node_name()} was metered, since {error}",))
        if not self._agents:
            write = spool.journal(node_name(), SAMPLES).write
            here.enter_context(agents.sampling_this_node(orders, write, self._job_cpu))
        for note in coverage.notes:
            spool.record(events.Noted(note))

    def _run_command(
        self, signals: Signals, keep_stdout_clear: bool, environment: processes.Environment
    ) -> int:
        spool, command, job_cpu = self._spool, self._config.command, self._job_cpu
        marked = {**environment, job_cpu.variable: str(spool.folder)}
        stdout = sys.stderr if keep_stdout_clear else None
        processes.adopt_orphans()
        spool.record(events.Launched(spool.now_seconds()))
        with processes.running(command, marked, stdout=stdout) as process:
            family = Family(process, job_cpu.variable, job_cpu.add_reaped)
            signals.listener = lambda number: self._pass_on(number, family)
            for number in signals.received[:]:
                self._pass_on(number, family)
            exit_code = family.wait()
        # The tasks of srun are children of its daemon, so their CPU time can only be sampled.
        has_all_cpu_time = not self._agents and Path(command[0]).name != "srun"
        spool.record(events.Exited(spool.now_seconds(), exit_code, has_all_cpu_time))
        if signals.received:
            family.end()
        family.reap_orphans()
        return exit_code

    def _pass_on(self, number: signal.Signals, family: Family) -> None:
        if number in ENDING and not self._is_ending:
            self._is_ending = True
            self._spool.record(events.Signalled(number.name), at_once=False)
            self._early_save.start()
        family.pass_on(number)

    def _await_last_samples(self) -> None:
        if self._agents:
            silent = self._agents.await_last_samples(self._is_ending)
            for node in self._agents.unheard_lost_hosts() + ([] if self._is_ending else silent):
                self._spool.record(events.HostLost(node))
