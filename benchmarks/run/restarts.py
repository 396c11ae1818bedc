"""The restart policy, which decides from a run's attempts so far whether to start it again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

from solvemeter.harness.records.configuration import RunConfig

_MAX_ATTEMPTS_WITHOUT_PROGRESS = 4
_MIN_START_SECONDS, _MAX_START_SECONDS = 60, 900


@dataclass
class Attempt:
    """What the supervisor knows about one attempt, which is one launch of a run's ranks."""

    has_started_mpi: bool = False
    has_reported_progress: bool = False
    #: Whether the solver reached encoding or elimination, and so accepted its input.
    has_loaded_system: bool = False
    #: Whether a process died while MPI was starting, or MPI did not start in time.
    failed_in_start: bool = False
    #: Whether the ranks recorded a final status in the spool.
    has_outcome: bool = False
    #: Whether that status is `unrecoverable` after a loss that was not an injected fault.
    has_outside_loss: bool = False
    #: A description of a rank's crash, if Open MPI printed one.
    crash: str | None = None
    #: The message with which the ranks refused their input.
    refusal: str | None = None
    #: The status that a rank reported as it aborted the job, if any did.
    status: str | None = None
    error: str = ""
    #: The messages about what went wrong in saving x.
    problems: list[str] = field(default_factory=list)
    lost_hosts: list[str] = field(default_factory=list)
    has_hosts_left: bool = True
    #: Whether the attempt changed the checkpoints on disk, which counts as progress.
    gained_checkpoint: bool = False


class Decision(NamedTuple):
    """The decision after an attempt: to finish the run with `status`, or to restart if it is None.

    `cause` says why the attempt ended.
    """

    status: str | None
    cause: str


def can_restart(config: RunConfig) -> bool:
    """Return whether a run may be started again, which needs kill mode or checkpoints on disk."""
    return config.kills or config.checkpoint_dir is not None


def host_check_seconds(config: RunConfig) -> int:
    """Return how long to wait for MPI to start before checking whether the hosts are alive."""
    return max(_MIN_START_SECONDS, math.ceil(config.recovery_timeout_seconds))


def start_timeout_seconds(config: RunConfig) -> int:
    """Return how long MPI may take to start before the attempt is abandoned.

    That is `host_check_seconds`, but at least 15 minutes for a run that cannot be restarted.
    """
    return max(host_check_seconds(config), 0 if can_restart(config) else _MAX_START_SECONDS)


def is_outcome_final(config: RunConfig, attempt: Attempt) -> bool:
    """Return whether the ranks recorded a status in this attempt that ends the whole run.

    Injected faults beyond the tolerance are meant to fail, so their status is final. A restart may
    overcome a loss from outside, if the run has checkpoints on disk or a rank crashed.
    """
    may_restart = attempt.has_outside_loss and (config.checkpoint_dir or attempt.crash)
    return attempt.has_outcome and not may_restart


def has_lost_hosts(attempts: Sequence[Attempt]) -> bool:
    """Return whether the last attempt left hosts that did not answer and that count as lost.

    They do not count if it was the first attempt, it made no progress, and no host answers. The
    launcher is then more likely at fault than the hosts.
    """
    last = attempts[-1]
    return bool(
        last.lost_hosts and (last.has_hosts_left or last.has_reported_progress or attempts[1:])
    )


def decide(config: RunConfig, attempts: Sequence[Attempt]) -> Decision:
    """Decide whether to restart the run or give up, after an attempt without a final status."""
    last = attempts[-1]
    if last.refusal:
        return Decision("unrecoverable", f"the run cannot start again: {last.refusal}")
    if has_lost_hosts(attempts):
        cause = _describe_loss(last)
        if config.checkpoint_dir and last.has_hosts_left:
            return Decision(None, cause)
        remedy = "; with --checkpoint-dir it would have been started again"
        return Decision("unrecoverable", cause + remedy * last.has_hosts_left)
    if last.status == "failed":  # An error in the program itself would only recur.
        return Decision("failed", last.error)

    is_protected = config.checkpoint_dir or (config.kills and config.tolerance)
    # If the first launch never started MPI, assume a mistake in it, such as a mistyped option.
    has_worked = last.has_started_mpi or last.status or attempts[1:]
    if not ((is_protected and has_worked) or (can_restart(config) and last.failed_in_start)):
        return Decision(last.status or ("unrecoverable" if config.kills else "failed"), last.error)
    fruitless = takewhile(lambda a: not (a.lost_hosts or a.gained_checkpoint), reversed(attempts))
    is_hopeless = len(list(fruitless)) >= _MAX_ATTEMPTS_WITHOUT_PROGRESS
    return Decision("unrecoverable" if is_hopeless else None, last.error)


def _describe_loss(attempt: Attempt) -> str:
    """Return a message that names the hosts which an attempt lost.

    A host may be unreachable for another reason. So the message includes the attempt's error, if
    the ranks made no progress or one of them reported a failure.
    """
    hosts = attempt.lost_hosts
    loss = f"{', '.join(hosts)} {'were' if hosts[1:] else 'was'} lost"
    return (
        loss
        if attempt.has_reported_progress and not attempt.status
        else f"{loss} ({attempt.error})"
    )
