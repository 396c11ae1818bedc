"""The exact version of this installation, which results and reports record."""

from functools import cache
from importlib import metadata
from pathlib import Path


@cache
def exact_version() -> str:
    """Return the release with the Git commit that it was built from, as in `0.2.0+g1a2b3c4d5e6f`.

    The suffix `.dirty` marks a build with uncommitted changes. A build from sources that did not
    come from Git has only the release.
    """
    commit = Path(__file__).with_name("commit.txt").read_text().strip()
    return metadata.version("solvemeter") + (f"+g{commit}" if commit else "")
