"""A proof of wide calls with arrays. It can only accept, and leaves all else to the replay."""
