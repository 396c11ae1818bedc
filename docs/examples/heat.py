"""Heat spreading through a plate, measured by solvemeter. Run: mpiexec -n 2 python heat.py"""

import numpy as np
from mpi4py import MPI

from solvemeter import Session

ROWS, COLUMNS, SWEEPS = 400, 800, 200

with Session("heat.h5", parameters={"sweeps": SWEEPS}) as session:
    comm = session.comm
    above = comm.rank - 1 if comm.rank > 0 else MPI.PROC_NULL
    below = comm.rank + 1 if comm.rank + 1 < comm.size else MPI.PROC_NULL
    plate = np.zeros((ROWS + 2, COLUMNS))
    plate[:, 0] = 100

    for _ in range(SWEEPS):
        with session.phase("exchange"):
            comm.Sendrecv(plate[1], above, recvbuf=plate[-1], source=below)
            comm.Sendrecv(plate[-2], below, recvbuf=plate[0], source=above)
        with session.phase("sweep"):
            vertical = plate[:-2, 1:-1] + plate[2:, 1:-1]
            plate[1:-1, 1:-1] = (vertical + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
