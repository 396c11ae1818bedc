import random
import tracemalloc

import numpy as np
import pytest

from solvemeter import (
    Checkpointing,
    DistributedSystem,
    InputError,
    SingularMatrixError,
    factor,
    solve,
)
from solvemeter.solvers.methods import METHODS
from solvemeter.solvers.methods.scalapack import call

from support.observers import RecordingObserver
from support.oracles import assert_solves

both_solvers = pytest.mark.parametrize("solver", ["lu", "ime"])


def distribute(whole, rank, grid, blocks, source=(0, 0), order="row", padding=0):
    """A rank's local array and descriptor, by the formulas of ScaLAPACK's users' guide."""
    if rank >= grid[0] * grid[1]:
        return None, None
    place = np.unravel_index(rank, grid, "C" if order == "row" else "F")
    rows, columns = (
        [i for i in range(whole.shape[d]) if (source[d] + i // blocks[d]) % grid[d] == place[d]]
        for d in range(2)
    )
    local = np.full((max(1, len(rows)) + padding, len(columns)), np.nan, whole.dtype, order="F")
    local[: len(rows)] = whole[np.ix_(rows, columns)]
    return local, [1, -1, *whole.shape, *blocks, *source, len(local)]


def random_system(size, dtype=float):
    draw = np.random.default_rng(size)
    return draw.uniform(-1, 1, (size, size)).astype(dtype), draw.uniform(-1, 1, (size, 2))


@both_solvers
@pytest.mark.parametrize("precision", ["single", "double", "mixed"])
@pytest.mark.parametrize("in_place", [False, True])
def test_any_layout_gives_lapacks_answer(comm, grids, solver, precision, in_place):
    draw = random.Random(8)
    for grid in grids:
        for size in (1, 7, draw.randint(30, 90)):
            a, b = random_system(size, np.float32 if precision == "single" else float)
            blocks = [draw.randint(1, 12)] * 2 if in_place else draw.sample(range(1, 12), 2)
            source, order = [draw.randrange(n) for n in grid], draw.choice(["row", "column"])
            layout = comm.rank, grid, blocks, source, order, draw.randint(0, 2)
            (local, descriptor), (rhs, rhs_descriptor) = (distribute(m, *layout) for m in (a, b))
            before = local.copy()
            given = local.reshape(-1, order="F") if draw.random() < 0.5 else local
            system = DistributedSystem(
                given,
                descriptor,
                comm,
                grid=grid,
                order=order,
                rhs=rhs,
                rhs_descriptor=rhs_descriptor,
            )
            options = {"precision": precision, "in_place": in_place}
            solution = solve(system, comm, solver=solver, **options)
            assert_solves(a.astype(float), b, solution.x)
            np.testing.assert_array_equal(np.isnan(local), np.isnan(before))
            assert solution.verification.passed
            if not in_place:
                np.testing.assert_array_equal(local, before)


@both_solvers
def test_it_reads_the_arrays_that_scalapack_itself_solves(comm, grids, solver):
    try:
        METHODS["scalapack"].require_library()
    except InputError as absence:
        pytest.skip(str(absence))
    (a, b), grid = random_system(37), grids[len(grids) // 2]
    context = np.array([comm.py2f()], np.intc)
    call("blacs_gridinit_", context, b"Column", *grid)
    layout = comm.rank, grid, (4, 4), (grid[0] - 1, grid[1] - 1), "column", 1
    (local, descriptor), (rhs, rhs_descriptor) = distribute(a, *layout), distribute(b, *layout)
    descriptors = np.array([descriptor, rhs_descriptor], np.intc)
    descriptors[:, 1] = context
    options = {"grid": grid, "order": "column", "rhs": rhs, "rhs_descriptor": descriptors[1]}
    system = DistributedSystem(local.copy("F"), descriptors[0], comm, **options)
    x = solve(system, comm, solver=solver, in_place=True).x

    pivots, info = np.zeros(50, np.intc), np.zeros(1, np.intc)
    call("pdgesv_", 37, 2, local, 1, 1, descriptors[0], pivots, rhs, 1, 1, descriptors[1], info)
    call("blacs_gridexit_", context)
    np.testing.assert_allclose(distribute(x, *layout)[0], rhs, atol=1e-11)


@both_solvers
def test_in_place_takes_no_second_copy(comm, solver):
    if comm.size != 2:
        pytest.skip("once is enough")
    local, descriptor = distribute(random_system(2400)[0], comm.rank, (1, 2), (16, 16))
    system, peaks = DistributedSystem(local, descriptor, comm, grid=(1, 2)), []
    for in_place in (False, True):
        tracemalloc.start()
        factor(system, comm, solver=solver, in_place=in_place)
        peaks.append(tracemalloc.get_traced_memory()[1] / local.nbytes)
        tracemalloc.stop()
    assert peaks[1] < 0.5 < 1 < peaks[0]


@both_solvers
@pytest.mark.parametrize("precision", ["double", "mixed"])
@pytest.mark.parametrize("in_place", [False, True])
def test_ranks_past_the_grid_are_spares(first_ranks, solver, precision, in_place):
    (a, b), grid = random_system(45), (2, 2)
    with first_ranks(6 if solver == "ime" else 5) as comm:
        for victim in range(comm.size) if comm else ():
            local, descriptor = distribute(a, comm.rank, grid, (4, 4), (1, 0))
            system = DistributedSystem(local, descriptor, comm, grid=grid)
            options = {"grid": grid, "block": 4, "tolerance": 1, "in_place": in_place}
            observer = RecordingObserver([victim])
            factors = factor(
                system, comm, solver=solver, precision=precision, observer=observer, **options
            )
            assert factors.solution.was_recovered
            assert_solves(a, b, factors.solve(b))


@both_solvers
@pytest.mark.parametrize("precision", ["double", "mixed"])
def test_in_place_a_singular_matrix_is_told_from_an_ill_conditioned_one(comm, solver, precision):
    a, grid = random_system(40)[0], (1, comm.size)
    low_rank = a[:, :39] @ a[:39]

    def factor_in_place(whole):
        system = DistributedSystem(*distribute(whole, comm.rank, grid, (4, 4)), comm, grid=grid)
        return factor(system, comm, solver=solver, precision=precision, in_place=True)

    with pytest.raises(SingularMatrixError):
        factor_in_place(low_rank)
    nearly = low_rank + 1e-11 * np.identity(40)
    assert_solves(nearly, np.ones(40), factor_in_place(nearly).solve(np.ones(40)))


def test_its_checkpoints_are_its_own(comm, shared_folder):
    (a, b), grid = random_system(24), (1, comm.size)
    local, descriptor = distribute(a, comm.rank, grid, (4, 4))
    system = DistributedSystem(local, descriptor, comm, grid=grid, rhs=b)
    saved = Checkpointing(2, directory=shared_folder, resume=True)
    for _ in range(2):
        assert_solves(a, b, solve(system, comm, block=4, checkpointing=saved).x)
    local[0, :1] += comm.rank == comm.size - 1
    with pytest.raises(InputError, match="another problem"):
        solve(system, comm, block=4, checkpointing=saved)


def test_a_mistake_on_one_rank_is_named_on_all(comm, shared_folder):
    (a, b), grid = random_system(30), (1, comm.size)
    local, descriptor = distribute(a, comm.rank, grid, (2, 2))

    def attempt(cause, array=local, fields=None, rhs=b, **options):
        is_wrong, changed = comm.rank == comm.size - 1, list(descriptor)
        for place, value in (fields or {}).items():
            changed[place] = value
        given = (array, changed) if is_wrong else (local, descriptor)
        with pytest.raises(InputError, match=cause):
            solve(DistributedSystem(*given, comm, grid=grid, rhs=rhs), comm, **options)

    attempt("nine integers", fields={0: 2})
    attempt("MB in the descriptor", fields={4: 0})
    attempt("outside the grid", fields={6: 1})
    attempt("disagree" if comm.size > 1 else "square", fields={3: 29})
    attempt("has the shape", local[:, 1:])
    attempt("has the shape", local[1:])
    attempt("complex", local + 0j)
    attempt("no right-hand side", rhs=None)
    for in_place in (False, True):
        attempt("must be finite", local * np.nan, in_place=in_place)
    attempt("Fortran order", local.copy("C"), in_place=True)
    attempt("float64", local.astype(np.float32), in_place=True)
    attempt("block size", block=3, in_place=True)
    attempt("disk", checkpointing=Checkpointing(directory=shared_folder), in_place=True)
    np.testing.assert_array_equal(local, distribute(a, comm.rank, grid, (2, 2))[0])
