"""What a process measures of itself, and how that reaches one file."""
