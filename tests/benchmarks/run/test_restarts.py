"""The policy of restarts, as a table."""

import pytest

from solvemeter.benchmarks.run.restarts import (
    Attempt,
    decide,
    is_outcome_final,
    start_timeout_seconds,
)
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.solvers.resilience.disk import every_checkpoint_in

CONFIGS = {
    "plain": RunConfig(),
    "checkpoints": RunConfig(checkpoint_dir="saved"),
    "kill": RunConfig(fault_mode="kill"),
    "tolerant": RunConfig(fault_mode="kill", tolerance=1),
}
BEGUN = {"has_started_mpi": True, "has_reported_progress": True}
DIED, GAINED = Attempt(**BEGUN), Attempt(**BEGUN, gained_checkpoint=True)
LOST_HOST = Attempt(**BEGUN, lost_hosts=["b"])
AGAIN, LOST = None, "unrecoverable"


@pytest.mark.parametrize(
    ("attempts", "statuses"),
    [
        pytest.param([DIED], ["failed", AGAIN, LOST, AGAIN], id="a rank died"),
        pytest.param([LOST_HOST], [LOST, AGAIN, LOST, LOST], id="a host was lost"),
        pytest.param([Attempt(**BEGUN, status=LOST)], [LOST, AGAIN, LOST, AGAIN], id="a stall"),
        pytest.param([Attempt(**BEGUN, status="failed")], ["failed"] * 4, id="a bug"),
        pytest.param([Attempt()], ["failed", "failed", LOST, LOST], id="a mistyped option"),
        pytest.param(
            [Attempt(lost_hosts=["b", "c"], has_hosts_left=False)],
            ["failed", "failed", LOST, LOST],
            id="a mistyped option on a login node",
        ),
        pytest.param(
            [Attempt(failed_in_start=True)], ["failed", AGAIN, AGAIN, AGAIN], id="no start"
        ),
        pytest.param(
            [Attempt(failed_in_start=True, lost_hosts=["b"])],
            [LOST, AGAIN, LOST, LOST],
            id="a host fell silent in the start",
        ),
        pytest.param(
            [LOST_HOST, Attempt()], ["failed", AGAIN, LOST, AGAIN], id="a death in the restart"
        ),
        pytest.param([LOST_HOST] * 9, [LOST, AGAIN, LOST, LOST], id="host after host"),
        pytest.param(
            [DIED, Attempt(lost_hosts=["b"], has_hosts_left=False)], [LOST] * 4, id="no host left"
        ),
        pytest.param([DIED] * 3, ["failed", AGAIN, LOST, AGAIN], id="three fruitless"),
        pytest.param([DIED] * 4, ["failed", LOST, LOST, LOST], id="four fruitless"),
        pytest.param([GAINED] * 9 + [DIED] * 3, ["failed", AGAIN, LOST, AGAIN], id="progress"),
        pytest.param([DIED, Attempt(refusal="no memory")], [LOST] * 4, id="a refusal"),
    ],
)
def test_what_follows(attempts, statuses):
    assert [decide(config, attempts).status for config in CONFIGS.values()] == statuses


@pytest.mark.parametrize(
    ("attempt", "stands"),
    [
        (Attempt(), [False] * 4),
        (Attempt(has_outcome=True), [True] * 4),
        (Attempt(has_outcome=True, has_outside_loss=True), [True, False, True, True]),
        (Attempt(has_outcome=True, has_outside_loss=True, crash="a rank crashed"), [False] * 4),
    ],
)
def test_which_verdicts_stand(attempt, stands):
    assert [is_outcome_final(config, attempt) for config in CONFIGS.values()] == stands


def test_every_run_has_a_limit_on_its_start():
    assert [start_timeout_seconds(config) for config in CONFIGS.values()] == [900, 60, 60, 60]
    assert (
        start_timeout_seconds(RunConfig(checkpoint_dir="saved", recovery_timeout_seconds=99.5))
        == 100
    )


def test_the_checkpoints_of_a_mixed_solves_fallback_are_progress(tmp_path):
    (fallback := tmp_path / "double/step-000000004").mkdir(parents=True)
    assert every_checkpoint_in(tmp_path) == [fallback]
