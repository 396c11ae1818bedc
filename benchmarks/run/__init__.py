"""One measured solve."""
