"""Measured runs whose files are not kept."""

import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from solvemeter.analysis.run_file import RunFile, read_run
from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.benchmarks.run.reporting import Reporter


def run_once(
    tables: Iterable[str] = ("ranks", "rank_phases", "phases", "faults"),
    reporter: Reporter | None = None,
    **fields: Any,
) -> RunFile:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "run.h5")
        launch(RunConfig(str(output), **fields), reporter or Reporter())
        return read_run(output, tables)
