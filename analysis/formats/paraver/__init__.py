"""Extrae's traces, in and out."""
