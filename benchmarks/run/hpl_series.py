"""`run --hpl-dat`: one run for each size, block size and grid, and one table of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from solvemeter.analysis.run_file import read_run
from solvemeter.benchmarks.cli import printing
from solvemeter.benchmarks.exit_codes import JOB_FAILED, SUCCESS
from solvemeter.benchmarks.run.hpl_dat import UNUSED_SETTINGS, read_hpl_dat
from solvemeter.benchmarks.run.launch import launch, settle
from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.benchmarks.run.resources import make_folder
from solvemeter.harness.launch import library as mpi
from solvemeter.solvers.errors import InputError


def run_hpl_dat(path: Path, base: RunConfig, as_json: bool) -> int:
    if any((base.size, base.memory_share, base.matrix, base.grid, base.block)):
        raise InputError(
            "--hpl-dat gives the sizes, block sizes and grids; leave those options out"
        )
    if base.kills or base.checkpoint_dir or base.solution:
        raise InputError("--fault-mode kill, --checkpoint-dir and --solution are for single runs")
    cases = read_hpl_dat(path)
    configs = [
        replace(
            base,
            output=str(Path(base.output, f"n{size}-nb{block}-{grid[0]}x{grid[1]}.h5")),
            size=size,
            block=block,
            grid=grid,
        )
        for grid, size, block in dict.fromkeys(product(cases.grids, cases.sizes, cases.blocks))
    ]
    if mpi.is_under_launcher():
        configs = _run_on_given_ranks(configs)
    else:
        make_folder(Path(base.output))
        for config in configs:
            settle(config)
        with printing.progress_bar() as bar:
            for config in bar.track(configs, description="HPL.dat"):
                launch(config, Reporter())
    return _print_results(configs, as_json) if configs else SUCCESS


def _run_on_given_ranks(configs: list[RunConfig]) -> list[RunConfig]:
    """Like HPL, each case takes the first ranks. Returns the cases, on rank 0 alone."""
    mpi.load_library()
    from solvemeter.benchmarks.run.rank import run_rank, started_mpi
    from solvemeter.solvers.distribution.collective_errors import collectively

    class Refusals(Reporter):
        def refuse(self, message: str) -> None:
            raise InputError(message)

    def ranks_of(config: RunConfig) -> int:
        return config.ranks_on(config.grid or (1, 1))

    with started_mpi() as world:
        if (most := max(map(ranks_of, configs))) > world.size:
            raise InputError(f"HPL.dat's largest grid needs {most} ranks; the job has {world.size}")
        folder = world.bcast(Path(configs[0].output).parent)
        collectively(world, lambda: make_folder(folder))
        configs = [replace(each, output=str(folder / Path(each.output).name)) for each in configs]

        def take_part(config: RunConfig) -> None:
            is_needed = world.rank < ranks_of(config)
            comm: Any = world.Split(is_needed)
            if is_needed:
                run_rank(config, comm, Refusals())
            comm.Free()

        for config in configs:
            collectively(world, partial(take_part, config))
        return configs if world.rank == 0 else []


def _print_results(configs: Sequence[RunConfig], as_json: bool) -> int:
    results: list[dict[str, Any]] = [
        read_run(Path(each.output), ()).result | {"output": each.output} for each in configs
    ]
    printing.note(UNUSED_SETTINGS)
    if as_json:
        printing.print_json(results)
    else:
        figures = ("size", "block", "solve_seconds", "gflops", "residual")
        printing.print_table(
            ["File", "Status", "Grid", "N", "NB", "Seconds", "Gflop/s", "Residual"],
            (
                [
                    row["output"],
                    row["status"],
                    row["grid"],
                    *(printing.number(row[f]) for f in figures),
                ]
                for row in results
            ),
            text_columns=3,
        )
    return SUCCESS if all(row["status"] == "passed" for row in results) else JOB_FAILED
