"""The `run` command, which solves one linear system under measurement and saves the result.

Start with launch.py. Under the user's own launcher, every process goes straight to rank.py, and
from there to measured_solve.py. Otherwise supervisor.py starts the ranks from outside MPI, and
starts them again when restarts.py says so.
"""
