"""Measure `history` and the collector on a synthetic accounting directory.

The jobs have one to four nodes, and one in a hundred has 32. The last 1,000 are not yet archived.
Run the script from the checkout's root:

    python -m benchmarks.figures.accounting
"""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from statistics import median

import click
from msgspec.structs import replace

from solvemeter.analysis.jobs.accounting import SHARES_PER_DATASET
from solvemeter.benchmarks.collector import collect
from solvemeter.harness.accounting.directory import publish_final
from solvemeter.harness.accounting.shares import Share

from .measuring import measure_command

_YEAR_SECONDS, _RECENT_JOBS = 365 * 86400, 1000


def generate(numbers: range, jobs: int) -> Iterator[Share]:
    """Yield the shares of some of a year's jobs, by their numbers."""
    draw, now = Random(numbers.start), time.time()
    for number in numbers:
        nodes = 32 if number % 100 == 0 else draw.choice([1, 1, 1, 1, 1, 1, 2, 4])
        start, seconds = now - _YEAR_SECONDS * (1 - number / jobs), draw.uniform(10, 4000)
        user, first_node = draw.randrange(2000), draw.randrange(968)
        share = Share(
            scheduler="pbs",
            job_id=f"{number}.server",
            name=f"case-{number}",
            user=f"u{user}",
            account=f"p{user // 10}",
            queue="main",
            nodes=nodes,
            cores=128,
            status="completed",
            exit_code=0,
            node="",
            began_unix_seconds=start,
            start_unix_seconds=start,
            end_unix_seconds=start + seconds,
            state="ended",
            energy_joules=600 * seconds,
            node_energy_joules=600 * seconds,
            component_joules={"cpu": 400 * seconds, "memory": 80 * seconds},
            energy_source="cray",
            energy_scope="node",
            energy_share="cpu-time" if nodes == 1 and number % 2 else None,
        )
        yield from (replace(share, node=f"nid{first_node + n:06}") for n in range(nodes))


def fill(folder: Path, jobs: int) -> None:
    """Publish and archive this many jobs, except for the last few."""
    archived, step = jobs - _RECENT_JOBS, SHARES_PER_DATASET // 3
    for first in range(0, archived, step):
        publish_final(folder, "n", [*generate(range(first, min(first + step, archived)), jobs)])
        collect(folder, with_comments=False)
    for number in range(archived, jobs):
        publish_final(folder, "n", [*generate(range(number, number + 1), jobs)])


@click.command(help=__doc__)
@click.option("--jobs", default=1_000_000, show_default=True)
@click.option("--repeat", default=5, show_default=True)
def main(jobs: int, repeat: int) -> None:
    queries = [f"-j {jobs // 2}", f"-j {jobs // 2} --json", "--last -u u7", "-u u7 --totals"]
    queries += ["-s energy -n 20 --totals"]
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder), jobs)
        for query in queries:
            runs = [measure_command("history", folder, *query.split()) for _ in range(repeat)]
            seconds, gigabytes = sorted(s for s, _ in runs), max(g for _, g in runs)
            spread = f"{seconds[0]:.1f} to {seconds[-1]:.1f}"
            print(f"history {query}: {median(seconds):.1f} s ({spread}), {gigabytes:.2f} GB")
        size = sum(path.stat().st_size for path in Path(folder).glob("*.h5"))
        print(f"collect: {measure_command('accounting', 'collect', folder)[0]:.1f} s")
        print(f"the archive has {size / jobs:.0f} bytes for each job")


if __name__ == "__main__":
    main()
