"""A run as a trace for other people's viewers."""
