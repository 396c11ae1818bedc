import errno
import os
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from solvemeter.harness.faults.injection import FaultLog, Loss
from solvemeter.harness.spool import events
from solvemeter.harness.spool.journal import Journal
from solvemeter.harness.spool.overflow import Overflow
from solvemeter.harness.storage.output import Output


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, 150))
def test_lines_wait_in_memory_wherever_the_disk_fills_and_each_is_read_once(room_bytes):
    def write(descriptor, content, real=os.write):
        if not (room := room_bytes - os.fstat(descriptor).st_size):
            raise OSError(errno.ENOSPC, "")
        return real(descriptor, content[:room])

    def whole(journal):
        return list(filter(None, map(events.parse_event, journal.lines())))

    Path("log").unlink(missing_ok=True)
    journal, notes = Journal(Path("log")), [events.Noted(str(number)) for number in range(9)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "write", write)
        for note in notes:
            journal.write(note.line())
        assert whole(journal) == notes
    journal.close()
    assert whole(Journal(Path("log"))) == notes


def test_once_a_line_has_been_diverted_all_later_ones_follow_it():
    diverted = []
    journal = Journal(Path("later/log"), divert=lambda *named: diverted.append(named))
    journal.write("first")
    Path("later").mkdir()
    journal.write("second")
    assert diverted == [("log", "first"), ("log", "second")]


def test_a_deleted_journal_is_still_read_by_its_writer():
    (journal := Journal(Path("log"))).write("before")
    Path("log").unlink()
    journal.write("after")
    assert journal.has_lines_elsewhere()
    assert [*filter(None, journal.take_missing(of_all_writers=True))] == ["before", "after"]


def test_a_journal_goes_on_in_each_overflow_folder_in_turn_and_is_read_in_order(monkeypatch):
    def write(descriptor, content, real=os.write):
        if os.fstat(descriptor).st_size > 10:
            raise OSError(errno.ENOSPC, "")
        return real(descriptor, content)

    for folder in ("work", "home", "temporary"):
        Path(folder).mkdir()
    monkeypatch.setenv("HOME", "home")
    monkeypatch.setattr(tempfile, "tempdir", "temporary")
    output = Output("run.h5", "run.h5", False, "0", ("absent", "work", "home"))
    journal, lines = Journal(Path("log"), Overflow(output)), [f"line {n}" for n in range(9)]
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", write)
        for line in lines:
            journal.write(line)
    assert Path("home/.solvemeter-0.overflow/log").read_text() == "\nline 2\nline 3"
    assert [*filter(None, Journal(Path("log"), Overflow(output)).lines())] == lines[:8]
    assert [*filter(None, journal.take_missing(of_all_writers=True))] == lines[2:]
    assert not list(Path().glob("*/*"))


@pytest.mark.parametrize(
    "event",
    [
        events.Noted('a "b"\n\udcff\u2028'),
        events.Solved(1.5, 0, 0, "failed", None, {"residual": float("inf")}),
        events.Faulted(1, 2.0, 0, FaultLog([], [Loss((1,), 2, 0.5, True, False)], 3, {3: 0.7})),
    ],
)
def test_an_event_comes_back_as_it_was_written(event):
    (journal := Journal(Path("log"))).write(event.line())
    assert events.parse_event(list(journal.lines())[-1]) == event


def test_no_line_goes_into_a_file_that_has_taken_the_journals_descriptor():
    journal = Journal(Path("lines").absolute())
    journal.write("first")
    (opened,) = (each for each in psutil.Process().open_files() if each.path == str(journal.path))
    with Path("programs").open("w") as file:
        os.dup2(file.fileno(), opened.fd)
    journal.write("second")
    journal.close()
    os.close(opened.fd)
    assert Path("programs").read_text() == ""
    assert [*filter(None, journal.lines())] == ["first", "second"]
