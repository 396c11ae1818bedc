"""The `solvemeter` command: its subcommands, and the one place where errors become messages."""

import atexit
import gc
import io
import os
import signal
import sys
import time
from typing import NoReturn

import click

from solvemeter.analysis.formatting import printable
from solvemeter.benchmarks.cli.lazy_group import LazyGroup
from solvemeter.errors import BAD_INPUT, INPUT_ERRORS, JOB_FAILED
from solvemeter.harness.launch.launched import launched_rank
from solvemeter.version import exact_version

#: The subcommands, with their summaries for `solvemeter --help`.
_COMMANDS = {
    "run": "Solve a linear system, and measure the solve.",
    "show": "Summarise a run or a dataset, and say where time was lost.",
    "recover": "Write the result file of a job that was killed.",
    "doctor": "Check which libraries, counters and meters are available.",
    "measure": "Measure the time and energy of any command.",
    "trace": "Record the bursts, MPI calls and energy of an MPI program.",
    "monitor": "Sample this node's sensors until stopped.",
    "accounting": "Record the energy of every job of a cluster.",
    "restore": "Undo the frequency and power limits that a killed job left.",
    "compare": "Time solvemeter's solvers against ScaLAPACK, HPL and DGEMM.",
    "campaign": "Plan, submit, follow and collect a sweep of jobs.",
    "kernel": "Run a kernel whose bursts train the IPC model.",
    "import": "Read published data, traces, counters or scheduler logs.",
    "export": "Write CSV, Parquet, Paraver, Perfetto, OTF2 or SWF files.",
    "history": "List, filter and sort jobs, with their energy.",
    "report": "Write a self-contained HTML report.",
    "scaling": "Print the strong or weak scaling of traces or a campaign.",
    "table": "Tabulate each configuration's medians and their intervals.",
    "diff": "Compare time and energy before and after a change.",
    "advise": "Find the cheapest protection for a given failure rate.",
    "train": "Train and evaluate a model of job costs or of burst IPC.",
    "predict": "Predict job costs, burst IPC, or a trace's time elsewhere.",
}
#: solvemeter starts these subcommands itself, and the help does not list them.
_INTERNAL_COMMANDS = ("rank", "agent", "launch")
# A launcher terminates the job when any rank exits. After an error the other ranks therefore wait
# this long, so that rank 0 can print the message.
_FIRST_RANK_SECONDS = 5
_ANALYSIS_LIBRARIES = "dateutil jinja2 matplotlib perfetto polars sklearn tabulate xgboost"


@click.group(
    cls=LazyGroup,
    summaries=_COMMANDS,
    hidden=_INTERNAL_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(exact_version())
def solvemeter() -> None:
    """Measure what an MPI solve costs in time, hardware counters and energy.

    Run `solvemeter COMMAND --help` for a command's options. The exit code is 0 for success, 1 if
    the job ran and failed, and 2 for bad input.
    """


def main() -> NoReturn:
    """Run the command line, and exit. An error becomes a one-line message and an exit code."""
    # Most of a command's objects come from imports. Garbage collection of those objects would take
    # a tenth of the time to start and to exit.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # Exit through an exception, so that children are terminated and temporary files are removed.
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
        _fail(
            f"this command needs {error.name}; run: pip install 'solvemeter[analysis]'", BAD_INPUT
        )
    except click.Abort:
        _fail("interrupted", 128 + signal.SIGINT)
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)
    except Exception as error:
        if os.environ.get("SOLVEMETER_TRACEBACK"):
            raise
        if isinstance(error, OSError | MemoryError):
            _fail(str(error) or "out of memory", JOB_FAILED)
        _fail(f"internal error: {error!r}; set SOLVEMETER_TRACEBACK=1 for a traceback", JOB_FAILED)


def _fail(message: str, exit_code: int) -> NoReturn:
    """Print an error message on rank 0 only, and exit with the given code on every rank.

    The other ranks wait a few seconds first, so that the launcher does not terminate rank 0 before
    it has printed.
    """
    if launched_rank() == 0:
        print(f"solvemeter: {printable(message)}", file=sys.stderr, flush=True)
    else:
        time.sleep(_FIRST_RANK_SECONDS)
    sys.exit(exit_code)
