"""Whether `show` says that a run's threads outnumbered its cores."""

import pytest

from solvemeter.analysis.traces.cores import note_on_shared_cores
from solvemeter.analysis.traces.span import Selection
from solvemeter.benchmarks.cli.summary import print_file

from support.hybrid import write_hybrid


@pytest.mark.parametrize(
    ("binding", "on_cpu", "cpu_seconds", "is_shared"),
    [
        ("0", 0.8, 1.0, True),
        ("0-1", 0.8, 1.0, False),
        # In these two, the OpenMP runtime bound the first thread alone.
        ("0", 1.0, 1.0, False),
        ("0", 0.8, 1.2, False),
    ],
)
def test_threads_that_outnumber_cores(tmp_path, binding, on_cpu, cpu_seconds, is_shared):
    path = write_hybrid(tmp_path / "g.h5", binding=binding, on_cpu=on_cpu, cpu_seconds=cpu_seconds)
    assert bool(note_on_shared_cores(path)) == is_shared


def test_show_says_so(tmp_path, capsys):
    print_file(write_hybrid(tmp_path / "g.h5", binding="0", on_cpu=0.8), False, Selection("main"))
    assert "Threads outnumbered cores by up to 2 to 1" in capsys.readouterr().out
