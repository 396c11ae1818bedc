import gzip

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.sparse

from solvemeter import Checkpointing, GeneratedSystem, InputError, StoredSystem, solve, text, verify
from solvemeter.solvers.systems.matrix_market import MatrixMarketText

SIZE = 60
A = np.random.default_rng(0).uniform(-1, 1, (SIZE, SIZE)).round(3)


def save_hdf5(path, a, by_matlab=False):
    with h5py.File(path, "w") as file:
        file["A"] = a.T if by_matlab else a
        if by_matlab:
            file["A"].attrs["MATLAB_class"] = "double"


def save_text(path, a, encode=bytes):
    scipy.io.mmwrite(path.with_suffix(".mtx"), a)
    path.write_bytes(encode(path.with_suffix(".mtx").read_bytes()))


FORMATS = {
    "npy": (A, np.save),
    "npy by columns": (np.asfortranarray(A), np.save),
    "hdf5": (A, save_hdf5),
    "hdf5 by MATLAB": (A, lambda path, a: save_hdf5(path, a, by_matlab=True)),
    "array": (A, save_text),
    "skew array": (A - A.T, save_text),
    "coordinate": (A, lambda path, a: save_text(path, scipy.sparse.coo_array(a))),
    "symmetric": (A + A.T, lambda path, a: save_text(path, scipy.sparse.coo_array(a))),
    "gzip": (A, lambda path, a: save_text(path, a, gzip.compress)),
    "utf-16": (A, lambda path, a: save_text(path, a, lambda raw: raw.decode().encode("utf-16"))),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(text, "_OVERLAP_BYTES", 512)


def saved(comm, folder, save, a):
    if comm.rank == 0:
        save(folder / "a.npy", a)
    comm.Barrier()
    return folder / "a.npy"


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("solver", ["lu", "ime"])
@pytest.mark.parametrize("name", FORMATS)
def test_each_rank_reads_parses_and_hashes_only_its_share(
    comm, shared_folder, monkeypatch, name, solver
):
    (a, save), read, parsed, parse = FORMATS[name], [], [], MatrixMarketText.parse
    path = saved(comm, shared_folder, save, a)

    class Counted(StoredSystem):
        def entries(self, rows, columns):
            read.append(len(rows) * len(columns))
            return super().entries(rows, columns)

    def counted_parse(self, block, lines_before):
        parsed.append(len(block))
        return parse(self, block, lines_before)

    monkeypatch.setattr(MatrixMarketText, "parse", counted_parse)
    b, saving = np.arange(SIZE), Checkpointing(100, directory=shared_folder / "saved")
    solution = solve(Counted(path, b), comm, solver=solver, block=7, checkpointing=saving)
    np.testing.assert_allclose(solution.x[:, 0], np.linalg.solve(a, b), rtol=1e-8)
    assert solution.verification.passed
    assert sum(read) == 3 * a.size / comm.size  # To hash, to load and to verify.
    if path.with_suffix(".mtx").exists():
        assert comm.allreduce(sum(parsed)) == path.with_suffix(".mtx").stat().st_size
        assert sum(parsed) <= comm.allreduce(sum(parsed)) / comm.size + 2 * 1024


@pytest.mark.usefixtures("small_blocks")
def test_a_bad_line_that_one_rank_finds_is_named_on_all(comm, shared_folder):
    lines = ["%%MatrixMarket matrix array real general", "60 60", *["0.25"] * 3600]
    lines[2999] = "0,25"
    path = saved(comm, shared_folder, lambda path, _: path.write_text("\n".join(lines)), None)
    with pytest.raises(InputError, match=r"line 3000: .* write decimals with a point"):
        solve(StoredSystem(path), comm)


def test_a_file_gives_one_answer_on_every_grid_and_with_spares(comm, grids, shared_folder):
    system = StoredSystem(saved(comm, shared_folder, save_text, A), nrhs=3)
    shapes = [{"grid": grid} for grid in grids] + [{"tolerance": min(1, comm.size - 1)}]
    for options in ({"solver": solver} | shape for solver in ("lu", "ime") for shape in shapes):
        x = solve(system, comm, block=7, **options).x
        np.testing.assert_allclose(x, system.known_solution(), atol=1e-10)
    np.testing.assert_array_equal(system.entries(np.arange(SIZE), np.arange(SIZE)), A)


@pytest.mark.parametrize("broken", ["entries", "rhs", "known_solution", "identity"])
def test_an_error_in_a_users_system_on_one_rank_is_raised_on_all(comm, shared_folder, broken):
    system = GeneratedSystem(24)
    if comm.rank == comm.size - 1:
        setattr(system, broken, lambda *_: 1 / 0)
    expected = InputError if comm.size > 1 else ZeroDivisionError
    with pytest.raises(expected, match="division by zero"):
        solve(system, comm, block=2, checkpointing=Checkpointing(directory=shared_folder))
    if broken != "identity":
        with pytest.raises(expected, match="division by zero"):
            verify(system, np.ones(24), comm)
