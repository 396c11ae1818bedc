"""Programs that were built with one MPI, and a launcher that belongs to another."""

import shutil
from pathlib import Path

import pytest

from solvemeter.errors import InputError
from solvemeter.harness.launch.linkage import launcher_for, notes_on_command
from solvemeter.harness.records.configuration import LaunchOptions

from support.commands import execute, solvemeter, write_program
from support.programs import AS_ROOT, DEBIAN_MPIS, OWN_MPI, traced

REPORTER = r"""
#include <mpi.h>
#include <stdio.h>
int main(void) {
    char version[MPI_MAX_LIBRARY_VERSION_STRING];
    int ranks, length;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Get_library_version(version, &length);
    printf("%d %.20s\n", ranks, version);
    return MPI_Finalize();
}
"""
OPEN_MPI_VERSION = "#!/bin/sh\necho 'Report bugs to https://www.open-mpi.org/community/help/'\n"


@pytest.fixture(autouse=True)
def no_chosen_launcher(monkeypatch):
    monkeypatch.delenv("SOLVEMETER_MPIEXEC", raising=False)


def reporter(mpi):
    Path("reporter.c").write_text(REPORTER)
    return mpi.build(Path("reporter.c"))


def linked_to(soname, prefix):
    """Build a program that needs a library of this name, which is installed below `prefix`."""
    (folder := Path(prefix, "lib").absolute()).mkdir(parents=True)
    Path("empty.c").write_text("int main(void) { return 0; }")
    library = folder / soname
    for options in (
        ["-shared", "-fPIC", f"-Wl,-soname,{soname}", "-o", library],
        ["-Wl,--no-as-needed", library, f"-Wl,-rpath,{folder}", "-o", "app"],
    ):
        assert execute("cc", "empty.c", *options).returncode == 0
    return "./app"


@pytest.mark.parametrize("mpi", DEBIAN_MPIS, ids=str)
def test_a_campaigns_launcher_runs_a_program_on_its_own_mpi(mpi):
    program = reporter(mpi)
    expected = execute(*mpi.launcher(2), program, env=AS_ROOT).stdout
    done = solvemeter("launch --ranks 2 -- env A=1", program)
    assert expected.startswith("2 ")
    assert done.stdout == expected


def test_the_usual_launcher_is_kept_for_its_own_programs_and_for_those_without_mpi():
    usual, _ = launcher_for(["true"], LaunchOptions())
    program = str(reporter(OWN_MPI))
    assert launcher_for([program], LaunchOptions()) == (usual, [])
    assert notes_on_command([OWN_MPI.program("mpiexec"), "-n", "2", program]) == []


def test_a_program_gets_the_launcher_beside_its_library_with_the_users_options():
    program = linked_to("libmpi.so.40", "site")
    own = str(write_program(Path("site/bin/mpirun").absolute(), OPEN_MPI_VERSION))
    launcher, (note,) = launcher_for([program], LaunchOptions(launcher_options=("-v",)))
    assert (launcher.vendor, launcher.program) == ("openmpi", (own, "-v"))
    assert own in note


def test_a_program_whose_mpi_has_no_launcher_is_refused_with_the_cause():
    program = linked_to("libmpi.so.40", "site")
    with pytest.raises(InputError, match=r"app is linked to .*/site/lib/libmpi\.so\.40, but"):
        launcher_for([program], LaunchOptions())


def test_a_launcher_that_the_user_chose_is_kept_with_a_note(monkeypatch):
    program = linked_to("libmpi.so.12", "site")
    chosen = str(write_program(Path("other/mpiexec").absolute(), OPEN_MPI_VERSION))
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", chosen)
    launcher, (note,) = launcher_for([program], LaunchOptions())
    assert launcher.program == (chosen,)
    assert "each rank would run alone" in note
    monkeypatch.setenv("SOLVEMETER_MPIEXEC", str(shutil.copy(chosen, "other/srun")))
    assert launcher_for([program], LaunchOptions())[1] == []


@pytest.mark.parametrize("words", [["./run.sh"], ["sh", "run.sh"], ["sh", "-c", "./app >out"]])
def test_a_script_that_names_a_program_of_another_mpi_gets_a_note(words):
    linked_to("libmpi.so.40", "site")
    write_program(Path("run.sh"), '#!/bin/sh\nexec ./app "$@"\n')
    (note,) = launcher_for(words, LaunchOptions())[1]
    assert "/site/lib/libmpi.so.40" in note


def test_a_trace_under_another_mpis_launcher_names_the_right_one():
    mpi = DEBIAN_MPIS[OWN_MPI.is_open_mpi]
    result = traced("trace --json -o t.h5 --", *OWN_MPI.launcher(1), reporter(mpi))
    (note,) = (note for note in result["notes"] if "is linked to" in note)
    assert Path(note.rpartition("start it with ")[2]).samefile(mpi.program("mpiexec"))
