"""The arithmetic of MSCCL++'s executor."""

import math

from msl.backends.kernel import LARGEST_FLOAT16, Kernel

TYPES = "float16", "bfloat16", "float32", "int32", "uint32"
"""Those that every operation runs, on every GPU and through every way of calling the executor."""


class PlanKernel(Kernel):
    """The kernel that runs a plan whose `buffer_alignment` is `alignment`."""

    types = TYPES
    operators = ("sum",)
    depends_on_size = True  # slices are uneven, and a pipeline makes more passes

    def __init__(self, alignment: int) -> None:
        self.chunk_alignment = alignment
        self.clamp_limits = {"float16": LARGEST_FLOAT16, "bfloat16": math.inf}
