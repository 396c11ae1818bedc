"""Lines, fields, times and amounts, as people save them."""
