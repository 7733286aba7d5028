"""A job's tensor, pipeline and data parallel sizes, and one rank's view of their mesh."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Self

from msl.diagnostics import bad_mesh
from msl.parallel.sharding import NamedSharding, checked_size

_AXES = "tp", "pp", "dp"

# Not a ContextVar: a thread can be started with a copy of its parent's context.
_bound = threading.local()


@dataclass(frozen=True)
class ParallelConfig:
    """A job's tensor, pipeline and data parallel sizes, and each tensor parallel rank's device."""

    tp_size: int
    pp_size: int
    dp_size: int
    devices: Sequence[int]

    def __post_init__(self) -> None:
        for field in (f"{axis}_size" for axis in _AXES):
            object.__setattr__(self, field, checked_size(getattr(self, field), field))
        if not isinstance(self.devices, Iterable):
            raise bad_mesh(f"devices must be a list of device indices, not {self.devices!r}")
        object.__setattr__(self, "devices", tuple(self.devices))
        if len(self.devices) != self.tp_size:
            raise bad_mesh(
                f"devices must have one entry for each tp rank: tp_size is {self.tp_size}, "
                f"but it has {len(self.devices)}"
            )
        for device in self.devices:
            if isinstance(device, bool) or not isinstance(device, Integral):
                raise bad_mesh(f"devices must be integers, not {device!r}")

    @classmethod
    def single(cls, device: int) -> Self:
        return cls.tensor_parallel(device)

    @classmethod
    def tensor_parallel(cls, *devices: int) -> Self:
        if not devices:
            raise bad_mesh("tensor_parallel needs at least one device")
        return cls(len(devices), 1, 1, devices)

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size * self.dp_size

    @property
    def is_tensor_parallel(self) -> bool:
        return self.tp_size > 1

    @cached_property
    def sharding(self) -> NamedSharding:
        """The job's ranks, with the axes dp, pp and tp; tp varies fastest."""
        sizes = {"tp": self.tp_size, "pp": self.pp_size, "dp": self.dp_size}
        return NamedSharding.from_sizes(sizes, "-".join(_AXES))


@dataclass(frozen=True)
class ParallelState:
    """One rank's place in `config.sharding`."""

    config: ParallelConfig
    tp_rank: int
    pp_rank: int = 0
    dp_rank: int = 0

    def __post_init__(self) -> None:
        if not isinstance(self.config, ParallelConfig):
            raise bad_mesh(f"config must be a ParallelConfig, not {self.config!r}")
        for axis, at in self.coords.items():
            if not isinstance(at, Integral) or not 0 <= at < self.config.sharding.shape[axis]:
                raise bad_mesh(f"{axis}Rank out of range: {at!r}")

    @classmethod
    def of_rank(cls, config: ParallelConfig, global_rank: int) -> Self:
        coords = config.sharding.get_worker_coords(global_rank)
        return cls(config, *(coords[axis] for axis in _AXES))

    @property
    def coords(self) -> dict[str, int]:
        return {"tp": self.tp_rank, "pp": self.pp_rank, "dp": self.dp_rank}

    def group(self, *axes: str) -> list[int]:
        """The ranks that differ from this one only along `axes`, itself included."""
        rank = self.global_rank
        return next(group for group in self.config.sharding.groups(*axes) if rank in group)

    @property
    def global_rank(self) -> int:
        [rank] = self.config.sharding.get_ranks_by_coord(**self.coords)
        return rank

    @property
    def tp_size(self) -> int:
        return self.config.tp_size

    @property
    def device_index(self) -> int:
        return self.config.devices[self.tp_rank]

    @property
    def is_tp_root(self) -> bool:
        return self.tp_rank == 0

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.config.pp_size - 1

    @staticmethod
    def set_current(state: "ParallelState | None") -> None:
        """Binds `state` to the calling thread; None unbinds."""
        _bound.state = state

    @staticmethod
    def current() -> "ParallelState | None":
        """The calling thread's state. A new thread has none."""
        return getattr(_bound, "state", None)

    @staticmethod
    def clear_current() -> None:
        _bound.state = None
