"""The C6EnPLS dataset (doi:10.3390/fi17050203)."""
