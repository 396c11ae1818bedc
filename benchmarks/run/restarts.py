"""Whether to start a run again, as a function of how its attempts have ended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from solvemeter.harness.records.configuration import RunConfig

MOST_FRUITLESS_ATTEMPTS = 4
_LEAST_START_SECONDS, _SLOWEST_START_SECONDS = 60, 900


@dataclass
class Attempt:
    """How one start of the ranks went. `status` is what a rank said of its failure, if one could.

    `is_accident` says that the verdict is `unrecoverable` because of a loss from outside.
    """

    has_started_mpi: bool = False
    has_begun: bool = False
    has_loaded: bool = False
    failed_in_start: bool = False
    has_verdict: bool = False
    is_accident: bool = False
    crash: str | None = None
    refusal: str | None = None
    status: str | None = None
    error: str = ""
    #: What went wrong with the file of the solution.
    problems: list[str] = field(default_factory=list)
    lost_hosts: list[str] = field(default_factory=list)
    has_hosts_left: bool = True
    gained_checkpoint: bool = False


class Decision(NamedTuple):
    """What follows an attempt: the run's final status, or None if the run starts again.

    `cause` says why the attempt ended.
    """

    status: str | None
    cause: str


def can_restart(config: RunConfig) -> bool:
    return config.kills or config.checkpoint_dir is not None


def check_seconds(config: RunConfig) -> int:
    """Return how long MPI may take to start before its hosts are asked whether they live."""
    return max(_LEAST_START_SECONDS, math.ceil(config.recovery_timeout_seconds))


def start_seconds(config: RunConfig) -> int:
    """Return how long MPI may take to start. A run that cannot start again is more patient."""
    return max(check_seconds(config), 0 if can_restart(config) else _SLOWEST_START_SECONDS)


def verdict_stands(config: RunConfig, attempt: Attempt) -> bool:
    """Return whether the attempt's verdict is that of the whole run.

    A schedule of faults beyond the tolerance is meant to fail. An accident may be overcome.
    """
    may_be_overcome = attempt.is_accident and (config.checkpoint_dir or attempt.crash)
    return attempt.has_verdict and not may_be_overcome


def has_lost_hosts(attempts: Sequence[Attempt]) -> bool:
    """Return whether the hosts that did not answer after the last attempt count as lost.

    A launcher that never started a process on any host is more likely at fault than they are.
    """
    last = attempts[-1]
    return bool(last.lost_hosts and (last.has_hosts_left or last.has_begun or attempts[1:]))


def decide(config: RunConfig, attempts: Sequence[Attempt]) -> Decision:
    """Say what follows the last attempt, which has no verdict that stands."""
    last = attempts[-1]
    if last.refusal:
        return Decision("unrecoverable", f"the run cannot start again: {last.refusal}")
    if has_lost_hosts(attempts):
        cause = _describe_loss(last)
        if config.checkpoint_dir and last.has_hosts_left:
            return Decision(None, cause)
        remedy = "; with --checkpoint-dir it would have been started again"
        return Decision("unrecoverable", cause + remedy * last.has_hosts_left)
    if last.status == "failed":  # An error of the program's own would only come again.
        return Decision("failed", last.error)

    is_protected = config.checkpoint_dir or (config.kills and config.tolerance)
    # A launch that has never worked has a mistake in it, such as a mistyped option.
    has_worked = last.has_started_mpi or last.status or attempts[1:]
    if not ((is_protected and has_worked) or (can_restart(config) and last.failed_in_start)):
        return Decision(last.status or ("unrecoverable" if config.kills else "failed"), last.error)
    fruitless = takewhile(lambda a: not (a.lost_hosts or a.gained_checkpoint), reversed(attempts))
    is_hopeless = len(list(fruitless)) >= MOST_FRUITLESS_ATTEMPTS
    return Decision("unrecoverable" if is_hopeless else None, last.error)


def _describe_loss(attempt: Attempt) -> str:
    """Say which hosts were lost.

    A host may be unreachable for another reason, so the launcher's words are kept.
    """
    hosts = attempt.lost_hosts
    loss = f"{', '.join(hosts)} {'were' if hosts[1:] else 'was'} lost"
    return loss if attempt.has_begun and not attempt.status else f"{loss} ({attempt.error})"
