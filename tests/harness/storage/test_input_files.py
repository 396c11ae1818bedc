"""No output replaces an input, however either is named."""

import os
import subprocess
from pathlib import Path

import h5py
import numpy as np
import pytest

from solvemeter import HarnessError, InputError
from solvemeter.benchmarks.cli.options import inputs_of_measurement
from solvemeter.benchmarks.run.hpl_dat import HplVariant, format_hpl_dat
from solvemeter.benchmarks.run.outputs import reserving_outputs
from solvemeter.harness.launch import processes
from solvemeter.harness.records.configuration import MeasurementOptions, RunConfig
from solvemeter.harness.storage.output import require_not_input

from support.commands import SOLVEMETER, refusal, solvemeter, write_program


@pytest.fixture(autouse=True)
def _matrix_file():
    Path("data").mkdir()
    with h5py.File("data/a.h5", "w") as file:
        file["A"] = np.eye(2)


def is_refused(output, *inputs):
    try:
        require_not_input(Path(output), map(Path, inputs))
    except HarnessError:
        return True
    return False


@pytest.mark.parametrize(
    "other_name", ["data/../data/a.h5", "absent/../data/a.h5", "soft", "hard", "folder/a.h5"]
)
def test_a_file_is_known_under_any_name(other_name):
    Path("soft").symlink_to("data/a.h5")
    Path("hard").hardlink_to("data/a.h5")
    Path("folder").symlink_to("data")
    assert is_refused(other_name, "data/a.h5")
    assert is_refused("data/a.h5", other_name)
    Path("data/other.h5").touch()
    assert not is_refused("data/other.h5", other_name)


def test_two_outputs_that_do_not_exist_yet_cannot_be_one():
    Path("folder").symlink_to("data")
    Path("loop").symlink_to("loop")
    assert is_refused("folder/new", "data/new")
    assert not is_refused("new", "data/new", "loop")


def test_a_folder_keeps_its_files_but_takes_new_ones():
    Path("outside").touch()
    Path("data/deep").mkdir()
    Path("data/deep/link").symlink_to("../../outside")
    Path("data/deep/loop").symlink_to("..")
    Path("unrelated").touch()
    assert is_refused("data/a.h5", "data")
    assert is_refused("outside", "data")
    assert not is_refused("data/report.html", "data")
    assert not is_refused("unrelated", "data")
    assert not is_refused("data", "data/a.h5")


@pytest.mark.parametrize("way", ["link", "absolute link", "two links", "virtual", "raw storage"])
def test_an_hdf5_file_stands_for_those_that_hold_its_data(way):
    with h5py.File("data/middle.h5", "w") as file:
        file["A"] = h5py.ExternalLink("a.h5", "A")
        file["back"] = h5py.ExternalLink("front.h5", "/")
    layout = h5py.VirtualLayout((2, 2), float)
    layout[:] = h5py.VirtualSource("a.h5", "A", (2, 2))
    targets = {"link": "a.h5", "absolute link": Path("data/a.h5").absolute()}
    with h5py.File("data/front.h5", "w") as file:
        if way == "virtual":
            file.create_virtual_dataset("group/A", layout)
        elif way == "raw storage":
            file.create_dataset("group/A", (2, 2), float, external=[("data/a.h5", 0, 32)])
        else:
            file["group/A"] = h5py.ExternalLink(targets.get(way, "middle.h5"), "A")
    Path("unrelated.h5").touch()
    assert is_refused("data/a.h5", "data/front.h5")
    assert not is_refused("unrelated.h5", "data/front.h5")


