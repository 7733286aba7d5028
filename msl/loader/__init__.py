"""Turns a library name, a script or a file into a Program or an Executable."""
