"""The C6EnPLS importer on small inputs. tests/analysis/models has the tests on the real data."""

from pathlib import Path

import polars as pl
import pytest

from solvemeter.analysis.formats import c6enpls
from solvemeter.analysis.formats.text.reading import ImportContext


@pytest.mark.parametrize(("second_watts", "joules"), [(100.0, 400), (None, None)])
def test_a_jobs_energy_needs_the_samples_of_all_its_nodes(second_watts, joules):
    samples = pl.DataFrame(
        {
            "node": ["a"] * 3 + ["b"] * 3,
            c6enpls._TIME: [0.0, 1.0, 2.0] * 2,
            "energy_step_joules": [0.0, 100.0, 100.0] * 2,
            "power_watts": [100.0] * 3 + [second_watts] * 3,
        }
    )
    assert c6enpls._corrected_energy(samples, 0, 2, 2).get("corrected_energy_joules") == joules


def test_a_solvers_error_is_found_below_a_directory_named_txt():
    for name, text in {
        "txt/results/txt/job.txt": "Subject: Job 7: <job> in cluster <c> Done\n",
        "txt/results/csv/job.csv": "data,1e-9\n",
    }.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    (row,) = c6enpls._read_result_files(Path("txt/results/txt/job.txt").absolute(), ImportContext())
    assert row["relative_error"] == 1e-9
