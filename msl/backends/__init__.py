"""The formats that msl writes and reads, each behind `Backend`, `Target` and `Executable`."""
