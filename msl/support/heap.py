"""Prepares the C heap of a short process that makes many arrays of middling size."""

import numpy as np

_BYTES = 30 << 20  # glibc keeps no freed block of over 32 MiB


def reserve_heap() -> None:
    """Saves a page fault for each 4 KiB of those arrays, which is 4% of a small compile.

    Once glibc has unmapped a block, it serves smaller ones from its heap and keeps them when they
    are freed (see mallopt(3)). NumPy asks Linux for huge pages for any large array, so the second
    block leaves a heap that has them. Neither is written to, so on other systems nothing changes.
    """
    for size in _BYTES, _BYTES - (1 << 20):
        np.empty(size, np.uint8)
