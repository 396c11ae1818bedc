"""LU with partial pivoting, on panels of columns that are dealt out to the ranks in turn."""

import numpy as np
from scipy.linalg import lu, solve_triangular

WIDTH = 64


def solve(system, comm, observer):
    observer.enter_phase("generate")  # Reading the matrix is not part of the solve time.
    rows = np.arange(system.size)
    own = rows[rows // WIDTH % comm.size == comm.rank]
    a, b = system.entries(rows, own), system.rhs(rows)
    panels = [slice(k, min(k + WIDTH, system.size)) for k in range(0, system.size, WIDTH)]

    observer.enter_phase("factor")
    for step, panel in enumerate(panels):
        observer.reach_step(step, len(panels))
        start, stop, owner = panel.start, panel.stop, step % comm.size
        first, last = own.searchsorted([start, stop])
        factors = None
        if comm.rank == owner:
            order, lower, a[panel, first:last] = lu(a[start:, first:last], p_indices=True)
            factors = order.argsort(), lower
        order, lower = comm.bcast(factors, owner)
        for right in (a[start:, last:], b[start:]):
            right[:] = right[order]
            top, rest = np.split(right, [stop - start])
            top[:] = solve_triangular(lower[: len(top)], top, lower=True)  # U₁₂ ← L₁₁⁻¹·A₁₂
            rest -= lower[len(top) :] @ top  # A₂₂ ← A₂₂ - L₂₁·U₁₂

    observer.enter_phase("substitute")
    for step, panel in reversed(list(enumerate(panels))):
        if comm.rank == step % comm.size:
            upper = a[:, slice(*own.searchsorted([panel.start, panel.stop]))]
            b[panel] = solve_triangular(upper[panel], b[panel])
            b[: panel.start] -= upper[: panel.start] @ b[panel]
        b = comm.bcast(b, step % comm.size)
    return b
