"""What the library's algorithms share, and how they are found. None of it is public."""
