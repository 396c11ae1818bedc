"""Settling what the configuration left open, and refusing bad input before the work starts."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from mpi4py import MPI

from solvemeter.benchmarks.exit_codes import INPUT_ERRORS
from solvemeter.benchmarks.peers.libraries import load_scalapack
from solvemeter.benchmarks.run import resources
from solvemeter.benchmarks.run.problem import RunConfig
from solvemeter.harness import machine
from solvemeter.harness.launch import library as mpi
from solvemeter.harness.storage.atomic import require_writable
from solvemeter.solvers.checks.verification import check_entries
from solvemeter.solvers.distribution.collective_errors import collectively
from solvemeter.solvers.distribution.plan import Plan
from solvemeter.solvers.errors import InputError
from solvemeter.solvers.resilience import disk
from solvemeter.solvers.systems.base import System
from solvemeter.solvers.systems.stored import StoredSystem


@dataclass(frozen=True)
class Problem:
    """`config` has its grid and block filled in, so that any process can rebuild the rest."""

    config: RunConfig
    system: System
    plan: Plan

    @classmethod
    def of(cls, config: RunConfig, ranks: int) -> "Problem":
        if config.kills and config.grid:
            # Ranks past the plan's stand by.
            ranks = min(ranks, config.ranks_on(config.grid))
        system = config.open_system()
        plan = config.plan(system.size, system.nrhs, ranks)
        config.schedule(plan)
        return cls(replace(config, grid=plan.grid, block=plan.block), system, plan)


def prepare(config: RunConfig, comm: MPI.Intracomm) -> Problem:
    """Collective. Raises the same `InputError` on every rank."""
    config = replace(config, output=comm.bcast(config.output))  # The default depends on the time.
    nodes = comm.allgather(machine.node_name())
    ranks_here = nodes.count(machine.node_name())
    if config.memory_share is not None and config.size is None:
        job_bytes = comm.size * comm.allreduce(machine.total_memory_bytes() // ranks_here, MPI.MIN)
        size = resources.size_for_memory(config.memory_share, job_bytes, config.precision)
        config = replace(config, size=size)

    def check_here() -> Problem:
        _require_libraries(config)
        problem = Problem.of(config, comm.size)
        input_bytes = getattr(problem.system, "resident_bytes", 0)
        resources.require_memory(problem.plan, ranks_here, input_bytes)
        if comm.rank == 0:
            resources.require_outputs(config)
        return problem

    problem = collectively(comm, check_here, INPUT_ERRORS)
    if isinstance(problem.system, StoredSystem):
        check_entries(problem.system, problem.plan.dtype, comm)
    if config.checkpoint_dir is not None:
        collectively(
            comm, lambda: None if comm.rank else _prepare_checkpoints(problem), INPUT_ERRORS
        )
    return problem


def _require_libraries(config: RunConfig) -> None:
    if config.solver == "scalapack":
        load_scalapack()
    if config.kills:
        mpi.require_ulfm()
        if os.environ.get("OMPI_MCA_mpi_ft_enable") not in ("1", "true"):  # noqa: SIM112
            options = " ".join(mpi.ULFM_OPTIONS)
            raise InputError(f"--fault-mode kill needs ULFM turned on; give mpirun {options}")


def _prepare_checkpoints(problem: Problem) -> None:
    config, directory = problem.config, Path(problem.config.checkpoint_dir or "")
    resources.make_folder(directory)
    require_writable(directory / "checkpoint", force=True)
    if config.resume:
        disk.require_same_problem(problem.plan, problem.system.identity())
    elif config.force:
        disk.clear_checkpoints(directory)
    elif disk.checkpoints_in(directory):
        raise InputError(
            f"{directory} holds checkpoints; pass --resume to use them, or --force to start again"
        )
