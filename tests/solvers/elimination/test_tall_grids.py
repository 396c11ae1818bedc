import pytest

from support.commands import result_of


@pytest.mark.crowded
def test_a_tournament_of_two_rounds_needs_a_fraction_of_partial_pivotings_calls():
    run = "run --size 704 --block 32 --grid 11x1 --counter-source clocks"
    tournament = result_of(f"{run} -o t.h5")
    partial = result_of(f"{run} --pivoting partial -o p.h5")
    assert (tournament["pivot_search"], partial["pivot_search"]) == ("tournament", "partial")
    assert tournament["residual"] < 3 * partial["residual"]
    assert tournament["refinement_steps"] == 0
    assert tournament["bursts"] < 0.6 * partial["bursts"]
    # The one Allgather for each column shows a panel that fell back on partial pivoting.
    gathers = [result_of(f"show {name}.h5")["mpi_calls"]["MPI_Allgather"]["calls"] for name in "tp"]
    assert gathers[1] - gathers[0] == 11 * 704


@pytest.mark.parametrize(("block", "sliced_steps"), [(150, 2), (32, 0)])
def test_only_wide_blocks_and_long_rows_are_sliced(block, sliced_steps):
    result = result_of(f"run --size 701 --block {block} --grid 2x1 --counter-source clocks -o t.h5")
    assert result["refinement_steps"] == 0
    calls = result_of("show t.h5 --phase solve")["mpi_calls"]
    assert calls.get("MPI_Alltoallv", {"calls": 0})["calls"] == 2 * sliced_steps
