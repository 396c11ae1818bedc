"""The `measure` command, which runs any command and measures the energy of its nodes meanwhile.

The nodes are determined beforehand, from the batch allocation or the command's own mpiexec options.
If the command then starts a launcher that can use other hosts, the energy is marked as partial.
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

from msgspec.structs import replace

from solvemeter.errors import InputError
from solvemeter.harness.assembly.saving import recording, save, save_so_far
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.allocation import (
    Hosts,
    available_hosts,
    batch_hosts,
    count_batch_nodes,
    is_this_host,
    short_name,
    split_off_hosts,
)
from solvemeter.harness.launch.launched import launched_ranks
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.linkage import notes_on_command
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.launch.process_tree import ProcessTree
from solvemeter.harness.launch.reach import mpiexec_words
from solvemeter.harness.launch.signals import TERMINATING_SIGNALS, Signals, catching_signals
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.job_cpu import JobCpu
from solvemeter.harness.nodes import agents
from solvemeter.harness.nodes.launcher_watch import watching_launchers
from solvemeter.harness.records.configuration import NO_LIMITS, CommandConfig, NodeChoice
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import JOB_VARIABLE, SAMPLES, Spool
from solvemeter.harness.storage.output import SavedResult

# Outside an allocation, each of these commands makes one, on nodes that cannot be known beforehand.
_ALLOCATING_COMMANDS = ("srun", "salloc", "sbatch")
# Options of mpiexec that place ranks through a file that solvemeter does not parse.
_UNSUPPORTED_PLACEMENT_OPTION = re.compile(r"rankfile|configfile|^--app$|^--?rf$", re.IGNORECASE)
# A command that still runs this long after a signal may use up the scheduler's grace period and get
# the job killed, so the results so far are saved.
_EARLY_SAVE_SECONDS = 0.5


@dataclass(frozen=True)
class _Coverage:
    """The nodes to sample for a measured command, with notes on hosts that may be missed.

    `mpiexec` is the command's own launcher. It is set if the hosts come from that launcher and not
    from a batch allocation.
    """

    count: int = 1
    hosts: Hosts | None = None
    mpiexec: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def is_local(self) -> bool:
        return self.count == 1 and not self.hosts

    def launcher(self) -> Launcher:
        """Return the launcher that starts the sampling agents on the nodes."""
        if self.mpiexec:
            return Launcher.find(program=[self.mpiexec])
        return Launcher.find(
            "srun" if "SLURM_JOB_ID" in os.environ and shutil.which("srun") else None
        )

    def placement(self) -> Placement:
        return Placement(self.count, "agents", self.hosts or {})


def measure_command(
    config: CommandConfig, output: Path, force: bool, nodes: NodeChoice, keep_stdout_clear: bool
) -> tuple[int, SavedResult]:
    """Run a command while measuring its nodes' energy, and save the run file.

    Return the command's exit code as a shell would report it, and where the result was saved.
    `keep_stdout_clear` redirects the command's stdout to stderr. `force` allows an existing
    `output` to be replaced. `nodes` also holds the power limits to apply.
    """
    with catching_signals() as signals, recording(output, force, config) as spool:
        return Measurement(spool, config, nodes).run(signals, keep_stdout_clear)


class Measurement:
    """An execution of a command, during which its nodes' meters are sampled into a spool.

    A terminating signal is forwarded to the command, and the measurements are still saved. The
    constructor raises `InputError` if the command is not found, if it would run on nodes that
    Slurm has yet to choose, or if this process is one of several ranks.
    """

    def __init__(self, spool: Spool, config: CommandConfig, nodes: NodeChoice) -> None:
        if (launched_ranks() or 1) > 1:
            cause = "this command was started on several ranks, which would each meter their node"
            raise InputError(f"{cause}; put the launcher after the --")
        if not shutil.which(program := config.command[0]):
            raise InputError(f"cannot run {program}: it is not found, or not executable")
        name = Path(program).name
        if name in _ALLOCATING_COMMANDS and not ("SLURM_JOB_ID" in os.environ or nodes.launcher):
            raise InputError(
                f"{name} would run on nodes that Slurm has not chosen yet, so they cannot be "
                "metered; run solvemeter itself under salloc or sbatch"
            )
        self._spool, self._config, self._nodes = spool, config, nodes
        self._coverage = _plan_coverage(config.command, nodes.count)
        self._job_cpu = JobCpu(JOB_VARIABLE + spool.header.output.token)
        self._agents: agents.Agents | None = None
        self._early_save = threading.Timer(_EARLY_SAVE_SECONDS, save_so_far, [spool])
        self._is_ending = False

    def run(
        self,
        signals: Signals,
        keep_stdout_clear: bool,
        environment: processes.Environment | None = None,
    ) -> tuple[int, SavedResult]:
        """Sample the nodes, run the command and save the run file.

        Return the command's exit code and where the result was saved. `environment` holds changes
        to the command's environment, and `keep_stdout_clear` redirects its stdout to stderr. The
        power limits are applied, and any idle period is measured, before the command starts.
        """
        spool = self._spool
        spool.record(events.LimitsAsked(self._nodes.limits))
        for note in notes_on_command(self._config.command):
            spool.record(events.Noted(note))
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
            # Record a signal even if the command, which also received it, exited with 0 first.
            for number in signals.received:
                if number in TERMINATING_SIGNALS or exit_code == 128 + number:
                    spool.record(events.Signalled(number.name))
            signals.listener = lambda _: None
            self._early_save.cancel()
            if self._early_save.is_alive():
                self._early_save.join()
            # Save before stopping the agents, which may take longer than a terminated job has left.
            return exit_code, save(spool)

    def _start_sampling(self, here: ExitStack, by_agents: ExitStack, signals: Signals) -> None:
        """Start sampling the nodes through agents, or only this node from this process.

        The clean-up is registered on `by_agents` in the first case, and on `here` in the second.
        This also applies the power limits, and waits until the nodes are being sampled.
        """
        spool, nodes, coverage = self._spool, self._nodes, self._coverage
        options = self._config.measurement_options()
        settings = agents.AgentSettings(
            spool.header.output.token, options, nodes.limits, self._job_cpu.variable
        )
        if nodes.launcher or not coverage.is_local:
            try:
                launches = agents.launches_by_command(nodes.launcher)
                if not nodes.launcher:
                    launches = agents.launches_on_hosts(coverage.launcher(), coverage.placement())
                started = by_agents.enter_context(
                    agents.sampling_by_agents(spool, settings, launches)
                )
                started.await_nodes(coverage.count, signals)
                self._agents = started
            except InputError as error:
                others = [host for host in coverage.hosts or () if not is_this_host(host)]
                can_fall_back = coverage.mpiexec and len(others) < coverage.count
                if nodes.launcher or not can_fall_back or nodes.limits != NO_LIMITS:
                    raise
                # The command's hosts may lack this Python, so fall back on sampling only this node.
                by_agents.close()
                spool.discard_samples()
                spool.record(events.Spread(others))
                coverage = _Coverage(notes=(f"only {node_name()} was metered, since {error}",))
        if not self._agents:
            write = spool.journal(node_name(), SAMPLES).write
            here.enter_context(agents.sampling_this_node(settings, write, self._job_cpu))
        for note in coverage.notes:
            spool.record(events.Noted(note))
        if cpus := self._cpus_elsewhere():
            described = spool.recorded(events.Described)[-1]
            provenance = replace(described.provenance, cpu=cpus[min(cpus)])
            spool.record(replace(described, seconds=spool.now_seconds(), provenance=provenance))

    def _cpus_elsewhere(self) -> dict[str, str]:
        """Return each metered node's CPU if this node is not metered, and otherwise nothing."""
        cpus = dict(self._agents.cpus) if self._agents else {}
        return {} if node_name() in cpus else cpus

    def _is_metered(self, host: str) -> bool:
        """Return whether a host is sampled, under the name that a launcher has for it."""
        if not self._agents:
            return is_this_host(host)
        names = list(self._agents.cpus)
        # A --node-launcher need not choose the hosts that were planned for --nodes.
        if not (self._nodes.launcher and self._nodes.count):
            names += self._coverage.hosts or ()
        is_here = is_this_host(host) and node_name() in names
        return is_here or short_name(host) in map(short_name, names)

    def _run_command(
        self, signals: Signals, keep_stdout_clear: bool, environment: processes.Environment
    ) -> int:
        spool, command, job_cpu = self._spool, self._config.command, self._job_cpu
        marked = {**environment, job_cpu.variable: str(spool.folder)}
        stdout = sys.stderr if keep_stdout_clear else None
        processes.adopt_orphans()
        with watching_launchers(command, job_cpu.variable, self._is_metered, spool.record):
            spool.record(events.Launched(spool.now_seconds()))
            with processes.running(command, marked, stdout=stdout) as process:
                tree = ProcessTree(process, job_cpu.variable, job_cpu.reap)
                signals.listener = lambda number: self._forward_signal(number, tree)
                for number in signals.received[:]:
                    self._forward_signal(number, tree)
                exit_code = tree.wait()
            # The tasks of srun are children of its daemon, so their CPU time can only be sampled.
            has_all_cpu_time = not self._agents and Path(command[0]).name != "srun"
            spool.record(events.Exited(spool.now_seconds(), exit_code, has_all_cpu_time))
        if signals.received:
            tree.terminate()
        tree.reap_orphans()
        is_launcher = Path(command[0]).name == "srun" or mpiexec_words(command)
        if self._cpus_elsewhere() and not (is_launcher or self._nodes.launcher):
            spool.record(events.RanOutside(node_name(), job_cpu.read()[0]))
        return exit_code

    def _forward_signal(self, number: signal.Signals, tree: ProcessTree) -> None:
        """Forward a signal to the command, and schedule a save at the first terminating signal."""
        if number in TERMINATING_SIGNALS and not self._is_ending:
            self._is_ending = True
            self._spool.record(events.Signalled(number.name), at_once=False)
            self._early_save.start()
        tree.forward_signal(number)

    def _await_last_samples(self) -> None:
        """Wait for the agents' last samples, and record the hosts that were lost.

        After a terminating signal, a host that sends no last samples does not count as lost.
        """
        if self._agents:
            silent = self._agents.await_last_samples(self._is_ending)
            for node in self._agents.hosts_lost_at_start() + ([] if self._is_ending else silent):
                self._spool.record(events.HostLost(node))


