"""Converting a monitor's journal of format version 1, `FILE.samples`, into a spool."""

import json
from pathlib import Path

import msgspec

from solvemeter.errors import HarnessError
from solvemeter.harness.meters.sample_log import log_line
from solvemeter.harness.records.configuration import MeasurementOptions
from solvemeter.harness.spool.directory import FORMAT_VERSION, SAMPLES, Header, Spool
from solvemeter.harness.spool.events import SavedElsewhere
from solvemeter.harness.spool.journal import Journal
from solvemeter.harness.storage.output import Output, SavedResult, naming_failure
from solvemeter.locks import is_locked


def migrate_monitor_journal(output: Path) -> None:
    """Replace a monitor's journal `OUTPUT.samples`, if it exists, with a spool of its samples.

    Only format version 1 wrote such a journal. Raise `HarnessError` if it is damaged, too new or
    still being written, or if the disk is full.
    """
    path = output.with_name(f"{output.name}{SAMPLES}")
    if not path.is_file():
        return
    if is_locked(path):
        raise HarnessError(f"a monitor is still writing {path}; stop it with SIGTERM")
    try:
        first_line, *lines = Journal(path).lines()
        header = json.loads(first_line)
        if header["journal_version"] > 1:
            raise HarnessError(f"{path} is from a newer solvemeter; upgrade to read it")
        options = msgspec.convert(header["options"], MeasurementOptions)
        origins = (json.loads(line)[1:] for line in lines if line.startswith('["origin"'))
        origin_ns, unix_seconds = (0, 0) if "kept" in header else next(origins)
        clock = header["node"], origin_ns, int(unix_seconds * 1e9)
        start = log_line("start", origin_ns, header["cpus"])
    except HarnessError:
        raise
    except (ValueError, LookupError, TypeError, StopIteration, msgspec.ValidationError):
        raise HarnessError(f"{path} is damaged, or not a monitor's journal; remove it") from None
    # An existing output is the monitor's own, which it rewrote while it ran, so it may be replaced.
    spool = Spool(Header(FORMAT_VERSION, Output.of(output, force=True), "", *clock))
    with naming_failure(output):
        spool.create()
    spool.describe(options)
    if "kept" in header:
        spool.record(SavedElsewhere(msgspec.convert(header["kept"], SavedResult)))
    spool.journal(header["node"], SAMPLES).waiting += [start, *lines]
    spool.close()
    if any(journal.waiting for journal in spool.journals.values()):
        spool.remove()
        raise HarnessError(f"the disk is too full to convert {path}; free some space")
    path.unlink()
