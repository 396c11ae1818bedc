"""The executables: the command line, one run, comparisons."""
