"""On a real Slurm. Run: .ci/with-slurm pytest tests/test_slurm.py"""

import os

import pytest

from support.campaigns import AWKWARD, assert_one_after_another, collected, write_campaign
from support.commands import execute, result_of, solvemeter

SLURM = {"SLURM_CONF": os.environ.get("SLURM_CONF", "")}
SITE = "scheduler = 'slurm'\ncores_per_node = 2\nqueue = 'p'\n"
pytestmark = pytest.mark.skipif(
    "SOLVEMETER_TEST_SLURM" not in os.environ, reason="it needs .ci/with-slurm"
)


def test_a_chain_goes_on_past_a_failing_job():
    dimensions = (
        "size = [80, 90]\ncompute_ranks = 2\nfaults = [0, 1]\n[[exclude]]\nsize = 90\nfaults = 1"
    )
    path = write_campaign(dimensions, SITE, AWKWARD)
    assert result_of("campaign submit", path, env=SLURM, exit_code=1)["statuses"] == {
        "passed": 2,
        "unrecoverable": 1,
    }
    jobs = collected(path, env=SLURM)["jobs"]
    assert jobs["status"].to_list() == ["passed", "unrecoverable", "passed"]
    assert jobs["submit_unix_seconds"][2] < jobs["end_unix_seconds"][0]
    assert_one_after_another(jobs)


def test_cancel_empties_the_queue():
    path = write_campaign("size = [80, 90]", f"{SITE}setup = 'sleep 60'")
    solvemeter("campaign submit --no-wait", path, env=SLURM)
    assert "afterany" in execute("squeue", "-h", "-o", "%E", env=SLURM).stdout
    solvemeter("campaign cancel", path, env=SLURM)
    assert execute("squeue", "-h", "-t", "PD,R", env=SLURM).stdout == ""


def test_a_refusal_that_lasts_is_reported():
    path = write_campaign("size = 80", SITE.replace("'p'", "'absent'") + "submit_retries = 1")
    assert "partition" in solvemeter("campaign submit", path, env=SLURM, exit_code=1).stderr
