"""Two runs on one name, and disks that are full."""

import errno
import os
import shlex
import shutil
import sys
from pathlib import Path

import click
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import HarnessError, locks
from solvemeter.analysis.jobs.dataset import read_jobs
from solvemeter.analysis.jobs.selection import select_jobs
from solvemeter.benchmarks.cli import options
from solvemeter.errors import StorageError
from solvemeter.harness.launch.launchers import Launcher
from solvemeter.harness.launch.placement import Placement
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.records.result import Provenance, Result
from solvemeter.harness.storage.output import Output, SavedResult, creating, reserving
from solvemeter.harness.storage.run_file import TABLES, create_run_file, read_run, read_saved_run

from support.commands import (
    FIXTURES,
    SOLVEMETER,
    execute,
    in_background,
    refusal,
    solvemeter,
    strict_json,
    wait_until,
    write_program,
)

FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0)


def files(folder="."):
    return sorted(path.name for path in Path(folder).iterdir())


def on_small_disk(free_kilobytes, script):
    """Runs a shell script, in which `solvemeter` works and `small/` has that much room."""
    if execute("unshare", "-Urm", "true").returncode:
        pytest.skip("this user may not make a mount namespace")
    Path("small").mkdir(exist_ok=True)
    lines = [
        f'solvemeter() {{ {shlex.join(SOLVEMETER)} "$@"; }}',
        f"mount -t tmpfs -o size={free_kilobytes + 4}k tmpfs small && echo >small/.filler",
        script,
        "code=$?; ls -A small | grep -v filler >left; exit $code",
    ]
    done = execute("unshare", "-Urm", "sh", "-c", "\n".join(lines))
    return done, Path("left").read_text().split()


def test_a_claim_keeps_others_out_even_with_force_and_leaves_nothing():
    Path("link.h5").symlink_to("same.h5")
    with reserving(Path("same.h5"), force=False):
        for name in ("same.h5", "link.h5", Path("same.h5").absolute()):
            with pytest.raises(HarnessError, match="another run is"), reserving(Path(name), True):
                pass
    with reserving(Path("same.h5"), force=False):
        pass
    assert files() == ["link.h5"]


def test_where_locks_do_not_reach_the_later_run_keeps_its_result_beside_the_other():
    first, second = (Output.of(Path("a.txt"), force=False) for _ in range(2))
    assert first.save(lambda path: path.write_text("first")) == SavedResult("a.txt")
    kept = second.save(lambda path: path.write_text("second"))
    assert (Path("a.txt").read_text(), Path(kept.path).read_text()) == ("first", "second")
    assert kept.problems == (
        f"a.txt appeared during the run, so the result was saved as {kept.path}",
    )


def test_files_that_belong_together_appear_together_or_not_at_all():
    with pytest.raises(StorageError, match="No space"), creating([*map(Path, "ab")], False) as both:
        both[0].write_text("whole")
        raise FULL
    assert files() == []


@pytest.mark.slow
def test_a_run_refuses_a_name_or_checkpoints_in_use_and_never_takes_anothers_file():
    wait = "touch begun; until [ -e same.h5 ]; do sleep 0.1; done"
    text = f'case "$*" in *" rank "*) {wait};; esac; exec {shutil.which("mpiexec")} "$@"'
    slow = write_program(Path("bin/mpiexec"), f"#!/bin/sh\n{text}")
    line = "run --size 50 --grid 1x1 -o same.h5 --checkpoint-dir saved --json"
    with in_background(line, env={"SOLVEMETER_MPIEXEC": str(slow.absolute())}) as first:
        wait_until(Path("begun").exists)
        assert "another run is writing same.h5" in refusal("run --size 60 -o same.h5 --force")
        assert "another run is using saved" in refusal("run --checkpoint-dir saved --resume")
        Path("same.h5").write_text("another's")
        result = strict_json(first.communicate(timeout=60)[0])
    assert (first.returncode, result["size"], result["status"]) == (1, 50, "passed")
    assert read_run(Path(result["output"])).solve.size == 50
    assert Path("same.h5").read_text() == "another's"
    assert files() == ["begun", "bin", Path(result["output"]).name, "same.h5", "saved"]


def test_commands_that_start_in_one_second_get_names_of_their_own():
    with click.Context(click.Command("any")):
        names = {options.fresh_name("run") for _ in range(5)}
    assert (len(names), files()) == (5, [])


