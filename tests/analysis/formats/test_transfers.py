"""Messages, collective operations, sites and OpenMP threads in the exports and the import."""

import gzip
import re
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np
import pytest

from solvemeter import InputError
from solvemeter.analysis.formats.conversion import export_file
from solvemeter.analysis.traces import reading
from solvemeter.analysis.traces.places import read_places
from solvemeter.harness.records.configuration import ProgramConfig
from solvemeter.harness.records.result import EventRow, ParallelResult, Provenance, SiteRow
from solvemeter.harness.storage import hdf5
from solvemeter.harness.storage.hdf5 import named_codes
from solvemeter.harness.storage.run_file import TABLES, create_run_file, read_run

from benchmarks.figures.exporting import write_ring
from support.bursts import trace
from support.commands import result_of, shared_data
from support.simulation import write_run
from support.viewers import otf2_print, read_perfetto

SITES = [SiteRow(), SiteRow("halo(int, int)", "/src/a b.c", 42, "app"), SiteRow("main", "m.c", 7)]
# The rank, thread, start, end, call, return and site of each burst. Times are in microseconds.
BURSTS = [
    (0, 0, 0, 10, "MPI_Isend", 11, 1),
    (0, 0, 11, 20, "MPI_Ssend", 32, 2),
    (0, 0, 32, 32, "MPI_Wait", 35, 0),
    (0, 0, 35, 50, "MPI_Bcast", 55, 2),
    (0, 1, 0, 60, "MPI_Send", 61, 1),
    (1, 0, 0, 5, "MPI_Irecv", 6, 1),
    (1, 0, 6, 15, "MPI_Wait", 18, 1),
    (1, 0, 18, 40, "MPI_Iallreduce", 41, 2),
    (1, 0, 41, 45, "MPI_Wait", 48, 2),
    (1, 0, 48, 49, "MPI_Recv", 59, 2),
    (2, 0, 0, 30, "MPI_Recv", 33, 1),
    (2, 0, 33, 42, "MPI_Iallreduce", 43, 2),
    (2, 0, 43, 44, "MPI_Wait", 47, 2),
    (2, 0, 47, 52, "MPI_Bcast", 56, 2),
]
MESSAGE = (
    *("source", "target", "tag", "communicator", "bytes", "send_seconds", "receive_seconds"),
    *("send_burst", "send_done_burst", "receive_burst", "receive_done_burst"),
    *("synchronous", "packed"),
)
MESSAGES = [
    (0, 1, 3, 0, 2**33, 10e-6, 18e-6, 0, 2, 5, 6, False, True),
    (0, 2, 4, 1, 80, 20e-6, 33e-6, 1, 1, 10, 10, True, False),
    # By the two ranks' clocks, this one was received before it was sent.
    (0, 1, 5, 0, 0, 60e-6, 60e-6, 4, 4, 9, 9, False, False),
]
NEVER_RECEIVED = (0, 2, 6, 0, 8, 10e-6, np.nan, 0, -1, -1, -1, False, False)
SHARE = (
    "operation",
    "rank",
    "communicator",
    "call",
    "root",
    "bytes",
    "burst",
    "done_burst",
    "packed",
)
SHARES = [
    (0, 1, 2, "MPI_Allreduce", -1, 8, 7, 8, False),
    (0, 2, 2, "MPI_Allreduce", -1, 8, 11, 12, False),
    (1, 0, 1, "MPI_Bcast", 0, 64, 3, 3, True),
    (1, 2, 1, "MPI_Bcast", 0, 64, 13, 13, False),
]
MEMBERS = ["0-2", "2,0", "1-2"]
WORK = [(0, 0, 1, 9, 1), (0, 1, 2, 8, 1), (0, 1, 8, 70, 2), (2, 2, 3, 4, 0)]


def columns(names, rows):
    table = dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))
    if "call" in table:
        calls, codes = np.unique(table["call"], return_inverse=True)
        table["call"] = named_codes(codes, calls.tolist())
    return table


