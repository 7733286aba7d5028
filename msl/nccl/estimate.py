"""The time that NCCL's own tuning model gives a call: the baseline for predictions."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from msl.nccl.communicator import Communicator
from msl.nccl.machine import searched_machine
from msl.nccl.settings import VERSION
from msl.nccl.tuning import MODELLED
from msl.topology import Topology

_communicators: WeakKeyDictionary[Topology, Communicator | None] = WeakKeyDictionary()


class Estimate(NamedTuple):
    """NCCL's choice for a call, and the time that its model predicts.

    `algorithm` is Ring or Tree. `label` names the baseline for the user.
    """

    time_us: float
    algorithm: str
    protocol: str
    label: str


def estimate(collective: str, topology: Topology, size: int) -> Estimate | None:
    """NCCL's estimate for a call of `size` bytes, counted as nccl-tests counts them.

    It is None where the model does not apply: for alltoall, gather, scatter and custom collectives,
    on AMD machines and generated topologies, and on a single rank.
    """
    if collective not in MODELLED or topology.ranks < 2:
        return None
    if topology not in _communicators:
        machine = searched_machine(topology)
        _communicators[topology] = Communicator(machine) if machine else None
    if (communicator := _communicators[topology]) is None:
        return None
    best = communicator.fastest(collective, size)
    label = f"NCCL {VERSION} tuning model"
    if communicator.machine.cc >= 90:
        label += ", NVLS off"
    return Estimate(best.time_us(size), best.algorithm, best.protocol, label)
