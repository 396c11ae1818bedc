"""Importers for hardware counter files: plain tables, `perf stat -x` output and LIKWID's CSV.

Start at importing.py, which detects each file's format and writes the run file. Every reader has
the functions `recognises` and `read`, and yields the frames that rows.py describes. See
docs/reference/trace-imports.md.
"""
