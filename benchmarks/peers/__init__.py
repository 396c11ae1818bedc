"""The `compare` command, which times solvemeter's solvers against ScaLAPACK, HPL and DGEMM.

Start with compare.py, which tunes the competitors and times them in rounds. competitors.py and
hpl.py run each program, and gemm.py is the MPI program that measures DGEMM.
"""
