"""The C6EnPLS importer on small inputs. tests/analysis/models has the tests on the real data."""

from pathlib import Path

import polars as pl
import pytest

from solvemeter import load
from solvemeter.analysis.formats import c6enpls, c6enpls_sensors
from solvemeter.analysis.formats.text.reading import ImportContext

from support.commands import result_of, shared_data, solvemeter


@pytest.mark.parametrize(("second_watts", "joules"), [(100.0, 400), (None, None)])
def test_a_jobs_energy_needs_the_samples_of_all_its_nodes(second_watts, joules):
    samples = pl.DataFrame(
        {
            "node": ["a"] * 3 + ["b"] * 3,
            c6enpls_sensors._TIME: [0.0, 1.0, 2.0] * 2,
            "energy_step_joules": [0.0, 100.0, 100.0] * 2,
            "power_watts": [100.0] * 3 + [second_watts] * 3,
        }
    )
    assert (
        c6enpls_sensors._corrected_energy(samples, 0, 2, 2).get("corrected_energy_joules") == joules
    )


def test_a_solvers_error_is_found_below_a_directory_named_txt():
    for name, text in {
        "txt/results/txt/job.txt": "Subject: Job 7: <job> in cluster <c> Done\n",
        "txt/results/csv/job.csv": "data,1e-9\n",
    }.items():
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(text)
    (row,) = c6enpls._read_result_files(Path("txt/results/txt/job.txt").absolute(), ImportContext())
    assert row["relative_error"] == 1e-9


@pytest.mark.fits
def test_every_sensor_is_imported_and_a_temperature_can_be_predicted():
    folder = shared_data("c6enpls/CLEAN_C6EnPLS_dataset")
    solvemeter("import c6enpls -o study.h5", folder)
    tables = load("study.h5").tables
    assert sum(name.endswith("_rpm") for name in tables["samples"].columns) == 10
    job = tables["jobs"].filter(job_id="879962").row(0, named=True)
    raw = pl.read_csv(
        folder / "sensors_data/20231121_measures.csv", separator="\t", infer_schema=False
    )
    raw = raw.filter(jobid="879962")
    for column, pattern in {
        "mean_fan_rpm": "^fan.*$",
        "mean_cpu_celsius": "^cpu._temp$",
        "mean_exhaust_celsius": "exh_temp",
        "mean_airflow_cfm": "sysairflow",
        "mean_system_percent": "sys_util",
        "mean_memory_activity_percent": "mem_util",
        "mean_io_percent": "io_util",
    }.items():
        plain_mean = raw.select(pl.col(pattern).cast(float)).to_numpy().mean()
        assert job[column] == pytest.approx(plain_mean, rel=0.03), column
    scores = result_of("train jobs study.h5 --target mean_cpu_celsius")["mean_cpu_celsius"]
    assert 0 < scores["mape"] < 15
