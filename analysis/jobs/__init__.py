"""The one job table, which serves our runs, published data and scheduler logs."""
