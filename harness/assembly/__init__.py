"""Turning what a run has recorded into its HDF5 file."""
