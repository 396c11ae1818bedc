"""A matrix product in twice the precision of a double, for residuals that cancel."""

cdef extern from "compensated_dot.h" nogil:
    void add_compensated_dot(
        double *high, double *low, const double *a, const double *x, Py_ssize_t length
    )


def add_compensated_product(
    double[:, :] high, double[:, :] low, const double[:, ::1] a, const double[:, ::1] x_transposed
):
    """Add a·x to the matrix that is held as the sum `high` + `low`."""
    cdef Py_ssize_t row, column, length = a.shape[1]
    cdef Py_ssize_t rows = a.shape[0], columns = x_transposed.shape[0]
    shapes = {(high.shape[0], high.shape[1]), (low.shape[0], low.shape[1])}
    if shapes != {(rows, columns)} or x_transposed.shape[1] != length:
        raise ValueError("the shapes do not match")
    if length == 0:
        return
    with nogil:
        for column in range(columns):
            for row in range(rows):
                add_compensated_dot(
                    &high[row, column], &low[row, column], &a[row, 0], &x_transposed[column, 0],
                    length
                )
