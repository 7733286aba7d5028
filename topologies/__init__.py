"""Machine files: the description of each built-in machine, with the source of each value."""
