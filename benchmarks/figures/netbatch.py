"""Measure the time and memory to import a synthetic Netbatch log and export it as SWF.

The script converts a log of a tenth of --jobs, and then one of the full size. Run it from the
checkout's root:

    python -m benchmarks.figures.netbatch
"""

import gzip
import tempfile
from pathlib import Path

import click
import numpy as np
import polars as pl

from .measuring import measure_command

_MONTH_SECONDS, _BLOCK_JOBS = 30 * 86400, 100_000


def generate(path: Path, jobs: int) -> None:
    """Write a synthetic, gzipped Netbatch log of this many jobs.

    The dates are text, and the jobs are out of order by up to an hour. One job in five is a rerun.
    """
    draw = np.random.default_rng(0)
    with gzip.open(path, "wb", compresslevel=1) as file:
        for first in range(0, jobs, _BLOCK_JOBS):
            rows = np.arange(first, min(first + _BLOCK_JOBS, jobs))
            is_rerun = rows % 5 == 4

            def below(limit: int, count: int = len(rows)) -> np.ndarray:
                return draw.integers(limit, size=count)

            submit = 1351728000 + rows * _MONTH_SECONDS // jobs + below(3600) + 9000 * is_rerun
            start, seconds = submit + below(900) - 5, below(4000)
            moments = (pl.from_epoch(pl.Series(t)) for t in (submit, start, start + seconds))
            dates = [moment.dt.strftime("%Y-%m-%d %H:%M:%S") for moment in moments]
            names = [
                kind + pl.Series(below(count)).cast(pl.String)
                for kind, count in (("g", 30), ("u", 2000), ("cmd", 10**5), ("m", 10**4))
            ]
            cpu_seconds = [(seconds * draw.random(len(rows)) * part).round(2) for part in (1, 0.1)]
            columns = [10**9 + rows - is_rerun, *names[:3], *dates, below(20) // 19, 0 * rows]
            columns += [seconds, *cpu_seconds, below(10**6), below(10**7), names[3], 1 + is_rerun]
            columns += [dates[0], 1 + below(8), (1 + below(4)) / 2]
            frame = pl.DataFrame({str(number): column for number, column in enumerate(columns)})
            file.write(frame.write_csv(include_header=False).encode())


@click.command(help=__doc__)
@click.option("--jobs", default=13_000_000, show_default=True)
def main(jobs: int) -> None:
    totals = []
    for count in (jobs // 10, jobs):
        with tempfile.TemporaryDirectory() as folder:
            log, table, swf = (Path(folder, name) for name in ("log.csv.gz", "jobs.h5", "log.swf"))
            generate(log, count)
            steps = [measure_command("import", "netbatch", log, "-o", table)]
            steps.append(measure_command("export", "swf", table, "-o", swf))
        totals.append(sum(seconds for seconds, _ in steps))
        parts = " + ".join(f"{seconds:.0f} s in {gigabytes:.2f} GB" for seconds, gigabytes in steps)
        print(f"{count:,} jobs, import + export: {parts}")
    print(f"a tenth takes {totals[0] / totals[1]:.2f} of the time")


if __name__ == "__main__":
    main()
