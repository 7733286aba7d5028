"""NumPy views of arrays and CPU torch tensors. torch is used only if the user imported it."""

import sys
from typing import Any

import numpy as np

from msl.diagnostics import bad_call
from msl.emulator.arithmetic import Array, element_type

ArrayLike = Any
"""A NumPy array, a CPU torch tensor, or anything else that NumPy can make an array of."""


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
