"""Writing a measured run's HDF5 file from its spool, for every kind of run and every ending."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from solvemeter.harness.assembly.bursts import Totals, limit_phases, write_bursts
from solvemeter.harness.assembly.clocks import correct_clocks
from solvemeter.harness.assembly.history import History
from solvemeter.harness.assembly.logs import ProcessLogs, open_logs
from solvemeter.harness.assembly.matching import Matching
from solvemeter.harness.assembly.messages import write_messages
from solvemeter.harness.assembly.nodes import Nodes
from solvemeter.harness.assembly.phases import timeline_of
from solvemeter.harness.assembly.ranks import Ranks
from solvemeter.harness.assembly.samples import write_samples
from solvemeter.harness.assembly.sites import Sites
from solvemeter.harness.assembly.solves import describe_solve
from solvemeter.harness.assembly.threads import Threads
from solvemeter.harness.energy.job import RunAccount
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import Spool
from solvemeter.harness.storage.run_file import KINDS, RunWriter, create_run_file


def assemble(spool: Spool, path: Path, status: str | None = None) -> None:
    """Write a run's HDF5 file at `path` from what its spool holds now.

    Pass a `status` for a run that is still in progress. Otherwise the spool's events decide it.
    """
    history = History(spool)
    ranks = Ranks(history)
    limit_phases(history.processes)
    timeline = timeline_of(history, ranks.processes)
    with create_run_file(path) as writer:
        account = RunAccount(writer, timeline, history.config)
        nodes = Nodes(account, history)
        fields, notes = nodes.limits_as_read()
        fields |= nodes.climate.fields() | _command_fields(history, nodes)
        totals, threads = Totals(), Threads()
        if ranks.processes:
            with open_logs(history, ranks.processes) as logs:
                totals = _write_logs(writer, history, logs, threads, notes)
            fields |= ranks.describe(writer, totals, threads)
        if history.kind == "solve":
            of_solve, first_notes = describe_solve(account, history, totals, ranks.is_complete)
            fields, notes = of_solve | fields, first_notes + notes

        notes += [*dict.fromkeys(each.text for each in history.all(events.Noted))]
        notes += [*ranks.notes(), *totals.notes(), *threads.notes()]
        if unreadable := history.unreadable_lines + nodes.unreadable_lines:
            notes.append(f"the spool is damaged, and {unreadable:,} of its lines were skipped")
        fields["status"], fields["error"] = (status, None) if status else history.outcome()
        account.finish(KINDS[history.kind][1](**fields, notes=tuple(notes)), ranks.provenance())


def _write_logs(
    writer: RunWriter,
    history: History,
    logs: Mapping[int, ProcessLogs],
    threads: Threads,
    notes: list[str],
) -> Totals:
    """Write the tables that come from the ranks' binary logs, and return the bursts' totals.

    What there is to say about the sites and the samples is added to `notes`.
    """
    processes = {rank: each.process for rank, each in logs.items()}
    matching, sites = Matching(logs), Sites()
    if matching.is_possible:
        correct_clocks(matching, processes)
    totals = write_bursts(writer, history, logs, sites)
    if matching.is_possible:
        totals.leave_out_of_file_io(processes, write_messages(writer, matching))
    if history.kind == "traced":  # A Session under a trace sees the trace's samples too.
        notes += write_samples(writer, logs, sites, partial(threads.add, writer, logs, sites))
    sites.write(writer)
    notes += sites.notes()
    return totals


def _command_fields(history: History, nodes: Nodes) -> dict[str, Any]:
    """Return the result fields of a measured or traced command: its exit code and CPU time.

    Either is None if it is not fully known. Any other kind of run gets an empty dictionary.
    """
    if history.kind not in ("command", "traced"):
        return {}
    exited = history.last(events.Exited)
    return {
        "exit_code": exited.exit_code if exited else None,
        "cpu_seconds": nodes.job_cpu_seconds if exited and exited.has_all_cpu_time else None,
    }
