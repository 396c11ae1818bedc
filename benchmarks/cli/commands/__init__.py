"""The subcommands of `solvemeter`, with one module for each.

Each module defines a Click command named `command`, which `cli/main.py` imports on demand. The
docstrings and help texts here are also the source of docs/reference/commands.md.
"""
