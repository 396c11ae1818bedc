"""The declarations of a run's settings and results.

Each field is declared once, and the command line, campaigns, HDF5 files and job table are derived
from the declarations. Start with `configuration.py` for the settings and `result.py` for the
results. `settings.py` has the annotations that they use, and validates users' values.
"""
