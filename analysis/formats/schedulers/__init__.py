"""The logs of batch systems."""