@pytest.fixture(params=[1000, 3], ids=["at once", "in blocks"])
def run(request, monkeypatch):
    monkeypatch.setattr(hdf5, "_BLOCK_ROWS", request.param)
    monkeypatch.setattr(reading, "WINDOW_BURSTS", request.param)
    monkeypatch.setattr(reading, "_PROBES_PER_WINDOW", request.param)
    with create_run_file(Path("run.h5")) as writer:
        names = "rank", "thread", "start_seconds", "end_seconds", "call", "call_seconds", "site"
        rows = [(r, t, s / 1e6, e / 1e6, c, (b - e) / 1e6, at) for r, t, s, e, c, b, at in BURSTS]
        writer.append("bursts", columns(names, rows))
        writer.append("messages", columns(MESSAGE, [NEVER_RECEIVED, *MESSAGES]))
        writer.append("collectives", columns(SHARE, SHARES))
        writer.append("communicators", {"size": [3, 2, 2], "members": MEMBERS})
        rows = [(rank, thread, s / 1e6, e / 1e6, site) for rank, thread, s, e, site in WORK]
        writer.append("thread_work", columns((*names[:4], "site"), rows))
        writer.add_rows(SITES)
        writer.tables["ranks"].append_rows([{"rank": rank, "node": "n"} for rank in range(3)])
        result = ParallelResult(status="completed", ranks=3, bursts=len(BURSTS))
        writer.add_records(ProgramConfig(command=(), parameters={}), Provenance(), result)
    return Path("run.h5")


def export(file_format, source, name):
    return export_file(file_format, Path(source), Path(name), None, True)[1]


def described(path, table, names):
    """Return a table's sorted rows, with each burst named by its rank, call and nanosecond."""
    tables = read_run(Path(path), ["bursts", table]).tables
    bursts, rows = tables["bursts"], dict(tables[table])
    ends = (bursts["end_seconds"] * 1e9).round()
    calls = [*zip(bursts["rank"].tolist(), bursts["call"], ends.tolist(), strict=True), ()]
    for name, values in rows.items():
        values = (values * 1e9).round() if name.endswith("seconds") else values
        rows[name] = [calls[v] for v in values] if name.endswith("burst") else values.tolist()
    return sorted(zip(*(rows[name] for name in names), strict=True))


def test_perfetto_joins_each_send_to_its_receive_by_a_flow(run):
    notes = export("perfetto", run, "run.pftrace")
    assert notes == ["messages whose send or receive was not recorded, left out: 1"]
    slices, instants, _ = read_perfetto("run.pftrace")
    sends, receives = instants.filter(name="send"), instants.filter(name="receive")
    flows = sends.join(receives, left_on="flow", right_on="ended_flow", suffix="2").sort("tag")
    facts = "rank", "peer", "rank2", "peer2", "tag2", "bytes2", "inside", "inside2"
    assert flows.select(*facts, "start", "start2").rows() == [
        (0, 1, 1, 0, 3, 2**33, "MPI_Isend", "MPI_Wait", 10_000, 18_000),
        (0, 2, 2, 0, 4, 80, "MPI_Ssend", "MPI_Recv", 20_000, 33_000),
        (0, 1, 1, 0, 5, 0, "MPI_Send", "MPI_Recv", 60_000, 60_001),
    ]
    halo, main = "halo(int, int) /src/a b.c:42", "main m.c:7"
    calls = slices.filter(kind="call").sort("rank", "thread", "start")
    assert calls.select("rank", "name", "start", "end", "site").rows() == [
        (rank, call, end * 1000, back * 1000, [None, halo, main][site])
        for rank, _, _, end, call, back, site in BURSTS
    ]
    assert slices.filter(kind="openmp").select("rank", "thread", "start", "end", "site").rows() == [
        (rank, f"OpenMP thread {thread}", start * 1000, end * 1000, [None, halo, main][site])
        for rank, thread, start, end, site in WORK
    ]


