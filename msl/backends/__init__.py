"""The formats that msl writes and reads, each behind the interface in `interface.py`."""
