import os
from pathlib import Path

import numpy as np
import pytest

from solvemeter import InputError
from solvemeter.benchmarks.peers.competitors import CompetitorFailed
from solvemeter.benchmarks.peers.hpl import find_hpl, parse_hpl_output
from solvemeter.benchmarks.run.hpl_dat import HplCases, HplVariant, format_hpl_dat, read_hpl_dat
from solvemeter.solvers.methods.scalapack import load_scalapack

from support.commands import (
    SOLVEMETER,
    on_ranks,
    refusal,
    result_of,
    shared_data,
    solvemeter,
    strict_json,
)

HPL_DAT = format_hpl_dat(60, (1, 2), [8, 16], [HplVariant()])


def require(find):
    try:
        find()
    except InputError as absence:
        pytest.skip(str(absence))


@pytest.mark.parametrize(("precision", "grid"), [("double", "2x3"), ("single", "2x1")])
@pytest.mark.slow
def test_scalapack_solves_the_users_system(precision, grid):
    require(load_scalapack)
    a, b = np.random.default_rng(0).normal(size=(2, 37, 37))
    np.save("a.npy", a)
    np.save("b.npy", b[:, :11])
    options = f"--precision {precision} --grid {grid} --block 5 --solution x.npy"
    result = result_of(f"run --solver scalapack --matrix a.npy --rhs b.npy {options}")
    x, expected = np.load("x.npy"), np.linalg.solve(a, b[:, :11])
    allowed = 20 * np.linalg.cond(a) * np.finfo(x.dtype).eps * abs(expected).max()
    np.testing.assert_allclose(x, expected, rtol=0, atol=allowed)
    calls = result_of("show", result["output"])["mpi_calls"]
    sent = sum(calls[name]["bytes"] for name in ("MPI_Send", "MPI_Isend") if name in calls)
    assert sent == calls["MPI_Recv"]["bytes"] > 0
    assert 0 < result["parallel_efficiency"] < 1


@pytest.mark.slow
def test_scalapack_on_a_singular_matrix_and_on_ranks_that_own_nothing():
    require(load_scalapack)
    np.save("a.npy", np.ones((3, 3)))
    assert result_of("run --solver scalapack --matrix a.npy", exit_code=1)["status"] == "singular"
    assert result_of("run --solver scalapack --size 1 --grid 2x2")["status"] == "passed"


def test_absent_scalapack_is_refused():
    message = refusal("run --solver scalapack", env={"SOLVEMETER_SCALAPACK": "absent.so"})
    assert "absent.so: cannot open shared object file" in message
    assert "install" in message


def test_mkls_scalapack_solves_and_its_build_with_64_bit_integers_is_refused():
    if not (root := os.environ.get("SOLVEMETER_TEST_MKL")):
        pytest.skip("SOLVEMETER_TEST_MKL does not name MKL's folder of libraries")
    lp64, ilp64 = (
        {"SOLVEMETER_SCALAPACK": str(*Path(root).glob(f"libmkl_scalapack_{integers}.so.*"))}
        for integers in ("lp64", "ilp64")
    )
    run = "run --solver scalapack --size 100 --grid 1x2"
    assert result_of(run, env=lp64)["status"] == "passed"
    assert "64-bit integers" in refusal(run, env=ilp64)


@pytest.mark.alone
@pytest.mark.slow
def test_compare_runs_every_contender():
    require(load_scalapack)
    require(find_hpl)
    rows = result_of("compare --size 200 --block 50 --grid 1x2 --repeat 1 --keep runs", timeout=300)
    names = ["gemm", "lu", "ime", "scalapack", "hpl", "lu-mixed", "ime-mixed"]
    assert [row["name"] for row in rows] == names
    assert [row["precision"] for row in rows[-3:]] == ["double", "mixed", "mixed"]
    for row in rows[1:]:
        assert 0 < row["cpu_seconds"] < 1.1 * row["seconds"]
        assert 0 < row["parallel_efficiency"] <= row["load_balance"] <= 1
        assert row["bursts"] > 10
    assert list(rows[2]["cpu_ratios"]) == ["gemm", "lu", "scalapack", "hpl"]
    assert {path.stem for path in Path("runs").iterdir()} == set(names[1:])
    assert result_of("show runs/scalapack.h5")["mpi_calls"]["MPI_Recv"]["bytes"] > 200**2
    assert rows[2]["wall_ratios"]["lu"]["low"] is None
    assert rows[1]["ratios"]["hpl"] == pytest.approx(rows[1]["gflops"] / rows[4]["gflops"])
    assert list(Path().iterdir()) == [Path("runs")]


