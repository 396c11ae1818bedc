"""Start-to-end energy of any command."""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec.structs import asdict

from solvemeter.errors import InputError
from solvemeter.harness.energy.timeline import Timeline
from solvemeter.harness.launch import processes
from solvemeter.harness.launch.family import run_to_end
from solvemeter.harness.launch.launched import launched_ranks
from solvemeter.harness.machine import node_name
from solvemeter.harness.meters.base import Search
from solvemeter.harness.meters.sampler import Sampler
from solvemeter.harness.nodes.agents import sampling_by_command, sampling_hosts
from solvemeter.harness.nodes.coverage import Coverage, cover
from solvemeter.harness.nodes.limits import holding, with_limits_as_read
from solvemeter.harness.nodes.node_run import SampledNode, write_node_run
from solvemeter.harness.storage.configuration import (
    NO_LIMITS,
    CommandConfig,
    MeasurementOptions,
    NodeChoice,
)
from solvemeter.harness.storage.output import Kept, Output
from solvemeter.harness.storage.result import CommandResult

_Finish = Callable[[int], list[SampledNode]]


@dataclass(frozen=True)
class SampledRun:
    """A command that has ended. Its result has no time or energy yet."""

    timeline: Timeline
    nodes: list[SampledNode]
    result: CommandResult


def measure_command(
    command: Sequence[str],
    output: Output,
    options: MeasurementOptions,
    nodes: NodeChoice,
    keep_stdout_clear: bool,
) -> tuple[int, Kept]:
    """Run the command and write the file. The exit code is the command's, as a shell gives it."""
    run = run_sampled(command, options, nodes, keep_stdout_clear)
    config = CommandConfig(command=tuple(command), **asdict(options))
    kept = output.keep(lambda to: write_node_run(to, run.nodes, run.timeline, config, run.result))
    return run.result.exit_code, kept


def run_sampled(
    command: Sequence[str],
    options: MeasurementOptions,
    nodes: NodeChoice,
    keep_stdout_clear: bool,
    environment: processes.Environment | None = None,
) -> SampledRun:
    if (launched_ranks() or 1) > 1:
        raise InputError("each rank would count its node again; put the launcher after the --")
    if not shutil.which(command[0]):
        raise InputError(f"cannot run {command[0]}: it is not found, or not executable")
    coverage = cover(command, nodes.count)
    with ExitStack() as sampling:
        try:
            finish = sampling.enter_context(_sampling(options, coverage, nodes))
        except InputError as error:
            if nodes.launcher or not coverage.mpiexec or nodes.limits != NO_LIMITS:
                raise
            # Hosts that run the command need not have this Python.
            coverage = Coverage(notes=(f"only {node_name()} was metered, since {error}",))
            finish = sampling.enter_context(_sampling(options, coverage, nodes))
        origin_ns, timeline = time.monotonic_ns(), Timeline(time.time())

        def now_seconds() -> float:
            return (time.monotonic_ns() - origin_ns) / 1e9

        if options.idle_seconds:
            time.sleep(options.idle_seconds)
            timeline.idle_span = 0, now_seconds()
        timeline.begin("command", 0, now_seconds())
        exit_code, usage = run_to_end(command, environment, keep_stdout_clear)
        timeline.end_seconds = now_seconds()
        sampled = finish(origin_ns)

    # The tasks of srun are children of its daemon, so their CPU time is not in the command's.
    has_all_cpu_time = coverage.is_local and Path(command[0]).name != "srun"
    cpu_seconds = usage.ru_utime + usage.ru_stime if has_all_cpu_time else None
    sampled[0].job_cpu_seconds = cpu_seconds
    result = CommandResult(
        status="failed" if exit_code else "completed",
        error=f"the command's exit code was {exit_code}" if exit_code else None,
        exit_code=exit_code,
        cpu_seconds=cpu_seconds,
        notes=coverage.notes,
    )
    result = with_limits_as_read(result, nodes.limits, sampled)
    return SampledRun(timeline, sampled, result)


@contextmanager
def _sampling(
    options: MeasurementOptions, coverage: Coverage, nodes: NodeChoice
) -> Iterator[_Finish]:
    limits = nodes.limits
    if nodes.launcher:
        with sampling_by_command(nodes.launcher, coverage.count, options, limits) as agents:
            yield agents.finish
        return
    if not coverage.is_local:
        with sampling_hosts(coverage.launcher(), coverage.placement(), options, limits) as agents:
            yield agents.finish
        return
    with holding(limits):
        node = SampledNode(node_name(), psutil.cpu_count() or 1)
        sampler = Sampler(Search.of_this_process(options, limits), node.samples.add)

        def finish(origin_ns: int) -> list[SampledNode]:
            sampler.stop()
            node.samples.origin_ns = origin_ns
            return [node]

        yield finish
