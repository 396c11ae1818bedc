"""File systems without locks, and without shared mappings."""

import errno
import fcntl
import os
import threading
import time
from pathlib import Path

import pytest

from solvemeter import HarnessError, locks
from solvemeter.harness.storage.output import lock_of, reserving

from support.campaigns import write_campaign
from support.commands import SOLVEMETER, execute, strict_json
from support.programs import AS_ROOT, OWN_MPI, PROGRAMS


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK, 524])
def _no_locks(monkeypatch, request):
    def refuse(*_):
        raise OSError(request.param, "")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "_PATIENCE_SECONDS", 0)


@pytest.mark.usefixtures("_no_locks")
def test_a_living_holder_keeps_others_out_and_a_dead_one_does_not():
    lock_of(Path("a.h5")).write_text(locks.name_of_this_process().replace(" ", "999 ", 1) + "\n")
    for _ in range(2):
        with reserving(Path("a.h5"), force=False):
            for _ in range(2):
                with (
                    pytest.raises(HarnessError, match="another run"),
                    reserving(Path("a.h5"), True),
                ):
                    pass
    assert not list(Path().iterdir())


@pytest.mark.parametrize("_no_locks", [524], indirect=True)
@pytest.mark.usefixtures("_no_locks")
def test_a_holder_on_another_host_counts_while_it_touches_the_file(monkeypatch):
    monkeypatch.setattr(locks, "_LONGEST_WATCH_SECONDS", 0.1)
    (lock := lock_of(Path("a.h5"))).write_text("1 1 far-away\n")
    has_died = threading.Event()

    def touch():
        while not has_died.wait(0.05):
            os.utime(lock)

    (holder := threading.Thread(target=touch)).start()
    try:
        with pytest.raises(HarnessError, match="another run"), reserving(Path("a.h5"), False):
            pass
    finally:
        has_died.set()
        holder.join()
    os.utime(lock, (0, time.time() - 60))
    with reserving(Path("a.h5"), force=False) as output:
        assert output.name == "a.h5"


@pytest.mark.slow
def test_every_command_that_records_works_there():
    def result_of(line, *words):
        done = execute(*SOLVEMETER, *line.split(), *words, env=environment)
        assert done.returncode == 0, done.stderr
        return strict_json(done.stdout or "{}")

    source = Path(__file__).with_name("limited_file_system.c")
    assert execute("cc", "-shared", "-fPIC", source, "-o", "limited.so").returncode == 0
    environment = AS_ROOT | {"LD_PRELOAD": str(Path("limited.so").absolute())}
    program = *OWN_MPI.launcher(2), OWN_MPI.build(PROGRAMS / "scenes.cpp"), "calls", 20000
    traced = result_of("trace --json --", *program)
    assert traced["mpi_calls"]["MPI_Barrier"]["calls"] == 40000
    assert traced["parallel_efficiency"] > 0 and Path("refused-mapping").exists()

    result_of("monitor --detach -o node.h5")
    path = write_campaign("size = 60\ncompute_ranks = 1\ncheckpoint_dir = 'saved'")
    assert result_of("campaign submit --json", path)["statuses"] == {"passed": 1}
    solve = result_of("show --json", *Path().glob("*.campaign/jobs/*/1/run.h5"))
    assert solve["bursts"] > 0 and solve["parallel_efficiency"] > 0
    assert result_of("monitor --stop --json -o node.h5")["status"] == "completed"
