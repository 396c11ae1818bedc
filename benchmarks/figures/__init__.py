"""Programs that produce the figures in docs/performance.md. Run each with `python -m`."""
