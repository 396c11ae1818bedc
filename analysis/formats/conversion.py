"""`import` and `export`: which module serves each format."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from solvemeter.analysis.formats import c6enpls as c6enpls
from solvemeter.analysis.formats.counters.importing import import_tables
from solvemeter.analysis.formats.paraver import exporting as paraver_export
from solvemeter.analysis.formats.paraver.importing import import_trace
from solvemeter.analysis.formats.paraver.labels import is_label_file, label_files, trace_files
from solvemeter.analysis.formats.schedulers import lsf, netbatch, pbs, sacct
from solvemeter.analysis.formats.swf import exporting as swf_export
from solvemeter.analysis.formats.swf import importing as swf
from solvemeter.analysis.formats.tables import export_tables
from solvemeter.analysis.formats.text.reading import Reading
from solvemeter.analysis.formats.viewers import otf2
from solvemeter.analysis.formats.viewers.spans import SpannedRun
from solvemeter.analysis.jobs.dataset import save_dataset
from solvemeter.errors import InputError
from solvemeter.harness.storage.hdf5 import is_dataset
from solvemeter.harness.storage.output import creating, require_not_input
from solvemeter.harness.storage.run_file import read_run

LOGS = {"pbs": pbs, "sacct": sacct, "lsf": lsf, "netbatch": netbatch, "swf": swf}
IMPORTS = ("c6enpls", "paraver", "counters", *LOGS)
_TIMELINES = ("paraver", "perfetto", "otf2")
EXPORTS = ("csv", "parquet", *_TIMELINES, "swf")
_C6ENPLS_FILES = ("jobs_*.csv*", "sensors_data/*.csv*", "results/**/*.txt")


def inputs_of_import(file_format: str, sources: Sequence[Path]) -> list[Path]:
    """Return the sources and every file that an import may read in them or beside them."""
    inputs = [*sources, *_files_in(sources)]
    for source in sources:
        if file_format == "paraver":
            inputs += label_files(source, ".pcf") + label_files(source, ".row")
        elif file_format == "c6enpls":
            # One file of the dataset stands for its folder, which may also be one level down.
            folder = source.parent if source.is_file() else source
            for pattern in _C6ENPLS_FILES:
                inputs += [*folder.glob(pattern), *folder.glob(f"*/{pattern}")]
    return inputs


def import_files(
    file_format: str,
    sources: Sequence[Path],
    output: Path,
    reading: Reading,
    application: str | None = None,
) -> None:
    if file_format == "paraver":
        traces = [path for path in sources if not is_label_file(path)]
        if len(traces) != 1:
            raise InputError("give one .prv file; each trace becomes a file of its own")
        import_trace(traces[0], output, reading, application, [*filter(is_label_file, sources)])
        return
    if file_format == "counters":
        import_tables(_files_in(sources), output, reading, application)
        return
    if application:
        raise InputError("--application is for paraver and counters; a log names its own jobs")
    if file_format in LOGS:
        dataset = LOGS[file_format].read(_files_in(sources), reading)
    else:
        dataset = c6enpls.read(sources, reading)
    save_dataset(output, dataset, reading.conclude(len(dataset.tables["jobs"])))


def export_file(
    file_format: str,
    source: Path,
    output: Path,
    table: str | None,
    force: bool,
    machine: Mapping[str, int] | None = None,
) -> tuple[list[Path], list[str]]:
    """Export a run or a dataset, and return the files written and notes on what they lack.

    `machine` gives the machine's size for SWF's header.
    """
    if machine and file_format != "swf":
        raise InputError("--max-nodes and --max-procs are for swf")
    if file_format in _TIMELINES and not is_dataset(source) and read_run(source).kind == "counters":
        raise InputError(f"{source} is a table of counters, which has no timeline; export csv")
    require_not_input(output, [source])
    if file_format == "paraver":
        for path in (files := trace_files(output)):
            require_not_input(path, [source])
        with creating(files, force) as drafts:
            paraver_export.write(source, drafts)
        return files, []
    if file_format == "otf2":
        run = SpannedRun(source)
        return otf2.write(run, output, force, source), run.notes
    if file_format == "perfetto":
        from solvemeter.analysis.formats.viewers import perfetto  # Its schema is slow to load.

        with creating([output], force) as (draft,):
            perfetto.write(run := SpannedRun(source), draft)
        return [output], run.notes
    if file_format == "swf":
        with creating([output], force) as (draft,):
            return [output], swf_export.write(source, draft, machine)
    return export_tables(source, output, f".{file_format}", table, force), []


def _files_in(sources: Sequence[Path]) -> list[Path]:
    """Return the sources, with each folder replaced by the files in it."""
    files = []
    for source in sources:
        files += sorted(path for path in source.glob("[!.]*") if path.is_file()) or [source]
    return files
