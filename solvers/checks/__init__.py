"""Judging a solution, and refining one that is in doubt. Start with `checking.py`."""
