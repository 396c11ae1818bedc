"""The output of `perf stat -x`. The layouts are those of perf 6.1, with counts that are made up."""

import shutil
import subprocess
from itertools import permutations
from pathlib import Path

import pytest

from solvemeter import load
from solvemeter.errors import InputError

from support.bursts import table
from support.commands import solvemeter

INTERVALS = """\
# started on Tue Mar  5 10:00:00 2024

     0.500000000|499.25|msec|task-clock:u|499250000|100.00|0.998|CPUs utilized
     0.500000000|3000||instructions:u|499250000|100.00|3.00|insn per cycle
     0.500000000||||||0.25|stalled cycles per insn
     0.500000000|1000||cycles:u|499250000|100.00||
     0.500000000|<not supported>||branch-misses:u|0|100.00||
     0.750000000|12.50|msec|task-clock:u|12500000|100.00|0.050|CPUs utilized
     0.750000000|50||instructions:u|12500000|100.00|0.25|insn per cycle
     0.750000000|200||cycles:u|12500000|100.00||
     0.750000000|<not supported>||branch-misses:u|0|100.00||
"""


def imported(text):
    """Return the bursts and the result of an import."""
    data = load(table(text))
    return data.tables["bursts"], data.attributes["result"]


def run_of(*counts, before=""):
    """Return a run's lines. A count is a value and an event, then any time and percentage."""
    whole = ((*count, 1000, "100.00")[:4] for count in counts)
    return "".join(f"{before}{n},,{event},{ns},{percent},,\n" for n, event, ns, percent in whole)


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", ":", "|", "::"])
@pytest.mark.parametrize("has_decimal_commas", [False, True])
def test_intervals_with_any_separator_and_in_any_locale(separator, has_decimal_commas):
    text = INTERVALS
    if has_decimal_commas:
        text = text.replace(".", ",").replace("  0,", "  0.")
    bursts, result = imported(text.replace("|", separator))
    columns = "application", "seconds", "ipc", "perf::TASK-CLOCK:u", "PAPI_BR_MSP"
    assert bursts.select(columns).rows() == [
        ("given", 0.5, 3, 499.25e6, None),
        ("given", 0.25, 0.25, 12.5e6, None),
    ]
    assert (result["counter_source"], tuple(result["notes"])) == ("perf-stat", ())


@pytest.mark.parametrize("label", ["         summary|", ""])
def test_the_summary_of_the_intervals_is_no_burst(label):
    total = f"{label}3050||instructions:u|511750000|100.00||\n"
    assert imported(INTERVALS + total)[0]["PAPI_TOT_INS"].to_list() == [3000, 50]


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("", None),
        ("2500000000,ns,duration_time,2500000000,100.00,,\n", 2.5),
        ("8000.00,msec,task-clock,8000000000,100.00,4.000,CPUs utilized\n", 2),
        ("8.00,msec,task-clock,8000000,100.00,0.004,CPUs utilized\n", None),
    ],
)
def test_a_whole_run_lasts_its_wall_time_or_an_unknown_time(line, seconds):
    text = "the program's own output\n" + line + run_of((6, "instructions"), (3, "cpu-cycles"))
    assert imported(text)[0].select("seconds", "ipc").rows() == [(seconds, 2)]


def test_appended_runs_stay_apart():
    runs = [run_of((n, "instructions"), (2, "cycles"), (1, "faults")) for n in (2, 4, 6)]
    assert imported("".join(runs))[0]["ipc"].to_list() == [1, 2, 3]
    assert imported(INTERVALS * 2)[0]["seconds"].to_list() == [0.5, 0.25] * 2


@pytest.mark.parametrize(
    "places", [("CPU0", "CPU12"), ("S0-D0-C0,2", "S0-D0-C1,2"), ("S0,8", "S1,8"), ("a-7", "b c-8")]
)
def test_each_cpu_or_thread_gets_a_row(places):
    counts = [(0, 10, "instructions"), (1, 30, "instructions"), (0, 5, "cycles"), (1, 10, "cycles")]
    text = "".join(run_of(count, before=f"  2.000000000,{places[i]},") for i, *count in counts)
    first, second = (place.partition(",")[0] for place in places)
    rows = imported(text)[0].select("measured_on", "seconds", "ipc").rows()
    assert rows == [(first, 2, 2), (second, 2, 3)]


def test_the_variance_of_repeated_runs_is_no_count():
    bursts, result = imported("80,,instructions,0.50%,9,100.00,,\n40,,cycles,1,25%,9,100,00,,\n")
    assert bursts.select("ipc", "counted_share").rows() == [(2, 1)]
    assert "means" in result["notes"][0]


def test_multiplexed_counts_are_called_estimates():
    bursts, _ = imported(run_of((80, "instructions", 500, "50.00"), (40, "cycles")))
    assert bursts.select("PAPI_TOT_INS", "counted_share").rows() == [(80, 0.5)]
    shown = solvemeter("show table.h5").stdout
    assert "perf-stat (estimated)" in shown
    assert "multiplexed" in shown


@pytest.mark.parametrize(
    ("core", "atom", "instructions", "share"),
    [
        ((900, 1000, "100.00"), ("<not counted>", 0, "0.00"), 900, 1),
        ((900, 8000, "100.00"), (100, 4000, "100.00"), 1000, 1),  # Of all CPUs, with -a.
        ((1200, 750, "75.00"), (400, 250, "25.00"), 1000, 1),  # perf scaled up 900 and 100.
        ((900, 8000, "40.00"), (100, 4000, "40.00"), 1000, 0.4),  # Of all CPUs, and multiplexed.
    ],
)
def test_a_hybrid_cpu_gives_one_total(core, atom, instructions, share):
    text = run_of(
        (core[0], "cpu_core/instructions:u/", *core[1:]),
        (atom[0], "cpu_atom/instructions/u", *atom[1:]),
    )
    assert imported(text)[0].select("PAPI_TOT_INS", "counted_share").rows() == [
        (instructions, share)
    ]


