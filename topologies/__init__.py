"""Machine files: the figures of each built-in machine, with their sources."""
