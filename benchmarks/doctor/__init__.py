"""`solvemeter doctor`: what this machine offers, and whether its measurements are right.

availability.py finds the libraries, counters and meters. For `--check`, start with validation.py,
which runs the checks of counters.py, clock.py and meters.py.
"""
