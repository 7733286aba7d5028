"""What tuning MSCCL++ plans adds: their forms, their instances, and their conditions.

A plan can have a threadblock on every multiprocessor, and long plans are slow to build. So each
form starts from two instance counts, and only those that may yet win are varied further.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msl.backends.executable import Executable, Launch
from msl.backends.target import Target
from msl.diagnostics import bad_call, plural
from msl.topology import Topology
from msl.tuner.calls import Calls, loads_plans

PACKET_PROTOCOL, PLAIN_PROTOCOL = "LL", "Simple"
MAX_RANGE_START = (1 << 31) - 1
"""The executor reads a plan's smallest size in 32 bits."""

_WIDE_INSTANCES = 8
_SWITCHED_COLLECTIVES = "allreduce", "allgather"

_ANY_TENSORS = "the plans are safe on any tensors that are aligned to 16 bytes"
_OWN_BUFFERS = (
    "PlanCommunicator rejects zero-copy plans: allocate the buffers yourself, and hand "
    "mscclpp.Executor the file whose range in the manifest holds the call"
)
_SUMS = (
    "plans only sum; outside the switch, float16 sums stop at 65504, and a NaN in a 16-bit sum "
    "turns into the lowest value"
)
_SWITCH_ORDER = "the switch chooses the order of additions; --no-switch leaves it unused"
_TWO_EXECUTORS = "packet plans and other plans must not share an Executor, and so its scratch"


class PlanForm(NamedTuple):
    """How a plan moves data. With no field set, it is staged through scratch in one pass."""

    packets: bool = False
    zero_copy: bool = False
    switch: bool = False
    is_pipelined: bool = False
    is_shared: bool = False
    """Whether its instances share each port's request for packets, as they do in small calls."""

    @property
    def words(self) -> str:
        if self.packets:
            return "shared packets" if self.is_shared else "packets"
        route = "zero-copy" if self.zero_copy else "pipelined" if self.is_pipelined else "staged"
        return f"switch {route}" if self.switch else route


def check_plan_options(
    target: Target, topology: Topology, zero_copy: bool, switch: bool | None, channels: int | None
) -> None:
    """Raises MslError for an option that means nothing to the target, or that cannot be met."""
    if not loads_plans(target):
        if zero_copy or switch:
            flag = "--zero-copy" if zero_copy else "--switch"
            problem = f"{flag} is for --target mscclpp, and means nothing to {target.name}"
            raise bad_call("unsupported", problem)
    elif channels is not None:
        raise bad_call("unsupported", "--max-channels is for MSCCL XML, and not for plans")
    elif switch and not _has_switch(topology):
        problem = f"--switch needs one node with NVSwitch multicast, which {topology.name} is not"
        raise bad_call("unsupported", problem)


def _has_switch(topology: Topology) -> bool:
    return bool(topology.has_multicast) and (topology.node_count or 1) == 1


def forms(calls: Calls, protocol: str, is_all_pairs: bool = True) -> Iterator[PlanForm]:
    """The forms that the caller's conditions allow. Only all-pairs programs suit the switch."""
    if protocol != PLAIN_PROTOCOL:
        yield PlanForm(packets=True)
        if (calls.topology.node_count or 1) > 1:
            yield PlanForm(packets=True, is_shared=True)
        return
    suits_switch = is_all_pairs and calls.collective in _SWITCHED_COLLECTIVES
    may_switch = calls.allows_switch and suits_switch and _has_switch(calls.topology)
    for switch in (True, False) if may_switch else (False,):
        if calls.allows_zero_copy:
            yield PlanForm(zero_copy=True, switch=switch)
        yield PlanForm(switch=switch)
        yield PlanForm(switch=switch, is_pipelined=True)


def first_instances(form: PlanForm, affordable: int = _WIDE_INSTANCES) -> list[int]:
    """The instance counts that a search starts from. In a pipeline each has chunks of its own."""
    if form.is_shared:
        return [2]
    wide = min(_WIDE_INSTANCES // (4 if form.is_pipelined else 1), max(1, affordable))
    return sorted({1, 1 << (wide.bit_length() - 1)})


def max_characters(ranks: int) -> int:
    """A longer plan is slow to verify, and the executor parses it again for each new size."""
    return min(max(4 << 20, ranks << 18), 16 << 20)


def proxy_share(launches: Iterable[Launch]) -> float:
    """The share of the host proxy that these plans take of the Executor that they load most."""
    by_executor: dict[bool, list[Launch]] = {}
    for launch in launches:
        by_executor.setdefault(launch.uses_packets, []).append(launch)
    shares = (
        max(
            sum(launch.proxy_channels / launch.max_proxy_channels for launch in sharing),
            sum(launch.proxy_regions / launch.max_proxy_regions for launch in sharing),
        )
        for sharing in by_executor.values()
    )
    return max(shares, default=0.0)


def conditions(plans: Mapping[str, Executable]) -> list[dict[str, object]]:
    """What a bundle's plans ask of their caller: for each condition, its code, text and files."""
    if not plans:
        return []
    found: dict[tuple[str, str], list[str]] = {}
    widest = max(plan.resources.threadblocks for plan in plans.values())
    for path, plan in plans.items():
        for code, text in _conditions_of(plan, widest):
            found.setdefault((code, text), []).append(path)
    codes = {code for code, _ in found}
    if "new-allocations" not in codes:
        found = {("any-tensors", _ANY_TENSORS): list(plans), **found}
    packets = [path for path, plan in plans.items() if plan.resources.protocol == PACKET_PROTOCOL]
    if 0 < len(packets) < len(plans):
        found["separate-executors", _TWO_EXECUTORS] = packets
    return [{"code": code, "text": text, "files": paths} for (code, text), paths in found.items()]


def _conditions_of(plan: Executable, widest: int) -> Iterator[tuple[str, str]]:
    sums = plan.signature.collective in ("allreduce", "reduce_scatter")
    if sums:
        yield "sums", _SUMS
    needed = f"a GPU needs up to {plural(widest, 'free multiprocessor')} while a plan runs"
    yield "resident-threadblocks", needed
    for finding in plan.findings:
        # The whole bundle is checked against the proxy, but each zero-copy context takes more.
        is_settled = finding.code == "proxy-capacity" and not _is_zero_copy(plan)
        if finding.code != "resident-threadblocks" and not is_settled:
            yield finding.code, finding.diagnostic.message
        if finding.code == "switch-hardware" and sums:
            yield "switch-order", _SWITCH_ORDER
    if _is_zero_copy(plan):
        yield "own-buffers", _OWN_BUFFERS


def _is_zero_copy(plan: Executable) -> bool:
    return any(finding.code == "new-allocations" for finding in plan.findings)


def needs_own_buffers(stated: Sequence[Mapping[str, object]]) -> bool:
    """Whether a manifest's `conditions` rule out the PyTorch class."""
    return any(condition["code"] == "own-buffers" for condition in stated)
