"""The library: one algorithm to a file, each a function of the same name."""
