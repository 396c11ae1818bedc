"""What all importers and exporters share: they spare their inputs, and refuse endless comments."""

import gzip
import shutil
from pathlib import Path

import pytest

from solvemeter import text
from solvemeter.analysis.formats.conversion import export_file, inputs_of_import
from solvemeter.errors import HarnessError, InputError
from solvemeter.harness.storage.output import require_not_input

from support.bursts import HEADER
from support.commands import FIXTURES, refusal
from support.logs import imported


@pytest.mark.parametrize(
    ("file_format", "source", "output"),
    [
        ("paraver", "in/a.prv.gz", "in/a.pcf"),
        ("paraver", "in/a.prv", "in/a.row.gz"),
        ("sacct", "in", "in/may.txt"),
        ("c6enpls", "in/jobs_data.csv", "in/jobs_info.csv"),
        ("c6enpls", "in", "in/v1/results/a/b.txt"),
    ],
)
def test_an_import_knows_the_files_that_it_reads_unnamed(file_format, source, output):
    Path(output).parent.mkdir(parents=True)
    for path in (source, output):
        Path(path).touch()
    inputs = inputs_of_import(file_format, [Path(source)])
    require_not_input(Path("in/new.h5"), inputs)
    with pytest.raises(HarnessError, match="input"):
        require_not_input(Path(output), inputs)


def test_import_does_not_replace_a_traces_labels_even_by_force():
    Path("a.prv").write_text(HEADER + "1:1:1:1:1:0:9:1\n")
    Path("a.pcf").write_text("STATES\n")
    assert "input" in refusal("import paraver a.prv -o a.pcf --force")
    assert Path("a.pcf").read_text() == "STATES\n"


@pytest.mark.parametrize(
    ("file_format", "source", "output"),
    [
        ("paraver", "a.prv", "a"),
        ("paraver", "a.pcf", "a.prv"),
        ("paraver", "a.row", "a.prv"),
        ("csv", "out/bursts.csv", "out"),
        ("otf2", "a.def", "a.otf2"),
        ("otf2", "a/0.evt", "a.otf2"),
    ],
)
def test_no_file_of_an_export_replaces_its_source(file_format, source, output):
    if file_format == "otf2":
        pytest.importorskip("otf2")
    Path(source).parent.mkdir(exist_ok=True)
    shutil.copy(FIXTURES / "run-v1.h5", source)
    with pytest.raises(HarnessError, match="input"):
        export_file(file_format, Path(source), Path(output), None, force=True)
    assert Path(source).read_bytes() == (FIXTURES / "run-v1.h5").read_bytes()


@pytest.mark.parametrize(
    "file_format", ["swf", "sacct", "pbs", "lsf", "netbatch", "counters", "paraver"]
)
def test_endless_comments_are_refused(monkeypatch, file_format):
    monkeypatch.setattr(text, "MAX_FILLER_LINES", 100)
    with pytest.raises(InputError, match="too many comments"):
        imported(file_format, gzip.compress(b"; a comment\n\n" * 51))


def test_endless_comments_among_a_traces_labels_are_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_FILLER_LINES", 100)
    Path("log.pcf").write_text("# a comment\n" * 101)
    with pytest.raises(InputError, match=r"log\.pcf has too many comments"):
        imported("paraver", HEADER)