@pytest.mark.crowded
def test_a_replayed_comparison_treats_all_alike_and_says_that_it_is_simulated():
    require(load_scalapack)
    require(find_hpl)
    line = "compare --size 200 --block 50 --grid 2x2 --repeat 1 --replay --latency 1"
    rows = result_of(f"{line} --skip lu-mixed --skip ime-mixed --skip ime", timeout=300)
    seconds = {row["name"]: row["seconds"] for row in rows}
    assert list(seconds) == ["lu", "scalapack", "hpl"]
    assert all((row["simulated"], row["latency_seconds"]) == (True, 1) for row in rows)
    # The time counts the latencies in a row. Partial pivoting has one or more for each column.
    assert 4 < seconds["lu"] < 100
    assert 150 < seconds["hpl"] < 400
    assert 150 < seconds["scalapack"] < 2000


def test_a_network_needs_a_replay_and_a_replay_several_ranks():
    assert "add --replay" in refusal("compare --latency 1e-6")
    assert "larger --grid" in refusal("compare --replay --grid 1x1")


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("netlib-default.dat", HplCases([29, 30, 34, 35], [1, 2, 3, 4], [(2, 2), (1, 4), (4, 1)])),
        ("csd3-single.dat", HplCases([137472], [384], [(1, 1)])),
        ("hpcc-ptrans.dat", HplCases([1000], [80], [(2, 2)])),
    ],
)
def test_real_hpl_dat_files(name, cases):
    assert read_hpl_dat(shared_data(f"hpl/{name}")) == cases


def test_another_dialect_is_refused_with_its_line():
    with pytest.raises(InputError, match="line 12"):
        read_hpl_dat(shared_data("hpl/rochpl-mxp.dat"))


def test_hpl_dat_is_read_by_position_and_count():
    Path("HPL.dat").write_bytes(
        b"\xef\xbb\xbf" + HPL_DAT.replace("\n60\n", "\n60 70 Ns\n").replace("\n", "\r\n").encode()
    )
    assert read_hpl_dat(Path("HPL.dat")) == HplCases([60], [8, 16], [(1, 2)])
    Path("HPL.dat").write_text("\n" + HPL_DAT)
    with pytest.raises(InputError, match="line 4"):
        read_hpl_dat(Path("HPL.dat"))


def test_hpls_output():
    output = shared_data("hpl/netlib-2.3.out").read_text()
    (timing,) = parse_hpl_output(output)
    assert (timing.gflops, timing.block, timing.variant.depth) == (832.95, 192, 1)
    with pytest.raises(CompetitorFailed):
        parse_hpl_output(output.replace("PASSED", "FAILED"))
    with pytest.raises(CompetitorFailed, match=r"result: no output$"):
        parse_hpl_output("Core: Haswell\n")


@pytest.mark.slow
def test_each_case_of_hpl_dat_is_run_with_or_without_a_launcher():
    Path("HPL.dat").write_text(HPL_DAT)
    done = solvemeter("run --hpl-dat HPL.dat -o own")
    assert done.stdout.count("passed") == 2
    assert "do not" in done.stderr
    results = strict_json(on_ranks(3, *SOLVEMETER, "run", "--hpl-dat", "HPL.dat", "--json").stdout)
    assert [(row["block"], row["ranks"], row["status"]) for row in results] == [
        (8, 2, "passed"),
        (16, 2, "passed"),
    ]
