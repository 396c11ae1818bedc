"""The verification of a solution x: its backward errors, an estimate of its error, and refinement.

Start with `checking.py`. `residuals.py` computes residuals from the original system, and
`projections.py` checks x without reading the matrix. docs/explanation/verification.md has the
criteria.
"""
