import os
import shlex
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import number, percent
from solvemeter.benchmarks.exit_codes import SUCCESS
from solvemeter.benchmarks.peers import compare
from solvemeter.benchmarks.peers.compare import GEMM, TITLES, Standing, available_contenders
from solvemeter.benchmarks.peers.contenders import Case, ContenderFailed
from solvemeter.benchmarks.run.hpl_dat import UNUSED_SETTINGS, read_hpl_dat
from solvemeter.benchmarks.run.launch import default_grid, size_for_share
from solvemeter.errors import InputError
from solvemeter.harness.storage.configuration import DEFAULT_SIZE, LaunchOptions, Precision
from solvemeter.solvers.distribution.plan import PRECISIONS


@click.command("compare")
@click.option(
    "--size", type=options.size_or_share, metavar="N|P%", help=f"[default: {DEFAULT_SIZE}]"
)
@click.option(
    "--grid", "grids", type=options.grid, metavar="PxQ", multiple=True, help="Repeatable."
)
@click.option(
    "--block",
    "blocks",
    type=click.IntRange(1, 10**8),
    multiple=True,
    help="To try. Repeatable.  [default: five]",
)
@click.option("--precision", type=options.choice(*PRECISIONS), default="double", show_default=True)
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=3, show_default=True, help="Rounds."
)
@click.option("--skip", type=options.choice(*TITLES), multiple=True, help="Repeatable.")
@click.option("--hpl", metavar="PROGRAM", help="[default: xhpl or hpcc, from the PATH]")
@click.option("--hpl-mpiexec", type=shlex.split, metavar="COMMAND", help="If HPL has another MPI.")
@click.option("--hpl-dat", type=options.PATH, help="Take sizes, blocks and grids from an HPL.dat.")
@click.option(
    "--native-kernel", is_flag=True, help="Ignore OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE."
)
@options.json_option
def command(
    size: float | None,
    grids: Sequence[tuple[int, int]],
    blocks: Sequence[int],
    precision: Precision,
    repeat: int,
    skip: Sequence[str],
    hpl: str | None,
    hpl_mpiexec: list[str] | None,
    hpl_dat: Path | None,
    native_kernel: bool,
    as_json: bool,
) -> int:
    """Time our solvers beside ScaLAPACK, HPL and DGEMM, each at its best block size."""
    placing = LaunchOptions()
    sizes = [size_for_share(size, precision, placing) if isinstance(size, float) else size]
    if hpl_dat:
        if size is not None or grids or blocks:
            raise InputError("--hpl-dat gives the sizes, block sizes and grids; leave those out")
        given = read_hpl_dat(hpl_dat)
        sizes, grids, blocks = [*given.sizes], given.grids, given.blocks
        printing.note(UNUSED_SETTINGS)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if native_kernel else ():
        os.environ.pop(name, None)
    shapes = product(sizes, grids or [default_grid(placing)])
    cases = [Case(DEFAULT_SIZE if n is None else n, grid, precision) for n, grid in shapes]

    standings, bar = [], printing.progress_bar()
    with available_contenders(cases, skip, hpl, hpl_mpiexec or [], printing.note) as found, bar:
        task = bar.add_task("", total=len(cases) * len(found) * (repeat + 1), completed=-1)

        def announce(activity: str) -> None:
            bar.update(task, description=activity, advance=1, refresh=True)

        try:
            for case in cases:
                tried = blocks or compare.candidate_blocks(case.size)
                standings.append(compare.compare(case, found, tried, repeat, announce))
        except ContenderFailed as failure:
            return printing.fail(f"{failure}; leave it out with --skip")
    if as_json:
        printing.print_json([row for rows in standings for row in rows])
    for rows in () if as_json else standings:
        _print_case(rows, repeat)
    return SUCCESS


def _print_case(rows: Sequence[Standing], rounds: int) -> None:
    case = rows[0]
    names = TITLES | ({GEMM: "SGEMM"} if case.precision == "single" else {})
    others = [other for other, ratio in case.ratios.items() if ratio]
    medians = f"medians of {printing.counted(rounds, 'round')}"
    print(f"n = {case.size}, grid {case.grid}, {case.precision} precision; {medians}")
    lines, users = [], dict[str, list[str]]()
    for row in rows:
        figures = [number(row.block), number(row.gflops), percent(row.spread)]
        figures += [f"{row.ratios[other]:.2f}" for other in others]
        megabytes = row.peak_rank_memory_bytes and row.peak_rank_memory_bytes / 1e6
        lines.append([names[row.name], *figures, number(megabytes)])
        blas = f"{row.blas or 'unknown BLAS'}, kernel {row.blas_kernel or 'unknown'}"
        users.setdefault(blas, []).append(names[row.name])
    ratios = (f"/ {names[other]}" for other in others)
    printing.print_table(["", "Block", "Gflop/s", "Spread", *ratios, "MB/rank"], lines)
    print(*(f"{', '.join(who)}: {blas}" for blas, who in users.items()), "", sep="\n")
    if len({row.blas_kernel for row in rows}) > 1:
        printing.note("the BLAS kernels are not known to be the same, so the ratios may mislead")
