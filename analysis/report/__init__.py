"""The self-contained HTML page of `solvemeter report`, and the figures of all commands.

Start with `chapters`, which decides which chapters the input files get. Each `*_chapter` module
builds one kind, as a list of blocks, and `page` renders them. `run_chapter` takes its blocks on
bursts from `opening`, `timeline` and the `*_sections` modules. `drawing` holds the style that all
figures share.
"""
