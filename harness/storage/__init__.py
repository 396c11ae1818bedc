"""Reading and writing solvemeter's HDF5 files, and saving any output safely.

Start at `run_file.py` for the file of one run, which builds on `hdf5.py`. `output.py` reserves an
output's name and writes the file atomically. Nothing in this package starts MPI.
"""
