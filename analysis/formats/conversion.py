"""The entry points of `import` and `export`, which call the module of the requested format."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from solvemeter.analysis.formats import c6enpls
from solvemeter.analysis.formats.counters.importing import import_counter_files
from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.paraver.labels import is_label_file, label_files, trace_files
from solvemeter.analysis.formats.schedulers import lsf, netbatch, pbs, sacct
from solvemeter.analysis.formats.swf import exporting as swf_export
from solvemeter.analysis.formats.swf import importing as swf
from solvemeter.analysis.formats.tables import export_tables
from solvemeter.analysis.formats.text.reading import ImportContext
from solvemeter.analysis.formats.transfers import notes_on_messages
from solvemeter.analysis.formats.viewers import otf2
from solvemeter.analysis.formats.viewers.spans import RunTimeline
from solvemeter.analysis.jobs.dataset import save_dataset
from solvemeter.errors import InputError
from solvemeter.harness.storage.hdf5 import is_dataset
from solvemeter.harness.storage.output import creating, require_not_input
from solvemeter.harness.storage.run_file import read_run

#: The module that reads each format of job log. Each has `read(paths, context)`.
LOG_READERS = {"pbs": pbs, "sacct": sacct, "lsf": lsf, "netbatch": netbatch, "swf": swf}
IMPORTS = ("c6enpls", "paraver", "counters", *LOG_READERS)
_TIMELINE_FORMATS = ("paraver", "perfetto", "otf2")
EXPORTS = ("csv", "parquet", *_TIMELINE_FORMATS, "swf")
_C6ENPLS_FILES = ("jobs_*.csv*", "sensors_data/*.csv*", "results/**/*.txt")


def inputs_of_import(file_format: str, sources: Sequence[Path]) -> list[Path]:
    """Return every path that an import may read, so that its output cannot overwrite an input.

    The list has the sources, the files in source directories, and the files that the format
    implies, such as the .pcf beside a Paraver trace. Some of the paths may not exist.
    """
    inputs = [*sources, *_expand_directories(sources)]
    for source in sources:
        if file_format == "paraver":
            inputs += label_files(source, ".pcf") + label_files(source, ".row")
        elif file_format == "c6enpls":
            # Naming one file imports its whole directory. The dataset may also be in a
            # subdirectory.
            folder = source.parent if source.is_file() else source
            for pattern in _C6ENPLS_FILES:
                inputs += [*folder.glob(pattern), *folder.glob(f"*/{pattern}")]
    return inputs


def import_files(
    file_format: str,
    sources: Sequence[Path],
    output: Path,
    context: ImportContext,
    application: str | None = None,
) -> None:
    """Convert files of another program's format to the solvemeter HDF5 file `output`.

    Paraver traces and counter files become a run file, whose program is named by `application`. Job
    logs and C6EnPLS become a dataset, and raise `InputError` if `application` is given.
    """
    if file_format == "paraver":
        traces = [path for path in sources if not is_label_file(path)]
        if len(traces) != 1:
            raise InputError("give one .prv file; each trace becomes a file of its own")
        import_trace(traces[0], output, context, application, [*filter(is_label_file, sources)])
        return
    if file_format == "counters":
        import_counter_files(_expand_directories(sources), output, context, application)
        return
    if application:
        raise InputError("--application is only for paraver and counters; a log names its own jobs")
    if file_format in LOG_READERS:
        dataset = LOG_READERS[file_format].read(_expand_directories(sources), context)
    else:
        dataset = c6enpls.read(sources, context)
    save_dataset(output, dataset, context.finish(len(dataset.tables["jobs"])))


def export_file(
    file_format: str,
    source: Path,
    output: Path,
    table: str | None,
    force: bool,
    machine: Mapping[str, int] | None = None,
) -> tuple[list[Path], list[str]]:
    """Export a run or a dataset, and return the files written and notes for the user.

    `table` selects one table for CSV or Parquet. `force` allows existing files to be replaced.
    `machine` gives `MaxNodes` and `MaxProcs` for the header of an SWF file.
    """
    if machine and file_format != "swf":
        raise InputError("--max-nodes and --max-procs are only for swf")
    if (
        file_format in _TIMELINE_FORMATS
        and not is_dataset(source)
        and read_run(source).kind == "counters"
    ):
        raise InputError(f"{source} is a table of counters, which has no timeline; export csv")
    require_not_input(output, [source])
    if file_format == "paraver":
        for path in (files := trace_files(output)):
            require_not_input(path, [source])
        with creating(files, force) as temporaries:
            paraver_export.write(source, temporaries)
        return files, notes_on_messages(source)
    if file_format == "otf2":
        run = RunTimeline(source)
        return otf2.write(run, output, force, source), run.notes
    if file_format == "perfetto":
        from solvemeter.analysis.formats.viewers import perfetto  # Its schema is slow to load.

        with creating([output], force) as (temporary,):
            perfetto.write(run := RunTimeline(source), temporary)
        return [output], run.notes
    if file_format == "swf":
        with creating([output], force) as (temporary,):
            return [output], swf_export.write(source, temporary, machine)
    return export_tables(source, output, f".{file_format}", table, force), []


def _expand_directories(sources: Sequence[Path]) -> list[Path]:
    """Return the sources, with each directory replaced by the non-hidden files directly in it.

    A directory that has no such files stays in the list.
    """
    files = []
    for source in sources:
        files += sorted(path for path in source.glob("[!.]*") if path.is_file()) or [source]
    return files
