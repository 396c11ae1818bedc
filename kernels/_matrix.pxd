# Views of matrices that are stored by rows, in either precision. Making one costs nothing, unlike a
# NumPy view or a typed memoryview. A view does not keep its array alive.

from cpython.buffer cimport PyBUF_RECORDS, PyBuffer_Release, PyObject_GetBuffer

cdef extern from "Python.h":
    bint PY_LITTLE_ENDIAN

cdef extern from "matrix.h" nogil:
    enum:
        CACHE_LINE_BYTES

    ctypedef struct Matrix:
        char *data
        Py_ssize_t rows, columns, stride, entry_bytes


cdef inline bint is_real(const char *format) noexcept:
    """Return whether a buffer's format is that of this machine's floats or doubles."""
    if format[0] in b"@=" or format[0] == (c"<" if PY_LITTLE_ENDIAN else c">"):
        format += 1
    return format[0] in b"fd"


cdef inline Matrix matrix_of(object array) except *:
    """Return a view of a two-dimensional NumPy array."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS)
    try:
        if view.ndim != 2 or not is_real(view.format):
            raise ValueError("the array must be a matrix of floats or doubles")
        if view.shape[0] and view.shape[1] > 1 and view.strides[1] != view.itemsize:
            raise ValueError("the matrix must be stored by rows")
        return Matrix(
            <char *> view.buf, view.shape[0], view.shape[1], view.strides[0], view.itemsize
        )
    finally:
        PyBuffer_Release(&view)


cdef inline char *address_of(object array) except? NULL:
    """Return the address of a NumPy array's first element."""
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS)
    cdef char *address = <char *> view.buf
    PyBuffer_Release(&view)
    return address


cdef inline Matrix dense_matrix(
    char *data, Py_ssize_t rows, Py_ssize_t columns, Py_ssize_t entry_bytes
) noexcept nogil:
    """View a buffer as a matrix without gaps between its rows."""
    return Matrix(data, rows, columns, columns * entry_bytes, entry_bytes)


cdef inline Matrix rows_of(Matrix a, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return Matrix(row_at(a, start), stop - start, a.columns, a.stride, a.entry_bytes)


cdef inline Matrix rows_from(Matrix a, Py_ssize_t start) noexcept nogil:
    return rows_of(a, start, a.rows)


cdef inline Matrix columns_of(Matrix a, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    return Matrix(a.data + start * a.entry_bytes, a.rows, stop - start, a.stride, a.entry_bytes)


cdef inline Matrix columns_from(Matrix a, Py_ssize_t start) noexcept nogil:
    return columns_of(a, start, a.columns)


cdef inline Matrix square_of(Matrix a, Py_ssize_t start, Py_ssize_t stop) noexcept nogil:
    """Return a block on the diagonal."""
    return columns_of(rows_of(a, start, stop), start, stop)


cdef inline char *row_at(Matrix a, Py_ssize_t i) noexcept nogil:
    return a.data + i * a.stride


cdef inline double entry(Matrix a, Py_ssize_t i, Py_ssize_t j) noexcept nogil:
    if a.entry_bytes == sizeof(float):
        return (<float *> row_at(a, i))[j]
    return (<double *> row_at(a, i))[j]


cdef inline void set_entry(Matrix a, Py_ssize_t i, Py_ssize_t j, double value) noexcept nogil:
    if a.entry_bytes == sizeof(float):
        (<float *> row_at(a, i))[j] = <float> value
    else:
        (<double *> row_at(a, i))[j] = value


cdef inline Py_ssize_t quotient_up(Py_ssize_t count, Py_ssize_t divisor) noexcept nogil:
    return (count + divisor - 1) // divisor


cdef inline Py_ssize_t rounded_up(Py_ssize_t count, Py_ssize_t unit) noexcept nogil:
    return quotient_up(count, unit) * unit
