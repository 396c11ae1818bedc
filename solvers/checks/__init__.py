"""Judging a solution, and what follows from the verdict."""
