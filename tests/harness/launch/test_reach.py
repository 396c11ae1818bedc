"""The hosts that a launcher's command line can use."""

import shlex
from pathlib import Path

import pytest

from solvemeter.harness.launch.reach import hosts_in_reach

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]"}
ALL = ["n1", "n2", "n3"]


@pytest.mark.parametrize(
    ("line", "variables", "hosts"),
    [
        ("srun -w n3 true", {}, None),
        ("srun true", JOB, ALL),
        ("srun -w n3 true", JOB, ALL),
        ("srun -N2 -w n3 true", JOB, ALL),
        ("srun -N1 -w n3 true", JOB, ["n3"]),
        ("srun --nodes=2 --nodelist=n[2-3] true", JOB, ["n2", "n3"]),
        ("srun -N1 -w ./hosts true", JOB, ALL),
        ("srun true -N1 -w n3 --help", JOB, ALL),
        ("srun --jobid=8 true", JOB, None),
        ("srun --version", {}, []),
        ("sbatch --wait job.sh", JOB, None),
        ("qsub -V job.sh", {}, None),
        ("bsub -K true", {}, None),
        ("blaunch true", {}, None),
        ("mpiexec -n 2 true", {}, []),
        ("mpirun -n 2 true", JOB, ALL),
        ("mpiexec --version", JOB, []),
        ("mpiexec.hydra -f hosts true", {}, ["a", "b"]),
        ("mpiexec --hostfile absent true", {}, None),
        ("mpiexec -H a true : -H c true", JOB, ["a", "c"]),
        ("ssh -o BatchMode=yes me@far -t ./solver -N 9", {}, ["far"]),
        ("ssh git@far git-upload-pack x", {}, []),
        ("ssh -l me far rsync --server", {}, []),
        ("ssh -N -L 80:a:80 far", {}, []),
        ("ssh -V", {}, []),
    ],
)
def test_the_hosts_that_a_launcher_may_use(line, variables, hosts):
    Path("work").mkdir()
    Path("work/hosts").write_text("a\nb\n")
    assert hosts_in_reach(shlex.split(line), variables, Path("work")) == hosts