def _plan_coverage(command: Sequence[str], nodes: int | None) -> _Coverage:
    """Decide which nodes to sample for a command. `nodes` is the value of --nodes, if given.

    With --nodes, that many are sampled, and this node is preferred. Without it, all nodes of a
    batch allocation are sampled, because the job occupies them whether or not the command uses
    them. This node need not be one of them, since salloc runs its shell where it was typed. Outside
    an allocation, an mpiexec command's hosts are sampled if they can be determined, or else only
    this node. Hosts that the command names also take precedence over an allocation of one node.
    """
    launcher_words = mpiexec_words(command)
    is_elsewhere = not all(map(is_this_host, batch_hosts()))
    if (
        nodes
        or count_batch_nodes() > 1
        or (is_elsewhere and not split_off_hosts(launcher_words)[1])
    ):
        count = nodes or count_batch_nodes()
        hosts = batch_hosts() or available_hosts(launcher_words)
        nearest = sorted(hosts, key=lambda host: not is_this_host(host))[:count]
        is_local = count == 1 and all(map(is_this_host, nearest))
        return _Coverage(count, None if is_local else {host: hosts[host] for host in nearest})
    hosts = available_hosts(launcher_words)
    only_local = f"only {node_name()} was metered"
    if any(map(_UNSUPPORTED_PLACEMENT_OPTION.search, launcher_words)) or (
        launcher_words and ":" in command
    ):
        return _Coverage(notes=(f"{only_local}; the launcher may have used other hosts",))
    if all(map(is_this_host, hosts)):
        return _Coverage()
    if not launcher_words:
        return _Coverage(
            notes=(
                f"{only_local}, though MPI knows of {len(hosts)} hosts; pass --nodes to meter more",
            )
        )
    note = f"every host named to MPI was metered, whether or not it got ranks: {', '.join(hosts)}"
    return _Coverage(len(hosts), hosts, command[0], (note,))
