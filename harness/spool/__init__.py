"""The spool: a directory to which all processes of a run append what they measure.

A run that is killed leaves its spool, so its measurements survive. Start at `directory.py`, which
has the class `Spool`; `events.py` declares the events in it. The package `assembly` turns a spool
into the run's HDF5 file. docs/reference/formats.md describes the layout.
"""
