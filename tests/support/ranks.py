"""The pytest plugin of the tests that run under mpiexec."""

import json
import os
import sys
import time
from contextlib import contextmanager

import pytest
from _pytest.runner import runtestprotocol
from mpi4py import MPI

from support.commands import SUITE_RANKS
from support.rank_tests import REPORT, SERVING


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.mpi)


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """Serve `rank_tests.py`: run each test that it names on standard input, and report on it."""
    if SERVING not in os.environ or session.testsfailed:
        return None
    items, world = {item.nodeid: item for item in session.items}, MPI.COMM_WORLD
    while name := _next_name(world):
        reports = runtestprotocol(items[name])
        world.Barrier()
        skipped = next((report.longrepr[2] for report in reports if report.skipped), "")
        if world.rank == 0:
            report = json.dumps({"skipped": skipped.removeprefix("Skipped: ")})
            sys.__stdout__.flush()
            os.write(1, f"\n{REPORT}{report}\n".encode())
    return True


def _next_name(world):
    name = None if world.rank else sys.__stdin__.readline().strip("\n")
    has_come = world.Ibarrier()
    while not has_come.Test():
        time.sleep(0.005)  # A rank that waits in MPI would keep its core busy.
    return world.bcast(name)


def pytest_runtest_logreport(report):
    # The other ranks would wait for ever for one that failed.
    if report.failed:
        print(report.nodeid, report.longreprtext, sep="\n", file=sys.__stderr__, flush=True)
        time.sleep(0.2)  # The launcher drops what it has not passed on when the job aborts.
        MPI.COMM_WORLD.Abort(1)


@pytest.fixture
def comm():
    own = MPI.COMM_WORLD.Dup()
    yield own
    own.Free()


@pytest.fixture
def grids(comm):
    """A single process row or column is left to the smaller suites."""
    every = [(rows, comm.size // rows) for rows in range(1, comm.size + 1) if comm.size % rows == 0]
    return every[1:-1] if comm.size == max(SUITE_RANKS) else every


@pytest.fixture
def first_ranks(comm):
    """A communicator of the first ranks, or None on the others."""

    @contextmanager
    def split(count):
        fewest = min(ranks for ranks in SUITE_RANKS if ranks >= count)
        if comm.size != fewest:
            pytest.skip(f"it runs in the suite of {fewest} ranks")
        part = comm.Split(comm.rank < count)
        yield part if comm.rank < count else None
        part.Free()

    return split


@pytest.fixture
def shared_folder(comm, tmp_path):
    return comm.bcast(tmp_path)
