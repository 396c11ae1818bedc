"""Turning a spool into a run's HDF5 file, whether the run ended well or not. It needs no MPI.

Start at `saving.py`, which every command calls. `assembler.py` writes the file from the `History`
that `history.py` reads.
"""
