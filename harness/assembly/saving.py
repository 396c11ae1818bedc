"""Creating a run's spool, saving it as the run's file, and recovering it after a kill.

`recording` creates the spool when a run reserves its output. `save` writes the file and removes the
spool. `recover` does the same for a spool that a killed run has left.
"""

import shlex
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import msgspec
from msgspec.structs import replace

from solvemeter.errors import INPUT_ERRORS, HarnessError, StorageError
from solvemeter.harness.assembly.assembler import assemble
from solvemeter.harness.launch.processes import SOLVEMETER, guarded
from solvemeter.harness.records.configuration import (
    METERING_OPTIONS,
    MeasurementOptions,
    ProgramConfig,
    RunConfig,
)
from solvemeter.harness.records.result import INTERRUPTED
from solvemeter.harness.records.settings import declarations
from solvemeter.harness.spool import events
from solvemeter.harness.spool.directory import (
    EVENTS,
    GUEST,
    OWNER,
    SETTLING_SECONDS,
    Header,
    Spool,
    enclosing_spools,
    read_spools,
)
from solvemeter.harness.spool.migration import migrate_monitor_journal
from solvemeter.harness.storage.hdf5 import MIN_MEASUREMENT_BYTES, MIN_SOLVE_BYTES
from solvemeter.harness.storage.output import (
    Output,
    SavedResult,
    file_version,
    require_free,
    reserving,
    spools_of,
)
from solvemeter.harness.storage.run_file import read_run
from solvemeter.locks import is_on_this_host

# Other ranks wait this long, so that the first rank normally writes the file. The wait is short
# because the launcher may already have killed that rank.
_HEAD_START_SECONDS = 0.05
# The other ranks wait at most this long for the rank that writes the file.
_LONGEST_ASSEMBLY_SECONDS = 120


@contextmanager
def recording(
    path: Path,
    force: bool,
    config: MeasurementOptions,
    force_option: str = "--force",
    ranks_parent: Path | None = None,
) -> Iterator[Spool]:
    """Reserve the output `path`, and yield a new spool for the run to record into.

    The spools of killed runs with this output are first saved under other names, or discarded if
    `force` is set. Raise `HarnessError` if the output cannot be reserved; `force_option` is how
    that message spells `force`. A trace's ranks write below `ranks_parent`, if it is given.

    The caller must `save` the spool before the block ends. An input error in the block removes the
    spool, and any other exception leaves it for `recover`. A solve or a session that runs under a
    `measure` with the same output gets the spool of that `measure` instead.
    """
    if joined := _enclosing_spool(path, config):
        joined.describe(_with_metering_of(joined, config))
        yield joined
        joined.close()
        return
    is_solve = isinstance(config, RunConfig)
    min_bytes = MIN_SOLVE_BYTES if is_solve else MIN_MEASUREMENT_BYTES
    # A solve that resumes renames an interrupted result, so one job script serves every attempt.
    moves_aside = isinstance(config, RunConfig) and config.resume and _is_interrupted(path)
    with reserving(path, force or moves_aside, min_bytes, force_option) as output:
        notes = _clear_earlier_runs(path, force, moves_aside)
        parent = str(ranks_parent.absolute()) if ranks_parent else None
        spool = Spool(Header.starting_now(replace(output, force=force), parent))
        try:
            _create(spool)
            spool.describe(config)
            for note in notes:
                spool.record(events.Noted(note))
            yield spool
        except INPUT_ERRORS as error:
            spool.remove()
            error.args = ("; ".join([str(error), *notes]),)
            raise
        finally:
            spool.close()


def save(spool: Spool, output: Output | None = None) -> SavedResult:
    """Write a run's file from its spool, remove the spool, and return where the file is.

    `output` overrides the destination in the spool's header. If the file cannot be written
    anywhere, the return value says why, and the spool stays for `recover`. Nothing is written if an
    enclosing `measure` owns the spool.
    """
    if spool.is_guest:
        return SavedResult(None)
    spool.reserve_assembly()
    saved = write_file(spool, output)
    if saved.path:
        spool.remove()
        return saved
    remedy = f"once there is space, run: solvemeter recover {shlex.quote(spool.header.output.name)}"
    return replace(saved, problems=(*saved.problems, remedy))


