import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import number, percent
from solvemeter.benchmarks.peers import compare
from solvemeter.benchmarks.peers.compare import GEMM, TITLES, Standing, available_contenders
from solvemeter.benchmarks.peers.competitors import Case, ContenderFailed
from solvemeter.benchmarks.run.hpl_dat import UNUSED_SETTINGS, read_hpl_dat
from solvemeter.benchmarks.run.launch import default_grid, size_for_share
from solvemeter.errors import SUCCESS, InputError
from solvemeter.harness.records.configuration import (
    DEFAULT_SIZE,
    LaunchOptions,
    Precision,
    parse_grid,
)

_ROUNDS, _ROUNDS_TO_RESOLVE = 7, 200


@click.command("compare")
@click.option(
    "--size", type=options.size_or_share, metavar="N|P%", help=f"[default: {DEFAULT_SIZE}]"
)
@click.option("--grid", "grids", type=parse_grid, metavar="PxQ", multiple=True, help="Repeatable.")
@click.option(
    "--block",
    "blocks",
    type=click.IntRange(1, 10**8),
    multiple=True,
    help="To try. Repeatable.  [default: six]",
)
@click.option(
    "--precision",
    type=options.choice("single", "double"),
    default="double",
    show_default=True,
    help="Of the answer. The mixed solvers run with double.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    help=f"Rounds; with --resolve, the most.  [default: {_ROUNDS}, or {_ROUNDS_TO_RESOLVE}]",
)
@click.option(
    "--resolve",
    type=click.FloatRange(0, 100, min_open=True),
    metavar="PERCENT",
    help="Go on until every ratio's interval is within this of its median.",
)
@click.option("--skip", type=options.choice(*TITLES), multiple=True, help="Repeatable.")
@click.option("--hpl", metavar="PROGRAM", help="[default: xhpl or hpcc, from the PATH]")
@click.option("--hpl-mpiexec", type=shlex.split, metavar="COMMAND", help="If HPL has another MPI.")
@click.option("--hpl-dat", type=options.PATH, help="Take sizes, blocks and grids from an HPL.dat.")
@click.option(
    "--native-kernel", is_flag=True, help="Ignore OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE."
)
@click.option(
    "--keep", type=options.PATH, metavar="DIR", help="Keep the file of each last run there."
)
@options.json_option
def command(
    size: float | None,
    grids: Sequence[tuple[int, int]],
    blocks: Sequence[int],
    precision: Precision,
    repeat: int | None,
    resolve: float | None,
    skip: Sequence[str],
    hpl: str | None,
    hpl_mpiexec: list[str] | None,
    hpl_dat: Path | None,
    native_kernel: bool,
    keep: Path | None,
    as_json: bool,
) -> int:
    """Time our solvers beside ScaLAPACK, HPL and DGEMM, each at its best setting."""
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

    repeat = repeat or (_ROUNDS_TO_RESOLVE if resolve else _ROUNDS)
    resolution = resolve and resolve / 100
    standings, bar = [], printing.progress_bar()
    contenders = available_contenders(cases, skip, hpl, hpl_mpiexec or [], printing.note, keep)
    with contenders as found, bar:
        task = bar.add_task("", total=len(cases) * len(found) * (repeat + 1), completed=-1)

        def announce(activity: str) -> None:
            bar.update(task, description=activity, advance=1, refresh=True)

        try:
            for case in cases:
                tried = blocks or compare.candidate_blocks(case.size)
                standings.append(compare.compare(case, found, tried, repeat, resolution, announce))
        except ContenderFailed as failure:
            return printing.fail(f"{failure}; leave it out with --skip")
    if as_json:
        printing.print_json([row for rows in standings for row in rows])
    for rows in () if as_json else standings:
        _print_case(rows)
    if resolution and not all(row.resolves(resolution) for rows in standings for row in rows):
        printing.note(f"{repeat} rounds did not resolve every ratio to {resolve:g}%")
    return SUCCESS


def _print_case(rows: Sequence[Standing]) -> None:
    case, rounds = rows[0], len(rows[0].gflops_by_round)
    names = TITLES | ({GEMM: "SGEMM"} if case.precision == "single" else {})
    medians = f"medians of {printing.counted(rounds, 'round')}"
    print(f"n = {case.size}, grid {case.grid}, {case.precision} precision; {medians}")
    lines, users = [], dict[str, list[str]]()
    for row in rows:
        megabytes = row.peak_rank_memory_bytes and row.peak_rank_memory_bytes / 1e6
        figures = [number(row.block), number(row.gflops), percent(row.spread)]
        figures += map(number, (row.seconds, row.cpu_seconds, megabytes))
        figures += map(percent, (row.load_balance, row.parallel_efficiency))
        lines.append([names[row.name], *figures])
        blas = f"{row.blas or 'unknown BLAS'}, kernel {row.blas_kernel or 'unknown'}"
        if row.gemm not in (None, "blas"):
            blas += f", and our own {row.gemm} GEMM"
        users.setdefault(blas, []).append(names[row.name])
    headings = ["", "Block", "Gflop/s", "Spread", "Seconds", "CPU s/rank", "MB/rank"]
    printing.print_table([*headings, "Balance", "Parallel"], lines)
    if ratios := list(_ratio_lines(rows, names)):
        print("Ratios are paired by round. From six rounds on, they have 95% intervals.")
        printing.print_table(["Rate of", "By wall time", "By CPU time outside MPI"], ratios)
    print(*(f"{', '.join(who)}: {blas}" for blas, who in users.items()), sep="\n")
    for variant in filter(None, (row.hpl_variant for row in rows)):
        print(f"HPL: DEPTH {variant.depth}, BCAST {variant.broadcast}, RFACT {variant.panel}")
    print()
    if len({row.blas_kernel for row in rows}) > 1:
        printing.note("the BLAS kernels are not known to be the same, so the ratios may mislead")


def _ratio_lines(rows: Sequence[Standing], names: Mapping[str, str]) -> Iterator[list[str]]:
    """Our solvers over each baseline."""
    for row in (row for row in rows if row.name not in (GEMM, "scalapack", "hpl")):
        for other in (other for other in row.wall_ratios if other != row.name):
            by_cpu = row.cpu_ratios.get(other) or number(None)
            yield [
                f"{names[row.name]} over {names[other]}",
                str(row.wall_ratios[other]),
                str(by_cpu),
            ]
