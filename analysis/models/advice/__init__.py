"""The model behind `solvemeter advise`, which finds the cheapest fault protection for a solve.

Start at `advise` in `recommendation.py`. `evidence.py` selects the measured jobs, `costs.py` fits
scaling laws to the parts of their solves, and `expectation.py` turns those costs into an expected
time under random failures. docs/explanation/advice.md derives the formulas.
"""
