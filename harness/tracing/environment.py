"""The variables that put the interposer into every rank, on whatever host and by any launcher.

The interposer keeps itself in LD_PRELOAD from there on; see interception/native/launchers.c.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from solvemeter.errors import InputError
from solvemeter.harness.interception import library

# Open MPI 5 passes on only the variables that this one names.
_OPEN_MPI_5_NAMES = "PMIX_MCA_pmdl_ompi_include_envars"
# AddressSanitizer otherwise refuses to start after a preloaded library.
_SANITIZER, _ANY_ORDER = "ASAN_OPTIONS", "verify_asan_link_order=0"


def tracing_environment(folder: Path, encodings: Mapping[str, tuple[int, int]]) -> dict[str, str]:
    """Return the variables that make a command's processes load the interposer.

    `encodings` has the type and the config of each perf event that the ranks are to count.
    """
    if re.search("[ :,]", str(library.PATH)):
        raise InputError(
            f"cannot preload {library.PATH}: install solvemeter under a path without spaces, "
            "colons or commas"
        )
    passed_on = os.environ.get(_OPEN_MPI_5_NAMES, "OMPI_*,OPAL_*"), "OMPI_SOLVEMETER_*"
    return {
        library.FOLDER_VARIABLE: str(folder),
        library.EVENTS_VARIABLE: "".join(f"{k},{c},{name}," for name, (k, c) in encodings.items()),
        "LD_PRELOAD": _joined(":", os.environ.get("LD_PRELOAD"), str(library.PATH)),
        _SANITIZER: _joined(":", os.environ.get(_SANITIZER), _ANY_ORDER),
        _OPEN_MPI_5_NAMES: _joined(",", *passed_on, "LD_PRELOAD", _SANITIZER),
    }


def _joined(separator: str, *words: str | None) -> str:
    return separator.join(filter(None, words))
