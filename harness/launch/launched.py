"""What a launcher tells the processes that it started."""

import os

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Slurm sets the others too, but only an mpiexec sets these.
_MPIEXEC_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID", "PALS_RANKID")
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID")


def launched_ranks() -> int | None:
    """How many ranks a launcher says that it started, where it says so."""
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES if not _is_in_slurm_shell())
    return next((int(size) for size in sizes if size.isdecimal()), None)


def launched_rank() -> int:
    names = (*RANK_VARIABLES, "SLURM_PROCID") if is_under_launcher() else ()
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def is_under_launcher() -> bool:
    has_rank = any(name in os.environ for name in RANK_VARIABLES) and not _is_in_slurm_shell()
    return has_rank or (launched_ranks() or 1) > 1


def inherited_rank_variables() -> list[str]:
    """Those of a Slurm shell, which would make mpiexec take itself for one of its step's ranks."""
    names = os.environ if _is_in_slurm_shell() else ()
    return [n for n in names if n.startswith(("PMI_", "PMIX_")) and not n.startswith("PMIX_MCA_")]


def _is_in_slurm_shell() -> bool:
    """The shell of `srun --pty` is a task, so what is typed there has the variables of a rank."""
    if "SLURM_PTY_PORT" not in os.environ or any(n in os.environ for n in _MPIEXEC_VARIABLES):
        return False
    import psutil

    # An srun typed there passes the variable on, but its tasks have no terminal.
    try:
        task = psutil.Process(int(os.environ.get("SLURM_TASK_PID", "")))
        return task.pid != os.getpid() and task.terminal() is not None
    except (ValueError, psutil.Error):
        return True
