from pathlib import Path

import polars as pl
import pytest
from msgspec import inspect
from msgspec.structs import replace

from solvemeter import load
from solvemeter.analysis.jobs.dataset import Dataset, read_jobs, save_dataset
from solvemeter.analysis.jobs.schema import job_frame
from solvemeter.analysis.jobs.selection import select_jobs
from solvemeter.analysis.report.chapters import Request, build_chapters
from solvemeter.harness.records.result import Provenance
from solvemeter.harness.records.settings import declarations
from solvemeter.harness.storage.run_file import KINDS, create_run_file

from support.commands import result_of
from support.jobs import blocks_of

#: The fields whose columns have other names.
COLUMNS = {"seconds": "runtime_seconds", "component_joules": "cpu_energy_joules"}
COLUMNS |= {"faults": "fault_schedule"}


def filled(record):
    """With a value in every field, whatever fields it has."""
    special = {"clock_origin": "2024-04-20T10:00:00+00:00", "meters": ("rapl",)}
    special |= {"ranks_with_lost_measurements": (1, 2), "ranks_by_host": {"a": 2}}
    special |= {"placement": "span", "launcher": "srun", "nodes": 2, "pivoting": "partial"}
    special |= {"cpu_frequency_mhz": 800.0, "power_cap_watts": 90.0, "protection": "checkpoints"}
    by_kind = {inspect.BoolType: True, inspect.IntType: 7, inspect.FloatType: 0.5}
    by_kind |= {
        inspect.StrType: "text",
        inspect.TupleType: (1, 2),
        inspect.VarTupleType: ("a", "b"),
    }
    by_kind |= {inspect.DictType: {"cpu": 0.5}}
    return record(
        **{
            name: special.get(name) or by_kind.get(type(field.kind), field.default)
            for name, field in declarations(record).items()
        }
    )


@pytest.mark.parametrize("kind", KINDS)
def test_every_field_of_a_run_reaches_the_job_table_and_a_dataset(kind):
    configuration, provenance, result = map(filled, (KINDS[kind][0], Provenance, KINDS[kind][1]))
    with create_run_file(Path("run.h5")) as writer:
        writer.add_records(configuration, provenance, replace(result, status="passed"))
    save_dataset(Path("all.h5"), Dataset("runs", "UTC", {"jobs": read_jobs([Path("run.h5")])}))
    (row,) = load("all.h5").tables["jobs"].to_dicts()
    stored = load("run.h5").attributes
    for name, value in (stored["configuration"] | stored["provenance"] | stored["result"]).items():
        cell = row[COLUMNS.get(name, name)]
        assert cell == value or (cell and isinstance(value, list | dict)), name


def test_what_makes_real_runs_incomparable_is_in_the_table():
    result_of(
        "run --size 60 --grid 1x1 --nrhs 3 --repeat 2 --threads 2 -o a.h5 --meter-command",
        "echo cpu 9 W",
    )
    (row,) = result_of("history a.h5")
    expected = {"nrhs": 3, "repetitions": 2, "blas_threads": 2, "energy_scope": "components"}
    assert row.items() >= expected.items()
    assert all(row[name] for name in ("mpi", "blas", "cpu"))


USUAL = {"status": "passed", "solver": "lu", "energy_joules": 1.0, "energy_measured": True}
USUAL |= {"energy_scope": "node", "nrhs": 1, "repetitions": 1, "blas_threads": 1}
USUAL |= {"cpu": "A", "mpi": "A", "blas": "A", "blas_kernel": "A", "gemm": "A"}


@pytest.mark.parametrize(
    "change",
    [
        *({name: 4} for name in ("nrhs", "repetitions", "blas_threads")),
        *({name: "B"} for name in ("cpu", "mpi", "blas", "blas_kernel", "gemm")),
        {"energy_scope": "components"},
    ],
    ids=str,
)
def test_jobs_under_other_conditions_are_never_pooled(change):
    jobs = job_frame([USUAL | change | {"energy_joules": 100.0}, USUAL, USUAL])
    groups = select_jobs(jobs, ["passed"])
    assert [group.jobs["energy_joules"].to_list() for group in groups] == [[1, 1], [100]]
    save_dataset(Path("all.h5"), Dataset("campaign", "UTC", {"jobs": jobs}))
    usual, other = build_chapters([Path("all.h5")], Request())
    assert [blocks_of(each)["Statistics"].rows[0][1] for each in (usual, other)] == [2, 1]
    assert str(*change.values()) in other.title


def test_runs_from_before_the_deferred_ime_are_not_pooled_with_later_ones():
    groups = select_jobs(job_frame([USUAL | {"gemm": None}, USUAL, USUAL]), ["passed"])
    assert [(len(g.jobs), g.label) for g in groups] == [(2, "gemm as usual"), (1, "gemm unknown")]


def test_a_peers_own_blas_and_an_estimate_set_no_job_apart_and_a_resumed_job_is_left_out():
    peer = {"solver": "scalapack", "blas": "B", "gemm": None}
    estimate = {"energy_measured": False, "energy_scope": None}
    jobs = job_frame([USUAL, USUAL | peer, USUAL | estimate, USUAL | {"resumed_from_step": 0}])
    (group,) = select_jobs(jobs, ["passed"])
    assert group.jobs.select(pl.len(), pl.count("energy_joules")).row(0) == (3, 2)
    assert "resumed" in group.notes[1]


def test_jobs_that_write_checkpoints_are_pooled_with_each_other_only():
    jobs = job_frame([USUAL, USUAL | {"checkpoint_dir": "a"}, USUAL | {"checkpoint_dir": "b"}])
    groups = [(group.label, len(group.jobs)) for group in select_jobs(jobs, ["passed"])]
    assert groups == [("disk_checkpoints on", 2), ("disk_checkpoints off", 1)]


def test_partial_energy_and_restarted_jobs_are_left_out_and_counted():
    partial = {"energy_complete": False, "energy_joules": 0.5, "mean_power_watts": 9.0}
    jobs = job_frame([USUAL, USUAL | partial, USUAL | {"restarts": 1}])
    (group,) = select_jobs(jobs, ["passed"])
    assert group.jobs.select("energy_joules", "mean_power_watts").rows() == [
        (1, None),
        (None, None),
    ]
    assert "started again after a loss, left out: 1" in group.notes[1]
    assert "partly missing, left out of energy: 1" in group.notes[2]
