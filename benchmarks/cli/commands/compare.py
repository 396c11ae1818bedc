"""`solvemeter compare`: timing solvemeter's solvers against ScaLAPACK, HPL and DGEMM."""

import math
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path

import click

from solvemeter.analysis.traces.replay import Network
from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import number, percent
from solvemeter.benchmarks.peers import compare
from solvemeter.benchmarks.peers.compare import (
    GEMM,
    TITLES,
    CompetitorResult,
    available_competitors,
)
from solvemeter.benchmarks.peers.competitors import Case, CompetitorFailed
from solvemeter.benchmarks.run.hpl_dat import UNUSED_SETTINGS, read_hpl_dat
from solvemeter.benchmarks.run.launch import default_compute_ranks, size_for_memory_fraction
from solvemeter.errors import SUCCESS, InputError
from solvemeter.harness.records.configuration import (
    DEFAULT_SIZE,
    LaunchOptions,
    Precision,
    parse_grid,
)
from solvemeter.solvers.distribution.cost_model import BANDWIDTH, LATENCY
from solvemeter.solvers.distribution.shapes import squarest_grid

_ROUNDS, _ROUNDS_TO_RESOLVE = 7, 200


@click.command("compare")
@click.option(
    "--size",
    type=options.size_or_fraction,
    metavar="N|P%",
    help="The number of equations. A percentage such as 60% makes the matrix fill that much of "
    f"the nodes' memory.  [default: {DEFAULT_SIZE}]",
)
@click.option(
    "--grid",
    "grids",
    type=parse_grid,
    metavar="PxQ",
    multiple=True,
    help="The process grid, with P rows and Q columns. Repeat the option to compare on several "
    "grids. The default is the squarest grid of one rank per core.",
)
@click.option(
    "--block",
    "blocks",
    type=click.IntRange(1, 10**8),
    multiple=True,
    metavar="NB",
    help="A block size to try when tuning each program. Repeat the option to try several. By "
    "default, up to six that suit the size are tried.",
)
@click.option(
    "--precision",
    type=options.choice("single", "double"),
    default="double",
    show_default=True,
    help="The precision of the solution. The mixed-precision solvers and HPL take part only with "
    "double.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 1000),
    metavar="ROUNDS",
    help="The number of rounds, in each of which every program is timed once. With --resolve, "
    f"this is the maximum. The default is {_ROUNDS}, or {_ROUNDS_TO_RESOLVE} with --resolve.",
)
@click.option(
    "--resolve",
    type=click.FloatRange(0, 100, min_open=True),
    metavar="PERCENT",
    help="Add rounds until the 95% interval of every ratio of rates lies within this percentage "
    "of its median. By default, the number of rounds is fixed.",
)
@click.option(
    "--replay",
    is_flag=True,
    help="Simulate a core for each rank, for a grid with more ranks than there are cores. Every "
    "program is recorded, and replayed as by predict time --own-cores. DGEMM is left out.",
)
@click.option(
    "--latency",
    type=options.number_between(0, 1000, "seconds"),
    metavar="SECONDS",
    help=f"The one-way time of a small message in a replay.  [default: {LATENCY:g}]",
)
@click.option(
    "--bandwidth",
    type=options.number_between(1, math.inf, "bytes per second"),
    metavar="BYTES_PER_SECOND",
    help=f"The bandwidth of each rank's link in a replay, or inf.  [default: {BANDWIDTH:g}]",
)
@click.option(
    "--skip",
    type=options.choice(*TITLES),
    multiple=True,
    help="Leave this program out. Repeat the option to skip several. By default, every program "
    "that is available is timed.",
)
@click.option(
    "--hpl",
    metavar="PROGRAM",
    help="The HPL executable. The default is xhpl or hpcc from the PATH.",
)
@click.option(
    "--hpl-mpiexec",
    type=shlex.split,
    metavar="COMMAND",
    help="The launcher for HPL, if HPL was built with a different MPI. The default is the mpiexec "
    "in HPL's own directory, or else the usual launcher.",
)
@click.option(
    "--hpl-dat",
    type=options.PATH,
    help="Take the sizes, block sizes and grids from this HPL.dat file, instead of from --size, "
    "--block and --grid.",
)
@click.option(
    "--native-kernel",
    is_flag=True,
    help="Ignore OPENBLAS_CORETYPE and OPENBLAS_L2_SIZE, so that OpenBLAS chooses its kernel for "
    "this CPU.",
)
@click.option(
    "--keep",
    type=options.PATH,
    metavar="DIR",
    help="Save the HDF5 file of each solver's last run in this directory. By default no file is "
    "kept.",
)
@options.json_option
def command(
    size: float | None,
    grids: Sequence[tuple[int, int]],
    blocks: Sequence[int],
    precision: Precision,
    repeat: int | None,
    resolve: float | None,
    replay: bool,
    latency: float | None,
    bandwidth: float | None,
    skip: Sequence[str],
    hpl: str | None,
    hpl_mpiexec: list[str] | None,
    hpl_dat: Path | None,
    native_kernel: bool,
    keep: Path | None,
    as_json: bool,
) -> int:
    """Time solvemeter's solvers against ScaLAPACK, HPL and DGEMM.

    Each program is first tuned to its best settings. All are then timed in turn, round after round,
    so that drift in the machine's speed cancels in their ratios. A program that is not installed is
    left out with a note.

    This command starts mpiexec itself, so run it without a launcher.
    """
    if not replay and (latency, bandwidth) != (None, None):
        raise InputError("--latency and --bandwidth describe the network of a replay; add --replay")
    network = Network(LATENCY if latency is None else latency, bandwidth or BANDWIDTH)
    placing = LaunchOptions()
    sizes = [
        size_for_memory_fraction(size, precision, placing) if isinstance(size, float) else size
    ]
    if hpl_dat:
        if size is not None or grids or blocks:
            raise InputError("--hpl-dat gives the sizes, block sizes and grids; leave those out")
        given = read_hpl_dat(hpl_dat)
        sizes, grids, blocks = [*given.sizes], given.grids, given.blocks
        printing.note(UNUSED_SETTINGS)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if native_kernel else ():
        os.environ.pop(name, None)
    shapes = product(sizes, grids or [squarest_grid(default_compute_ranks(placing))])
    cases = [
        Case(DEFAULT_SIZE if n is None else n, grid, precision, network if replay else None)
        for n, grid in shapes
    ]
    cores = default_compute_ranks(placing)
    if not replay and any(case.ranks > cores for case in cases):
        printing.note(f"the ranks will share {cores} cores; --replay simulates a core for each")

    repeat = repeat or (_ROUNDS_TO_RESOLVE if resolve else _ROUNDS)
    resolution = resolve and resolve / 100
    standings, bar = [], printing.progress_bar()
    competitors = available_competitors(cases, skip, hpl, hpl_mpiexec or [], printing.note, keep)
    with competitors as found, bar:
        task = bar.add_task("", total=len(cases) * len(found) * (repeat + 1), completed=-1)

        def announce(activity: str) -> None:
            bar.update(task, description=activity, advance=1, refresh=True)
            if replay and bar.disable:  # Replays take so long that a silent log would look hung.
                printing.note(activity)

        try:
            for case in cases:
                tried = blocks or compare.candidate_blocks(case)
                standings.append(compare.compare(case, found, tried, repeat, resolution, announce))
        except CompetitorFailed as failure:
            return printing.fail(f"{failure}; leave it out with --skip")
    if as_json:
        printing.print_json([row for rows in standings for row in rows])
    for rows in () if as_json else standings:
        _print_case(rows)
    if resolution and not all(row.resolves(resolution) for rows in standings for row in rows):
        printing.note(f"{repeat} rounds did not resolve every ratio to {resolve:g}%")
    return SUCCESS


