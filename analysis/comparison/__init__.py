"""Like with like: configurations, their intervals, and the ratios between them."""
