"""Matrices as Octave, MATLAB, Julia and SciPy store them."""

import struct
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse

from solvemeter import InputError, StoredSystem
from solvemeter.solvers.systems.arrays import as_dense_array

from support.commands import result_of
from support.oracles import dense

A = np.array([[4.0, 1, 0, 0], [3, 5, 0, 0], [0, 2, 0, 6], [7, 0, 1, 9]])
JULIA_HEADERS = (b"HDF5-based Julia Data Format, version 0.2.0", b"Julia data file (HDF5), version")
COMPLEX = [("real", float), ("imag", float)]


def octave_variable(parent, name, kind, value):
    """The layout is that of `save -hdf5` in Octave 10."""
    group = parent.create_group(name)
    group.attrs["OCTAVE_NEW_FORMAT"], group["type"] = np.uint8(1), np.bytes_(kind)
    if value is not None:
        group["value"] = value
    return group


def save_octave(path, **variables):
    with h5py.File(path, "w") as file:
        for name, matrix in variables.items():
            octave_variable(file, name, "matrix", matrix.T)


def save_octave_sparse(path, **variables):
    with h5py.File(path, "w") as file:
        for name, matrix in variables.items():
            value = octave_variable(file, name, "sparse matrix", None).create_group("value")
            stored = scipy.sparse.csc_array(matrix)
            value["nr"], value["nc"], value["nz"] = *stored.shape, stored.nnz
            parts = {"cidx": stored.indptr, "ridx": stored.indices, "data": stored.data}
            value.update({key: part[:, None] for key, part in parts.items()})


def save_matlab_sparse(path, **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["#refs#/a"] = [0, 0]
        for name, matrix in variables.items():
            group, stored = file.create_group(name), scipy.sparse.csc_array(matrix)
            group.attrs["MATLAB_class"] = np.bytes_("double")
            group.attrs["MATLAB_sparse"] = np.uint64(len(matrix))
            group["jc"] = stored.indptr.astype(np.uint64)
            if stored.nnz:
                group["ir"], group["data"] = stored.indices.astype(np.uint64), stored.data


def save_julia(path, header=JULIA_HEADERS[0], **variables):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({name: matrix.T for name, matrix in variables.items()})
    with Path(path).open("r+b") as file:
        file.write(header)


def assert_holds(system, a, b):
    for read, expected in zip(dense(system), (a, b.reshape(len(a), -1)), strict=True):
        np.testing.assert_array_equal(read, expected)
    rows, columns = np.array([0, 2, 3]), np.array([0, 1, 3])
    np.testing.assert_array_equal(system.entries(rows, columns), a[np.ix_(rows, columns)])


@pytest.mark.parametrize("nrhs", [1, 2, 4])
@pytest.mark.parametrize("save", [save_octave, save_octave_sparse, save_matlab_sparse, save_julia])
def test_a_matrix_stored_by_columns_is_not_transposed(save, nrhs):
    save("s.h5", A=A, b=(b := np.arange(4.0 * nrhs).reshape(4, nrhs)))
    names = [("", ""), (":A", ":/b")] + [(":A/value", ":b/value")] * ("octave" in save.__name__)
    for matrix, rhs in names:
        assert_holds(StoredSystem(f"s.h5{matrix}", f"s.h5{rhs}"), A, b)
    save("one.h5", other=0 * A)
    assert not dense(StoredSystem("one.h5"))[0].any()


@pytest.mark.parametrize("header", JULIA_HEADERS)
def test_the_marks_count_where_a_link_leads(header):
    save_julia("julia.jld2", header, b=(b := np.arange(8.0).reshape(4, 2)))
    save_octave("octave.h5", other=A)
    with h5py.File("octave.h5", "a") as file:
        file["alias"] = h5py.SoftLink("/other/value")
        file["far"] = h5py.ExternalLink("julia.jld2", "b")
    assert_holds(StoredSystem("octave.h5:alias", "octave.h5:far"), A, b)


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("complex matrix", np.zeros((2, 2), COMPLEX), "is complex"),
        ("double_range", np.zeros((), [("base", float), ("limit", float)]), r"b = b\(:\)"),
        ("string", np.ones((2, 2), np.int8), "type 'string'"),
        ("matrix", np.array([0, 0]), "is empty"),
    ],
)
def test_an_octave_variable_that_is_no_real_matrix_is_refused(kind, value, cause):
    with h5py.File("s.h5", "w") as file:
        variable = octave_variable(file, "b", kind, value)
        if cause == "is empty":
            variable.attrs["OCTAVE_EMPTY_MATRIX"] = 1
    with pytest.raises(InputError, match=cause):
        StoredSystem(np.eye(2), "s.h5")


