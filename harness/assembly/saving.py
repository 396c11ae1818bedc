"""The life of a spool: made when a run claims its output, and removed once that file is written."""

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
from solvemeter.harness.storage.hdf5 import LEAST_MEASUREMENT_BYTES, LEAST_SOLVE_BYTES
from solvemeter.harness.storage.output import (
    Kept,
    Output,
    claiming,
    file_version,
    require_free,
    spools_of,
)
from solvemeter.harness.storage.run_file import read_run
from solvemeter.locks import is_on_this_host

# The first rank gets a head start, which is short because its launcher may already have killed it.
_HEAD_START_SECONDS = 0.05
# The other ranks wait this long for the one that assembles.
_LONGEST_ASSEMBLY_SECONDS = 120


@contextmanager
def recording(
    path: Path,
    force: bool,
    config: MeasurementOptions,
    force_spelling: str = "--force",
    ranks_parent: Path | None = None,
) -> Iterator[Spool]:
    """Claim an output, and give its spool. The caller must `save` that before the block ends.

    A solve or a session that `measure` runs with the same output joins the spool of `measure`.
    """
    if joined := _enclosing_spool(path, config):
        joined.describe(_with_metering_of(joined, config))
        yield joined
        joined.close()
        return
    is_solve = isinstance(config, RunConfig)
    least_bytes = LEAST_SOLVE_BYTES if is_solve else LEAST_MEASUREMENT_BYTES
    # The same job script serves for every attempt of a solve that resumes.
    moves_aside = isinstance(config, RunConfig) and config.resume and _is_interrupted(path)
    with claiming(path, force or moves_aside, least_bytes, force_spelling) as output:
        notes = _clear_name(path, force, moves_aside)
        parent = str(ranks_parent.absolute()) if ranks_parent else None
        spool = Spool(Header.starting_now(replace(output, force=force), parent))
        try:
            _make(spool)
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


def save(spool: Spool, output: Output | None = None) -> Kept:
    """Write a run's file and remove its spool. If no folder takes the file, the spool stays."""
    if spool.is_guest:
        return Kept(None)
    spool.claim_assembly()
    kept = write_file(spool, output)
    if kept.path:
        spool.remove()
        return kept
    remedy = f"once there is room, run: solvemeter recover {shlex.quote(spool.header.output.name)}"
    return replace(kept, problems=(*kept.problems, remedy))


def write_file(spool: Spool, output: Output | None = None) -> Kept:
    """Write the file as `save` does, but leave the spool."""
    return (output or _own_output(spool)).keep(lambda draft: _assemble_own(spool, draft))


def save_so_far(spool: Spool, status: str | None = None) -> None:
    """Write the file of a run that goes on, if that can be done under its name."""
    output = _own_output(spool)
    if output.force or not Path(output.target).exists():
        # The last write says what is wrong, if it fails too.
        with suppress(StorageError), output.writing() as draft:
            _assemble_own(spool, draft, status)


def save_cut_short(spool: Spool, ending: events.Ended, is_first: bool) -> Kept | None:
    """Save a run from a rank that is about to end the job. Any number of ranks may call this.

    One of them writes the file, and gets it. The others return None when it has.
    """
    spool.record(ending)
    spool.flush()
    if spool.is_guest:
        return None
    time.sleep(0 if is_first else _HEAD_START_SECONDS)
    if spool.is_unclaimed():
        # Open MPI 5 follows its SIGTERM with SIGKILL within a quarter of a second. The guard comes
        # before the claim, so that a rank which is killed without one keeps no other from saving.
        with guarded([*SOLVEMETER, "recover", "--has-ended", spool.header.output.target]):
            if spool.claim_assembly():
                time.sleep(SETTLING_SECONDS)
                kept = save(spool)
                spool.header.output.release()
                return kept
    deadline = time.monotonic() + _LONGEST_ASSEMBLY_SECONDS
    while spool.exists() and time.monotonic() < deadline:
        time.sleep(SETTLING_SECONDS)
    return None


