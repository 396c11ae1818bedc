"""File systems without locks, and without shared mappings."""

import errno
import fcntl
import os
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from msgspec.structs import replace

from solvemeter import HarnessError, locks
from solvemeter.benchmarks.campaign.attempt import RESULT, Attempt
from solvemeter.benchmarks.campaign.schedulers import local
from solvemeter.harness.spool.directory import Header, Spool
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


@contextmanager
def touched_from_afar(path):
    """Touch a file during the block, and then leave it as a process that died long ago does."""
    has_died = threading.Event()

    def touch():
        while not has_died.wait(0.05):
            os.utime(path)

    (holder := threading.Thread(target=touch)).start()
    try:
        yield
    finally:
        has_died.set()
        holder.join()
    os.utime(path, (0, time.time() - 60))


@pytest.mark.parametrize("_no_locks", [524], indirect=True)
@pytest.mark.usefixtures("_no_locks")
def test_a_holder_on_another_host_counts_while_it_touches_the_file(monkeypatch):
    monkeypatch.setattr(locks, "_LONGEST_WATCH_SECONDS", 0.1)
    (lock := lock_of(Path("a.h5"))).write_text("1 1 far-away\n")
    refused = pytest.raises(HarnessError, match="another run")
    with touched_from_afar(lock), refused, reserving(Path("a.h5"), False):
        pass
    with reserving(Path("a.h5"), force=False) as output:
        assert output.name == "a.h5"


@pytest.mark.usefixtures("_no_locks")
def test_a_local_job_on_another_host_is_running_while_it_records(monkeypatch):
    monkeypatch.setattr(locks, "_LONGEST_WATCH_SECONDS", 0.1)
    attempt = Attempt("job", 1, "job-1", Path.cwd(), 0)
    Path("lock").write_text("4242\n")
    with reserving(Path(RESULT), force=False) as output:
        (spool := Spool(replace(Header.starting_now(output), owner="1 1 far-away"))).create()
    with touched_from_afar(spool.header_path):
        assert local.poll([attempt]) == {"job-1": ("4242", "running")}
    assert local.poll([attempt]) == {}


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
