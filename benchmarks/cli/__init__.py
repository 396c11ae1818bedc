"""The command line. It parses, calls and prints; the work is done elsewhere."""
