"""`run --hpl-dat`, which makes one run for each size, block size and grid of an HPL.dat file."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from solvemeter.benchmarks.run.hpl_dat import read_hpl_dat
from solvemeter.benchmarks.run.launch import launch, prepare_problem
from solvemeter.benchmarks.run.outputs import require_inputs_kept
from solvemeter.benchmarks.run.problem import count_ranks
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import InputError
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.library import started_mpi
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.output import (
    SavedResult,
    make_folder,
    require_free,
    require_not_input,
)
from solvemeter.solvers.distribution.collective_errors import collectively


class _RaisingReporter(Reporter):
    """A reporter that remembers the saved result, and raises `InputError` for bad input."""

    saved = SavedResult(None)

    def finish(self, saved: SavedResult) -> None:
        self.saved = saved

    def refuse(self, message: str) -> None:
        raise InputError(message)


def run_hpl_dat(
    path: Path, base: RunConfig, track: Callable[[list[RunConfig]], Iterable[RunConfig]]
) -> list[Path]:
    """Run every case of the HPL.dat file at `path`, and return the paths of the result files.

    A case is a combination of a size, a block size and a grid. `base` has the other settings, and
    `base.output` is the directory for the results. Without a launcher, `track` wraps the list of
    cases to show progress. Under a launcher the call is collective, and every rank but 0 returns an
    empty list.
    """
    if any((base.size, base.memory_share, base.matrix, base.poisson, base.grid, base.block)):
        raise InputError("--hpl-dat gives the sizes, block sizes and grids; leave those out")
    if base.kills or base.checkpoint_dir or base.solution:
        options = "--fault-mode kill, --checkpoint-dir or --solution"
        raise InputError(f"--hpl-dat cannot be used with {options}")
    cases = read_hpl_dat(path)

    def configs_in(folder: str) -> list[RunConfig]:
        return [
            replace(base, output=f"{folder}/n{n}-nb{nb}-{p}x{q}.h5", size=n, block=nb, grid=(p, q))
            for (p, q), n, nb in dict.fromkeys(product(cases.grids, cases.sizes, cases.blocks))
        ]

    for config in configs_in(base.output):
        require_not_input(Path(config.output), [path])
        require_inputs_kept(config)
    if not is_under_launcher():
        make_folder(Path(base.output))
        prepared = [prepare_problem(config).config for config in configs_in(base.output)]
        for config in prepared:
            require_free(Path(config.output), config.force)
        for config in track(prepared):
            launch(config, Reporter())
        return [Path(config.output) for config in configs_in(base.output)]

    with started_mpi() as world:
        from solvemeter.benchmarks.run.rank import run_rank

        def run_case(config: RunConfig) -> None:
            """Run one case on the lowest ranks of the job, as HPL does."""
            comm = world.Split(is_needed := world.rank < count_ranks(config))
            if is_needed:
                run_rank(config, comm, reporter := _RaisingReporter())
                reporter.saved.require_in_place()
            comm.Free()

        configs = configs_in(folder := world.bcast(base.output))
        if (largest := max(map(count_ranks, configs))) > world.size:
            cause = f"HPL.dat's largest grid needs {largest} ranks, but the job has {world.size}"
            raise InputError(f"{cause}; launch more ranks")
        collectively(world, partial(make_folder, Path(folder)))
        for config in configs:
            collectively(world, partial(run_case, config))
        return [Path(config.output) for config in configs if world.rank == 0]
