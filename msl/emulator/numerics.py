"""Element types, operators and float formats as a GPU has them, for arrays and tensors alike."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from msl.diagnostics import bad_call

Array = NDArray[Any]
ArrayLike = Any
"""A NumPy array, a CPU torch tensor, or anything else that NumPy can make an array of."""
ElementType = np.dtype[Any]

INTEGER_TYPES = "int8", "uint8", "int32", "uint32", "int64", "uint64"
FLOAT_TYPES = "float16", "bfloat16", "float32", "float64"
TYPES = INTEGER_TYPES + FLOAT_TYPES
OPERATORS = "sum", "prod", "min", "max"

_OTHER_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16"}
_OTHER_TYPE_NAMES |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}
_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_EXPONENT_BITS = np.uint64(0x7FF << 52)
_FRACTION_BITS = np.uint64((1 << 52) - 1)
_PRECISION_AND_RANGE = {
    "float16": (11, 16),
    "bfloat16": (8, 128),
    "float32": (24, 128),
    "float64": (53, 1024),
}


def element_type(kind: object) -> ElementType:
    """The type that a name, a NumPy type or a torch type stands for, if collectives take it."""
    if isinstance(kind, np.dtype) or (isinstance(kind, type) and issubclass(kind, np.generic)):
        name = np.dtype(kind).name
    else:
        name = str(kind).strip().lower().removeprefix("torch.")
        name = _OTHER_TYPE_NAMES.get(name, name)
    if name not in TYPES:
        raise bad_call("bad-argument", f"cannot reduce elements of {name}; use {', '.join(TYPES)}")
    if name == "bfloat16":
        import ml_dtypes

        brain_float: ElementType = np.dtype(ml_dtypes.bfloat16)
        return brain_float
    return np.dtype(name)


def is_float(dtype: ElementType) -> bool:
    return dtype.kind == "f" or dtype.name == "bfloat16"


def operator_named(op: object, known: tuple[str, ...] = OPERATORS) -> str:
    """The operator that a name in any case, or a member of torch's `ReduceOp`, stands for."""
    member = getattr(op, "op", op)  # an instance of `ReduceOp` wraps one
    name = str(getattr(member, "name", member)).strip().lower()
    name = "prod" if name == "product" else name
    if name not in known:
        raise bad_call("bad-argument", f"unknown operator {op!r}; use {', '.join(known)}")
    return name


def bits(values: Array) -> Array:
    """The same memory as unsigned integers."""
    return values.view(f"u{values.itemsize}")


def differing(a: Array, b: Array) -> NDArray[np.bool_]:
    """Where two arrays have other bits. All NaNs count as one, as a GPU's is not a CPU's."""
    differs: NDArray[np.bool_] = bits(a) != bits(b)
    if is_float(a.dtype) and differs.any():
        with np.errstate(all="ignore"):
            differs &= ~(np.isnan(a) & np.isnan(b))
    return differs


def combine(op: str, a: Array, b: Array, out: Array | None = None) -> Array:
    """Applies `op` once and rounds to the element type. `out` may be `a` or `b`.

    Integers wrap, and floats overflow in silence. min and max ignore a single NaN, and take -0 to
    be less than +0.
    """
    with np.errstate(all="ignore"):
        if op in ("min", "max") and is_float(a.dtype):
            return _extreme(op == "min", a, b, np.empty_like(a) if out is None else out)
        result: Array = _FUNCTIONS[op](a, b, out=out)
        return result


def integer_average(total: Array, count: int) -> Array:
    """The wrapped sum `total` over `count`, truncated toward zero."""
    wide = total.astype(np.int64 if total.dtype.kind == "i" else np.uint64)
    quotient, remainder = np.divmod(wide, count)
    result: Array = (quotient + ((wide < 0) & (remainder != 0))).astype(total.dtype)
    return result


