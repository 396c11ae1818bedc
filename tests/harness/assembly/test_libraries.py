import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from solvemeter.harness.assembly import libraries
from solvemeter.harness.assembly.demangling import demangled
from solvemeter.harness.assembly.libraries import Library

from support.commands import execute

SOURCE = """\
volatile int sum;
static inline __attribute__((always_inline)) void inlined(void) { sum += 1; }
void first(void) { sum += 2; }
static __attribute__((noinline, section(".text.zzz"))) void hidden(void) { sum += 3; }
void outer(void) { inlined(); hidden(); }
"""


def run(*command):
    done = execute(*command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def build(*options, source=SOURCE):
    """Return the library as a run would have recorded it, and its functions' addresses."""
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    path = Path("liba.so").absolute()
    Path("a.c").write_text(source)
    run("gcc", "-shared", "-fPIC", "-O1", "-g", Path("a.c").absolute(), "-o", path, *options)
    symbols = re.findall(r"(\w+) [tT] (\w+)", run("nm", path))
    return path, {name: int(address, 16) for address, name in symbols}


def recorded(path):
    build_id = "".join(re.findall(r"Build ID: (\w+)", run("readelf", "-n", path)))
    return Library(str(path), build_id, path.stat().st_size, path.stat().st_mtime_ns)


def names(library, *addresses):
    return [(site.function, site.line) for site in library.call_sites(addresses)]


@pytest.mark.parametrize("has_symbolic", [True, False])
def test_lines_and_inlined_functions_are_found_with_either_reader(monkeypatch, has_symbolic):
    if not has_symbolic:
        monkeypatch.setitem(sys.modules, "symbolic.debuginfo", None)
    path, at = build("-Wl,-Ttext-segment=0x400000")
    listing = run("objdump", "--disassemble=outer", path)
    addition, call = (int(re.search(rf"(\w+):.*\t{op}", listing)[1], 16) for op in ("add", "(c|b)"))
    found = names(recorded(path), at["first"], addition, call, at["frame_dummy"])
    assert found == [("first", 3), ("inlined", 2), ("outer", 5), ("", None)]


def test_a_stripped_library_names_only_addresses_within_its_public_functions():
    path, at = build()
    run("strip", path)
    library = recorded(path)
    assert names(library, at["first"] + 1, at["hidden"] + 1) == [("first", None), ("", None)]
    sampled = library.sampled_sites([at["hidden"] + 1, at["hidden"] + 5], 1)
    assert [site.offset for site in sampled] == [at["hidden"]] * 2
    assert not library.problem


@pytest.mark.parametrize("build_id", ["sha1", "none"])
def test_a_linked_debug_file_is_used_only_if_it_belongs_to_the_library(build_id):
    build(f"-Wl,--build-id={build_id}", source="\n" + SOURCE)
    run("objcopy", "--only-keep-debug", "liba.so", "other.debug")
    path, at = build(f"-Wl,--build-id={build_id}")
    run("objcopy", "--only-keep-debug", "--compress-debug-sections", path, "a.debug")
    run("objcopy", "--strip-all", "--add-gnu-debuglink=a.debug", path)
    assert names(recorded(path), at["hidden"]) == [("hidden", 4)]
    Path("other.debug").replace("a.debug")
    assert names(recorded(path), at["hidden"]) == [("", None)]


def test_a_deleted_library_is_named_from_the_debug_file_with_its_build_id(monkeypatch, tmp_path):
    monkeypatch.setattr(libraries, "DEBUG_DIRECTORY", tmp_path)
    path, at = build("-Wl,--build-id=0xabcdef12")
    library = recorded(path)
    Path(".build-id/ab").mkdir(parents=True)
    run("objcopy", "--only-keep-debug", path, ".build-id/ab/cdef12.debug")
    path.unlink()
    assert names(library, at["hidden"]) == [("hidden", 4)]


@pytest.mark.parametrize("change", ["rebuilt", "rebuilt without id", "deleted", "cut short"])
def test_a_library_that_has_changed_gives_no_names(change):
    option = f"-Wl,--build-id={'none' if 'without' in change else 'sha1'}"
    path, at = build(option)
    library = recorded(path)
    if change == "deleted":
        path.unlink()
    elif change == "cut short":
        os.truncate(path, 5000)
    else:
        build(option, source=SOURCE.replace("first", "wrong"))
    assert names(library, at["first"]) == [("", None)]
    assert "has changed" in library.problem


@pytest.mark.parametrize(
    ("symbol", "file", "name"),
    [
        ("_ZN4mesh4Halo4swapEi.isra.0.cold", "", "mesh::Halo::swap(int)"),
        ("_Z4stepv._omp_fn.2", "", "step()._omp_fn.2"),
        ("_Znot_cxx", "", "_Znot_cxx"),
        ("__halo_MOD_swap", "", "halo::swap"),
        ("halo_mp_swap_", "", "halo::swap"),
        ("_QMhaloPswap", "", "halo::swap"),
        ("swap_", "a.F90", "swap"),
        ("swap_", "a.c", "swap_"),
        ("contained.3", "a.f", "contained"),
        ("memcpy@@GLIBC_2.14", "", "memcpy"),
    ],
)
def test_symbols_become_the_names_in_the_source(symbol, file, name):
    assert demangled(symbol, file) == name
