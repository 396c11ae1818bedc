"""The folder to which all processes of a run append what they measure, as it happens.

`folder.py` has the spool itself, and `events.py` declares what it holds. The package `assembly`
turns a spool into the run's HDF5 file. docs/formats.md describes the layout.
"""
