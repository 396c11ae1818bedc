"""A job's start and end leave out the measurement of idle power."""

import sys
from pathlib import Path

import pytest

from solvemeter import load

from support.commands import execute, solvemeter

WORK = "import time; open('now', 'w').write(str(time.time()))"
SESSION = f"""
from solvemeter import Session
with Session("job.h5", idle_seconds=1) as session, session.phase("work"):
    {WORK}
"""


@pytest.mark.parametrize("way", ["measure", "trace", "Session"])
def test_the_work_lies_between_the_jobs_start_and_end(way):
    if way == "Session":
        assert execute(sys.executable, "-c", SESSION).returncode == 0
    else:
        solvemeter(f"{way} --idle 1 -o job.h5 --", sys.executable, "-c", WORK)
    job = load("job.h5").tables["jobs"].row(0, named=True)
    assert job["start_unix_seconds"] <= float(Path("now").read_text()) <= job["end_unix_seconds"]