def write_file(spool: Spool, output: Output | None = None) -> SavedResult:
    """Write a run's file from its spool and return where it is, without removing the spool.

    The file may end up in a fallback directory. An I/O error is reported in the return value.
    """
    return (output or _own_output(spool)).save(lambda temporary: _assemble_own(spool, temporary))


def save_so_far(spool: Spool, status: str | None = None) -> None:
    """Write a provisional file for a run that is still in progress, and keep its spool.

    `status`, such as "running", overrides the one that the spool's events imply. Do nothing if the
    file cannot be written under its own name.
    """
    output = _own_output(spool)
    if output.force or not Path(output.target).exists():
        # A failure is ignored here. The final save reports it, if it persists.
        with suppress(StorageError), output.writing() as temporary:
            _assemble_own(spool, temporary, status)


def save_cut_short(spool: Spool, ending: events.Ended, is_first: bool) -> SavedResult | None:
    """Record how an aborted run ended and write its file, from a rank that is about to terminate.

    Any number of ranks may call this. One of them, preferably the one with `is_first`, writes the
    file and returns where it is. The others wait until it has, and return None. If an enclosing
    `measure` owns the spool, every rank only records `ending`, and returns None.
    """
    spool.record(ending)
    spool.flush()
    if spool.is_guest:
        return None
    time.sleep(0 if is_first else _HEAD_START_SECONDS)
    if spool.awaits_assembly():
        # Open MPI 5 follows its SIGTERM with SIGKILL within a quarter of a second, so a guard
        # process runs `recover` if this rank is killed. The guard starts before the reservation, so
        # that a rank that is killed unguarded does not stop the others from saving.
        with guarded([*SOLVEMETER, "recover", "--has-ended", spool.header.output.target]):
            if spool.reserve_assembly():
                time.sleep(SETTLING_SECONDS)
                saved = save(spool)
                spool.header.output.release()
                return saved
    deadline = time.monotonic() + _LONGEST_ASSEMBLY_SECONDS
    while spool.exists() and time.monotonic() < deadline:
        time.sleep(SETTLING_SECONDS)
    return None


def recover(
    path: Path, force: bool = False, has_ended: bool = False, keep_remote_spool: bool = False
) -> SavedResult:
    """Write the output file of a killed run from the spool that it left, and return where it is.

    The spool is then removed. If there is no spool, return the existing file. Raise `HarnessError`
    if there is neither, or if the run is still alive; `has_ended` skips the latter check. `force`
    allows replacing an unrelated file, and omitting bursts that this host cannot see. With
    `keep_remote_spool`, the spool of a job on another host is not removed, since that job may only
    be suspended.
    """
    if not spools_of(path):
        migrate_monitor_journal(path)
    spools = read_spools(path)
    if not spools and not path.is_file():
        raise HarnessError(f"there is no file {path}, and no job has left a spool for it")
    if not spools:
        return SavedResult(str(path))
    if not has_ended and any(spool.is_alive() for spool in spools):
        raise HarnessError(f"the job that writes {path} is still running")
    spool = max(spools, key=lambda each: each.header.origin_unix_ns)
    with reserving(path, force=True, min_bytes=0):
        if not spool.exists():  # Another process has recovered it meanwhile.
            return SavedResult(str(path))
        for event in spool.recorded(events.SavedElsewhere):
            spool.remove()
            return event.kept
        if not (force or spool.ranks_folder.is_dir()):
            remedy = "recover it on a host that sees that directory, or pass --force to omit them"
            raise HarnessError(f"the bursts of {path} are in {spool.ranks_folder}; {remedy}")
        force = force or spool.header.output.force or _has_own_file(spool, path)
        require_free(path, force)
        if keep_remote_spool and not is_on_this_host(spool.header.owner):
            return write_file(spool, Output.of(path, force))
        return _save_abandoned(spool, path, force)


def is_recoverable(path: Path) -> bool:
    """Return whether `recover` could write `path` without replacing an unrelated file.

    That is so if the file does not exist, or is a provisional save of a run that has since died.
    For a missing file, this checks neither that a spool exists nor that its run has died.
    """
    own = (spool for spool in read_spools(path) if _has_own_file(spool, path))
    return not path.exists() or any(not spool.is_alive() for spool in own)


def _has_own_file(spool: Spool, path: Path) -> bool:
    """Return whether the file at `path` is an earlier save of this spool."""
    version = file_version(path)
    saved = spool.recorded(events.Saved)
    return version is not None and any(each.version == version for each in saved)


