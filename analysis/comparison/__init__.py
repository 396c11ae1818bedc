"""Statistics over repeated jobs, for the commands `table`, `diff` and `report`.

Start with `configurations`, which groups jobs that have the same settings. `summary` builds the
output of `table`. For `diff`, `matching` pairs the jobs of two sides, `changes` computes their
ratios, and `gate` decides whether they pass. `paired` and `nodes` serve reports.
docs/explanation/statistics.md describes the methods.
"""
