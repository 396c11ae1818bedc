"""`solvemeter run`: one measured solve, or one for each case of an HPL.dat."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import click
from msgspec.structs import asdict, replace

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.summary import TerminalReporter
from solvemeter.benchmarks.run.hpl_dat import UNUSED_SETTINGS
from solvemeter.benchmarks.run.hpl_series import run_hpl_dat
from solvemeter.benchmarks.run.launch import run
from solvemeter.benchmarks.run.outputs import require_inputs_kept
from solvemeter.errors import JOB_FAILED, SUCCESS
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.run_file import read_run
from solvemeter.solvers.registry import solver_name


@click.command("run")
@options.flags_of(RunConfig, solver=solver_name, size=options.size_or_fraction)
@click.option(
    "--hpl-dat",
    type=options.PATH,
    help="Run a solve for every size, block size and grid in this HPL.dat file, instead of one "
    "solve. -o then names a directory for the results.",
)
@options.output_option("The HDF5 file to write.  [default: run-DATE-TIME.h5]")
@options.json_option
def command(settings: RunConfig, output: Path | None, hpl_dat: Path | None, as_json: bool) -> int:
    """Solve a linear system, and measure its time, counters and energy.

    The system is generated, or read from --matrix. The solution is verified, a summary is printed,
    and the measurements are saved in an HDF5 file. The exit code is 1 if the solve did not pass.

    Under mpirun or srun, this command uses the ranks that it was given. Otherwise it starts mpiexec
    itself, on this machine or on the nodes of the batch job.
    """
    output = output or options.fresh_name("run", "" if hpl_dat else ".h5")
    config = replace(settings, output=str(output))
    if not hpl_dat:
        # Under a launcher, a crash before the outputs are reserved would be written to them,
        # so check now that no output is also an input.
        require_inputs_kept(config)
        with closing(TerminalReporter(as_json)) as reporter:
            return run(config, reporter)
    with printing.progress_bar() as bar:
        files = run_hpl_dat(hpl_dat, config, lambda cases: bar.track(cases, description="HPL.dat"))
    return _print_series(files, as_json) if files else SUCCESS


def _print_series(files: Sequence[Path], as_json: bool) -> int:
    """Print the results of an HPL.dat's cases, and return the exit code: 0 only if all passed."""
    rows = [asdict(read_run(file).result) | {"output": str(file)} for file in files]
    printing.note(UNUSED_SETTINGS)
    if as_json:
        printing.print_json(rows)
    else:
        keys = ("output", "status", "grid", "size", "block", "solve_seconds", "gflops", "residual")
        headings = ["File", "Status", "Grid", "N", "NB", "Seconds", "Gflop/s", "Residual"]
        printing.print_table(headings, ([row[key] for key in keys] for row in rows), text_columns=3)
    return SUCCESS if all(row["status"] == "passed" for row in rows) else JOB_FAILED
