"""Linear systems: generated, read from files, or given by a program."""
