"""The watchdog, with a stand-in for MPI that never tells of a death."""

import socket
from queue import Empty, SimpleQueue
from types import SimpleNamespace

import pytest

from solvemeter.benchmarks.run.watchdog import Watchdog
from solvemeter.harness.nodes.echo import Address, EchoServer


def dead_address():
    with socket.socket(type=socket.SOCK_DGRAM) as closed:
        closed.bind(("localhost", 0))
        return Address("localhost", closed.getsockname()[1], b"")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("others", "standby", "is_missed"),
    [
        ("dead live", [], True),
        ("dead dead", [1], True),
        ("dead live", [1], False),
        ("live live", [], False),
    ],
)
def test_a_needed_process_that_dies_on_another_host_is_missed(others, standby, is_missed):
    addresses = [
        EchoServer().address if each == "live" else dead_address() for each in others.split()
    ]
    answers = iter([[(("b", ""), 1), (("c", ""), 1)], addresses])
    comm = SimpleNamespace(
        rank=0, size=3, Barrier=lambda: None, allgather=lambda own: [own, *next(answers)]
    )
    causes = SimpleQueue()
    watchdog = Watchdog(1, causes.put, replaces_dead=True)
    watchdog.standby_processes = lambda: standby
    watchdog.watch_processes(comm)
    try:
        cause = causes.get(timeout=30 if is_missed else 2)
    except Empty:
        cause = None
    watchdog.stop()
    assert cause == ("a process died, and the others did not regroup in 1 s" if is_missed else None)
