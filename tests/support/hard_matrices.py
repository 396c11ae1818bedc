"""The classic hard matrices, their exact solutions, and what LAPACK makes of them."""

import decimal

import numpy as np
import scipy.linalg

from solvemeter import SingularMatrixError, StoredSystem, VerificationError, solve


def wilkinson(size):
    """Partial pivoting doubles the last column at every step."""
    a = np.identity(size) - np.tril(np.ones((size, size)), -1)
    a[:, -1] = 1
    return a


def foster(size, kh=2 / 3, c=6):
    """A quadrature of a Volterra equation, after Foster (doi:10.1137/S0895479892239755)."""
    a = np.tril(np.full((size, size), -kh), -1) + (1 - kh / 2) * np.identity(size)
    a[1:, 0], a[0, 0] = -kh / 2, 1
    a[:, -1] -= 1 / c
    return a


def wright(size, h=0.3):
    """Multiple shooting for a boundary value problem, after Wright (doi:10.1137/0914013)."""
    step = scipy.linalg.expm(h * np.array([[-1 / 6, 1], [1, -1 / 6]]))
    a = np.identity(size) - np.kron(np.eye(size // 2, k=-1), step)
    a[:2, -2:] = np.identity(2)
    return a


def kahan(size, angle=1.2):
    rows = np.sin(angle) ** np.arange(size)[:, None]
    return rows * (np.identity(size) - np.cos(angle) * np.triu(np.ones((size, size)), 1))


def conditioned(size, condition, draw):
    left, right = (np.linalg.qr(draw.normal(size=(size, size)))[0] for _ in range(2))
    return left * np.geomspace(1, 1 / condition, size) @ right


def graded(size, row_decades, column_decades, draw, density=1):
    """A well-conditioned matrix whose rows and columns span so many decades on each side of 1."""
    a = draw.uniform(-1, 1, (size, size)) * (draw.random((size, size)) < density)
    a += 2 * np.sqrt(density * size) * np.identity(size)
    rows, columns = (10 ** draw.uniform(-d, d, size) for d in (row_decades, column_decades))
    return rows[:, None] * a * columns


_DRAW = np.random.default_rng(0)
CLASSICS = {
    "Wilkinson 30": wilkinson(30),
    "Wilkinson 110": wilkinson(110),
    "Wilkinson 110, transposed": wilkinson(110).T,
    "Wilkinson beside 1e16": scipy.linalg.block_diag(wilkinson(70), 1e16),
    "Foster": foster(120),
    "Wright": wright(400),
    "Kahan 50": kahan(50),
    "Kahan 120": kahan(120),
    "Hilbert 6": scipy.linalg.hilbert(6),
    "Hilbert 11": scipy.linalg.hilbert(11),
    "Vandermonde": np.vander(np.linspace(0, 1, 12)),
    "Vandermonde 24": np.vander(np.linspace(0, 1, 24)),
    "Pascal": scipy.linalg.pascal(16).astype(float),
    "graded rows": graded(40, 25, 0, _DRAW),
    "graded columns": graded(40, 0, 25, _DRAW),
}


def draw_matrix(draw):
    """Return one matrix of a random family, size and difficulty, with its name."""
    size = 2 * int(draw.integers(1, 20))
    decades = draw.choice([0, 3, 12], 2)
    families = {
        "conditioned": lambda: conditioned(size, 10 ** draw.uniform(0, 18), draw),
        "graded": lambda: graded(size, *decades, draw),
        "sparse and graded": lambda: graded(size, *decades, draw, density=2 / size),
        "graded and conditioned": lambda: (
            10 ** draw.uniform(-decades[0], decades[0], (size, 1))
            * conditioned(size, 10 ** draw.uniform(0, 12), draw)
        ),
        "Wilkinson": lambda: wilkinson(2 * size),
        "Kahan": lambda: kahan(size, draw.uniform(0.4, 1.4)),
        "triangular": lambda: np.triu(draw.normal(size=(size, size))),
        "integers": lambda: np.identity(2 * size) - np.triu(np.ones((2 * size, 2 * size)), 1),
        "Hilbert": lambda: scipy.linalg.hilbert(size // 3 + 1),
        "Vandermonde": lambda: np.vander(np.sort(draw.uniform(0, 1, size // 2))),
    }
    name = draw.choice(list(families))
    a = families[name]()
    return (f"{name}, transposed", a.T.copy()) if draw.random() < 0.5 else (name, a)


def draw_rhs(a, draw):
    size = len(a)
    solutions = [draw.uniform(-1, 1, size), np.ones(size), 1 / abs(a).max(axis=0)]
    return draw.choice([*(a @ x for x in solutions), draw.normal(size=size)])


def exact_solution(a, b):
    """Solve by Gaussian elimination in 200 decimal digits, and round the result."""
    with decimal.localcontext(prec=200):
        table = np.vectorize(decimal.Decimal, [object])(np.column_stack([a, b]).astype(float))
        for k in range(len(a)):
            pivot = k + np.argmax(abs(table[k:, k]))
            table[[k, pivot]] = table[[pivot, k]]
            table[k] /= table[k, k]
            others = [i for i in np.flatnonzero(table[:, k]) if i != k]
            table[others, k:] -= np.outer(table[others, k], table[k, k:])
        return table[:, -1].astype(float)


def relative_error(x, exact):
    with np.errstate(all="ignore"):
        return np.nan_to_num(abs(np.ravel(x) - exact).max() / abs(exact).max(), nan=np.inf)


def lapack_error(a, b, exact, dtype):
    """Return the error of xGESVX, which equilibrates and refines."""
    with np.errstate(all="ignore"):
        a, b = a.astype(dtype), b.astype(dtype)
    *_, x, _, _, _, info = scipy.linalg.get_lapack_funcs("gesvx", (a, b))(a, b[:, None])
    return np.inf if 0 < info <= len(a) else relative_error(x, exact)


def errors_by_pivoting(a, comm, solver, block):
    """Return the normwise backward errors of unrefined solves on one process column.

    The first is with a tournament, and the second with partial pivoting. Each is the largest over
    eight right-hand sides, and is infinite if the solve gave no x.
    """
    b, errors = a @ np.random.default_rng(0).uniform(-1, 1, (len(a), 8)), []
    options = {"solver": solver, "grid": (comm.size, 1), "block": block, "verified": False}
    for pivoting in ("tournament", "partial"):
        try:
            x = solve(StoredSystem(a, b), comm, pivoting=pivoting, **options).x
        except (SingularMatrixError, VerificationError):
            errors.append(np.inf)
            continue
        sizes = abs(a).sum(axis=1).max() * abs(x).max(axis=0) + abs(b).max(axis=0)
        errors.append((abs(a @ x - b).max(axis=0) / sizes).max())
    return errors
