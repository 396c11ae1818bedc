"""Other programs' files, in and out. One module for each format."""