@pytest.mark.slow
def test_perfetto_takes_events_of_any_length():
    counts = {f"E{number}": -(2.0**50) * number for number in range(1200)}
    with create_run_file(Path("run.h5")) as writer:
        bursts = columns(("rank", "start_seconds", "end_seconds", "call"), [(0, 0.0, 1.0, "-")])
        writer.append("bursts", bursts | {f"counters/{e}": [n] for e, n in counts.items()})
        writer.add_rows([EventRow(event, "made up", True, "") for event in counts])
        writer.tables["ranks"].append_rows([{"rank": 0, "node": "n"}])
        result = ParallelResult(status="completed", ranks=1, bursts=1)
        writer.add_records(ProgramConfig(command=(), parameters={}), Provenance(), result)
    export("perfetto", "run.h5", "run.pftrace")
    assert read_perfetto("run.pftrace")[0].select(*counts).row(0, named=True) == counts


@pytest.mark.parametrize("run", [1000], indirect=True)
def test_otf2_has_mpis_events_inside_their_calls_with_ranks_of_their_communicators(run):
    otf2 = pytest.importorskip("otf2")
    export("otf2", run, "run.otf2")
    found, inside, sites = defaultdict(list), {}, set()
    with otf2.reader.open("run.otf2") as archive:
        for location, event in archive.events:
            lane, kind = (location.group.name, location.name), type(event).__name__
            if kind == "Enter":
                inside[lane] = event.region.name
                if attributes := {key.name: v for key, v in (event.attributes or {}).items()}:
                    source = attributes["call site"]
                    sites.add((event.time, attributes["caller"], source.file, source.line_number))
            elif kind != "Leave":
                names = "receiver", "sender", "root", "msg_tag", "msg_length", "size_sent"
                facts = [getattr(event, n) for n in (*names, "size_received") if hasattr(event, n)]
                if hasattr(event, "communicator"):
                    members = event.communicator.group.members
                    facts.append("".join(each.group.name[-1] for each in members))
                found[lane].append((event.time // 1000, inside[lane], kind, *facts))
        counts = [location.number_of_events for location in archive.definitions.locations]
        assert archive.definitions.clock_properties.trace_length == 70_000
    none = otf2.CollectiveRoot.NONE.value
    assert found == {
        ("MPI Rank 0", "thread 0"): [
            (10, "MPI_Isend", "MpiIsend", 1, 3, 2**33, "012"),
            (20, "MPI_Ssend", "MpiSend", 0, 4, 80, "20"),
            (35, "MPI_Wait", "MpiIsendComplete"),
            (50, "MPI_Bcast", "MpiCollectiveBegin"),
            (55, "MPI_Bcast", "MpiCollectiveEnd", 1, 64, 0, "20"),
        ],
        ("MPI Rank 0", "thread 1"): [(60, "MPI_Send", "MpiSend", 1, 5, 0, "012")],
        ("MPI Rank 1", "thread 0"): [
            (5, "MPI_Irecv", "MpiIrecvRequest"),
            (18, "MPI_Wait", "MpiIrecv", 0, 3, 2**33, "012"),
            (40, "MPI_Iallreduce", "NonBlockingCollectiveRequest"),
            (48, "MPI_Wait", "NonBlockingCollectiveComplete", none, 8, 8, "12"),
            (59, "MPI_Recv", "MpiRecv", 0, 5, 0, "012"),
        ],
        ("MPI Rank 2", "thread 0"): [
            (33, "MPI_Recv", "MpiRecv", 1, 4, 80, "20"),
            (42, "MPI_Iallreduce", "NonBlockingCollectiveRequest"),
            (47, "MPI_Wait", "NonBlockingCollectiveComplete", none, 8, 8, "12"),
            (52, "MPI_Bcast", "MpiCollectiveBegin"),
            (56, "MPI_Bcast", "MpiCollectiveEnd", 1, 0, 64, "20"),
        ],
    }
    assert {(10_000, "halo(int, int)", "/src/a b.c", 42), (20_000, "main", "m.c", 7)} <= sites
    assert inside["MPI Rank 0", "OpenMP thread 1"] == "parallel region in main (m.c:7)"
    assert sum(counts) == 2 * (len(BURSTS) + len(WORK)) + 16
    printed = otf2_print("run.otf2")
    assert Counter(re.findall(r"Operation: (\w+)", printed)) == {"ALLREDUCE": 2, "BCAST": 2}
    requests = Counter(re.findall(r"(?m)^\w+ +(\d+) .*Request: (\d+)", printed))
    assert list(requests.values()) == [2] * 4


def test_otf2_has_every_event_of_a_thread_that_fills_several_chunks():
    pytest.importorskip("otf2")
    write_ring(Path("ring.h5"), bursts=40_000, ranks=2, has_messages=True)
    export("otf2", "ring.h5", "ring.otf2")
    assert Path("ring/1.evt").stat().st_size > 2**20
    printed = otf2_print("-L", "1", "ring.otf2")
    assert printed.count("\nMPI_RECV ") == printed.count("\nMPI_ISEND_COMPLETE ") == 10_000


def test_paraver_has_communications_callers_and_a_lane_for_each_openmp_thread(run):
    assert export("paraver", run, "run.prv")[0].endswith("left out: 1")
    header, *lines = Path("run.prv").read_text().splitlines()
    assert header.endswith(":70000_ns:1(3):1:3(3:1,1:1,3:1),3")
    assert lines[:3] == ["c:1:1:3:1:2:3", "c:1:2:2:3:1", "c:1:3:2:2:3"]
    assert [line for line in lines if line[0] == "3"] == [
        f"3:1:1:1:1:10000:11000:2:1:2:1:5000:18000:{2**33}:3",
        "3:1:1:1:1:20000:32000:3:1:3:1:30000:33000:80:4",
        "3:1:1:1:2:60000:61000:2:1:2:1:49000:60000:0:5",
    ]
    times = [int(line.split(":")[5 + (line[0] == "3")]) for line in lines[3:]]
    assert times == sorted(times)
    assert "2:1:1:1:1:50000:50100001:64:50100002:0:50100004:2:50100003:1:" in "\n".join(lines)
    assert [line for line in lines if line[1:].startswith(":1:1:1:3:")] == [
        "1:1:1:1:3:2000:8000:1",
        "2:1:1:1:3:2000:60000018:2:60000118:2",
        "2:1:1:1:3:8000:60000018:0:60000118:0",
        "1:1:1:1:3:8000:70000:1",
        "2:1:1:1:3:8000:60000018:3:60000118:3",
        "2:1:1:1:3:70000:60000018:0:60000118:0",
    ]
    assert "rank 0, thread 1\nrank 0, OpenMP thread 1\nrank 1\n" in Path("run.row").read_text()


def test_an_exported_trace_is_imported_with_the_same_transfers_calls_and_sites(run):
    export("paraver", run, "run.prv")
    trace(Path("run.prv"))
    whole = [row for row in described(run, "messages", MESSAGE) if row[2] != NEVER_RECEIVED[2]]
    assert described("trace.h5", "messages", MESSAGE) == whole
    calls = "rank", "thread", "start_seconds", "end_seconds", "call", "call_seconds"
    for table, names in (("collectives", SHARE), ("bursts", calls)):
        assert described("trace.h5", table, names) == described(run, table, names)
    assert described("trace.h5", "communicators", ["members"]) == sorted(zip(MEMBERS))
    places, back = read_places(run), read_places(Path("trace.h5"))
    sites = described("trace.h5", "bursts", ("rank", "thread", "end_seconds", "site"))
    assert [back[row[-1]] for row in sites] == [places[burst[-1]] for burst in BURSTS]


@pytest.mark.parametrize("threads", [None, 4])
def test_an_import_has_the_efficiencies_and_the_losses_of_the_exported_run(threads):
    program = [
        [(1, 1, "Init", 2), (work, 2, "Allreduce"), (0, 3, "File_write", 0.5), (1, 2, "Allreduce")]
        for work in (1, 3)
    ]
    export("paraver", write_run(program, phase_of={1: "startup"}, threads=threads), "run.prv")
    trace(Path("run.prv"), "first.h5")
    export("paraver", "first.h5", "again.prv")
    trace(Path("again.prv"))
    window = result_of("show trace.h5 --to 6")
    assert (window["parallel_efficiency"] is None) == bool(threads) and window["load_balance"]
    back = result_of("show trace.h5")
    assert back["span"]["seconds"] == pytest.approx(4.5)
    assert back["mpi_parallel_efficiency"] == pytest.approx(3 / 4.5)
    assert back["file_io_efficiency"] == pytest.approx(3 / 3.5)
    assert back["parallel_efficiency"] == (None if threads else back["mpi_parallel_efficiency"])
    assert [loss["seconds"] for loss in back["losses"]][:2] == pytest.approx([1, 0.5])


@pytest.mark.parametrize("status", ["completed", "interrupted"])
def test_the_import_of_a_partial_run_has_no_efficiency(status):
    with create_run_file(Path("run.h5")) as writer:
        names = "rank", "start_seconds", "end_seconds", "call", "call_seconds"
        writer.append("bursts", columns(names, [(0, 0.0, 1.0, "MPI_Barrier", 1.0)]))
        writer.tables["ranks"].append_rows([{"rank": 0, "node": "n"}])
        result = ParallelResult(status=status, ranks=1, bursts=1)
        writer.add_records(ProgramConfig(command=(), parameters={}), Provenance(), result)
    export("paraver", "run.h5", "run.prv")
    trace(Path("run.prv"))
    back = read_run(Path("trace.h5")).result
    assert (back.status, back.parallel_efficiency) == (status, None)
    assert "may be partial" in back.notes[0]


def test_an_imported_trace_whose_ranks_are_interleaved_has_the_runs_flows(run):
    export("paraver", run, "run.prv")
    assert not trace(Path("run.prv")).tables["bursts"]["rank"].is_sorted()
    marks = []
    for source in (run, "trace.h5"):
        export("perfetto", source, "out.pftrace")
        marks.append(sorted(read_perfetto("out.pftrace")[1].drop("flow", "ended_flow").rows()))
    assert marks[0] == marks[1]


def extrae_trace(*calls, others="", threads=1):
    """Import a trace of two tasks. Each call is a task, its begin, its return and its events."""
    lines, since = [], Counter()
    for task, begin, back, events in calls:
        where = f"{task}:1:{task}:1"
        lines += [(since[task], f"1:{where}:{since[task]}:{begin}:1")]
        lines += [(begin, f"2:{where}:{begin}:{events}"), (back, f"2:{where}:{back}:{events[:9]}0")]
        since[task] = back
    header = f"#Paraver (25/12/2026 at 10:00):99_ns:1(2):1:2({threads}:1,1:1),2\n"
    records = "".join(f"{line}\n" for _, line in sorted(lines, key=lambda pair: pair[0]))
    trace(f"{header}c:1:1:2:1:2\nc:1:7:2:2:1\n{records}{others}")
    return read_run(Path("trace.h5"), TABLES)


def test_extraes_times_lead_to_the_calls_of_a_nonblocking_message():
    imported = extrae_trace(
        *((1, 10, 12, "50000001:3"), (1, 30, 31, "50000001:5")),
        *((2, 3, 4, "50000001:4"), (2, 8, 20, "50000001:5"), (2, 20, 25, "50000003:19")),
        others="3:1:1:1:1:10:12:2:1:2:1:4:20:800:9\n",
    )
    send, posted, done = (0, "MPI_Isend", 10), (1, "MPI_Irecv", 3), (1, "MPI_Wait", 8)
    expected = 0, 1, 9, -1, 800, 10, 20, send, (), posted, done, False, False
    assert described("trace.h5", "messages", MESSAGE) == [expected]
    assert any(re.fullmatch("nonblocking sends.*: 1", note) for note in imported.result.notes)


@pytest.mark.parametrize(
    ("call", "communicator", "root"),
    [("MPI_Bcast", 7, 1), ("MPI_Gather", 1, 1), ("MPI_Gather", 7, -1)],
)
def test_a_root_is_taken_from_extrae_only_where_it_marks_the_right_task(call, communicator, root):
    Path("given.pcf").write_text(f"EVENT_TYPE\n9 50000002 MPI\nVALUES\n99 {call}\n")
    events = f"50000002:99:50100001:4:50100002:16:50100004:{communicator}"
    imported = extrae_trace((1, 5, 9, events), (2, 6, 8, f"{events}:50100003:1"))
    shares = described("trace.h5", "collectives", ("operation", "rank", "call", "root", "bytes"))
    assert shares == [(0, 0, call, root, 16), (0, 1, call, root, 16)]
    assert imported.tables["communicators"]["members"].tolist() == ["0-1", "1,0"]


BARRIER = "50000002:8:50100004:1"


@pytest.mark.parametrize(
    ("first", "second", "threads", "cause"),
    [
        ((5, 9, BARRIER), (6, 8, BARRIER), 2, "threads is imported as a rank"),
        ((5, 9, BARRIER), (6, 8, "50000003:19"), 1, "do not line up"),
        ((5, 9, BARRIER), (16, 18, BARRIER), 1, "do not line up"),
        ((5, 9, BARRIER), (6, 8, "50000002:10:50100004:1"), 1, "do not line up"),
        ((5, 9, "50000002:8"), (6, 8, "50000002:8"), 1, "not name the communicator"),
        ((5, 9, BARRIER), (6, 8, "50000002:8:50100004:3"), 1, "not list the communicator"),
        ((5, 9, "50000002:99:50100004:1"), (6, 8, BARRIER), 1, "completes each MPI_Ibarrier"),
        ((5, 9, "50000001:1"), (6, 8, "50000001:2"), 1, "no communication records"),
    ],
)
def test_a_trace_whose_transfers_cannot_be_matched_has_no_communicators(
    first, second, threads, cause
):
    Path("given.pcf").write_text("EVENT_TYPE\n9 50000002 MPI\nVALUES\n99 MPI_Ibarrier\n")
    imported = extrae_trace((1, *first), (2, *second), threads=threads)
    assert imported.tables["communicators"] == imported.tables["collectives"] == {}
    assert cause in imported.result.notes[-1]


def test_the_last_call_of_a_cut_trace_ends_with_its_state():
    last = (
        "1:1:1:1:1:12:20:1\n1:1:1:1:1:20:25:11\n2:1:1:1:1:20:50000001:4\n2:1:1:1:1:99:50000001:0\n"
    )
    extrae_trace((1, 10, 12, "50000001:3"), others=last)
    calls = described("trace.h5", "bursts", ("call", "call_seconds"))
    assert calls == [("MPI_Irecv", 5), ("MPI_Isend", 2)]


@pytest.mark.parametrize("tail", ["2:1:2:1:4:20:800", "2:1:9:1:4:20:800:9", "2:1:2:1:4:20:-8:9"])
def test_a_bad_communication_record_is_refused(tail):
    with pytest.raises(InputError, match="line 7: the record is truncated"):
        extrae_trace((1, 10, 12, "50000001:3"), others=f"3:1:1:1:1:10:12:{tail}\n")


def test_a_real_trace_keeps_every_message_with_its_calls():
    path, expected = shared_data("paraver/epoch/epoch_2proc.prv.gz"), Counter()
    text = gzip.decompress(path.read_bytes()).decode()
    for fields in (line.split(":") for line in text.splitlines() if line[0] == "3"):
        expected[int(fields[3]) - 1, int(fields[9]) - 1, int(fields[13]), int(fields[5])] += 1
    trace(path)
    names = "source", "target", "bytes", "send_seconds", "send_burst", "receive_done_burst"
    messages = described("trace.h5", "messages", names)
    assert Counter(row[:4] for row in messages) == expected
    for source, target, *_, send, receive in messages:
        assert (send[:2], receive[:2]) == ((source, "MPI_Sendrecv"), (target, "MPI_Sendrecv"))
    shares = described("trace.h5", "collectives", ("call", "root"))
    assert len(shares) == text.count(":50100004:")
    assert shares.count(("MPI_Bcast", 0)) == 2 * text.count(":50100003:1")
    assert "balance.F90" in {place.file for place in read_places(Path("trace.h5"))}
