"""A program with two phases. Setting REGRESSION makes the second one three times as long."""

import os
import time

from mpi4py import MPI

MPI.Pcontrol(1)
time.sleep(0.3)
MPI.Pcontrol(2)
time.sleep(0.6 if "REGRESSION" in os.environ else 0.2)
MPI.COMM_WORLD.Barrier()
