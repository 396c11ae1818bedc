"""A slice of the soak, which has one job that is killed on every host."""

import sys
from pathlib import Path

from support.commands import ROOT, execute


def test_a_trace_that_is_killed_everywhere_is_recovered_with_true_energy():
    words = "--jobs", 1, "--kind", "trace", "--ending", "SIGKILL"
    soak = Path(__file__).with_name("soak.py")
    done = execute(sys.executable, soak, *words, env={"PYTHONPATH": str(ROOT / "tests")})
    assert "1 jobs, 0 faults; 1 had metered energy" in done.stdout, done.stdout + done.stderr
