"""The submitter's logic, against a batch system in memory. No process is launched."""

import shutil

import pytest

from solvemeter.benchmarks.campaign import submitter
from solvemeter.benchmarks.campaign.attempt import ENDED, LOG, RESULT, STARTED
from solvemeter.benchmarks.campaign.campaign import Campaign
from solvemeter.benchmarks.campaign.schedulers import slurm
from solvemeter.benchmarks.campaign.schedulers.base import Refused

from support.campaigns import write_campaign
from support.commands import FIXTURES

FILES = {
    "passes": {ENDED: "0"},
    "fails": {ENDED: "1"},
    "times out": {ENDED: "143", LOG: "CANCELLED DUE TO TIME LIMIT"},
    "is killed": {},
}


class Queue:
    """It takes each submission as `answers` says, and runs one job at each look, by `fates`."""

    def __init__(self, monkeypatch, answers=(), fates=()):
        self._answers, self._fates = iter(answers), iter(fates)
        self.waiting, self.ran, self.longest = [], [], 0
        monkeypatch.setattr(slurm, "submit", self.submit)
        monkeypatch.setattr(slurm, "poll", self.poll)
        monkeypatch.setattr(submitter.Submitter, "_pause", lambda *_: None)

    def submit(self, attempt, after_id, site):
        if (answer := next(self._answers, "accepts")) != "refuses":
            self.waiting.append(attempt)
            self.longest = max(self.longest, len(self.waiting))
        if answer != "accepts":
            raise Refused(answer)
        return attempt.label

    def poll(self, attempts):
        for attempt in self.waiting[:1]:
            fate = next(self._fates, "passes")
            for name, text in {STARTED: attempt.label, **FILES[fate]}.items():
                (attempt.folder / name).write_text(text)
            if fate == "passes":
                shutil.copy(FIXTURES / "run-v1.h5", attempt.folder / RESULT)
            self.ran.append(self.waiting.pop(0).job_name.split("-")[1])
        return {attempt.label: (attempt.label, "queued") for attempt in self.waiting}


def submit(retried=(), dimensions=""):
    site = "scheduler = 'slurm'\ncores_per_node = 1\nwindow = 2\nsubmit_retries = 2"
    campaign = Campaign(write_campaign(f"size = [11, 22, 33]\n{dimensions}", site))
    submitter.Submitter(campaign, lambda: None, lambda _: None).run(retried, wait=True)
    return campaign


def statuses(campaign):
    return [campaign.status_of(job) for job in campaign.jobs]


@pytest.mark.parametrize(
    "answers",
    [
        [],
        ["refuses", "refuses"],
        ["accepts", "refuses", "accepts", "refuses"],
        ["loses the answer"],
        ["accepts", "loses the answer", "refuses"],
    ],
    ids=str,
)
def test_each_job_runs_once_and_in_order_whatever_the_queue_answers(monkeypatch, answers):
    queue = Queue(monkeypatch, answers)
    assert statuses(submit()) == ["passed"] * 3
    assert (queue.ran, queue.longest <= 2) == (["n11", "n22", "n33"], True)


def test_a_queue_that_keeps_refusing_loses_no_job(monkeypatch):
    Queue(monkeypatch, ["refuses"] * 3)
    with pytest.raises(Refused):
        submit()
    assert statuses(submit()) == ["passed"] * 3


@pytest.mark.parametrize(
    ("retried", "again"),
    [((), ["n33"]), (["timeout"], ["n22", "n33"]), (["failed", "timeout"], ["n11", "n22", "n33"])],
)
def test_which_jobs_the_next_submit_runs_again(monkeypatch, retried, again):
    queue = Queue(monkeypatch, fates=["fails", "times out", "is killed"])
    assert statuses(submit()) == ["failed", "timeout", "vanished"]
    submit(retried)
    assert queue.ran[3:] == again


@pytest.mark.parametrize("directory", ["saved", "{tmp_path}/saved"])
def test_a_retry_resumes_from_the_jobs_checkpoints_which_go_when_it_passes(
    monkeypatch, tmp_path, directory
):
    def options_of(attempt):
        words = (attempt.folder / "job.sh").read_text().split()
        return [word for word in words if word.startswith(("--checkpoint-dir", "--resume"))]

    Queue(monkeypatch, fates=["times out"] * 3)
    dimensions = f"checkpoint_dir = '{directory.format(tmp_path=tmp_path)}'"
    first = next(iter(submit((), dimensions).journal.attempts.values()))
    (option,) = options_of(first)
    (checkpoint := first.folder / option.partition("=")[2] / "step-000000001").mkdir(parents=True)
    second = next(iter(submit(["timeout"], dimensions).journal.attempts.values()))
    assert (options_of(second), second.status) == ([option, "--resume"], "passed")
    assert not checkpoint.parent.exists()
