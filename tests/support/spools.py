"""Spools that a test writes itself, with no process launched."""

import os
import socket
from pathlib import Path

from msgspec import to_builtins

from solvemeter.harness.assembly.saving import save
from solvemeter.harness.meters.base import Sensor
from solvemeter.harness.meters.sample_log import log_line, sample_line, sensor_lines
from solvemeter.harness.records.result import Provenance
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import FORMAT_VERSION, SAMPLES, Header, Spool
from solvemeter.harness.storage.output import Output
from solvemeter.harness.storage.run_file import TABLES, kind_of, read_saved_run

#: What each node's clock reads at the job's zero, and the watts that it draws.
ORIGINS_NS = {"a": 5 * 10**12, "b": 7 * 10**9, "c": 9 * 10**13}
WATTS = {"a": 100, "b": 200, "c": 300}
_UNIX_NS = 1_700_000_000 * 10**9


def ns(seconds, node="a"):
    return ORIGINS_NS[node] + round(seconds * 1e9)


def dead_spool(config, *happenings, name="run.h5", force=False, owner_host=None, ranks_parent=None):
    """The spool of a job on node `a`, whose owner is long gone."""
    output = Output.of(Path(name), force)
    spool = Spool(
        Header(
            FORMAT_VERSION,
            output,
            f"0 0 {owner_host or socket.gethostname()}",
            "a",
            ORIGINS_NS["a"],
            _UNIX_NS,
            ranks_parent,
        )
    )
    spool.create()
    for event in (
        events.Described(0, kind_of(config), to_builtins(config), Provenance()),
        *happenings,
    ):
        spool.record(event)
    os.utime(spool.folder / "header.json", (0, 0))
    return spool


def sample(spool, node, end_seconds, metered=True, job_cpu_share=None):
    """Sample a node every 0.1 s from the job's zero. Its meter wraps every 1,000 J."""
    journal, meter = spool.journal(node, SAMPLES), Sensor("package", "energy", "cpu", 0.001, 1000)
    spool.record(events.Origin(node, ORIGINS_NS[node]))
    journal.waiting += [log_line("start", ns(0, node), 4)]
    journal.waiting += sensor_lines("rapl", [meter] * metered)
    journal.waiting += sensor_lines("load", [Sensor("cpu", "utilisation")])
    journal.waiting += sensor_lines(
        "job", [Sensor("cpu", "CPU time")] * (job_cpu_share is not None)
    )
    for seconds in (tenth / 10 for tenth in range(round(10 * end_seconds) + 1)):
        time_ns = ns(seconds, node)
        journal.waiting += [sample_line("rapl", time_ns, [WATTS[node] * seconds % 1000])] * metered
        journal.waiting += [sample_line("load", time_ns, [100])]
        if job_cpu_share is not None:
            journal.waiting += [sample_line("job", time_ns, [job_cpu_share * seconds])]
    journal.flush()


def rank(number, node, phases, end_seconds=None, ranks=1, attempt=0):
    """The events of a rank that keeps one core busy. `phases` are (seconds, name, repetition)."""
    name, began = f"{number}-{attempt}", phases[0][0]

    def clocks(seconds):
        return name, ns(seconds, node), round((seconds - began) * 1e9)

    unix_ns = _UNIX_NS + round(began * 1e9)
    yield events.Joined(*clocks(began), unix_ns, 1, node, [], "0", "", attempt)
    yield events.Seated(name, ns(began, node), number, ranks)
    if number == 0:
        yield events.Leads(name, ns(began, node))
    yield from (events.Mark(*clocks(seconds), *phase) for seconds, *phase in phases)
    if end_seconds:
        yield events.Left(*clocks(end_seconds), 1000, 900.0)


def assembled(spool):
    return read_saved_run(save(spool), TABLES)
