"""Answers that owe nothing to the code under test."""

import numpy as np
import scipy.linalg


def dense(system):
    everything = np.arange(system.size)
    a, b = system.entries(everything, everything), system.rhs(everything)
    return a, a @ system.known_solution() if b is None else b


def textbook_ime(a, b):
    """The inhibition method as first published: one level at a time, without pivoting.

    Yields x after each level.
    """
    size, b, diagonal = len(a), np.array(b, float), np.diag(a)
    table = np.hstack([np.diag(1 / diagonal), a.T / diagonal[:, None]])
    e, k, x = table[:, :size], table[:, size:], np.zeros(size)
    for level in reversed(range(size)):
        x += b[level] * e[level]
        for i in range(level):
            b[i] -= k[level, i] * b[level]
            table[i] = (table[i] - k[i, level] * table[level]) / (1 - k[i, level] * k[level, i])
        yield x.copy()


def assert_like_lapack(system, x):
    assert_solves(*dense(system), x)


def assert_solves(a, b, x):
    expected = scipy.linalg.solve(a, b)
    allowed = 20 * np.linalg.cond(a) * np.finfo(x.dtype).eps * abs(expected).max()
    assert x.shape == expected.shape
    np.testing.assert_allclose(x, expected, rtol=0, atol=allowed)


def tournament_winners(panel, ranks):
    """The pivot rows of a matrix's first panel, by LAPACK, in a tournament of one round."""
    width = panel.shape[1]

    def winners(rows):
        return rows[np.argsort(scipy.linalg.lu(panel[rows], p_indices=True)[0])[:width]]

    owners = np.arange(len(panel)) // width % ranks
    return winners(np.concatenate([winners(np.flatnonzero(owners == r)) for r in range(ranks)]))
