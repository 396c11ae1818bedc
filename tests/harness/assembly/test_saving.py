"""What becomes of a killed job's spool, and of its name."""

from pathlib import Path

import pytest

from solvemeter import HarnessError, load
from solvemeter.harness.assembly import saving
from solvemeter.harness.assembly.history import History
from solvemeter.harness.records.configuration import CommandConfig, RunConfig
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import JOB_VARIABLE
from solvemeter.harness.storage.run_file import read_run

from support.commands import refusal, result_of
from support.spools import dead_spool, sample

COMMAND = CommandConfig(command=("app",))


def killed_job(seconds=10, **options):
    sample(spool := dead_spool(COMMAND, events.Launched(0), **options), "a", seconds)
    return spool


def seconds_by_file():
    """A spool stands for None."""
    return {
        path.name.partition("spool")[0]: read_run(path).result.seconds if path.is_file() else None
        for path in Path().iterdir()
    }


@pytest.mark.parametrize(
    ("config", "force", "expected"),
    [
        (COMMAND, False, {"run-interrupted-1.h5": 10}),
        (COMMAND, True, {}),
        (RunConfig(resume=True), False, {"run-interrupted-1.h5": 10}),
    ],
)
def test_a_spool_blocks_nothing_and_only_force_discards_it(config, force, expected):
    killed_job()
    with saving.recording(Path("run.h5"), force, config) as spool:
        spool.remove()
    assert seconds_by_file() == expected


def test_a_solve_that_resumes_moves_each_interrupted_result_aside():
    for seconds in (10, 20):
        spool = killed_job(seconds - 5)
        saving.save_so_far(spool)
        sample(spool, "b", seconds)
        with (
            pytest.raises(HarnessError, match="exists"),
            saving.recording(Path("run.h5"), False, COMMAND),
        ):
            pass
        with saving.recording(Path("run.h5"), False, RunConfig(resume=True)) as spool:
            spool.remove()
    assert seconds_by_file() == {"run-interrupted-1.h5": 10, "run-interrupted-2.h5": 20}


def test_recover_completes_the_file_that_a_job_wrote_when_it_was_signalled():
    saving.save_so_far(spool := killed_job(5))
    sample(spool, "b", 9)
    assert result_of("show run.h5")["seconds"] == 9
    assert result_of("recover run.h5")["seconds"] == 9
    assert seconds_by_file() == {"run.h5": 9}


def test_recover_replaces_another_file_only_with_force():
    saving.save(killed_job(5))
    folder = killed_job(7).folder
    assert result_of("show run.h5")["seconds"] == 5
    assert "--force" in refusal("recover run.h5")
    assert result_of("recover --force", folder)["seconds"] == 7


def test_show_keeps_the_spool_of_a_job_on_another_host_which_may_only_be_suspended():
    spool = killed_job(5, owner_host="far-away")
    assert (result_of("show run.h5")["seconds"], spool.exists()) == (5, True)
    sample(spool, "b", 9)
    assert saving.save(spool).problems == ()
    assert seconds_by_file() == {"run.h5": 9}


def test_bursts_in_a_folder_that_is_out_of_reach_are_not_given_up():
    Path("scratch").mkdir()
    spool = killed_job(ranks_parent="scratch")
    Path("scratch").rename("away")
    assert "a host that sees that directory" in refusal("show run.h5")
    with saving.recording(Path("run.h5"), False, COMMAND) as other:
        other.remove()
    assert spool.exists()
    assert result_of("recover --force run.h5")["seconds"] == 10


def test_the_gate_does_not_overlook_a_job_that_has_left_only_its_spool():
    for name in ("before/1.h5", "before/2.h5", "after/1.h5", "after/2.h5"):
        Path(name).parent.mkdir(exist_ok=True)
        sample(
            spool := dead_spool(COMMAND, events.Launched(0), events.Exited(5, 0, True), name=name),
            "a",
            5,
        )
        saving.save(spool)
    killed_job(name="after/3.h5")
    assert "solvemeter recover" in refusal("diff before after --fail-if-slower 50")


def test_other_commands_name_the_remedy_and_a_living_job_is_left_alone():
    with pytest.raises(HarnessError, match="no job has left a spool"):
        saving.recover(Path("run.h5"))
    with saving.recording(Path("run.h5"), False, COMMAND) as spool:
        with pytest.raises(HarnessError, match=r"solvemeter recover run\.h5"):
            load("run.h5")
        assert "still running" in refusal("show run.h5")
        assert spool.exists()


@pytest.mark.parametrize("name", ["[a]*.h5", "x" * 250 + ".h5", "b\udcff.h5"], ids=len)
def test_any_name_finds_its_spool(name):
    killed_job(name=name)
    assert saving.recover(Path(name)).problems == ()
    assert seconds_by_file() == {name: 10}


@pytest.fixture
def spool_of_measure(monkeypatch):
    config = CommandConfig(command=("app",), meters=("rapl",), idle_seconds=1, watts_per_core=20)
    with saving.recording(Path("run.h5"), False, config) as spool:
        monkeypatch.setenv(f"{JOB_VARIABLE}0", str(spool.folder))
        yield spool


@pytest.mark.parametrize("own", [{}, {"meters": ("rapl",), "watts_per_core": 20.0}])
def test_a_solve_under_measure_is_described_with_the_meters_of_measure(spool_of_measure, own):
    with saving.recording(Path("run.h5"), False, RunConfig(size=7, **own)):
        config = History(spool_of_measure).config
    assert (config.size, config.meters) == (7, ("rapl",))
    assert (config.idle_seconds, config.watts_per_core) == (1, 20)


@pytest.mark.parametrize(
    ("own", "flag"),
    [
        ({"meter_command": "pdu"}, "--meter-command"),
        ({"meters": ()}, "--meters"),
        ({"sample_seconds": 1}, "--sample-interval"),
        ({"idle_seconds": 1, "watts_per_core": 5}, "--idle and --watts-per-core"),
    ],
)
def test_a_solve_under_measure_is_refused_other_meters(spool_of_measure, own, flag):
    with (
        pytest.raises(HarnessError, match=f"give {flag} to measure alone"),
        saving.recording(Path("run.h5"), False, RunConfig(**own)),
    ):
        pass
