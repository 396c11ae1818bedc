import re
import sys
from pathlib import Path

import pytest

from solvemeter.analysis.traces.places import read_places
from solvemeter.harness.storage.run_file import read_run

from support.commands import execute, python_on_ranks
from support.programs import DEBIAN_MPIS, OWN_MPI, PROGRAMS


def marked(*sources):
    """The function, file and line of each line whose comment says "site"."""
    return {
        (match[1], str(source), number)
        for source in sources
        for number, line in enumerate(source.read_text().splitlines(), 1)
        if (match := re.search("site: (.+)", line))
    }


def call_sites(path="t.h5", without=""):
    """The function, file and line of each distinct site that some call of MPI has."""
    bursts, places = read_run(Path(path), ["bursts"]).tables["bursts"], read_places(Path(path))
    rows = (bursts["call"] != without) & (bursts["calls"] > 0)
    found = [places[site] for site in set(bursts["site"][rows].tolist())]
    named = {(place.function, place.file, place.line) for place in found}
    assert len(named) == len(found)
    return named


def test_sites_are_found_through_inlining_a_profiling_layer_and_plugins_that_replace_each_other():
    shared = "-O2", "-g", "-shared", "-fPIC"
    layer = OWN_MPI.build(PROGRAMS / "layer.c", *shared).rename("liblayer.so").absolute()
    plugins = [
        OWN_MPI.build(PROGRAMS / "plugin.c", *shared, f"-D{name}").rename(name)
        for name in ("FIRST", "OTHER")
    ]
    program = OWN_MPI.build(PROGRAMS / "sites.cpp", "-O2", "-g", "-no-pie", layer)
    OWN_MPI.trace(2, program, *(f"./{plugin}" for plugin in plugins))
    assert call_sites() == marked(PROGRAMS / "sites.cpp", PROGRAMS / "plugin.c")


@pytest.mark.slow
@pytest.mark.parametrize("mpi", DEBIAN_MPIS, ids=str)
def test_each_binding_of_fortran_is_stepped_over(mpi):
    mpi.trace(2, mpi.build(PROGRAMS / "sites.f90", "-O2", "-g", "-fno-optimize-sibling-calls"))
    assert call_sites() == marked(PROGRAMS / "sites.f90")


def test_a_python_program_has_its_own_lines():
    OWN_MPI.trace(2, sys.executable, PROGRAMS / "sites.py")
    generated = {("<module>", "generated", line) for line in range(1, 21)}
    # MPI is initialised by the import, and finalised when no Python runs any more.
    found = call_sites(without="MPI_Finalize")
    assert found == marked(PROGRAMS / "sites.py") | generated


def test_each_session_of_a_process_has_sites_without_a_reader_of_dwarf():
    script = Path("sessions.py").absolute()
    script.write_text(
        "import sys, solvemeter\n"
        "from mpi4py import MPI\n"
        "for name in 'first.h5', 'second.h5':\n"
        "    with solvemeter.Session(name):\n"
        "        MPI.COMM_WORLD.Barrier()  # site: <module>\n"
        "assert 'symbolic' not in sys.modules\n"
    )
    done = python_on_ranks(1, script)
    assert done.returncode == 0, done.stderr
    assert call_sites("first.h5") == call_sites("second.h5") == marked(script)


def test_a_program_that_is_rebuilt_before_the_file_is_written_has_only_offsets():
    program = OWN_MPI.build(PROGRAMS / "sites.cpp", "-g")
    original = program.rename("original")
    OWN_MPI.build(PROGRAMS / "sites.cpp", "-g", "-O2").rename("rebuilt")
    program.hardlink_to(original)
    result = OWN_MPI.trace(2, "sh", "-c", f"{program} && ln -f rebuilt new$$ && mv new$$ sites; :")
    assert any(f"{program} have only offsets" in note for note in result["notes"])

    found = call_sites()
    assert {place[1:] for place in found} == {(None, None)}
    offsets = [function.removeprefix("sites+") for function, _, _ in found]
    printed = execute("addr2line", "-e", original, *offsets).stdout
    expected = {line for *_, line in marked(PROGRAMS / "sites.cpp")}
    assert set(map(int, re.findall(r"cpp:(\d+)", printed))) == expected
