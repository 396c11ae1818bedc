from contextlib import closing
from pathlib import Path
from typing import Any

import click

from solvemeter.analysis.run_file import read_run
from solvemeter.benchmarks.cli import options
from solvemeter.benchmarks.cli.summary import TerminalReporter
from solvemeter.benchmarks.exit_codes import JOB_FAILED, SUCCESS
from solvemeter.benchmarks.run.launch import launch
from solvemeter.benchmarks.run.problem import DEFAULT_SIZE, FAULT_MODES, SOLVERS, RunConfig
from solvemeter.harness.launch import library as mpi
from solvemeter.solvers.distribution.plan import PRECISIONS

_system_options = options.stacked(
    click.option(
        "--size",
        type=options.size_or_share,
        metavar="N|P%",
        help=f"Of a generated system, or its share of memory.  [default: {DEFAULT_SIZE}]",
    ),
    click.option("--seed", type=int, help="Of a generated system.  [default: 0]"),
    click.option("--condition", type=float, help="A prescribed condition number."),
    click.option("--nrhs", type=int, help="Right-hand sides.  [default: 1]"),
    click.option("--matrix", metavar="FILE", help="Matrix Market, .npy or HDF5 (FILE:DATASET)."),
    click.option("--rhs", metavar="FILE", help="[default: made from a known solution]"),
)
_solver_options = options.stacked(
    click.option("--solver", type=options.choice(*SOLVERS), help="[default: lu]"),
    click.option("--precision", type=options.choice(*PRECISIONS), help="[default: double]"),
    click.option("--grid", type=options.grid, metavar="PxQ", help="Compute ranks; spares follow."),
    click.option("--block", type=int, metavar="NB", help="[default: by size and grid]"),
    click.option("--threads", type=int, help="BLAS threads on each rank.  [default: 1]"),
)
_fault_options = options.stacked(
    click.option("--tolerance", type=int, help="Simultaneous rank losses to survive."),
    click.option(
        "--fault",
        "faults",
        multiple=True,
        metavar="RANKS@WHEN",
        help="Such as 0,3@0.5 or 1@step:12 or 2@checkpoint:1. Repeatable.",
    ),
    click.option("--random-faults", type=int, metavar="COUNT", help="Losses of one rank each."),
    click.option("--fault-seed", type=int, help="Of the random faults.  [default: 0]"),
    click.option(
        "--fault-mode", type=options.choice(*FAULT_MODES), help="Simulated (default), or SIGKILL."
    ),
    click.option(
        "--recovery-timeout",
        "recovery_timeout_seconds",
        type=float,
        metavar="SECONDS",
        help="Give up if the ranks have not regrouped after a death.  [default: 20]",
    ),
    click.option("--checkpoint-every", type=int, metavar="STEPS", help="[default: a quarter]"),
    click.option(
        "--mtbf",
        "mtbf_seconds",
        type=float,
        metavar="SECONDS",
        help="Mean time between failures, for Young and Daly's checkpoint interval.",
    ),
    click.option("--checkpoint-dir", metavar="DIR", help="Also keep checkpoints on disk."),
    click.option("--resume", is_flag=True, help="Go on from the newest sound checkpoint there."),
)


@click.command("run")
@_solver_options
@_system_options
@click.option("--hpl-dat", type=options.PATH, help="Run each case of an HPL.dat; -o is a folder.")
@_fault_options
@click.option("--repeat", type=int, help="Solve several times, and give the median and spread.")
@options.counter_options
@options.idle_option
@options.meter_options
@click.option("--solution", metavar="FILE.npy", help="Save x, if it passes.")
@options.output_option("The HDF5 file to write.  [default: named by the time]")
@options.force_option
@options.json_option
def command(
    output: Path | None, size: float | None, hpl_dat: Path | None, as_json: bool, **flags: Any
) -> int:
    """Solve one system, and measure it.

    Under mpirun or srun it uses the ranks that it was given. Otherwise it starts mpiexec itself.
    """
    flags["memory_share" if isinstance(size, float) else "size"] = size
    given = {name: value for name, value in flags.items() if value is not None}
    name = output or options.fresh_name("run", "" if hpl_dat else ".h5")
    config = RunConfig(str(name), **given)
    if hpl_dat:
        from solvemeter.benchmarks.run.hpl_series import run_hpl_dat

        return run_hpl_dat(hpl_dat, config, as_json)

    with closing(TerminalReporter(as_json)) as reporter:
        if not mpi.is_under_launcher():
            launch(config, reporter)
            return SUCCESS if read_run(name, ()).result["status"] == "passed" else JOB_FAILED
        mpi.load_library()
        from solvemeter.benchmarks.run.rank import run_rank, started_mpi

        with started_mpi() as comm:
            return run_rank(config, comm, reporter)
