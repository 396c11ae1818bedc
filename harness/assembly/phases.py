"""Building the timeline of a whole job: its phases, and the time at which its record ends."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from solvemeter.harness.assembly.history import History, Process
from solvemeter.harness.energy.node import MAX_FILLED_FRACTION, Timeline, covered_until
from solvemeter.harness.records.result import SHUTDOWN, STARTUP
from solvemeter.harness.spool import events

RESTART = "restart"
#: Samples that end within this time of each other were cut off by the same event.
SAME_END_SECONDS = 1.5


class _Change(NamedTuple):
    """The time at which the job entered a phase."""

    seconds: float
    phase: str
    repetition: int = 0


def timeline_of(history: History, ranks: Mapping[int, Process]) -> Timeline:
    """Return the job's timeline of phases, which follows its first rank if it has ranks."""
    idled, changes = history.last(events.Idled), list(_changes(history, ranks))
    timeline = Timeline(history.spool.header.origin_unix_ns / 1e9)
    timeline.idle_span = (idled.start_seconds, idled.end_seconds) if idled else None
    start_seconds = changes[0].seconds if changes else 0
    end_seconds = _end_seconds(history) or _cut_off_seconds(history, start_seconds)
    for seconds, phase, repetition in changes:
        seconds = max(seconds, idled.end_seconds if idled else 0)
        if seconds < end_seconds:
            timeline.begin(phase, repetition, seconds)
    timeline.end_seconds = end_seconds
    return timeline


def _leaders(history: History) -> list[tuple[int, Process]]:
    """Return each process whose phases defined the job's, as (since_ns, process), in time order.

    Such a process was rank 0 from `since_ns` on, by its own clock. There are several after a
    restart or the death of rank 0.
    """
    terms = [(lead.time_ns, each) for each in history.processes for lead in each.all(events.Leads)]
    return sorted(terms, key=lambda term: term[1].seconds(term[0]))


def _changes(history: History, ranks: Mapping[int, Process]) -> Iterator[_Change]:
    """Yield the job's changes of phase, for any kind of run.

    `ranks` maps each rank's number to its process. A trace follows the first of them.
    """
    launched = history.last(events.Launched)
    if history.kind == "monitor":
        yield _Change(launched.seconds if launched else 0, "monitor")
        return
    if history.kind in ("command", "traced") and not ranks:
        yield from [_Change(launched.seconds, "command")] if launched else ()
        return
    if launched:
        yield _Change(launched.seconds, STARTUP)
    if history.kind == "traced":
        first = next(iter(ranks.values()))
        yield from (_Change(first.seconds(mark.time_ns), mark.phase) for mark in first.marks[1:])
        ends = [each.seconds(each.left.time_ns) for each in ranks.values() if each.left]
        if len(ends) == max(len(ranks), first.assignment.ranks if first.assignment else 0):
            yield _Change(max(ends), SHUTDOWN)
        return
    yield from _changes_of_attempts(history)
    if launched and (seconds := _ranks_end_seconds(history)):
        yield _Change(seconds, SHUTDOWN)


def _changes_of_attempts(history: History) -> Iterator[_Change]:
    """Yield the changes of phase of a solve or a session, over all of its attempts.

    The launch of the ranks is a phase too if the run was restarted, or if no rank entered a phase.
    """
    terms, restarts = _leaders(history), history.all(events.Restarted)
    for attempt in range(history.attempt + 1):
        changes = [
            _Change(process.seconds(mark.time_ns), mark.phase, mark.repetition)
            for since_ns, process in terms
            for mark in process.marks
            if process.joined.attempt == attempt and mark.time_ns >= since_ns
        ]
        if attempt == 0 and (restarts or not changes):
            phase = RESTART if restarts and not changes else STARTUP
            yield from (_Change(e.seconds, phase) for e in history.all(events.AttemptBegan)[:1])
        yield from changes
        yield from (_Change(each.seconds, RESTART) for each in restarts[attempt : attempt + 1])


def _ranks_end_seconds(history: History) -> float | None:
    """Return when rank 0 of the last attempt finished recording, or None if it did not.

    The time is on the job's clock.
    """
    for _, process in _leaders(history)[-1:]:
        if process.left and process.joined.attempt == history.attempt:
            return process.seconds(process.left.time_ns)
    return None


def _end_seconds(history: History) -> float | None:
    """Return the run's recorded end time on the job's clock, or None if it was killed first."""
    if history.wraps_command:
        exited = history.last(events.Exited)
        return exited.seconds if exited else None
    if history.kind == "monitor" and history.ended:
        return history.ended.seconds
    return _ranks_end_seconds(history)


def _cut_off_seconds(history: History, start_seconds: float) -> float:
    """Return the end time to use for a run that was killed.

    That is the last moment at which all nodes that survived to the end were sampled, or the end of
    a repetition that finished just after it. `start_seconds` is when the run began.
    """
    ended = None if history.wraps_command else history.ended
    signs_of_life = [process.seconds(process.clocked()[-1][0]) for process in history.processes]
    # The time of each node's last reading in the run, and the time up to which its meters cover it.
    readings: list[tuple[float, float]] = []
    of_nodes = (history.samples(node, last_only=True) for node in history.nodes())
    for samples in filter(None, of_nodes):
        metered = [series for series in samples.series.values() if series.sensor.component]
        if last := samples.last_seconds_of(metered):
            covered = min(covered_until(samples, each, last - start_seconds) for each in metered)
            # A session's sampler stops when its rank dies, and a slow meter answers later.
            stopped = (samples.stop_ns - samples.origin_ns) / 1e9
            readings.append((min(last, stopped), covered))
        signs_of_life.append(samples.last_seconds)
    lasts = [last for last, _ in readings]
    latest = ended.seconds if ended else max(lasts or signs_of_life, default=0)
    recent = [each for each in readings if each[0] > max(latest - SAME_END_SECONDS, start_seconds)]
    seconds = min([latest, *(last for last, _ in recent)])
    # Include a repetition that finished just after that, if little energy has to be extrapolated.
    limit = seconds + (seconds - start_seconds) * MAX_FILLED_FRACTION / 2
    limit = min([limit, *(covered for _, covered in recent)])
    return max([seconds, *(s.seconds for s in history.all(events.Solved) if s.seconds <= limit)])
