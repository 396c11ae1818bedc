from collections import Counter
from pathlib import Path

import pytest

from solvemeter.analysis.traces.breakdown import break_down
from solvemeter.analysis.traces.calls import Calls
from solvemeter.analysis.traces.hotspots import computation_samples
from solvemeter.analysis.traces.span import EVERYTHING
from solvemeter.harness.counters import perf
from solvemeter.harness.counters.base import Unavailable

from support.commands import solvemeter
from support.programs import AS_ROOT, IMBALANCE, OWN_MPI, PROGRAMS

TRACE = Path("t.h5")


@pytest.fixture(scope="module")
def hot(tmp_path_factory):
    try:
        perf.start(["perf::PAGE-FAULTS"]).close()
    except Unavailable as error:
        pytest.skip(f"perf: {error}")
    folder = tmp_path_factory.mktemp("hot")
    return OWN_MPI.build(PROGRAMS / "hot.c", "-O2", "-g", "-fopenmp", folder=folder)


def sampled_and_true_seconds(ranks, *command, **options):
    launcher = *OWN_MPI.launcher(ranks), "--bind-to", "none"
    env = AS_ROOT | {"GOMP_SPINCOUNT": "10M"}
    printed = solvemeter("trace -o t.h5 --", *launcher, *command, env=env, **options).stdout
    true = Counter()
    for name, seconds in map(str.split, printed.splitlines()):
        true[name] += float(seconds)
    return Counter({h.function: h.seconds for h in break_down(TRACE).hotspots}), true


def test_each_function_gets_its_cpu_time_and_waiting_gets_none(hot):
    sampled, true = sampled_and_true_seconds(2, hot)
    assert sampled.most_common(1)[0][0] == "major"
    # On a busy virtual machine, samples are late while the host has the core.
    for name in "major", "minor":
        assert sampled[name] == pytest.approx(true[name], rel=0.3)
    assert sampled["(kernel)"] > 0.8 * true["kernel"]
    assert sampled["threaded"] > 0.5 * true["threaded"]
    of_threads = sum(sampled[name] for name in ("threaded", "brief", "(not sampled)"))
    assert of_threads > 0.85 * (true["threaded"] + true["brief"])

    samples = computation_samples(Calls(TRACE, EVERYTHING))
    assert samples["seconds"].sum() == pytest.approx(sampled.total())
    assert sampled.total() == pytest.approx(true.total(), rel=0.15)
    assert samples["seconds"][samples["rank"] == 1].sum() < 0.02
    hottest, lines = break_down(TRACE).hotspots[0], (PROGRAMS / "hot.c").read_text()
    assert (hottest.file, hottest.library) == (str(PROGRAMS / "hot.c"), str(hot))
    assert lines.splitlines()[hottest.line - 1].startswith("BUSY(major")


@pytest.mark.slow
def test_a_killed_rank_keeps_its_samples(hot):
    sampled, true = sampled_and_true_seconds(1, hot, "kill", exit_code=137)
    assert sampled["major"] == pytest.approx(true["major"], rel=0.25)


@pytest.mark.parametrize("is_forbidden", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_without_samples_there_are_no_hotspots_and_a_reason(is_forbidden):
    command = OWN_MPI.build(IMBALANCE.with_suffix(".c")), 0.005
    if is_forbidden:
        OWN_MPI.trace(1, OWN_MPI.build(PROGRAMS / "no_perf.c"), *command)
    else:
        OWN_MPI.trace(1, *command, options="--code-sample-rate 0")
    assert break_down(TRACE).hotspots is None
    reason = "rank 0: perf: permission denied" if is_forbidden else "code was not sampled"
    assert reason in break_down(TRACE).unanswered["hotspots"]