@given(st.integers(0, 150_000))
def test_wherever_the_disk_fills_hdf5_closes_and_the_result_survives(room_bytes):
    def pwrite(descriptor, content, offset, write=os.pwrite):
        if offset >= room_bytes:
            raise FULL
        return write(descriptor, content[: room_bytes - offset], offset)

    def write(path):
        with create_run_file(path) as writer:
            for _ in range(3):
                writer.tables["samples"].append({"value": np.arange(7000.0)})
            result = Result(status="completed", energy_joules=np.float64(12.5))
            writer.add_records(MeasurementOptions(), Provenance(), result)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", pwrite)
        kept = Output("m.h5", str(Path("m.h5").resolve()), False, "token", ()).save(write)
    assert (kept.problems, files()) == (("cannot write m.h5: No space left on device",), [])
    assert read_saved_run(kept).result.energy_joules == 12.5


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("measure -o small/out.h5 -- touch ran", 2),
        ("run --size 50 -o small/out.h5", 2),
        ("import swf log.swf -o small/out.h5", 2),
        (f"export otf2 {FIXTURES}/traced-v1.h5 -o small/out.otf2", 1),
    ],
)
def test_with_8_kb_free_there_is_one_error_and_no_file(line, exit_code):
    done, left = on_small_disk(8, f"solvemeter {line}")
    output = next(word for word in line.split() if word.startswith("small"))
    assert done.stderr == f"solvemeter: cannot write {output}: No space left on device\n"
    assert (done.returncode, left, Path("ran").exists()) == (exit_code, [], False)


def test_a_measurement_whose_disk_fills_is_printed_and_saved_elsewhere():
    fill = "sh -c 'cat /dev/zero >small/.filler 2>/dev/null; true'"
    done, left = on_small_disk(200, f"solvemeter measure --json -o small/m.h5 -- {fill}")
    saved = Path(strict_json(done.stdout)["output"])
    assert done.stderr.endswith(f"m.h5: No space left on device; it was saved as {saved}\n")
    assert (done.returncode, left, saved.parent) == (1, [], Path.cwd())
    assert read_run(saved).result.status == "completed"


FILLED_THEN_TERMINATED = """
import os, signal, time
from mpi4py import MPI
os.environ["SOLVEMETER_NODE"] = f"node{MPI.COMM_WORLD.rank}"
from solvemeter import Session
with Session("small/s.h5", meter_command="printf 'node 100 W'") as session:
    os.system("cat /dev/zero >>small/.filler 2>/dev/null")
    for _ in range(200):  # These fill the last page of each journal.
        session.enter_phase("a"), session.enter_phase("b")
    session.enter_phase("late")
    time.sleep(0.6)
    session.comm.Barrier()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(30)
"""


@pytest.mark.slow
def test_a_terminated_session_whose_disk_is_full_keeps_every_ranks_phases_and_samples():
    Path("program.py").write_text(FILLED_THEN_TERMINATED)
    launch = Launcher.find().plan(Placement(2))
    variables = (f"{name}={value}" for name, value in launch.environment.items() if value)
    command = shlex.join(["env", *variables, *launch.command, sys.executable, "program.py"])
    on_small_disk(1500, command)
    run = read_run(wait_until(lambda: next(Path().glob("s-*.h5"), None)), TABLES)
    bursts = run.tables["bursts"]
    assert set(bursts["rank"][bursts["phase"] == "late"]) == {0, 1}
    assert run.result.status == "interrupted" and run.result.energy_complete
    assert run.result.mean_power_watts == pytest.approx(200)
    wait_until(lambda: not list(Path().glob(".solvemeter-*")))


@pytest.mark.slow
def test_a_run_whose_disk_fills_keeps_every_repetition():
    line = "run --size 200 --block 2 --grid 1x1 --repeat 40 --json -o small/r.h5"
    result = strict_json(on_small_disk(460, f"solvemeter {line}")[0].stdout)
    assert (result["status"], result["repetitions"]) == ("passed", 40)
    assert any("writing to the disk failed" in note for note in result["notes"])


@pytest.mark.slow
def test_a_full_disk_for_checkpoints_and_x_costs_neither_the_solve_nor_its_measurements():
    line = "run --size 200 --block 50 --checkpoint-dir small/c --solution small/x.npy -o r.h5"
    done, _ = on_small_disk(0, f"solvemeter {line}; find small -type f >found")
    result, (x,) = read_run(Path("r.h5")).solve, Path().glob("x-*.npy")
    assert (result.status, result.checkpoints_missed, np.load(x).shape) == ("passed", 3, (200,))
    assert result.bursts > 0 and f"saved as {x.absolute()}" in done.stderr
    assert Path("found").read_text() == "small/.filler\n"
    (selection,) = select_jobs(read_jobs([Path("r.h5")]), ["passed"])
    assert "jobs that could not write all their checkpoints, left out: 1" in selection.notes


@pytest.mark.slow
def test_a_detached_monitor_says_on_stop_where_it_had_to_save():
    solvemeter("monitor --detach -o m.h5")
    wait_until(Path("m.h5").exists)
    (header,) = Path().glob("m.h5.spool-*/header.json")
    monitor = locks.living_process(strict_json(header.read_text())["owner"])
    # It is stopped between two of its own writes, so that it cannot replace the other file.
    wait_until(lambda: monitor.suspend() or not list(Path().glob(".*.partial")) or monitor.resume())
    Path("m.h5").unlink()
    Path("m.h5").write_text("another's")
    monitor.resume()
    done = solvemeter("monitor --stop --json -o m.h5", exit_code=1)
    assert read_run(Path(strict_json(done.stdout)["output"])).result.status == "completed"
    assert Path("m.h5").read_text() == "another's"
    assert not list(Path().glob("*.spool-*"))
