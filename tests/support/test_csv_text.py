import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.support.csv_text import csv_text


def cells(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_columns_are_the_keys_of_all_rows_and_numbers_stay_numbers():
    rows = iter([{"a": -1, "b": None}, {"c": "x,y", "a": 2.5}])
    assert csv_text(rows) == 'a,b,c\n-1,,\n2.5,,"x,y"\n'
    assert csv_text([]) == ""


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\tx", "\rx"])
def test_a_formula_is_marked_as_text(text):
    assert cells(csv_text([{text: text}])) == [[f"'{text}"], [f"'{text}"]]


@settings(max_examples=40, derandomize=True)
@given(st.text('ab,"\r\n =é'))
def test_text_reads_back_as_one_cell(tail):
    assert cells(csv_text([{"name": f"x{tail}", "n": 1}])) == [["name", "n"], [f"x{tail}", "1"]]
