"""Measurement of MPI programs and commands: their phases, bursts, counters and energy.

The processes of a run append what they measure to a `spool`, and `assembly` turns the spool into
one HDF5 file. To follow a measurement, start at `recording/session.py` for a Python program,
`nodes/measure.py` for any command, or `tracing.py` for a traced MPI program.
"""
