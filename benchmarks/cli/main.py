"""The `solvemeter` command: its subcommands, and the one place where errors become messages."""

import atexit
import gc
import io
import os
import signal
import sys
import time
from importlib import import_module
from typing import NoReturn

import click

from solvemeter.analysis.formatting import printable
from solvemeter.errors import BAD_INPUT, INPUT_ERRORS, JOB_FAILED
from solvemeter.harness.launch.launched import launched_rank
from solvemeter.version import exact_version

# Each is imported when it is used: a rank never loads the analysis libraries.
_COMMANDS = {
    "run": "Solve one system, and measure it.",
    "show": "Print a run's summary, phases, energy and MPI calls.",
    "recover": "Write the result of a job that was killed.",
    "doctor": "Say what this machine offers, and how to get the rest.",
    "measure": "Account for the energy of any command.",
    "trace": "Record the bursts, MPI calls and energy of any MPI program.",
    "monitor": "Sample this node's sensors until stopped.",
    "restore": "Undo the frequency and power limits that a killed job left.",
    "compare": "Time our solvers beside ScaLAPACK, HPL and DGEMM.",
    "campaign": "Plan, submit, follow and collect a sweep of jobs.",
    "kernel": "Run one of the kernels that train the IPC model.",
    "import": "Read published data, traces and scheduler logs.",
    "export": "Write CSV, Parquet, Paraver, Perfetto, OTF2 or SWF.",
    "history": "Filter and sort jobs, with energy by component.",
    "report": "Write one self-contained HTML page.",
    "table": "Give each configuration's median and interval.",
    "diff": "Say what became slower or hungrier between two datasets.",
    "advise": "Say which protection is cheapest at a rate of failures.",
    "train": "Fit and evaluate a model of jobs, or of bursts.",
    "predict": "Use a saved model.",
}
_INTERNAL_COMMANDS = ("rank", "agent", "launch")
# A launcher ends the job when any rank exits, so the others give the first time to speak.
_FIRST_RANK_SECONDS = 5
_ANALYSIS_LIBRARIES = "dateutil jinja2 matplotlib perfetto polars sklearn tabulate xgboost"


class _LazyGroup(click.Group):
    def list_commands(self, context: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, context: click.Context, name: str) -> click.Command | None:
        if name not in (*_COMMANDS, *_INTERNAL_COMMANDS):
            return None
        module = "import_" if name == "import" else name
        return import_module(f"{__package__}.commands.{module}").command

    def format_commands(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(exact_version())
def solvemeter() -> None:
    """What a dense MPI solve costs in time, hardware counters and joules."""


def main() -> NoReturn:
    # Imports make most of a command's objects. Collecting them costs a tenth of its start and end.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # An exit by exception lets children be ended and temporary files be removed.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(solvemeter(prog_name="solvemeter", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(BAD_INPUT)
    except click.UsageError as error:
        _fail(error.format_message(), BAD_INPUT)
    except INPUT_ERRORS as error:
        _fail(str(error), BAD_INPUT)
    except ModuleNotFoundError as error:
        if error.name not in _ANALYSIS_LIBRARIES.split():
            raise
        _fail(f"this needs {error.name}; run: pip install 'solvemeter[analysis]'", BAD_INPUT)
    except click.Abort:
        _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            raise
        if isinstance(error, OSError | MemoryError):
            _fail(str(error) or "out of memory", JOB_FAILED)
        _fail(f"internal error: {error!r}; SOLVEMETER_TRACEBACK=1 shows where", JOB_FAILED)


def _fail(message: str, exit_code: int) -> NoReturn:
    if launched_rank() == 0:
        print(f"solvemeter: {printable(message)}", file=sys.stderr, flush=True)
    else:
        time.sleep(_FIRST_RANK_SECONDS)
    sys.exit(exit_code)
