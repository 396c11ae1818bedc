"""Who holds what: the plan, the process grid, the local table, and messages."""