@pytest.mark.parametrize(
    "names",
    [
        {"matrix": "data/a.h5:A", "output": "data/a.h5"},
        {"matrix": "data/a.h5:/A", "solution": "data/../data/a.h5"},
        {"matrix": "other.npy", "rhs": "data/a.h5:A", "output": "data/a.h5"},
        {"matrix": "other.npy", "rhs": "data/a.h5:A", "solution": "data/a.h5"},
        {"output": "x.npy", "solution": "data/../x.npy"},
        {"meter_command": "cat data/a.h5", "output": "data/a.h5"},
        {"launcher_options": ("--hostfile=data/a.h5",), "output": "data/a.h5"},
    ],
)
def test_a_run_claims_no_file_that_it_reads(names):
    config = RunConfig(**{"output": "run.h5", "force": True} | names)
    with pytest.raises(HarnessError, match="named twice"), reserving_outputs(config):
        pass


@pytest.mark.parametrize("folder", ["step-000000003", "step-partial", "double/step-000000003"])
def test_an_input_is_not_deleted_with_the_checkpoint_that_it_lies_in(folder):
    Path("saved", folder).mkdir(parents=True)
    Path("data/a.h5").rename(inside := Path("saved", folder, "a.h5"))
    Path("link.h5").symlink_to(inside)
    Path("saved/beside.h5").touch()
    settings = {"output": "run.h5", "checkpoint_dir": "saved", "force": True}
    refused = pytest.raises(InputError, match="inside the checkpoint")
    with refused, reserving_outputs(RunConfig(matrix="link.h5:A", **settings)):
        pass
    with reserving_outputs(RunConfig(matrix="saved/beside.h5", **settings)):
        pass


@pytest.mark.slow
def test_an_hpl_dat_is_not_replaced_by_one_of_its_results():
    Path("HPL.dat").write_text(text := format_hpl_dat(8, (1, 1), [4], [HplVariant()]))
    Path("data/n8-nb4-1x1.h5").symlink_to("../HPL.dat")
    assert "named twice" in refusal("run --hpl-dat HPL.dat -o data --force")
    assert Path("HPL.dat").read_text() == text


@pytest.mark.parametrize(
    "word",
    [
        *("data/a.h5", "--in=data/a.h5", "-idata/a.h5", "if=data/a.h5", "data/a.h5:A"),
        *("--in=other,data/a.h5", "@data/a.h5", "wc <data/a.h5; true", "data", "--from=data"),
        *("--in=odd, name:1", "cat 'odd, name:1' | wc", "--matrix=odd, name:1:A", "on-path"),
    ],
)
def test_a_measurement_spares_what_its_command_names(word, monkeypatch):
    Path("odd, name:1").symlink_to("data/a.h5")
    Path("bin").mkdir()
    Path("bin/on-path").symlink_to("../data/a.h5")
    Path("data/a.h5").chmod(0o755)
    Path("unrelated.h5").touch()
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}:{os.environ['PATH']}")
    for output, expected in (("data/a.h5", True), ("unrelated.h5", False), ("data/new.h5", False)):
        words = ["true", word, "x" * 5000, "it's"]
        inputs = inputs_of_measurement(Path(output), MeasurementOptions(), words)
        assert is_refused(output, *inputs) == expected


def test_a_measurement_replaces_an_earlier_one_in_a_folder_that_its_command_names():
    for _ in range(2):
        solvemeter("measure -o data/m.h5 --force -- ls data")
    assert "named twice" in refusal("measure -o data/m.h5 --force -- wc data/m.h5")
    solvemeter("measure -o data/m.h5 --force -- true -o data/m.h5 --output=./data/m.h5")


def test_each_command_that_measures_spares_its_programs():
    program = write_program(Path("bin/app"), "#!/bin/sh\n")
    assert "named twice" in refusal("trace -o bin/app --force -- bin/app")
    assert "named twice" in refusal("monitor -o bin/app --force --meter-command bin/app")
    command = [*SOLVEMETER, "measure", "-o", "bin/app", "--force", "--", "wc"]
    with (
        program.open() as standard_input,
        processes.running(command, stdin=standard_input, stderr=subprocess.DEVNULL) as process,
    ):
        assert process.wait(60) == 2
    assert program.read_text() == "#!/bin/sh\n"
