from hypothesis import given, settings
from hypothesis import strategies as st

from msl.ir.columns import distinct, earliest, grouped, ints, latest, segments, sort_order

few = settings(max_examples=40, derandomize=True, deadline=None)
# Narrow keys are counted in a table, wider ones packed and sorted, and the widest not packed.
tables = st.sampled_from([1, 1000, 1 << 61]).flatmap(
    lambda most: st.lists(st.tuples(st.integers(-most, most), st.integers(-1, 0)), max_size=30)
)


@few
@given(tables)
def test_rows_are_sorted_and_grouped_as_python_does(rows):
    columns = [ints([row[column] for row in rows]) for column in range(2)]
    kinds = sorted(set(rows))
    group, first = grouped(*columns)
    assert sort_order(*columns).tolist() == sorted(range(len(rows)), key=rows.__getitem__)
    assert group.tolist() == list(map(kinds.index, rows))
    assert first.tolist() == distinct(*columns).tolist() == list(map(rows.index, kinds))


def test_the_nearest_marked_rows():
    marked = ints([0, 1, 0, 0, 1, 0]) > 0
    assert latest(marked).tolist() == [-1, 1, 1, 1, 4, 4]
    assert earliest(marked).tolist() == [1, 1, 4, 4, 4, 6]


def test_ranges_are_cut_only_where_one_begins_or_ends():
    first, widths, bounds = segments(ints([2, 5, 2]), ints([6, 5, 3]), 12)
    assert (first.tolist(), widths.tolist()) == ([0, 1, 0], [2, 2, 1])
    assert bounds.tolist() == [2, 5, 8, 10]
