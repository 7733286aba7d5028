"""Element types and operators, with the rounding of a GPU's reduction kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from msl.diagnostics import bad_call

Array = NDArray[Any]
ElementType = np.dtype[Any]

INTEGER_TYPES = "int8", "uint8", "int32", "uint32", "int64", "uint64"
FLOAT_TYPES = "float16", "bfloat16", "float32", "float64"
TYPES = INTEGER_TYPES + FLOAT_TYPES
OPERATORS = "sum", "prod", "min", "max"

_OTHER_TYPE_NAMES = {"half": "float16", "float": "float32", "double": "float64", "bf16": "bfloat16"}
_OTHER_TYPE_NAMES |= {f"fp{bits}": f"float{bits}" for bits in (16, 32, 64)}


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


_FUNCTIONS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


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


def _extreme(least: bool, a: Array, b: Array, out: Array) -> Array:
    # np.fmin promises nothing for zeros, and lets a signalling NaN through on some platforms.
    b_wins = ordinals(b) < ordinals(a) if least else ordinals(b) > ordinals(a)
    b_wins = (b_wins | np.isnan(a)) & ~np.isnan(b)
    bits(out)[...] = bits(a) ^ ((bits(a) ^ bits(b)) * b_wins)
    return out
