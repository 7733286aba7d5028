import math

import pytest

from msl.support.deadline import GRACE_SECONDS, Deadline, OutOfTime


def test_no_limit_never_passes():
    deadline = Deadline()
    assert (deadline.is_limited, deadline.seconds_left) == (False, math.inf)
    assert not deadline.has_passed() and not deadline.cut_short


def test_a_limit_of_zero_has_passed_but_allows_a_first_answer(monkeypatch):
    monkeypatch.setattr("time.monotonic", lambda: 100.0)
    deadline = Deadline(0)
    assert deadline.for_first_answer().seconds_left == GRACE_SECONDS
    assert (deadline.seconds_left, deadline.cut_short) == (0, False)
    with pytest.raises(OutOfTime):
        deadline.check()
    assert deadline.cut_short
