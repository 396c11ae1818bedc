"""The files to which a run appends while it lasts."""
