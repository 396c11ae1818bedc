"""Sweeps: from one TOML file to a finished dataset."""
