from pathlib import Path

import numpy as np
import pytest

from solvemeter import InputError
from solvemeter.benchmarks.campaign.collect import read_job_files
from solvemeter.benchmarks.campaign.journal import Journal

FOLDER = Path("sweep.campaign")
PATH = FOLDER / "journal.jsonl"


def submit(*jobs):
    with (journal := Journal(FOLDER)).locked():
        for job in jobs:
            attempt = journal.begin(journal.next_attempt(job), "local", None)
            attempt.folder.mkdir(parents=True)
            journal.accept(attempt, "7")
            journal.close(attempt, "passed")
    return PATH.read_bytes()


def statuses():
    return {job: attempt.status for job, attempt in Journal(FOLDER).attempts.items()}


def test_garbage_anywhere_is_damage_and_not_a_campaign_that_has_yet_to_begin():
    whole, random = submit("a", "b"), np.random.default_rng(0)
    versions = [b"", b"garbage\n", bytes(len(whole)), random.bytes(500), b"{}\n", whole[:200]]
    versions += [whole.split(b"\n", 1)[1], whole.replace(b"ended", b"endef")]
    for place in range(0, len(whole) - 64, 9):
        versions += [
            whole[:place] + fill + whole[place + 64 :] for fill in (random.bytes(64), bytes(64))
        ]
    for content in versions:
        PATH.write_bytes(content)
        with pytest.raises(InputError, match=r"journal\.jsonl is damaged"):
            statuses()


@pytest.mark.parametrize("padding", [b"", bytes(30)])
def test_a_line_that_a_crash_cut_anywhere_is_passed_over_then_and_later(padding):
    whole = submit("a")
    for cut in range(2, len(whole.splitlines()[-1])):
        PATH.write_bytes(whole[:-cut] + padding)
        assert statuses() == {"a": None}
        submit()
        assert statuses() == {"a": None}


def test_a_jobs_damaged_file_is_named_where_a_missing_one_is_not():
    assert read_job_files(Path()).problems == []
    Path("run.h5").write_bytes(b"garbage")
    assert "run.h5 is damaged" in read_job_files(Path()).problems[0]
