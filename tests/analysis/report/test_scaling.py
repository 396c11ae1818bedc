import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.report import chapters
from solvemeter.analysis.report.chapters import Request, build_chapters
from solvemeter.analysis.report.page import Chapter

from support.commands import result_of, solvemeter
from support.programs import OWN_MPI, PROGRAMS
from support.ring import write_ring


def imported(name, elapsed_ns, *bursts):
    """Each rank has one burst: its nanoseconds, instructions and cycles."""
    tasks = ",".join(["1:1"] * len(bursts))
    lines = [f"#Paraver (25/12/2026 at 10:00):{elapsed_ns}_ns:1(4):1:{len(bursts)}({tasks}),0"]
    for task in range(1, len(bursts) + 1):
        lines.append(f"1:1:1:{task}:1:0:{bursts[task - 1][0]}:1")
        lines.append(f"2:1:1:{task}:1:0:42000050:0:42000059:0")
    for task, (end, instructions, cycles) in enumerate(bursts, 1):
        lines.append(f"2:1:1:{task}:1:{end}:42000050:{instructions}:42000059:{cycles}")
    Path(f"{name}.prv").write_text("\n".join(lines) + "\n")
    import_trace(Path(f"{name}.prv"), Path(f"{name}.h5"), ImportContext())
    return Path(f"{name}.h5")


def test_the_table_of_a_case_worked_by_hand():
    paths = [
        imported("app2", 1000, (400, 1000, 800), (800, 1500, 1200)),
        imported("app1", 1000, (1000, 2000, 2000)),
        imported("other3", 1000, *[(10, 10, 10)] * 3),
    ]
    chapter = build_chapters(paths, Request(scaling="strong"))[0]
    (block,) = chapter.blocks
    assert (chapter.title, block.headings) == ("Scaling of app", ["", "1 rank", "2 ranks"])
    assert {title.strip(): two for title, _, two in block.rows} == pytest.approx(
        {
            **{"Global efficiency (%)": 50, "Parallel efficiency (%)": 60, "Load balance (%)": 75},
            **{"Communication efficiency (%)": 80, "Computation scalability (%)": 100 / 1.2},
            **{"Instruction scalability (%)": 80, "IPC scalability (%)": 125},
            **{"Frequency scalability (%)": 100 / 1.2, "Time (s)": 1e-6, "Speed-up": 1},
            **{"Nodes": 1, "Runs": 1, "File I/O efficiency (%)": np.nan},
            **dict.fromkeys(("Serialisation efficiency (%)", "Transfer efficiency (%)"), np.nan),
        },
        nan_ok=True,
    )


def test_the_scaling_of_traces_comes_first_and_each_group_of_runs_has_its_own_count(monkeypatch):
    for name in ("jobs_chapter", "run_chapter"):  # Their figures take seconds.
        monkeypatch.setattr(chapters, name, lambda title, *_, **__: Chapter(title))
    monkeypatch.setattr(chapters, "scaling_chapter", lambda *_: Chapter("Scaling"))
    layouts = (1, 1), (2, 1), (3, 1), (2, 2)
    paths = [write_ring(f"{ranks}x{threads}.h5", ranks, steps=2) for ranks, threads in layouts]
    for path, (_, threads) in zip(paths, layouts, strict=True):
        with h5py.File(path, "r+") as file:
            file["result"].attrs["threads"] = threads
    titles = [chapter.title for chapter in build_chapters(paths, Request())]
    assert titles[:3] == ["Scaling", "3 runs of ring, threads 1", "1 run of ring, threads 2"]


@pytest.mark.slow
def test_a_trace_trains_and_takes_predictions_of_ipc():
    """Without a PMU, the counts have to be put into the file. Their IPC is from 0.7 to 3.3."""
    program = OWN_MPI.build(PROGRAMS / "scenes.cpp")
    OWN_MPI.trace(1, program, "calls", 400)
    for seed, name in enumerate(("trained.h5", "unseen.h5")):
        with h5py.File(shutil.copy("t.h5", name), "r+") as file:
            bursts = file["bursts"]
            misses = np.random.default_rng(seed).integers(0, 20_000, len(bursts["rank"]))
            cycles = 0.3e6 + 60.0 * misses
            bursts["start_seconds"][:] = 0.001 * np.arange(len(cycles))
            bursts["end_seconds"][:] = bursts["start_seconds"][:] + cycles / 2e9
            bursts.pop("counters", None)
            counts = {"TOT_CYC": cycles, "TOT_INS": 0 * cycles + 1e6, "L3_TCM": 1.0 * misses}
            for event, values in counts.items():
                bursts[f"counters/PAPI_{event}"] = values
            events = file["events"]
            events["counted"][:] = np.isin(
                events["event"].asstr()[:], [f"PAPI_{e}" for e in counts]
            )
    solvemeter("train ipc trained.h5 -o model.json")
    predicted = result_of("predict ipc model.json unseen.h5 -o predicted.prv")
    # A model that knew only the mean IPC would be off by a third.
    assert predicted["bursts"] >= 400
    assert predicted["time_weighted"] < 3
