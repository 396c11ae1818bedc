import numpy as np
import pytest

from solvemeter import Checkpointing, GeneratedSystem, Observer, PoissonSystem, SimulatedLoss, solve

all_solvers = pytest.mark.parametrize("solver", ["lu", "ime", "cg"])


class Spoiling(Observer):
    """Multiplies one needed entry on rank 0 after three steps, and may lose rank 0 a step later."""

    def __init__(self, comm, factor, array=0, loses=False):
        self.comm, self.factor, self.array, self.loses = comm, factor, array, loses
        self.step, self.events = 0, []

    def reach_step(self, step, steps):
        self.step = step
        if self.loses and step == 4:
            self.loses = False
            raise SimulatedLoss([0])

    def expose_data(self, needed):
        if self.step == 3 and "spoilt" not in self.events:
            self.events.append("spoilt")
            if self.comm.rank == 0:
                array = [each for each in needed() if each.size][self.array]
                array[np.unravel_index(abs(array).argmax(), array.shape)] *= self.factor

    def reach_middle_of_checkpoint(self):
        self.events.append(f"saved after {self.step + 1}")

    def suspect_error(self, step):
        self.events.append(f"suspected after {step}")

    def settle_error(self, outcome):
        self.events.append(outcome)


def solved(comm, solver, observer, **options):
    system = PoissonSystem(9) if solver == "cg" else GeneratedSystem(120)
    options |= {} if solver == "cg" else {"block": 8}
    solution = solve(system, comm, solver=solver, observer=observer, **options)
    np.testing.assert_allclose(solution.x, system.known_solution(), atol=1e-6)
    return solution


@all_solvers
def test_a_small_error_is_repaired_at_the_end(comm, solver):
    solved(comm, solver, observer := Spoiling(comm, 1.01))
    assert observer.events[-1] == "repaired"


@all_solvers
@pytest.mark.parametrize("factor", [1e300, np.nan])
def test_a_wild_error_is_removed_without_any_protection(comm, solver, factor):
    solved(comm, solver, observer := Spoiling(comm, factor))
    assert observer.events[-1] in ("repaired", "rolled back")


@all_solvers
def test_no_spoilt_state_is_saved_on_disk(comm, shared_folder, solver):
    saving = Checkpointing(2, directory=shared_folder, resume=True)
    solved(comm, solver, observer := Spoiling(comm, 2, array=-1), checkpointing=saving)
    assert observer.events[:3] == ["saved after 2", "spoilt", "suspected after 4"]
    solved(comm, solver, observer := Spoiling(comm, 1), checkpointing=saving)
    assert not any(event.startswith("suspected") for event in observer.events)


@pytest.mark.parametrize("solver", ["lu", "cg"])
def test_a_rollback_to_a_checkpoint_in_memory_gives_the_same_bits(comm, solver):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    options = {"tolerance": 1, "checkpointing": Checkpointing(2)}
    solution = solved(comm, solver, observer := Spoiling(comm, 2, array=-1), **options)
    assert observer.events[2:4] == ["suspected after 4", "rolled back"]
    np.testing.assert_array_equal(solution.x, solved(comm, solver, None, **options).x)


@pytest.mark.parametrize(
    "options", [{"solver": s} for s in ("lu", "ime", "cg")] + [{"protection": "reconstruction"}]
)
@pytest.mark.parametrize("array", [0, -1])
def test_an_error_and_a_loss_together_still_give_the_right_x(comm, options, array):
    if comm.size < 2:
        pytest.skip("it needs a spare")
    options = {"solver": "cg", "grid": (1, comm.size - 1), "tolerance": 1} | options
    assert solved(comm, observer=Spoiling(comm, 3, array, loses=True), **options).was_recovered
