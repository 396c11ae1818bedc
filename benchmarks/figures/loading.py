"""Measure the cost of reading and hashing a stored matrix, by file format and number of ranks.

Each line has the busiest rank's CPU time and the largest peak memory. The script starts mpiexec
itself. Run it from the checkout's root:

    python -m benchmarks.figures.loading
"""

import gzip
import tempfile
from pathlib import Path
from statistics import median

import click
import h5py
import numpy as np
import scipy.io
import scipy.sparse

from solvemeter.harness.records.result import RankPhaseRow

from .measuring import median_with_range, run_once

_GRIDS = ((1, 1), (1, 2), (2, 2), (2, 4))


def save_formats(a: np.ndarray, folder: Path) -> list[Path]:
    """Write a matrix into `folder` as NumPy, HDF5 and Matrix Market files, and list the folder."""
    np.save(folder / "rows.npy", a)
    np.save(folder / "columns.npy", np.asfortranarray(a))
    with h5py.File(folder / "gzip.h5", "w") as file:
        file.create_dataset("A", data=a, compression="gzip")
    scipy.io.mmwrite(folder / "array.mtx", a)
    scipy.io.mmwrite(folder / "coordinate.mtx", scipy.sparse.coo_array(a))
    (folder / "array.mtx.gz").write_bytes(gzip.compress((folder / "array.mtx").read_bytes(), 1))
    return sorted(folder.iterdir())


def cost(matrix: Path, grid: tuple[int, int]) -> tuple[float, float]:
    """Solve a stored system, and return the largest loading time and peak megabytes of any rank.

    The time includes hashing the matrix. It is CPU seconds outside MPI, since ranks may share
    cores.
    """
    # A checkpoint directory makes the run hash its matrix.
    saving = {"checkpoint_dir": f"{matrix}.saved", "checkpoint_every": 10**6}
    run = run_once(None, matrix=str(matrix), grid=grid, **saving)
    rows = (row for row in run.rows(RankPhaseRow) if row.phase == "generate")
    peak_bytes = run.tables["ranks"]["peak_memory_bytes"].max()
    return max(row.useful_cpu_seconds for row in rows), peak_bytes / 1e6


@click.command(help=__doc__)
@click.option("--size", default=2000, show_default=True)
@click.option("--rounds", default=3, show_default=True)
def main(size: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for path in save_formats(
            np.random.default_rng(0).uniform(-1, 1, (size, size)), Path(folder)
        ):
            costs = np.array([[cost(path, grid) for grid in _GRIDS] for _ in range(rounds)])
            for grid, (seconds, megabytes) in zip(_GRIDS, costs.transpose(1, 2, 0), strict=True):
                time = f"{median_with_range(seconds)} s"
                print(f"{path.name}, {grid[0]}x{grid[1]}: {time}, {median(megabytes):.0f} MB")


if __name__ == "__main__":
    main()