def ordinals(values: Array) -> Array:
    """Signed integers in the order of the floats: neighbours differ by 1, with -0 just below +0."""
    signed = values.view(f"i{values.itemsize}")
    result: Array = signed ^ ((signed >> (8 * values.itemsize - 1)) & np.iinfo(signed.dtype).max)
    return result


def _extreme(is_minimum: bool, a: Array, b: Array, out: Array) -> Array:
    # np.fmin promises nothing for zeros, and lets a signalling NaN through on some platforms.
    b_wins = ordinals(b) < ordinals(a) if is_minimum else ordinals(b) > ordinals(a)
    b_wins = (b_wins | np.isnan(a)) & ~np.isnan(b)
    bits(out)[...] = bits(a) ^ ((bits(a) ^ bits(b)) * b_wins)
    return out


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def kind_of(lists: Any) -> ArrayLike:
    """The first array or tensor in a list of lists."""
    while isinstance(lists, list | tuple) and lists:
        lists = lists[0]
    return lists


def as_array(value: ArrayLike, what: str = "an array") -> Array:
    """`value` as a NumPy array. For an array or a tensor, writing to it writes to `value`."""
    if not is_tensor(value):
        if is_tensor(kind_of(value)):  # NumPy cannot read those of bfloat16, or with gradients
            value = [as_array(item, what) for item in value]
        try:
            return np.asarray(value)
        except (TypeError, ValueError) as error:
            raise bad_call("bad-argument", f"{what} is not an array: {error}") from None
    if value.device.type != "cpu":
        raise bad_call("bad-argument", f"{what} is on {value.device}; pass a copy made by .cpu()")
    torch, tensor = sys.modules["torch"], value.detach()
    try:
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.int16).numpy()).view(element_type("bfloat16"))
        return np.asarray(tensor.numpy())
    except (TypeError, RuntimeError) as error:
        raise bad_call("bad-argument", f"{what} has no NumPy view: {error}") from None


def as_tensor(array: Array) -> Any:
    """`array` as a torch tensor, on the same memory wherever torch can address that."""
    import torch

    if not array.flags.writeable or any(stride < 0 for stride in array.strides):
        array = array.copy()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def like(array: Array, model: ArrayLike) -> Any:
    """`array` as a tensor if `model` is one, so that users get back the kind that they gave."""
    return as_tensor(array) if is_tensor(model) else array


class Grid(NamedTuple):
    """The numbers that a floating-point type can hold."""

    dtype: ElementType
    precision: int
    """The number of significant bits."""
    smallest: float
    largest: float

    @property
    def roundoff(self) -> float:
        return 2.0**-self.precision

    def growth(self, roundings: int) -> float:
        """The relative error that so many roundings, one after another, can add up to."""
        return math.expm1(min(700, roundings * math.log1p(self.roundoff)))

    def ulp(self, values: Array) -> Array:
        """The spacing of the grid at each float64 value."""
        binade = (bits(np.minimum(np.abs(values), self.largest)) & _EXPONENT_BITS).view(np.float64)
        result: Array = np.maximum(binade * (2 * self.roundoff), self.smallest)
        return result

    def round(self, values: Array) -> Array:
        """The nearest numbers of this type, ties to even."""
        if self.dtype.name == "bfloat16":  # its own conversion rounds twice, through float32
            ulp = self.ulp(values)
            values = np.where(np.isfinite(values), np.rint(values / ulp) * ulp, values)
        return values.astype(self.dtype)


def grid_of(dtype: ElementType) -> Grid:
    precision, exponent = _PRECISION_AND_RANGE[dtype.name]
    largest = math.ldexp(1 - 2.0**-precision, exponent)
    return Grid(dtype, precision, math.ldexp(1, 3 - exponent - precision), largest)


def lowest_bit(values: Array) -> Array:
    """The largest power of two that divides each finite float64; infinity for zero."""
    size = np.abs(values)
    raw = bits(size)
    lowest = np.where(raw & _FRACTION_BITS, size - (raw & (raw - 1)).view(np.float64), size)
    return np.where(size == 0, np.inf, lowest)
