import os
import shlex
import sys
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import click

from solvemeter.benchmarks.cli import options, printing
from solvemeter.benchmarks.cli.printing import number, percent
from solvemeter.benchmarks.exit_codes import JOB_FAILED, SUCCESS
from solvemeter.benchmarks.peers import contenders as programs
from solvemeter.benchmarks.peers.compare import GEMM, candidate_blocks, compare
from solvemeter.benchmarks.peers.contenders import Case, Contender, MeasuredSolver
from solvemeter.benchmarks.peers.libraries import find_hpl, load_scalapack
from solvemeter.benchmarks.run.hpl_dat import UNUSED_SETTINGS, read_hpl_dat
from solvemeter.benchmarks.run.launch import default_grid, settle, size_for_share
from solvemeter.benchmarks.run.problem import DEFAULT_SIZE, SOLVERS
from solvemeter.harness.launch import library as mpi
from solvemeter.solvers.distribution.plan import PRECISIONS
from solvemeter.solvers.errors import InputError

_NAMES = {GEMM: "DGEMM", "lu": "LU", "ime": "IMe", "scalapack": "ScaLAPACK", "hpl": "HPL"}


@click.command("compare")
@click.option(
    "--size", type=options.size_or_share, metavar="N|P%", help=f"[default: {DEFAULT_SIZE}]"
)
@click.option(
    "--grid", "grids", type=options.grid, metavar="PxQ", multiple=True, help="Repeatable."
)
@click.option(
    "--block", "blocks", type=int, multiple=True, help="To try. Repeatable.  [default: five]"
)
@click.option("--precision", type=options.choice(*PRECISIONS), default="double", show_default=True)
@click.option(
    "--repeat", type=click.IntRange(1, 1000), default=3, show_default=True, help="Rounds."
)
@click.option("--skip", type=options.choice(*_NAMES), multiple=True, help="Repeatable.")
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
    precision: str,
    repeat: int,
    skip: Sequence[str],
    hpl: str | None,
    hpl_mpiexec: list[str] | None,
    hpl_dat: Path | None,
    native_kernel: bool,
    as_json: bool,
) -> int:
    """Time our solvers beside ScaLAPACK, HPL and DGEMM, each at its best block size."""
    if mpi.is_under_launcher():
        raise InputError("compare starts mpiexec itself; run it without a launcher")
    sizes = [size_for_share(size, precision) if isinstance(size, float) else size]
    if hpl_dat:
        if size is not None or grids or blocks:
            raise InputError("--hpl-dat gives the sizes, block sizes and grids; leave those out")
        given = read_hpl_dat(hpl_dat)
        sizes, grids, blocks = [*given.sizes], given.grids, given.blocks
        printing.note(UNUSED_SETTINGS)
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE") if native_kernel else ():
        os.environ.pop(name, None)
    cases = [
        Case(DEFAULT_SIZE if each is None else each, grid, precision)
        for each, grid in product(sizes, grids or [default_grid()])
    ]

    with tempfile.TemporaryDirectory(prefix=".solvemeter-", dir=".") as folder:
        scratch = Path(folder).absolute()
        for case, block in product(cases, blocks or [1]):
            settle(MeasuredSolver("lu", scratch).config(case, block))
        contenders = _gather(scratch, precision, skip, hpl, hpl_mpiexec or [])
        try:
            rows = _time(cases, contenders, blocks, repeat)
        except programs.ContenderFailed as failure:
            print(f"solvemeter: {failure}; leave it out with --skip", file=sys.stderr)
            return JOB_FAILED
    if as_json:
        printing.print_json(rows)
    else:
        for first in range(0, len(rows), len(contenders)):
            _print_case(rows[first : first + len(contenders)], repeat)
    return SUCCESS


def _gather(
    scratch: Path, precision: str, skip: Sequence[str], hpl: str | None, hpl_mpiexec: list[str]
) -> dict[str, Contender]:
    found: dict[str, Contender] = {GEMM: programs.Gemm()}
    found |= {solver: MeasuredSolver(solver, scratch) for solver in SOLVERS}
    try:
        load_scalapack()
    except InputError as absence:
        del found["scalapack"]
        printing.note(str(absence))
    try:
        found["hpl"] = programs.Hpl(find_hpl(hpl), hpl_mpiexec, scratch)
    except InputError as absence:
        if hpl:
            raise
        printing.note(str(absence))
    if precision == "single" and "hpl" in found:
        del found["hpl"]
        printing.note("HPL is left out: it has no single precision")
    if not found.keys() - skip:
        raise InputError("everything is skipped; there is nothing to compare")
    return {name: contender for name, contender in found.items() if name not in skip}


def _time(
    cases: Sequence[Case], contenders: dict[str, Contender], blocks: Sequence[int], rounds: int
) -> list[dict[str, Any]]:
    with printing.progress_bar() as bar:
        task = bar.add_task("", total=len(cases) * len(contenders) * (rounds + 1), completed=-1)

        def announce(activity: str) -> None:
            bar.update(task, description=activity, advance=1, refresh=True)

        return [
            row
            for case in cases
            for row in compare(
                case, contenders, blocks or candidate_blocks(case.size), rounds, announce
            )
        ]


def _print_case(rows: Sequence[dict[str, Any]], rounds: int) -> None:
    case = rows[0]
    names = _NAMES | ({GEMM: "SGEMM"} if case["precision"] == "single" else {})
    others = [other for other, ratio in case["ratios"].items() if ratio]
    print(
        f"n = {case['size']}, grid {case['grid']}, {case['precision']} precision; "
        f"medians of {printing.counted(rounds, 'round')}"
    )
    printing.print_table(
        ["", "Block", "Gflop/s", "Spread", *(f"/ {names[other]}" for other in others), "MB/rank"],
        (
            [
                names[row["name"]],
                number(row["block"]),
                number(row["gflops"]),
                percent(row["spread"]),
                *(f"{row['ratios'][other]:.2f}" for other in others),
                number(row["peak_rank_memory_bytes"] and row["peak_rank_memory_bytes"] / 1e6),
            ]
            for row in rows
        ),
    )
    users: dict[str, list[str]] = {}
    for row in rows:
        blas = f"{row['blas'] or 'unknown BLAS'}, kernel {row['blas_kernel'] or 'unknown'}"
        users.setdefault(blas, []).append(names[row["name"]])
    print(*(f"{', '.join(who)}: {blas}" for blas, who in users.items()), "", sep="\n")
    if len({row["blas_kernel"] for row in rows}) > 1:
        printing.note("the BLAS kernels are not known to be the same, so the ratios may mislead")
