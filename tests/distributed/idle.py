"""A rank that does nothing, in a module that a caller can import without torch."""

import os
import time


def sleep(folder, link):
    (folder / f"{os.getppid()}.{link.rank}").touch()
    time.sleep(600)
