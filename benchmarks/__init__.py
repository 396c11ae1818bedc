"""The programs that users run: the command line, a measured solve, comparisons and campaigns.

Start with `cli/main.py`, which lists the commands. `run` carries out one measured solve, `peers`
times the solvers against ScaLAPACK, HPL and DGEMM, and `campaign` runs sweeps of jobs.
"""
