"""Measure the time to collect and to plan a large campaign, and the memory that collecting takes.

The collected jobs' files are copies of those of one real job. The planned campaign is c6enpls.toml.
The script starts mpiexec itself. Run it from the checkout's root:

    python -m benchmarks.figures.collecting
"""

import shutil
import tempfile
from pathlib import Path

import click

from solvemeter.benchmarks.campaign.campaign import Campaign

from .measuring import measure_command

_SWEEP = "[dimensions]\nsize = 2000\ncompute_ranks = 2\nrepetitions = {}\n"
_METER = '[measurement]\nmeter_command = "echo node 100 W"\n'


@click.command(help=__doc__)
@click.option("--jobs", default=7200, show_default=True)
def main(jobs: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sweep.toml")
        path.write_text(_SWEEP.format(1) + _METER)
        measure_command("campaign", "submit", path)
        path.write_text(_SWEEP.format(jobs) + _METER)
        campaign = Campaign(path)
        journal = campaign.journal
        (original,) = journal.attempts.values()
        with journal.locked():
            for number, job in enumerate(campaign.jobs[1:]):
                attempt = journal.begin(journal.next_attempt(job.name), "local", None)
                shutil.copytree(original.folder, attempt.folder)
                journal.accept(attempt, str(number))
                journal.close(attempt, "passed")
        seconds, gigabytes = measure_command(
            "campaign", "collect", path, "-o", Path(folder, "all.h5")
        )
        print(f"collecting {jobs:,} jobs: {seconds:.0f} s in {gigabytes:.2f} GB")
    study = Path(__file__).parents[1] / "campaigns/c6enpls.toml"
    print(f"planning the study: {measure_command('campaign', 'plan', study, '--json')[0]:.2f} s")


if __name__ == "__main__":
    main()
