"""The variables that put the interposer into every rank, on whatever host and by any launcher."""

import os
import re
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.interception import library
from solvemeter.harness.interception.trace_folder import FOLDER_VARIABLE

# Other launchers pass on the whole environment. Options would not reach an mpiexec in a script.
_OPEN_MPI_4_FILES = "OMPI_MCA_mca_base_envar_file_prefix"
_OPEN_MPI_5_NAMES = "PMIX_MCA_pmdl_ompi_include_envars"


def tracing_environment(folder: Path) -> dict[str, str]:
    if re.search("[ :,]", str(library.PATH)):
        raise InputError(
            f"cannot preload {library.PATH}: install solvemeter under a path without spaces, "
            "colons or commas"
        )
    forwarding = Path(__file__).absolute().with_name("open_mpi.conf")
    return {
        FOLDER_VARIABLE: str(folder),
        "LD_PRELOAD": _joined(":", os.environ.get("LD_PRELOAD"), str(library.PATH)),
        _OPEN_MPI_4_FILES: _joined(",", os.environ.get(_OPEN_MPI_4_FILES), str(forwarding)),
        _OPEN_MPI_5_NAMES: _joined(
            ",", os.environ.get(_OPEN_MPI_5_NAMES, "OMPI_*,OPAL_*"), "LD_PRELOAD", FOLDER_VARIABLE
        ),
    }


def _joined(separator: str, *words: str | None) -> str:
    return separator.join(filter(None, words))
