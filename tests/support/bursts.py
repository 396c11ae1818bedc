"""Traces and tables of counters that are made up, so that the truth about them is known."""

from pathlib import Path

import numpy as np
import polars as pl

from solvemeter import load
from solvemeter.analysis.formats.counters.importing import import_counter_files
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.text.reading import ImportContext

HEADER = "#Paraver (25/12/2026 at 10:00):9000000_ns:1(2):1:1(1:1),0\n"
#: In cycles. An L3 miss costs `contention` more for each doubling of the concurrency.
COSTS = {"base": 0.3, "PAPI_BR_MSP": 15, "PAPI_L3_TCM": 60, "contention": 20}


def trace(source, output="trace.h5"):
    if isinstance(source, str):
        Path("given.prv").write_text(source)
    import_trace(
        Path("given.prv") if isinstance(source, str) else source, Path(output), ImportContext()
    )
    return load(output)


def branchy_trace():
    """A trace whose IPC is 3 less ten times its share of branches."""
    lines = [HEADER]
    for burst, branches in enumerate(np.random.default_rng(0).integers(0, 2000, 300)):
        begin, cycles = 20_000 * burst, int(10_000 / (3 - branches / 1000))
        lines.append(f"1:1:1:1:1:{begin}:{begin + cycles}:1\n2:1:1:1:1:{begin}:42000050:0\n")
        lines.append(f"1:1:1:1:1:{begin + cycles}:{begin + 20_000}:13\n")
        lines.append(
            f"2:1:1:1:1:{begin + cycles}:42000050:10000:42000059:{cycles}:42000055:{branches}\n"
        )
    return "".join(lines)


def stacked_rows(applications=4, rows=40, noise=0.01, seed=0):
    """Their cycles follow `COSTS`. Each application misses three times as often as the last."""
    random, count = np.random.default_rng(seed), applications * rows
    numbers, concurrency = np.repeat(range(applications), rows), 2 ** random.integers(0, 5, count)
    mispredictions = random.integers(0, 20_000, count)
    misses = (3**numbers * random.uniform(500, 1000, count)).round()
    cycles = COSTS["base"] * 1e6 + COSTS["PAPI_BR_MSP"] * mispredictions
    cycles += (COSTS["PAPI_L3_TCM"] + COSTS["contention"] * np.log2(concurrency)) * misses
    cycles = (cycles * random.lognormal(0, noise, count)).round()
    return pl.DataFrame(
        {
            "application": [f"app{number}" for number in numbers],
            "seconds": cycles / 2e9,
            "concurrency": concurrency,
            "PAPI_TOT_INS": 10**6,
            "PAPI_TOT_CYC": cycles,
            "PAPI_BR_MSP": mispredictions,
            "PAPI_L3_TCM": misses,
        }
    )


def table(source, output="table.h5", **options):
    """`source` is a frame, text or a path. Returns the imported file."""
    if not isinstance(source, Path):
        text, source = source if isinstance(source, str) else source.write_csv(), Path("given.csv")
        source.write_text(text)
    import_counter_files([source], Path(output), ImportContext(**options))
    return Path(output)
