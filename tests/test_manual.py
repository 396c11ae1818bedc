"""The README and the manual against the product that they describe."""

import os
import re
import sys
import tomllib
from pathlib import Path

import pytest

from support.commands import ROOT

pytest.importorskip("griffe", reason="the extra `docs` is not installed")

from docs.tools import reference, transcripts

# These parts of the output are the same on every machine.
STABLE_LINE = re.compile(r"^(?:Status +\w+|Jobs +\d+ \w+|Fault +rank \d+ lost|exit code \d+)", re.M)


@pytest.fixture
def user_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for name in ("OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"):
        monkeypatch.setenv(name, "1")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["README.md", "docs/tutorial.md", "docs/how-to/analyse-results.md"]
)
def test_a_pages_commands_run_and_end_as_it_shows(user_path, name):
    page = (ROOT / name).read_text()
    rerun = transcripts.with_fresh_output(page, Path.cwd())
    assert rerun != page  # The timings differ, if any command was run.
    assert STABLE_LINE.findall(rerun) == STABLE_LINE.findall(page) != []


def test_the_readme_shows_the_command_of_make_demo():
    (demo,) = re.findall(r"\$\(BIN\)/(solvemeter run .*) --force", (ROOT / "Makefile").read_text())
    assert f"$ {demo}\n" in (ROOT / "README.md").read_text()


def test_the_generated_references_are_up_to_date():
    for name, text in reference.pages().items():
        assert (reference.DIRECTORY / name).read_text() == text, "run make docs"


def test_the_readmes_links_and_the_sources_references_to_the_manual_exist():
    named = set(re.findall(r"\]\(([\w./-]+)[#)]", (ROOT / "README.md").read_text()))
    for layer in ("analysis", "benchmarks", "harness", "kernels", "solvers"):
        for source in (ROOT / layer).rglob("*.py"):
            named |= set(re.findall(r"docs/[\w/-]+\.md", source.read_text()))
    assert len(named) > 10
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_citation_and_the_changelog_name_this_release():
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"\nversion: {release}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"\n## {release}\n" in (ROOT / "CHANGELOG.md").read_text()
