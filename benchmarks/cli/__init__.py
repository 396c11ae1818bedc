"""The `solvemeter` command line. It parses options, calls the other packages, and prints results.

Start with `main.py`, which lists the subcommands. Each has a module in `commands`. `options.py` has
the options that they share, and the other modules format their output.
"""
