import gzip
import tarfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import GeneratedSystem, InputError, StoredSystem

from support.oracles import dense

A = np.array([[4, 1.5, 0], [2, 5, -1], [0, 2e-3, 6]])
COORDINATE = (
    "%%MatrixMarket matrix coordinate real general\n% a remark\n2 2 3\n1 1 2.5\n2 1 -1\n2 2 4\n"
)


def matrix_in(path):
    return dense(StoredSystem(path))[0]


@given(st.sets(st.integers(0, 39)), st.sets(st.integers(0, 39)), st.sampled_from([None, 100]))
def test_a_generated_block_does_not_depend_on_its_neighbours(rows, columns, condition):
    system = GeneratedSystem(40, seed=5, condition=condition)
    rows, columns = (np.array(sorted(indices), np.int64) for indices in (rows, columns))
    np.testing.assert_array_equal(
        system.entries(rows, columns), dense(system)[0][np.ix_(rows, columns)]
    )


@given(st.integers(2, 70), st.sampled_from([1, 1e3, 1e10]))
def test_the_condition_number_is_the_prescribed_one(size, condition):
    system = GeneratedSystem(size, condition=condition)
    a, b = dense(system)
    assert np.linalg.cond(a) == pytest.approx(condition, rel=1e-4)
    np.testing.assert_allclose(a @ system.known_solution(), b, atol=1e-14)


@pytest.mark.parametrize("condition", [None, 1, 1000])
def test_generated_systems_need_pivoting(condition):
    _, pivots = scipy.linalg.lu_factor(dense(GeneratedSystem(100, condition=condition))[0])
    assert (pivots != np.arange(100)).sum() > 80


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("a", [A, A + A.T, A - A.T], ids=["general", "symmetric", "skew"])
def test_matrix_market_as_scipy_writes_it(store, a):
    scipy.io.mmwrite("a.mtx", store(a))
    Path("a.mtx.gz").write_bytes(gzip.compress(Path("a.mtx").read_bytes()))
    np.testing.assert_array_equal(matrix_in("a.mtx"), a)
    np.testing.assert_array_equal(matrix_in("a.mtx.gz"), a)


@pytest.mark.parametrize(
    "text",
    [
        COORDINATE.replace("\n", "\r\n"),
        "\ufeff" + COORDINATE,
        COORDINATE.upper(),
        COORDINATE.replace("\n", "\n\n"),
        COORDINATE.replace(" ", "\t").rstrip(),
    ],
)
def test_matrix_market_as_people_save_it(text):
    Path("a.mtx").write_bytes(text.encode())
    assert matrix_in("a.mtx").tolist() == [[2.5, 0], [-1, 4]]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (COORDINATE.removesuffix("2 2 4\n"), "truncated"),
        (COORDINATE.replace("2 2 3", "2 3 3"), "square"),
        (COORDINATE.replace("real", "complex"), "complex"),
        (COORDINATE.replace("2 1 -1", "3 1 -1"), "line 5"),
        (COORDINATE.replace("2.5", "2,5"), "line 4"),
        ("", "MatrixMarket"),
    ],
)
def test_a_bad_matrix_market_file_is_refused_with_the_cause(text, cause):
    Path("a.mtx").write_text(text)
    with pytest.raises(InputError, match=cause):
        matrix_in("a.mtx")


def test_npy_and_hdf5():
    np.save("a.npy", np.asfortranarray(A).astype(">f8"))
    with h5py.File("system.h5", "w") as file:
        file["A"], file["b"], file["more/other"] = A, [1, 2, 3], A.T
    np.testing.assert_array_equal(matrix_in("a.npy"), A)
    np.testing.assert_array_equal(matrix_in("system.h5:more/other"), A.T)
    a, b = dense(StoredSystem("system.h5", "system.h5"))
    assert (a.tolist(), b.tolist()) == (A.tolist(), [[1], [2], [3]])


def test_pickles_and_wrong_lengths_are_refused():
    np.save("a.npy", np.array([{}], object))
    with pytest.raises(InputError, match="Python objects"):
        StoredSystem("a.npy")
    with pytest.raises(InputError, match="2 rows, but the matrix has 3"):
        StoredSystem(A, [1, 2])


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint64])
def test_unsigned_integers_as_scipy_writes_them(store, dtype):
    scipy.io.mmwrite("a.mtx", store(a := np.array([[5, 1], [2, 200]], dtype)))
    np.testing.assert_array_equal(matrix_in("a.mtx"), a)


def test_fortrans_exponents():
    numbers = "0.1000-100\n-.25+120\n3.-101\n0.5Q+01\n"
    Path("a.mtx").write_text(f"%%MatrixMarket matrix array real general\n2 2\n{numbers}")
    np.testing.assert_array_equal(matrix_in("a.mtx"), [[1e-101, 3e-101], [-2.5e119, 5]])
    Path("a.mtx").write_text(COORDINATE.replace("2 1 -1", "2 1 1-100"))
    with pytest.raises(InputError, match="line 5"):
        matrix_in("a.mtx")


@pytest.mark.parametrize("compression", ["", "gz", "xz"])
def test_an_archive_is_named_as_one(compression):
    Path("a.mtx").write_text(COORDINATE)
    with tarfile.open("download", f"w:{compression}") as archive:
        archive.add("a.mtx", "a/a.mtx")
    with pytest.raises(InputError, match="is a tar archive; unpack it"):
        matrix_in("download")


def test_a_matrix_is_read_from_a_file_that_the_program_has_open():
    a, everything = np.arange(9.0).reshape(3, 3), np.arange(3)
    with h5py.File("a.h5", "w") as file:
        file["A"] = a
        file.flush()
        np.testing.assert_array_equal(StoredSystem("a.h5").entries(everything, everything), a)
