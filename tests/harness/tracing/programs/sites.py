"""Calls MPI from lines whose comments name their function, while another thread wants the GIL."""

import threading

from mpi4py import MPI  # site: <module>
from mpi4py.util import pkl5

WORLD, done = MPI.COMM_WORLD, threading.Event()


def spin():
    while not done.is_set():
        compile("[x for x in range(3)]", "garbage", "eval")


def échange():
    WORLD.Barrier()  # site: échange
    WORLD.Barrier()  # site: échange
    pkl5.Intracomm(WORLD).bcast("from mpi4py's own Python")  # site: échange


threading.Thread(target=spin).start()
for _ in range(3):
    échange()
    WORLD.Barrier()  # site: <module>
done.set()
# Each of these pieces of code is freed before the next, which then gets its memory.
for blank_lines in range(20):
    exec(compile("\n" * blank_lines + "WORLD.Barrier()", "generated", "exec"))