@pytest.mark.parametrize(
    ("event", "column"),
    [
        ("cache-misses", "perf::CACHE-MISSES"),
        ("branches", "perf::BRANCHES"),
        ("instructions:k", "perf::INSTRUCTIONS:k"),
        ("instructions", "perf::INSTRUCTIONS#2"),
        ("inst_retired.any", "perf::INST_RETIRED.ANY"),
        ("branch-misses:u", "perf::BRANCH-MISSES:u"),
        ("cpu/event=0x3c,umask=0x1/", "perf::EVENT=0X3C,UMASK=0X1"),
        ("arm_dsu_0/cycles/", "perf::ARM_DSU_0_CYCLES_"),
        ("mem_inst_retired.all_loads", "PAPI_LD_INS"),
        ("PAPI_L3_TCM", "PAPI_L3_TCM"),
    ],
)
def test_only_an_event_that_counts_the_same_gets_a_presets_name(event, column):
    bursts, _ = imported(run_of((80, "instructions"), (40, "cycles"), (7, event)))
    assert bursts.select("ipc", column).rows() == [(2, 7)]


@pytest.mark.parametrize("cycles", ["cycles", "cpu_core/cycles:u/"])
def test_counts_of_unlike_modes_or_cores_give_no_ipc(cycles):
    both = (8, "cpu_core/instructions:u/"), (8, "cpu_atom/instructions:u/")
    bursts, _ = imported(run_of(*both, (4, cycles)))
    assert bursts.select("PAPI_TOT_INS", "ipc").rows() == [(16, None)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (run_of((8, "instructions")) + "4,,cyc", "line 2: the line is not a complete count"),
        (
            run_of(("8 000", "instructions"), (4, "cycles")),
            "line 1: the line is not a complete count",
        ),
        (run_of(("<not supported>", "instructions")), "none of its events was counted"),
        ("     1,234,567      instructions\n", "not the output of perf stat -x"),
    ],
)
def test_a_mistake_is_named(text, cause):
    with pytest.raises(InputError, match=cause):
        table(text)


@pytest.mark.skipif(not shutil.which("perf"), reason="needs perf")
def test_what_perf_itself_prints():
    command = "perf stat -x , -I 100 -o real.csv -e page-faults,instructions sleep 0.15"
    if subprocess.run(command.split(), capture_output=True, check=False).returncode:
        pytest.skip("perf may not count here")
    lines = [line.split(",") for line in Path("real.csv").read_text().splitlines()]
    faults = [fields for fields in lines if "page-faults" in "".join(fields)]
    bursts = load(table(Path("real.csv"))).tables["bursts"]
    assert bursts["seconds"].sum() == pytest.approx(float(faults[-1][0]))
    counted = sum(int(fields[1]) for fields in faults if fields[1].isdecimal())
    assert bursts.select("^perf::PAGE-FAULTS.*$").sum().item() == counted


def intervals_at(stamps):
    counts = (8, "instructions"), (4, "cycles")
    return "".join(run_of(*counts, before=f"  {stamp:.9f},") for stamp in stamps)


@pytest.mark.parametrize(
    "stamps",
    [
        (0.1006, 0.1016, 0.2055, 0.2032, 0.3057, 0.3041),
        (0.1006, 0.1016, 0.2012, 0.2031, 0.2500, 0.2510),  # The stamps never go back.
        (0.1016, 0.1006, 0.2031, 0.2012, 0.3041, 0.3020),  # They go back each time.
        (0.1016, 0.1006, 0.2012, 0.2031, 0.3020, 0.3041),
        (0.1, 0.2, 0.3, 0.101, 0.4, 0.201, 0.301, 0.401),  # The second rank started late.
    ],
)
def test_intervals_of_ranks_that_shared_a_file_are_refused(stamps):
    with pytest.raises(InputError, match="one file for each rank, with perf stat -o"):
        table(intervals_at(stamps))


@pytest.mark.parametrize(
    "runs",
    [
        [(0.1, 0.2, 0.201), (0.11, 0.21, 0.25), (0.04,)],
        [(0.1, 0.2, 0.3, 0.4, 0.5, 0.6), (0.5, 1.0, 1.2)],  # The second has a longer -I.
        [(0.05, 0.06, 0.07, 0.08)],  # perf was held up at first.
    ],
)
def test_uneven_intervals_of_runs_one_after_another_are_kept(runs):
    seconds = imported("".join(map(intervals_at, runs)))[0]["seconds"]
    assert seconds.sum() == pytest.approx(sum(run[-1] for run in runs))


def test_totals_of_ranks_that_shared_a_file_are_right_or_refused():
    events = "instructions", "cycles", "faults"
    for order in set(permutations("aaabbb")):
        lines = {"a": zip((6, 3, 1), events, strict=True), "b": zip((1, 2, 1), events, strict=True)}
        text = run_of(*(next(lines[rank]) for rank in order))
        if len(set(order[:3])) == 1:
            assert sorted(load(table(text, f"{order[0]}.h5")).tables["bursts"]["ipc"]) == [0.5, 2]
        else:
            with pytest.raises(InputError, match="one file for each rank"):
                table(text)


def test_appended_runs_may_differ_in_their_events_or_list_one_twice():
    both = (8, "instructions"), (4, "cycles")
    for more in ([(1, "faults"), (1, "branches")] * 2, [(5, "cycles")] * 4):
        Path("table.h5").unlink(missing_ok=True)
        assert (
            imported("".join(run_of(*both, each) for each in more))[0]["ipc"].to_list() == [2] * 4
        )
