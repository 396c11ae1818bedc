"""Distributed dense solvers. They work on any communicator, with or without the harness."""
