"""What a spool says has happened: the run's settings, its processes, and how it ended."""

from collections import defaultdict
from functools import cached_property
from operator import attrgetter
from typing import cast

import msgspec

from solvemeter.errors import HarnessError
from solvemeter.harness.assembly.processes import Events, Process
from solvemeter.harness.faults.injection import FaultLog
from solvemeter.harness.meters.sample_log import NodeSamples, without_early_samples
from solvemeter.harness.spool import events
from solvemeter.harness.spool.events import Ended, Exited, ProcessEvent, parse_event
from solvemeter.harness.spool.folder import EVENTS, SAMPLES, Spool
from solvemeter.harness.storage.configuration import MeasurementOptions
from solvemeter.harness.storage.result import INTERRUPTED
from solvemeter.harness.storage.run_file import KINDS


class History(Events):
    """Every event of a spool. Samples and bursts are many, so they are read when they are used."""

    def __init__(self, spool: Spool) -> None:
        super().__init__()
        self.spool, self.unreadable_lines = spool, 0
        by_name = defaultdict[str, Process](Process)
        for journal in spool.read_journals(EVENTS).values():
            parsed = [parse_event(line) for line in journal.lines() if line]
            self.unreadable_lines += parsed[:-1].count(None)  # A kill may have cut the last one.
            for event in filter(None, parsed):
                subject = by_name[event.process] if isinstance(event, ProcessEvent) else self
                subject.add(event)
        if not self.all(events.Described):
            raise HarnessError(f"{spool.folder} ends before its run had begun; remove it")
        self.description = max(self.all(events.Described), key=attrgetter("seconds"))
        self.kind = self.description.kind
        self.processes = [each for each in by_name.values() if each.all(events.Joined)]
        self.attempt = len(self.all(events.Restarted))
        self._origins_ns = self._find_origins()
        closed = {c.name for p in self.processes for c in p.all(events.Control) if c.level == -1}
        for process in self.processes:
            process.origin_ns, process.closed_names = self._origins_ns[process.joined.node], closed
        self._samples = spool.read_journals(SAMPLES)

    @cached_property
    def config(self) -> MeasurementOptions:
        config = msgspec.convert(self.description.configuration, KINDS[self.kind][0])
        return cast(MeasurementOptions, config)

    @property
    def is_around_command(self) -> bool:
        """Whether `measure` or `trace` owns the run, which then lasts as long as its command."""
        return self.kind != "monitor" and bool(self.all(events.Launched))

    @property
    def ended(self) -> Ended | None:
        """What ended the last attempt: its verdict, or else the first cause that was given."""
        endings = [each for each in self.all(Ended) if each.attempt == self.attempt]
        return min(endings, key=lambda each: (not each.is_verdict, each.seconds), default=None)

    @property
    def lost_hosts(self) -> list[str]:
        return list(dict.fromkeys(each.host for each in self.all(events.HostLost)))

    def outcome(self) -> tuple[str, str | None]:
        """Return the run's status, and its error."""
        ended, exited, signals = self.ended, self.last(Exited), self.all(events.Signalled)
        if signals and not (ended and ended.is_verdict):
            return INTERRUPTED, f"the job was ended by {signals[0].name}"
        if ended:
            return ended.status, ended.error
        if not exited:
            return INTERRUPTED, "the job was killed; the run ends at its last sample"
        if lost := self.lost_hosts:
            return INTERRUPTED, f"{', '.join(lost)} {'were' if lost[1:] else 'was'} lost"
        if exited.exit_code or self.kind not in ("command", "traced"):
            return "failed", f"the command's exit code was {exited.exit_code}"
        if self._was_cut_off():
            return INTERRUPTED, "the ranks were killed, although the command's exit code was 0"
        return "completed", None

    def _was_cut_off(self) -> bool:
        """Return whether the last MPI job of a trace has no rank that ended by itself."""
        starts = [p.seconds(e.time_ns) for p in self.processes for e in p.all(events.Started)]
        ends = (
            p.seconds(e.time_ns)
            for p in self.processes
            for e in (*p.all(events.Left), *p.all(events.Quit))
        )
        return bool(starts) and max(ends, default=0) < max(starts)

    def nodes(self) -> list[str]:
        """Return the job's nodes: those of its ranks in their order, then the others."""
        seats = [(p.joined.attempt, p.seat.rank, p.joined.node) for p in self.processes if p.seat]
        used = [*(node for *_, node in sorted(seats)), *(p.joined.node for p in self.processes)]
        used += (node for each in self.all(events.Spread) for node in each.nodes)
        sampled = set(self._samples) & self._origins_ns.keys()
        # The supervisor of a solve samples its own host, which its launcher may then not use.
        if used and not self.is_around_command:
            sampled &= {each.node for each in self.all(events.Origin)}
        return list(dict.fromkeys([*used, *sorted(sampled)]))

    def samples(self, node: str, last_only: bool = False) -> NodeSamples | None:
        if node not in self._samples or node not in self._origins_ns:
            return None
        lines = self._samples[node].lines()
        samples = NodeSamples(without_early_samples(lines) if last_only else lines)
        samples.origin_ns = self._origins_ns[node]
        return samples

    def fault_logs(self) -> dict[int, FaultLog]:
        """Return the latest account of each repetition's faults, with the time of every step."""
        logs: dict[int, FaultLog] = {}
        for event in sorted(self.all(events.Faulted), key=attrgetter("attempt", "seconds")):
            times = logs.get(event.repetition, event.log).step_times_seconds
            times.update(event.log.step_times_seconds)
            logs[event.repetition], event.log.step_times_seconds = event.log, times
        return logs

    def _find_origins(self) -> dict[str, int]:
        """Take each node's clock from MPI, or else from its agent, or else the time of day."""
        header = self.spool.header
        origins_ns = {
            joined.node: joined.time_ns - (joined.unix_ns - header.origin_unix_ns)
            for joined in (process.joined for process in self.processes)
        }
        origins = sorted(self.all(events.Origin), key=attrgetter("by_mpi"))
        origins_ns |= {each.node: each.origin_ns for each in origins}
        if not any(each.by_mpi and each.node == header.node for each in origins):
            origins_ns[header.node] = header.origin_ns
        return origins_ns