def recover(
    path: Path, force: bool = False, has_ended: bool = False, is_cautious: bool = False
) -> Kept:
    """Write the file that a killed run was to write. `has_ended` says that it is surely over.

    If `is_cautious`, the spool of a job on another host stays. Such a job may only be suspended.
    """
    if not spools_of(path):
        migrate_monitor_journal(path)
    spools = read_spools(path)
    if not spools and not path.is_file():
        raise HarnessError(f"there is no file {path}, and no job has left a spool for it")
    if not spools:
        return Kept(str(path))
    if not has_ended and any(spool.is_alive() for spool in spools):
        raise HarnessError(f"the job that writes {path} is still running")
    spool = max(spools, key=lambda each: each.header.origin_unix_ns)
    with claiming(path, force=True, least_bytes=0):
        if not spool.exists():  # Another process has recovered it meanwhile.
            return Kept(str(path))
        for told in spool.recorded(events.SavedElsewhere):
            spool.remove()
            return told.kept
        if not (force or spool.ranks_folder.is_dir()):
            remedy = "recover it on a host that sees that folder, or pass --force to do without"
            raise HarnessError(f"the bursts of {path} are in {spool.ranks_folder}; {remedy}")
        force = force or spool.header.output.force or _has_own_file(spool, path)
        require_free(path, force)
        if is_cautious and not is_on_this_host(spool.header.owner):
            return write_file(spool, Output.of(path, force))
        return _save_abandoned(spool, path, force)


def is_recoverable(path: Path) -> bool:
    """Return whether `recover` would replace nothing but what its dead job had written before."""
    own = (spool for spool in read_spools(path) if _has_own_file(spool, path))
    return not path.exists() or any(not spool.is_alive() for spool in own)


def _has_own_file(spool: Spool, path: Path) -> bool:
    """Return whether the file at `path` was made from this spool, at an earlier moment."""
    version = file_version(path)
    saved = spool.recorded(events.Saved)
    return version is not None and any(each.version == version for each in saved)


def _make(spool: Spool) -> None:
    try:
        spool.create()
    except OSError as error:
        folder = Path(error.filename or spool.folder).parent
        raise HarnessError(f"cannot write in {folder}: {error.strerror}") from None


def _enclosing_spool(path: Path, config: MeasurementOptions) -> Spool | None:
    for folder in enclosing_spools() if isinstance(config, RunConfig | ProgramConfig) else ():
        spool = Spool.read(folder, GUEST) if folder in spools_of(path) else None
        if spool and spool.recorded(events.Described)[0].kind == "command":
            spool.find_origin()
            return spool
    return None


def _with_metering_of(joined: Spool, config: MeasurementOptions) -> MeasurementOptions:
    """Give a solve or a session the meters of the `measure` around it. Refuse it any others."""
    described = joined.recorded(events.Described)[0].configuration
    of_measure = msgspec.convert(described, MeasurementOptions)
    metering = {name: getattr(of_measure, name) for name in METERING_OPTIONS}
    # The record begins after the idle time, so a command's own would cut off all that came before.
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


def _clear_name(path: Path, force: bool, moves_aside: bool) -> list[str]:
    """Keep what killed runs of this name have left under other names, unless it is to be replaced.

    Return notes that say where.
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
            continue  # It stays for a host that sees its bursts.
        elif _has_own_file(spool, path):
            _save_abandoned(spool, path, force=True)
        else:
            names.append(_save_abandoned(spool, _name_aside(path), force=False).path)
    if moves_aside and not force:
        names.append(str(path.resolve().rename(_name_aside(path))))
    require_free(path, force)
    return [f"an interrupted run had this name; its result is now {each}" for each in names if each]


def _save_abandoned(spool: Spool, path: Path, force: bool) -> Kept:
    # With the job's own token, this overwrites any draft that the job has left.
    return save(spool, replace(Output.of(path, force), token=spool.header.output.token))


def _name_aside(path: Path) -> Path:
    names = (path.with_stem(f"{path.stem[:200]}-interrupted-{number}") for number in count(1))
    return next(name for name in names if not name.exists())


def _is_interrupted(path: Path) -> bool:
    with suppress(HarnessError):
        return read_run(path).result.status == INTERRUPTED
    return False


def _own_output(spool: Spool) -> Output:
    output = spool.header.output
    return replace(output, force=output.force or _has_own_file(spool, Path(output.target)))


def _assemble_own(spool: Spool, draft: Path, status: str | None = None) -> None:
    assemble(spool, draft, status)
    spool.journal(OWNER, EVENTS).write(events.Saved(file_version(draft)).line())