def test_other_values_of_matlab_and_julia_are_refused():
    with h5py.File("s.mat", "w") as file:
        file["text"], file["empty"] = np.ones((2, 2), np.uint16), [0, 0]
        file["text"].attrs["MATLAB_class"] = "char"
        file["empty"].attrs.update(MATLAB_class="double", MATLAB_empty=1)
    save_julia("s.jld2", A=np.zeros((), [("m", int), ("n", int)]))
    for name, cause in {"s.mat:text": "'char'", "s.mat:empty": "empty", "s.jld2": "struct"}.items():
        with pytest.raises(InputError, match=cause):
            StoredSystem(np.eye(2), name)


@pytest.mark.parametrize(
    ("part", "place", "number"), [("ir", 2, 4), ("jc", 0, 1), ("jc", 1, 10**9), ("jc", 4, 99)]
)
def test_damaged_indices_in_hdf5_are_refused(part, place, number):
    save_matlab_sparse("s.mat", A=A)
    with h5py.File("s.mat", "a") as file:
        file["A"][part][place] = number
    with pytest.raises(InputError, match="is damaged"):
        dense(StoredSystem("s.mat"))


@pytest.mark.parametrize("family", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_each_of_scipys_sparse_formats(form, family):
    store, b = getattr(scipy.sparse, f"{form}_{family}"), A[:, 1:3]
    assert_holds(StoredSystem(store(A.astype(int)), store(b)), A, b)
    if form not in ("lil", "dok"):
        scipy.sparse.save_npz("a.npz", store(A))
        scipy.sparse.save_npz("b.npz", store(b), compressed=False)
        assert_holds(StoredSystem("a.npz", "b.npz"), A, b)


def test_a_sparse_vector_and_repeated_entries():
    repeated = scipy.sparse.coo_array(([1.0, 2, 5, 1], ([0, 0, 1, 3], [1, 1, 0, 3])))
    assert_holds(StoredSystem(repeated, scipy.sparse.coo_array(A[0])), repeated.toarray(), A[0])
    assert repeated.nnz == 4
    np.testing.assert_array_equal(as_dense_array(scipy.sparse.csr_array(A)), A)
    with pytest.raises(InputError, match="is complex"):
        StoredSystem(repeated * 1j)


def test_only_the_block_of_a_sparse_matrix_is_made_dense():
    matrix, some = scipy.sparse.eye_array(20_000, format="csc"), np.arange(50)
    tracemalloc.start()
    block = StoredSystem(matrix).entries(some, some)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(block, np.eye(50))
    assert peak_bytes < 10**7


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": np.array([{}, {}], object)}, "Python objects"),
        ({"indices": [0, 10**6]}, "damaged"),
        ({"indptr": [0, 10**6, 0]}, "damaged"),
        ({"format": b"other"}, "damaged"),
        ({"data": [1j, 1]}, "complex"),
    ],
)
def test_a_bad_npz_is_refused(change, cause):
    sound = {"format": b"csr", "shape": (2, 2), "indices": [0, 1], "indptr": [0, 1, 2]}
    np.savez("a.npz", **sound | {"data": [1.0, 2]} | change)
    with pytest.raises(InputError, match=cause):
        dense(StoredSystem("a.npz"))


def test_an_npz_of_dense_arrays_is_refused():
    np.savez("a.npz", A=A)
    with pytest.raises(InputError, match="holds no sparse matrix"):
        StoredSystem("a.npz")


def test_an_npy_header_of_4_gb_is_refused_unread():
    Path("a.npy").write_bytes(b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**32 - 1) + b"{")
    with zipfile.ZipFile("a.npz", "w") as archive:
        for name in ("format.npy", "shape.npy", "data.npy"):
            archive.write("a.npy", name)
    for name in ("a.npy", "a.npz"):
        with pytest.raises(InputError, match="a header of 4,294,967,295 bytes"):
            StoredSystem(name)


@pytest.mark.slow
def test_two_ranks_share_the_columns_of_a_sparse_file():
    x = np.arange(1.0, 9).reshape(4, 2)
    save_octave_sparse("s.h5", A=A)
    scipy.sparse.save_npz("b.npz", scipy.sparse.csr_array(A @ x))
    result_of("run --matrix s.h5 --rhs b.npz --grid 2x1 --block 1 --solution x.npy")
    np.testing.assert_allclose(np.load("x.npy"), x)
