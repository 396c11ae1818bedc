"""`run --hpl-dat`: one run for each size, block size and grid."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from solvemeter.benchmarks.run.hpl_dat import read_hpl_dat
from solvemeter.benchmarks.run.launch import launch, settle
from solvemeter.benchmarks.run.outputs import require_inputs_kept
from solvemeter.benchmarks.run.problem import count_ranks
from solvemeter.benchmarks.run.reporting import Reporter
from solvemeter.errors import InputError
from solvemeter.harness.launch.launched import is_under_launcher
from solvemeter.harness.launch.library import started_mpi
from solvemeter.harness.records.configuration import RunConfig
from solvemeter.harness.storage.output import Kept, make_folder, require_free, require_not_input
from solvemeter.solvers.distribution.collective_errors import collectively


class _RaisingReporter(Reporter):
    kept = Kept(None)

    def finish(self, kept: Kept) -> None:
        self.kept = kept

    def refuse(self, message: str) -> None:
        raise InputError(message)


def run_hpl_dat(
    path: Path, base: RunConfig, track: Callable[[list[RunConfig]], Iterable[RunConfig]]
) -> list[Path]:
    """`base.output` is a folder. Returns the files, on one process."""
    if any((base.size, base.memory_share, base.matrix, base.grid, base.block)):
        raise InputError("--hpl-dat gives the sizes, block sizes and grids; leave those out")
    if base.kills or base.checkpoint_dir or base.solution:
        raise InputError("--fault-mode kill, --checkpoint-dir and --solution are for single runs")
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
        settled = [settle(config).config for config in configs_in(base.output)]
        for config in settled:
            require_free(Path(config.output), config.force)
        for config in track(settled):
            launch(config, Reporter())
        return [Path(config.output) for config in configs_in(base.output)]

    with started_mpi() as world:
        from solvemeter.benchmarks.run.rank import run_rank

        def take_part(config: RunConfig) -> None:
            """Like HPL, each case takes the first ranks."""
            comm = world.Split(is_needed := world.rank < count_ranks(config))
            if is_needed:
                run_rank(config, comm, reporter := _RaisingReporter())
                reporter.kept.require_in_place()
            comm.Free()

        configs = configs_in(folder := world.bcast(base.output))
        if (most := max(map(count_ranks, configs))) > world.size:
            raise InputError(f"HPL.dat's largest grid needs {most} ranks; the job has {world.size}")
        collectively(world, partial(make_folder, Path(folder)))
        for config in configs:
            collectively(world, partial(take_part, config))
        return [Path(config.output) for config in configs if world.rank == 0]
