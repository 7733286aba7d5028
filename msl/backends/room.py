"""Estimates, without compiling, how many copies of a program the default targets have room for."""

from math import ceil

from msl.backends.registry import DEFAULT_TARGETS

_STEPS_PER_MESSAGE = 3
"""Unfused, a message needs a send and a receive, and at worst a step that waits."""


def copies_that_fit(ranks: int, messages: int, channels: int = 1, longest: int = 0) -> int:
    """How many instances or rings surely fit every target, when each is as described.

    The busiest rank sends `messages` on `channels`, of which `longest` share one connection; by
    default they all do.
    """
    targets = DEFAULT_TARGETS.values()
    splits = ceil((longest or messages) / min(target.max_steps for target in targets))
    by_channels = min(target.channels for target in targets) // max(1, channels * splits)
    elements = min(target.max_elements for target in targets)
    by_elements = (elements - ranks) // max(1, _STEPS_PER_MESSAGE * messages)
    return min(by_channels, by_elements)
