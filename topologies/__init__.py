"""Machine files: one table of links for each built-in machine."""
