"""A command that answers a scheduler's signal with exit code 0 has not completed."""

from pathlib import Path

import pytest

from solvemeter.benchmarks.campaign.attempt import ENDED, LOG, RESULT, Attempt
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.harness.records.result import Provenance
from solvemeter.harness.storage.run_file import KINDS, create_run_file

from support.campaigns import collected, write_campaign
from support.commands import result_of, solvemeter, wait_until

GRACEFUL_COMMAND = """
command = "sh -c 'trap \\"exit 0\\" TERM; touch {folder}/ready; sleep 99 & wait'"
compute_ranks = 1
"""
SLURM_MARK = "slurmstepd: error: *** JOB 7 ON a CANCELLED AT 2025-01-01 DUE TO TIME LIMIT ***"


@pytest.mark.parametrize("kind", ["command", "traced"])
@pytest.mark.parametrize(
    ("log", "exit_code", "status", "after_cancelling"),
    [
        ("", "0", "completed", "completed"),
        ("", "", "completed", "cancelled"),
        ("", "143", "vanished", "cancelled"),
        (SLURM_MARK, "143", "timeout", "cancelled"),
        (SLURM_MARK, "0", "timeout", "timeout"),
        ("=>> PBS: job killed: walltime 75 exceeded limit 60", "", "timeout", "cancelled"),
        ("TERM_RUNLIMIT: job killed after reaching LSF run time", "143", "timeout", "cancelled"),
    ],
)
def test_the_status_of_a_command_that_exited_with_0(kind, log, exit_code, status, after_cancelling):
    config, result = KINDS[kind]
    with create_run_file(Path(RESULT)) as writer:
        records = config(command=("app",)), Provenance(), result(status="completed", exit_code=0)
        writer.add_records(*records)
    Path(LOG).write_text(log)
    Path(ENDED).write_text(exit_code)
    attempt = Attempt("job", 1, "label", Path(), 0.0)
    assert (attempt.final_status(), attempt.status_after_cancelling()) == (status, after_cancelling)


@pytest.mark.slow
def test_a_local_command_at_its_wall_time():
    path = write_campaign(GRACEFUL_COMMAND, "wall_time = '00:00:05'")
    assert result_of("campaign submit", path, exit_code=1)["statuses"] == {"timeout": 1}
    assert collected(path)["jobs"]["status"].to_list() == ["timeout"]


def test_a_traced_local_command_that_is_cancelled():
    path = write_campaign(f"{GRACEFUL_COMMAND}\nrecording = 'trace'")
    solvemeter("campaign submit --no-wait", path)
    wait_until(lambda: list(Path().rglob("ready")))
    campaign = Campaign(path)
    campaign.cancel()
    (attempt,) = campaign.journal.attempts.values()
    assert (attempt.recorded_status(), attempt.status) == ("interrupted", "cancelled")
