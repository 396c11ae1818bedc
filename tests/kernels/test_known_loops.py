"""The counts that the known loops declare, against emulators that see every instruction."""

import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from solvemeter.kernels import _known

from support.commands import ROOT, execute

PROGRAM = """
#include <stdlib.h>
#include "known_loops.h"
int main(int count, char **words) {
    (*words[1] == 'm' ? known_mix : known_chain)(atoi(words[2]));
}
"""
# The numbers have as many digits as each other, so that reading them takes the same instructions.
SHORT, LONG = 100, 300
DECLARED = {
    "instructions": _known.INSTRUCTIONS_PER_MIX,
    "loads": _known.LOADS_PER_MIX,
    "stores": _known.STORES_PER_MIX,
    "branches": _known.BRANCHES_PER_MIX,
}


def build(compiler, *tools, options=()):
    for tool in (compiler, *tools):
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")
    Path("loops.c").write_text(PROGRAM)
    done = execute(compiler, "-O3", *options, "-I", ROOT / "kernels", "loops.c", "-o", "loops")
    assert done.returncode == 0, done.stderr


def per_iteration(count):
    short, long = count(SHORT), count(LONG)
    return {name: (long[name] - short[name]) / (LONG - SHORT) for name in long}


def test_the_mix_under_valgrind():
    build("cc", "valgrind")

    def count(iterations):
        options = "--tool=cachegrind", "--cache-sim=yes", "--branch-sim=yes"
        # Otherwise Valgrind drops the loads whose values are not used, and joins the branches.
        options += "--vex-iropt-level=0", "--vex-guest-chase=no", "--cachegrind-out-file=counts"
        execute("valgrind", *options, "./loops", "mix", iterations)
        lines = dict(re.findall(r"^(events|summary): (.*)", Path("counts").read_text(), re.M))
        totals = dict(zip(lines["events"].split(), map(int, lines["summary"].split()), strict=True))
        return dict(zip(DECLARED, map(totals.get, ("Ir", "Dr", "Dw", "Bc")), strict=True))

    assert per_iteration(count) == DECLARED


@pytest.mark.parametrize(
    ("triplet", "qemu", "kinds"),
    [
        ("x86_64", "x86_64", (r"mov +\S*\(.*\),", r"mov +%\w+,\S*\(", r"j")),
        ("aarch64", "aarch64", (r"ldr", r"str", r"b\.")),
        ("powerpc64le", "ppc64le", (r"ld", r"std", r"b")),
    ],
)
@pytest.mark.slow
def test_each_architectures_loops_under_qemu(triplet, qemu, kinds):
    tools = f"{triplet}-linux-gnu-", f"qemu-{qemu}"
    build(f"{tools[0]}gcc", tools[1], options=["-static"])
    listing = execute(f"{tools[0]}objdump", "-d", "--no-show-raw-insn", "loops").stdout
    code = {int(at, 16): text for at, text in re.findall(r"^ *(\w+):\t(.*)", listing, re.M)}
    step = "-one-insn-per-tb" if "-one-insn" in execute(tools[1], "-h").stdout else "-singlestep"

    def count(loop, patterns, iterations):
        execute(tools[1], step, "-d", "exec,nochain", "-D", "log", "./loops", loop, iterations)
        run = Counter(re.findall(r"\[\w+/(\w+)/", Path("log").read_text()))
        return {
            name: sum(times for at, times in run.items() if re.match(pattern, code[int(at, 16)]))
            for name, pattern in patterns.items()
        }

    patterns = dict(zip(DECLARED, ("", *kinds), strict=True))
    assert per_iteration(lambda length: count("mix", patterns, length)) == DECLARED
    additions = per_iteration(lambda length: count("chain", {"add": r"add\s"}, length))
    assert additions == {"add": 100}
