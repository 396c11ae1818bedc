"""Sparse symmetric positive definite matrices, from easy to hard."""

import numpy as np
import scipy.linalg
import scipy.sparse as sp


def poisson(side):
    """HPCG's matrix, built from Kronecker products and not by solvemeter."""
    line = sp.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.csr_array(27 * sp.eye_array(side**3) - sp.kron(sp.kron(line, line), line))


def laplacian(size):
    return sp.csr_array(sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(size, size)))


def diffusion(side, decades, draw):
    """A plane whose conductivities jump by so many decades from one edge to the next."""
    steps = sp.diags_array([1.0, -1.0], offsets=[0, -1], shape=(side + 1, side))
    edges = sp.vstack([sp.kron(steps, sp.eye_array(side)), sp.kron(sp.eye_array(side), steps)])
    weights = sp.diags_array(10 ** draw.uniform(0, decades, edges.shape[0]))
    return sp.csr_array(edges.T @ weights @ edges)


def scattered(size, draw):
    """A diagonally dominant matrix in which every rank is the neighbour of every other."""
    half = sp.random_array((size, size), density=min(1, 3 / size), rng=draw)
    return sp.csr_array(sp.diags_array((half + half.T).sum(axis=1) + 0.1) - half - half.T)


def graded(a, decades, draw):
    scales = sp.diags_array(2.0 ** np.round(3.3 * draw.uniform(-decades, decades, a.shape[0])))
    return sp.csr_array(scales @ a @ scales)


def draw_definite(draw, is_hard=False):
    """Return one matrix of a random family and size, with its name."""
    size, side = int(draw.integers(20, 200)), int(draw.integers(4, 13))
    families = {
        "Poisson": lambda: poisson(side // 2 + 2),
        "Laplacian": lambda: laplacian(size),
        "diffusion": lambda: diffusion(side, 2, draw),
        "scattered": lambda: scattered(size, draw),
    }
    if is_hard:
        families |= {
            "jumps": lambda: diffusion(side, 9, draw),
            "graded": lambda: graded(scattered(size, draw), 6, draw),
            "biharmonic": lambda: laplacian(size) @ laplacian(size),
            "Hilbert": lambda: sp.csr_array(scipy.linalg.hilbert(side)),
            "tiny": lambda: 1e-200 * laplacian(size),
        }
    name = draw.choice(list(families))
    return name, families[name]()
