import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError
from msl.emulator.diagnosis.exact import exact_product, exact_sum
from msl.emulator.numerics import (
    FLOAT_TYPES,
    as_array,
    bits,
    combine,
    differing,
    element_type,
    grid_of,
    like,
)


@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_min_and_max_ignore_one_nan_and_order_the_zeros(name):
    a, b, least, most = (
        np.array(row, element_type(name))
        for row in (
            [0.0, -0.0, np.nan, 1, np.nan, -2, np.inf],
            [-0.0, 0.0, 1, -np.nan, np.nan, -3, 5],
            [-0.0, -0.0, 1, 1, np.nan, -3, 5],
            [0.0, 0.0, 1, 1, np.nan, -2, np.inf],
        )
    )
    assert not differing(combine("min", a, b), least).any()
    assert not differing(combine("max", a, b, out=a), most).any()
    assert list(differing(least, most)) == [True, True, False, False, False, True, True]


@pytest.mark.filterwarnings("error")
def test_overflow_is_silent():
    assert combine("sum", np.int8([127]), np.int8([1])) == [-128]
    assert combine("prod", np.float16([300]), np.float16([300])) == [np.inf]


def test_bfloat16_rounds_each_sum_to_even():
    a, b = (np.array(row, element_type("bf16")) for row in ([256, 258], [1, 1]))
    assert combine("sum", a, b).tolist() == [256, 260]


def test_a_type_that_collectives_lack_is_refused():
    with pytest.raises(MslError, match="cannot reduce elements of int16"):
        element_type(np.int16)


def test_a_bfloat16_tensor_is_viewed_and_given_back():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(2, 3, dtype=torch.bfloat16, requires_grad=True)
    view = as_array(tensor.T)
    view[2, 0] = 5
    assert tensor[0, 2] == 5
    assert torch.equal(like(view, tensor), tensor.T)


def nearest(value, dtype):
    """A fraction rounded once, by integer arithmetic."""
    grid = grid_of(dtype)
    size = abs(value)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    ulp = max(Fraction(2) ** (exponent + 1 - grid.precision), Fraction(grid.smallest))
    rounded = round(value / ulp) * ulp
    return float(rounded) if abs(rounded) <= grid.largest else math.inf * (1 if value > 0 else -1)


@pytest.mark.parametrize("name", FLOAT_TYPES)
@pytest.mark.parametrize("fold", [sum, math.prod])
@given(seed=st.integers(0, 1 << 30), count=st.integers(2, 9), sparse=st.booleans())
def test_the_reference_is_rounded_once(name, fold, seed, count, sparse):
    dtype, random = element_type(name), np.random.default_rng(seed)
    terms = (
        np.frombuffer(random.bytes(count * 12 * dtype.itemsize), dtype).reshape(count, 12).copy()
    )
    if sparse:  # few bits, close together: ties and cancellation
        scales = random.integers(-grid_of(dtype).precision, 2, terms.shape)
        terms = np.ldexp(random.integers(-3, 4, terms.shape), scales).astype(dtype)
    with np.errstate(all="ignore"):
        bits(terms)[~np.isfinite(terms)] = 1
        wide = terms.astype(np.float64)
        found = (exact_sum if fold is sum else exact_product)(wide).rounded(grid_of(dtype))
    wanted = [nearest(fold(map(Fraction, column)), dtype) for column in wide.T.tolist()]
    assert found.astype(np.float64).tolist() == wanted


def test_a_sum_is_exact_where_two_doubles_are_not_enough():
    terms = np.array([[1e300, 1.0], [1.0, 2.0**-53], [1e-300, 2.0**-200], [-1e300, 0], [-1.0, 0]])
    assert exact_sum(terms).high.tolist() == [1e-300, 1 + 2.0**-52]
