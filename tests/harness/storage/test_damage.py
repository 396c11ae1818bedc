"""No changed byte may give a changed number."""

import fcntl
import os
import shutil
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
import pytest

from solvemeter import HarnessError, load
from solvemeter.analysis.jobs.dataset import Dataset, read_jobs, save_dataset
from solvemeter.harness.storage import checksums

from support.commands import FIXTURES, execute, refusal

SEALED = FIXTURES / "run-v1-sealed.h5"


def in_segments():
    with mock.patch.object(checksums, "_SEGMENT_BYTES", 5000):
        return dataset()


def dataset():
    save_dataset(Path("jobs.h5"), Dataset("runs", "UTC", {"jobs": read_jobs([SEALED])}))
    return Path("jobs.h5")


@pytest.mark.parametrize("make", [lambda: SEALED, dataset, in_segments], ids=["run", "one", "many"])
def test_any_64_bytes_overwritten_and_any_cut_are_called_damage(make):
    path = make()
    assert load(path).tables
    whole, random = path.read_bytes(), np.random.default_rng(0)
    places = [*range(0, 48, 4), *random.integers(len(whole), size=60), *range(-100, -1, 7)]
    for number, place in enumerate(places):
        content, place = bytearray(whole), place % len(whole)
        # Fletcher-32 cannot tell 0x00 from 0xff.
        patch = (random.bytes(64), bytes(64), b"\xff" * 64)[number % 3][: len(whole) - place]
        content[place : place + 64] = patch
        for name, damaged in ((f"{number}.h5", content), (f"cut{number}.h5", whole[:place])):
            if damaged != whole and whole[len(damaged) :][:10] != b"solvemeter":
                Path(name).write_bytes(damaged)
                with pytest.raises(HarnessError, match=f"{name} is damaged"):
                    load(name)


def test_the_command_says_damaged_and_writes_nothing():
    content = bytearray(SEALED.read_bytes())
    with h5py.File(SEALED) as file:
        content[file["bursts/end_seconds"].id.get_offset() + 5] ^= 1
    Path("run.h5").write_bytes(content)
    assert "run.h5 is damaged" in refusal("export csv run.h5 -o bursts.csv")
    assert [path.name for path in Path().iterdir()] == ["run.h5"]


def test_a_file_that_its_user_has_edited_still_opens_with_hdf5s_own_checks():
    with h5py.File(path := dataset(), "r+") as file:
        file.attrs["remark"] = "mine"
        place = file["jobs/gflops"].id.get_chunk_info(0).byte_offset
    assert load(path).tables["jobs"]["gflops"][0] == load(SEALED).attributes["result"]["gflops"]
    content = bytearray(path.read_bytes())
    content[place] ^= 1
    path.write_bytes(content)
    with pytest.raises(HarnessError, match="is damaged"):
        load(path)


@pytest.mark.skipif(not shutil.which("h5repack"), reason="HDF5's tools are not installed")
def test_hdf5s_own_tools_take_no_notice_of_the_seal():
    assert execute("h5repack", SEALED, "again.h5").returncode == 0
    assert load("again.h5").tables["bursts"].equals(load(SEALED).tables["bursts"])


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("options", [{}, {"locking": True}, {"driver": "core"}], ids=str)
def test_a_file_that_the_program_has_open_is_not_damaged_and_stays_open(mode, options):
    jobs = load(path := dataset()).tables["jobs"]
    Path("link.h5").symlink_to(path)
    with h5py.File("link.h5", mode, **options) as file:
        column = file["jobs/size"]
        assert load(path).tables["jobs"].equals(jobs)
        assert column[0] == jobs["size"][0]
    h5py.File(path, "r+").close()  # No handle of ours is left to stand in its way.


def test_a_file_that_only_a_column_keeps_open_is_not_damaged():
    column = h5py.File(path := dataset(), swmr=True)["jobs/size"]
    assert load(path).tables["jobs"]["size"][0] == column[0]


def test_a_file_that_another_program_is_writing_is_not_called_damaged():
    with dataset().open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        os.pwrite(file.fileno(), b"half of an edit", 2000)
        with pytest.raises(HarnessError, match="open for writing"):
            load("jobs.h5")
