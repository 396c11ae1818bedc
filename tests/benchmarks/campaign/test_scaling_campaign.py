"""The scaling of a real traced campaign, from each of the three things that can stand for it."""

import os
import shutil
from pathlib import Path

import pytest

from support.campaigns import write_campaign
from support.commands import refusal, result_of, solvemeter
from support.programs import OWN_MPI

# Each rank uses 0.1 s of CPU time, and a tenth more for each other rank, however busy the machine.
PROGRAM = r"""
#include <mpi.h>
#include <time.h>
static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}
int main(void) {
    int ranks;
    MPI_Init(0, 0);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (double end = cpu_seconds() + 0.09 + 0.01 * ranks; cpu_seconds() < end;) continue;
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""


@pytest.mark.slow
def test_a_traced_campaign_has_one_table_by_its_file_its_directory_and_its_dataset():
    Path("app.c").write_text(PROGRAM)
    OWN_MPI.build(Path("app.c"))
    command = f"{{launch}} taskset -c {min(os.sched_getaffinity(0))} ./app {{folder}}/log"
    path = write_campaign(f"command = '{command}'\nrecording = 'trace'\ncompute_ranks = [1, 3]")
    assert "no result files yet" in refusal("scaling", path)
    solvemeter("campaign submit", path)
    solvemeter("campaign collect", path)

    def study(source):
        (found,) = result_of("scaling --scaling weak", source)["studies"]
        return found | {"columns": [column | {"runs": 1} for column in found["columns"]]}

    expected = study(path)
    one, three = expected["columns"]
    assert (one["shares_cores"], three["shares_cores"], expected["clock"]) == (False, True, "cpu")
    assert three["computation_scalability"] == pytest.approx(0.1 / 0.12, abs=0.04)
    factors = three["serialisation_efficiency"] * three["transfer_efficiency"]
    assert factors == pytest.approx(three["communication_efficiency"])
    assert study("sweep.campaign") == expected

    solvemeter("report", path)
    page = Path("report.html").read_text()
    assert all(f"<h1>{title}" in page for title in ("Scaling of app", "app on 3 ranks</h1>"))
    shutil.rmtree("sweep.campaign")
    assert study("sweep.h5") == expected
