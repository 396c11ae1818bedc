"""Distributed dense solvers, which work on any communicator, with or without the harness.

Start with `solving.py`, which has `solve` and `factor`, and then read the loop in `methods/lu.py`.

- `systems/` supplies A and b, and `distribution/` lays them out on the process grid.
- `methods/` has the solvers, and `elimination/` has the steps that LU and IMe share.
- `resilience/` recovers from lost ranks.
- `verification/` checks x, and `diagnosis.py` finds out why a check failed.
"""
