"""Predicting what a job will cost, and the IPC of a burst."""
