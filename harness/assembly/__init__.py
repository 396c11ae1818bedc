"""Turning a spool into a run's HDF5 file, whether the run finished or was killed.

Start at `saving.py`, which every measuring command calls. `history.py` reads the spool's events,
and `assembler.py` writes the file from them, with one module for each part of it. Nothing here
needs MPI.
"""
