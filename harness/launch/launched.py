"""This process's rank and the number of ranks, read from a launcher's variables without MPI."""

import os

_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
# Only an mpiexec sets these variables, whereas Slurm also sets PMIX_RANK and PMI_RANK.
_MPIEXEC_VARIABLES = ("OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID", "PALS_RANKID")
RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PALS_RANKID")


def launched_ranks() -> int | None:
    """Return the number of ranks according to the launcher's variables, or None if none is set.

    The variables of an interactive `srun --pty` shell are ignored.
    """
    sizes = (os.environ.get(name, "") for name in _SIZE_VARIABLES if not _is_in_slurm_shell())
    return next((int(size) for size in sizes if size.isdecimal()), None)


def launched_rank() -> int:
    """Return this process's rank according to the launcher's variables, or 0 without a launcher."""
    names = (*RANK_VARIABLES, "SLURM_PROCID") if is_under_launcher() else ()
    return next((int(os.environ[name]) for name in names if name in os.environ), 0)


def is_under_launcher() -> bool:
    """Return whether mpiexec or srun started this process as a rank.

    A lone task of srun counts only if it has a PMI or PMIx rank. The commands of an interactive
    `srun --pty` shell do not count.
    """
    has_rank = any(name in os.environ for name in RANK_VARIABLES) and not _is_in_slurm_shell()
    return has_rank or (launched_ranks() or 1) > 1


def inherited_rank_variables() -> list[str]:
    """Return the names of the PMI and PMIx variables inherited from an `srun --pty` shell.

    They must be removed before mpiexec starts, or it would take itself for a rank of the shell's
    job step.
    """
    names = os.environ if _is_in_slurm_shell() else ()
    return [n for n in names if n.startswith(("PMI_", "PMIX_")) and not n.startswith("PMIX_MCA_")]


def _is_in_slurm_shell() -> bool:
    """Return whether this process was started from an interactive `srun --pty` shell.

    That shell is a Slurm task, so its commands have a rank's variables without being ranks.
    """
    if "SLURM_PTY_PORT" not in os.environ or any(n in os.environ for n in _MPIEXEC_VARIABLES):
        return False
    import psutil

    # An srun started from that shell passes SLURM_PTY_PORT on, but its tasks have no terminal.
    try:
        task = psutil.Process(int(os.environ.get("SLURM_TASK_PID", "")))
        return task.pid != os.getpid() and task.terminal() is not None
    except (ValueError, psutil.Error):
        return True
