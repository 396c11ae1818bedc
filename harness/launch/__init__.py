"""Starting processes: one module for each launcher."""
