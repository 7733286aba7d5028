"""Which instance counts a search for plans tries next."""

from msl.tuner.evaluate import Evaluation
from msl.tuner.instances import next_instances
from tests.tuner.conftest import recipe

SIZE, MOST = 1000, 128


def searched(forms, stock=1e9):
    """The time of each plan that is tried. A form has a latency, shared work and a wire's time."""
    tried, wanted = {}, [recipe(name, instances=1) for name in forms]
    while wanted:
        for each in wanted:
            latency, work, wire = forms[each.source]
            times = {SIZE: latency + max(work / each.instances, wire)}
            can_widen = each.instances < MOST
            tried[each] = Evaluation(times, {}, can_widen=can_widen, wire_us_per_byte=wire / SIZE)
        wanted = next_instances(tried, tried, MOST, {SIZE: stock})
    return {(each.source, each.instances): found.times[SIZE] for each, found in tried.items()}


def test_a_form_that_starts_slower_but_ends_faster_is_found():
    times = searched({"early": (20, 100, 1), "late": (5, 640, 1)})
    assert min(times.items(), key=lambda item: item[1]) == (("late", 128), 10)
    assert ("early", 128) not in times


def test_a_form_is_not_widened_if_its_wire_is_slower_than_a_rival_or_the_library():
    assert ("narrow", 2) not in searched({"narrow": (1, 6400, 50), "wide": (1, 6400 / 4, 10)})
    assert list(searched({"narrow": (1, 6400, 50)}, stock=40)) == [("narrow", 1)]
