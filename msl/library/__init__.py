"""What the library's algorithms share. None of it is public."""