def _create(spool: Spool) -> None:
    try:
        spool.create()
    except OSError as error:
        folder = Path(error.filename or spool.folder).parent
        raise HarnessError(f"cannot write in {folder}: {error.strerror}") from None


def _enclosing_spool(path: Path, config: MeasurementOptions) -> Spool | None:
    """Return the spool of an enclosing `measure` that has the same output, or else None.

    Only a solve or a session may share that spool, so any other `config` gives None.
    """
    for folder in enclosing_spools() if isinstance(config, RunConfig | ProgramConfig) else ():
        spool = Spool.read(folder, GUEST) if folder in spools_of(path) else None
        if spool and spool.recorded(events.Described)[0].kind == "command":
            spool.find_origin()
            return spool
    return None


def _with_metering_of(joined: Spool, config: MeasurementOptions) -> MeasurementOptions:
    """Return `config` with the metering options of the enclosing `measure`, which owns `joined`.

    Raise `HarnessError` if `config` sets different metering options of its own.
    """
    described = joined.recorded(events.Described)[0].configuration
    of_measure = msgspec.convert(described, MeasurementOptions)
    metering = {name: getattr(of_measure, name) for name in METERING_OPTIONS}
    # A run starts after its idle period, so an idle period inside it would cut off its beginning.
    allowed = metering | {"idle_seconds": None}
    declared = declarations(MeasurementOptions)
    if misplaced := [
        declared[name].flags[0]
        for name in metering
        if getattr(config, name) not in (allowed[name], declared[name].default)
    ]:
        raise HarnessError(
            f"measure meters the whole job that writes {joined.header.output.name}; give "
            f"{' and '.join(misplaced)} to measure alone, or give its command another output"
        )
    return replace(config, **metering)


def _clear_earlier_runs(path: Path, force: bool, moves_aside: bool) -> list[str]:
    """Deal with the spools that killed runs have left for `path`, so that a new run can use it.

    Each is saved as NAME-interrupted-N, or discarded if `force` is set. A spool that was already
    saved provisionally at `path` is saved there instead. `moves_aside` then renames the file at
    `path` to NAME-interrupted-N, unless `force` is set. Return notes that give the new names. Raise
    `HarnessError` if a spool's run is still alive, or if `path` remains taken.
    """
    names = []
    for folder in spools_of(path):
        try:
            spool = Spool.read(folder)
        except HarnessError:
            continue  # A spool that cannot be read stays, and blocks nothing.
        if spool is None:
            shutil.rmtree(folder, ignore_errors=True)
        elif spool.is_alive():
            raise HarnessError(f"another run is writing {path}; choose another name")
        elif force or not spool.recorded(events.Described):
            spool.remove()
        elif not spool.ranks_folder.is_dir():
            continue  # Leave the spool to be recovered on a host that sees its bursts.
        elif _has_own_file(spool, path):
            _save_abandoned(spool, path, force=True)
        else:
            names.append(_save_abandoned(spool, _name_aside(path), force=False).path)
    if moves_aside and not force:
        names.append(str(path.resolve().rename(_name_aside(path))))
    require_free(path, force)
    return [f"an interrupted run had this name; its result is now {each}" for each in names if each]


def _save_abandoned(spool: Spool, path: Path, force: bool) -> SavedResult:
    """Write the file of a killed run at `path`, and remove its spool."""
    # Using the job's own token overwrites any temporary file that the job has left.
    return save(spool, replace(Output.of(path, force), token=spool.header.output.token))


def _name_aside(path: Path) -> Path:
    """Return the first unused name of the form NAME-interrupted-N beside `path`."""
    names = (path.with_stem(f"{path.stem[:200]}-interrupted-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def _is_interrupted(path: Path) -> bool:
    with suppress(HarnessError):
        return read_run(path).result.status == INTERRUPTED
    return False


def _own_output(spool: Spool) -> Output:
    """Return a spool's output, allowed to replace a file that was saved from this spool earlier."""
    output = spool.header.output
    return replace(output, force=output.force or _has_own_file(spool, Path(output.target)))


def _assemble_own(spool: Spool, temporary: Path, status: str | None = None) -> None:
    """Write a run's file, and record in the spool that a later save may replace that file."""
    assemble(spool, temporary, status)
    spool.journal(OWNER, EVENTS).write(events.Saved(file_version(temporary)).line())