def _print_case(rows: Sequence[CompetitorResult]) -> None:
    """Print every program's results for one size and grid, and the ratios of their rates."""
    case, rounds = rows[0], len(rows[0].gflops_by_round)
    names = TITLES | ({GEMM: "SGEMM"} if case.precision == "single" else {})
    medians = f"medians of {printing.counted(rounds, 'round')}"
    print(f"n = {case.size}, grid {case.grid}, {case.precision} precision; {medians}")
    if case.simulated:
        network = printing.describe_network(case.latency_seconds, case.bandwidth_bytes_per_second)
        print("All but the CPU times and the memory are simulated by replays.")
        print(f"Each rank has its own core. The network is: {network}.")
    lines, users = [], dict[str, list[str]]()
    for row in rows:
        megabytes = row.peak_rank_memory_bytes and row.peak_rank_memory_bytes / 1e6
        cells = [number(row.block), number(row.gflops), percent(row.spread)]
        cells += map(number, (row.seconds, row.cpu_seconds, megabytes))
        cells += map(percent, (row.load_balance, row.parallel_efficiency))
        lines.append([names[row.name], *cells])
        blas = f"{row.blas or 'unknown BLAS'}, kernel {row.blas_kernel or 'unknown'}"
        if row.gemm not in (None, "blas"):
            blas += f", and solvemeter's {row.gemm} GEMM"
        users.setdefault(blas, []).append(names[row.name])
    headings = ["", "Block", "Gflop/s", "Spread", "Seconds", "CPU s/rank", "MB/rank"]
    if case.simulated:
        headings[2], headings[4] = "Simulated Gflop/s", "Simulated s"
    printing.print_table([*headings, "Balance", "Parallel"], lines)
    if ratios := list(_ratio_lines(rows, names)):
        print("Ratios are paired by round. From six rounds on, they have 95% intervals.")
        by_time = "By simulated time" if case.simulated else "By wall time"
        printing.print_table(["Rate of", by_time, "By CPU time outside MPI"], ratios)
    print(*(f"{', '.join(who)}: {blas}" for blas, who in users.items()), sep="\n")
    for variant in filter(None, (row.hpl_variant for row in rows)):
        print("HPL: DEPTH {depth}, BCAST {broadcast}, RFACT {panel}".format_map(variant))
    print()
    if len({row.blas_kernel for row in rows}) > 1:
        printing.note("the BLAS kernels are not known to be the same, so the ratios may mislead")


def _ratio_lines(rows: Sequence[CompetitorResult], names: Mapping[str, str]) -> Iterator[list[str]]:
    """Yield a table row for each solvemeter solver's rate divided by that of each baseline.

    The baselines are those of GEMM, solvemeter's LU, ScaLAPACK and HPL that ran. A row has a label,
    the ratio by wall time, and the ratio by CPU time. `names` has the programs' titles.
    """
    for row in (row for row in rows if row.name not in (GEMM, "scalapack", "hpl")):
        for other in (other for other in row.wall_ratios if other != row.name):
            by_cpu = row.cpu_ratios.get(other) or number(None)
            yield [
                f"{names[row.name]} over {names[other]}",
                str(row.wall_ratios[other]),
                str(by_cpu),
            ]
