"""Scripts that take the measurements in docs/explanation/performance.md.

They are not installed. Run each from the checkout's root, as `python -m benchmarks.figures.NAME`. A
script's docstring, which --help prints, says what it measures and whether it needs mpiexec.
measuring.py has their shared helpers.
"""
