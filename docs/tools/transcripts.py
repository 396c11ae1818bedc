"""Run the commands in a page's `console` blocks, and put their output into the page.

Usage: python docs/tools/transcripts.py PAGE...

The commands of one page run in order, in a new directory that has a copy of the checkout's examples
and benchmarks. Run this on a quiet machine, since readers will see the timings.
"""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from solvemeter.harness.launch import processes

ROOT = Path(__file__).parents[2]
_INPUTS = ("docs/examples", "benchmarks/campaigns", "benchmarks/figures/programs")
_BLOCK = re.compile(r"^```console\n(.*?)^```$", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)$", re.MULTILINE)
_TIMEOUT_SECONDS = 600


def with_fresh_output(page: str, directory: Path) -> str:
    """Run a page's commands in `directory`, and return the page with what they printed.

    Raises `RuntimeError` if a command fails.
    """
    for name in _INPUTS:
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("*.campaign"))

    def rerun(block: re.Match[str]) -> str:
        commands = _COMMAND.findall(block[1])
        lines = (f"$ {command}\n{_output_of(command, directory)}" for command in commands)
        return f"```console\n{''.join(lines)}```"

    return _BLOCK.sub(rerun, page)


def _output_of(command: str, directory: Path) -> str:
    words = ["env", "-C", str(directory), "bash", "-c", command]
    environment = {"PYTHONUNBUFFERED": "1", "COLUMNS": "160"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with processes.running(words, environment, **pipes) as process:
        output, _ = process.communicate(timeout=_TIMEOUT_SECONDS)
    if process.returncode:
        raise RuntimeError(f"`{command}` exited with {process.returncode}:\n{output}")
    lines = output.replace(f"{directory}/", "").splitlines()
    return "".join(f"{line.rstrip()}\n" for line in lines)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as scratch:
            path.write_text(with_fresh_output(path.read_text(), Path(scratch)))
