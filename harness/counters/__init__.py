"""Sources of hardware counters, and the choice among them."""
