"""A job's process groups, the calls that they make in a step, and their baseline times."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import inf
from operator import mul
from typing import NamedTuple

from msl.backends.registry import DEFAULT_TARGETS
from msl.diagnostics import Diagnostic, MslError, spans
from msl.ir.collectives import bus_factor
from msl.parallel import NamedSharding
from msl.planner.job import (
    PRECISIONS,
    Job,
    PipelineStage,
    dense_weights,
    expert_weights,
    parameters_in,
    stages_of,
)
from msl.planner.model import Mixer
from msl.planner.sharding import (
    Gathered,
    bucket_sizes,
    dense_units,
    elements_of,
    expert_units,
    rounded_up,
)
from msl.simulator.baseline import baseline, point_to_point, quick_baseline
from msl.simulator.results import Baseline
from msl.topology import Topology
from msl.topology.subsets import Part, Parts
from msl.topology.topology import route_wires

SEND = "sendrecv"
REPLICA_GROUPS = "dp", "dp-cp", "edp"
"""The groups whose ranks hold the same weights."""


class Axes(NamedTuple):
    """A kind of process group: the ranks of a mesh that differ only along the `varying` axes.

    `sizes` go fastest first. With `ends_only`, a group keeps only its first and last rank.
    """

    sizes: tuple[int, ...]
    varying: tuple[bool, ...]
    ends_only: bool = False

    def groups(self) -> list[list[int]]:
        names = [str(axis) for axis in range(len(self.sizes))]
        mesh = NamedSharding.from_sizes(dict(zip(names, self.sizes, strict=True)), names)
        groups = mesh.groups(*(n for n, varies in zip(names, self.varying, strict=True) if varies))
        return [[group[0], group[-1]] for group in groups] if self.ends_only else groups


def dense_sizes(job: Job) -> dict[str, int]:
    return {"tp": job.tp, "cp": job.cp, "ep": 1, "dp": job.data_ranks, "pp": job.pp}


def expert_sizes(job: Job) -> dict[str, int]:
    return {"tp": job.expert_split, "cp": 1, "ep": job.ep, "dp": job.edp, "pp": job.pp}


def stride(axis: str, sizes: dict[str, int], order: tuple[str, ...]) -> int:
    """The difference in rank between neighbours along `axis`."""
    return math.prod(sizes[name] for name in order[: order.index(axis)])


def replica_group(job: Job) -> str:
    return "dp-cp" if job.cp > 1 else "dp"


def group_axes(job: Job) -> dict[str, Axes]:
    """Each kind of group that has more than one rank."""
    dense, experts = dense_sizes(job), expert_sizes(job)
    kinds = {name: _axes(dense, job.order, name) for name in ("tp", "cp", replica_group(job), "pp")}
    if job.model.tied_embeddings:
        kinds["embedding"] = kinds["pp"]._replace(ends_only=True)
    if job.model.expert_layers:
        for name, axis in ("ep", "ep"), ("etp", "tp"), ("edp", "dp"):
            kinds[name] = _axes(experts, job.order, axis)
    return {name: axes for name, axes in kinds.items() if any(axes.varying)}


def _axes(sizes: dict[str, int], order: tuple[str, ...], kind: str) -> Axes:
    """The Axes of a kind of group. Neighbouring axes are joined, so equal groups compare equal."""
    joined: list[int] = []
    varying: list[bool] = []
    for name in order:
        varies = name in kind.split("-")
        if varying[-1:] == [varies]:
            joined[-1] *= sizes[name]
        elif sizes[name] > 1:
            joined.append(sizes[name])
            varying.append(varies)
    return Axes(tuple(joined), tuple(varying))


class GroupCall(NamedTuple):
    """A collective call that one kind of group makes.

    `size` is the whole buffer in bytes, as nccl-tests prints it.
    """

    group: str
    collective: str
    size: int
    precision: str
    inplace: bool
    purpose: str
    possible: range | None = None
    """The sizes that the real call could have, if the job does not settle it."""

    @property
    def sizes(self) -> range:
        """The sizes that the real call could have. They are all multiples of the step."""
        return self.possible or range(self.size, self.size + 1, self.size)

    @property
    def sums(self) -> bool:
        return self.collective in ("allreduce", "reduce_scatter")

    def bytes_sent(self, ranks: int) -> float:
        """The bytes that each of the group's `ranks` sends."""
        return self.size * bus_factor(self.collective, ranks)


_CallCounts = Iterator[tuple[GroupCall, int]]


def stage_calls(job: Job, stage: PipelineStage) -> dict[GroupCall, int]:
    """How often each call is made. Of a send and its receive, the send is counted."""
    counts: dict[GroupCall, int] = {}
    for calls in (
        _tensor(job, stage),
        _context(job, stage),
        _replicas(job, stage, replica_group(job)),
        _pipeline(job, stage),
        _experts(job, stage),
        _replicas(job, stage, "edp"),
    ):
        for call, count in calls:
            if count and call.size:
                counts[call] = counts.get(call, 0) + count
    return counts


def stream_of(job: Job, call: GroupCall) -> str:
    """The name of the call's stream. Calls on one stream never overlap.

    FSDP2 gathers on one stream and reduces on another.
    """
    if job.zero == 3 and call.group in REPLICA_GROUPS:
        return f"{call.group} {call.collective}"
    return call.group


def bucket_parameters(job: Job, ranks: int) -> int:
    """The parameters in a gradient bucket: Megatron's default, unless the job gives a size."""
    if job.bucket is None:
        return max(40_000_000, 1_000_000 * ranks)
    return max(1, job.bucket // PRECISIONS[job.gradient_precision])


def _replicas(job: Job, stage: PipelineStage, group: str) -> _CallCounts:
    """The calls that keep the weights of a group's replicas equal."""
    of_experts = group == "edp"
    ranks = job.edp if of_experts else job.replicas
    if ranks > 1 and job.zero == 3:
        units = expert_units(job, stage) if of_experts else dense_units(job, stage)
        yield from _unit_calls(job, group, ranks, units)
    elif ranks > 1:
        weights = expert_weights(job, stage) if of_experts else dense_weights(job, stage)
        yield from _bucket_calls(job, group, ranks, parameters_in(weights))


def _unit_calls(job: Job, group: str, ranks: int, units: Iterable[Gathered]) -> _CallCounts:
    """FSDP2 copies its shard into the buffer that it gathers, and reduces into a new one."""
    for unit, copies, gathers in units:
        planned, possible = elements_of(unit, ranks)
        count = copies * job.microbatches
        gather = _call(group, "allgather", planned, job.precision, "weights")
        scatter = _call(group, "reduce_scatter", planned, job.gradient_precision, "gradients")
        yield _uncertain(gather, possible)._replace(inplace=True), gathers * count
        yield _uncertain(scatter, possible), count


def _bucket_calls(job: Job, group: str, ranks: int, parameters: int) -> _CallCounts:
    gradients = job.gradient_precision
    padding = math.lcm(ranks, 128) if job.zero else 1  # shards of a bucket are padded
    bucket = rounded_up(bucket_parameters(job, ranks), padding)
    full, rest = divmod(rounded_up(parameters, padding), bucket)
    for planned, count, last in (bucket, full, ""), (rest, 1, ", last bucket"):
        if not (planned and count):
            continue
        possible = bucket_sizes(job, planned, padding)
        collective = "reduce_scatter" if job.zero else "allreduce"
        reduce = _call(group, collective, planned, gradients, f"gradients{last}")
        reductions = count * (job.microbatches if job.zero == 2 else 1)
        yield _uncertain(reduce, possible)._replace(inplace=True), reductions
        if job.zero:
            gather = _call(group, "allgather", planned, job.precision, f"weights{last}")
            yield _uncertain(gather, possible)._replace(inplace=True), count


def _uncertain(call: GroupCall, elements: range) -> GroupCall:
    each = PRECISIONS[call.precision]
    sizes = range(elements.start * each, elements[-1] * each + 1, elements.step * each)
    return call._replace(possible=sizes)


def _tensor(job: Job, stage: PipelineStage) -> _CallCounts:
    if job.tp == 1:
        return
    model, microbatches = job.model, job.microbatches
    forwards = _forward_passes(job)
    activations = job.tokens * model.width
    blocks = microbatches * sum(count * layer.split_blocks for layer, count in stage.layers)
    if job.sequence_parallel:
        gathers = blocks * (forwards + (2 if job.regather else 1))
        yield _call("tp", "allgather", activations, job.precision, "layers"), gathers
        yield (
            _call("tp", "reduce_scatter", activations, job.precision, "layers"),
            blocks * (forwards + 1),
        )
        unsplit = sum(n * model.unsplit_parameters(layer) for layer, n in stage.layers)
        yield _call("tp", "allreduce", unsplit, job.gradient_precision, "norm gradients"), 1
    else:
        yield (
            _call("tp", "allreduce", activations, job.precision, "layers"),
            blocks * (forwards + 1),
        )
    if job.split_vocabulary:
        ends = stage.is_first + stage.is_last
        yield (
            _call("tp", "allreduce", activations, job.precision, "vocabulary"),
            ends * microbatches,
        )
        if stage.is_last:
            yield _call("tp", "allreduce", job.tokens, "fp32", "loss"), 3 * microbatches


def _context(job: Job, stage: PipelineStage) -> _CallCounts:
    if job.cp == 1:
        return
    for layer, count in stage.layers:
        if layer.attention:
            yield from _attention_context(job, layer.attention, count * job.microbatches)


def _attention_context(job: Job, mixer: Mixer, layers: int) -> _CallCounts:
    """The calls of cp for `layers` runs of a microbatch through this attention."""
    precision = job.precision
    forwards = 1 if job.recompute == "none" else 2  # selective recomputation repeats attention
    per_head = job.tokens * mixer.head_width
    keys, queries = per_head * mixer.kv_heads // job.tp, per_head * mixer.heads // job.tp
    if job.context == "ring":
        rounds = layers * (job.cp - 1) * (forwards + 2)
        yield _call("cp", SEND, 2 * keys, precision, "keys, values"), rounds
    elif job.context == "gather":
        gathered = job.cp * 2 * keys
        yield _call("cp", "allgather", gathered, precision, "keys, values"), layers * (forwards + 1)
        yield _call("cp", "reduce_scatter", gathered, precision, "keys, values"), layers
    else:
        for elements, purpose in (queries, "queries, outputs"), (keys, "keys, values"):
            yield _call("cp", "alltoall", elements, precision, purpose), layers * 2 * (forwards + 1)


def _pipeline(job: Job, stage: PipelineStage) -> _CallCounts:
    if job.pp == 1:
        return
    model = job.model
    sends = 2 * job.interleave - stage.is_first - stage.is_last
    passed = _call("pp", SEND, job.own_tokens * model.width, job.precision, "activations")
    yield passed, sends * job.microbatches
    if model.tied_embeddings and (stage.is_first or stage.is_last):
        table = model.embedding_parameters(job.vocabulary_split)
        yield _call("embedding", "allreduce", table, job.gradient_precision, "gradients"), 1


def _experts(job: Job, stage: PipelineStage) -> _CallCounts:
    passes = stage.expert_layers * job.microbatches * (_forward_passes(job) + 1)
    routed = rounded_up(job.model.top_k * job.own_tokens, job.ep) * job.model.routed_width
    if job.ep > 1:
        yield _call("ep", "alltoall", routed, job.precision, "tokens"), 2 * passes
    if job.expert_split > 1:
        for collective in "allgather", "reduce_scatter":
            yield (
                _call("etp", collective, job.expert_split * routed, job.precision, "tokens"),
                passes,
            )


def _call(group: str, collective: str, elements: int, precision: str, purpose: str) -> GroupCall:
    size = elements * PRECISIONS[precision]
    return GroupCall(group, collective, size, precision, collective == "allreduce", purpose)


def _forward_passes(job: Job) -> int:
    return 2 if job.recompute == "full" else 1


class GroupTraffic(NamedTuple):
    """One kind of group, and what it does in a step."""

    name: str
    parts: list[Part]
    counts: dict[GroupCall, list[int]]
    """How often a rank of each pipeline stage makes each call."""

    @property
    def ranks(self) -> int:
        return self.parts[0].topology.ranks

    def total(self, each: Mapping[GroupCall, float]) -> float:
        """The sum of `each` call's value times its count, on the stage where that is greatest."""
        stages = set(zip(*self.counts.values(), strict=True))
        values = [each[call] for call in self.counts]
        return max(sum(map(mul, row, values), 0.0) for row in stages)


class Pricer:
    """Finds a job's traffic, and predicts the stock library's time for each call.

    It caches both, as the layouts of a search have many groups and calls in common.
    """

    def __init__(self, job: Job, quick: bool = False) -> None:
        self.machine = job.topology.joined(job.nodes)
        # Without a target, any default one gives the piece sizes of a plain algorithm.
        self._target = job.target or next(iter(DEFAULT_TARGETS))
        self._baseline = quick_baseline if quick else baseline
        self._splitter = Parts(self.machine, evened=quick)
        self._parts: dict[Axes, list[Part]] = {}
        self._hops: dict[tuple[Topology, bool], list[tuple[int, int]]] = {}
        self._prices: dict[tuple[Topology, str, int, bool], Baseline] = {}

    def traffic(self, job: Job) -> list[GroupTraffic]:
        stages, axes = stages_of(job), group_axes(job)
        calls_of = {stage: stage_calls(job, stage) for stage in dict.fromkeys(stages)}
        counts: dict[str, dict[GroupCall, list[int]]] = {name: {} for name in axes}
        made = dict.fromkeys(call for calls in calls_of.values() for call in calls)
        purposes = [call.purpose for call in made]
        for call in sorted(made, key=lambda call: purposes.index(call.purpose)):
            counts[call.group][call] = [calls_of[stage].get(call, 0) for stage in stages]
        return [
            GroupTraffic(name, self._cut(axes[name]), counts[name]) for name in axes if counts[name]
        ]

    def slowest(self, job: Job, call: GroupCall, parts: Sequence[Part]) -> Baseline:
        """The call's time on the slowest of `parts`, as groups of one kind keep in step."""
        is_ring = call.collective == SEND and (call.group == "cp" or job.interleave > 1)
        price, part = max(
            ((self.price(part.topology, call, is_ring), part) for part in parts),
            key=lambda priced: priced[0].time_us,
        )
        if price.time_us == inf:
            group = f"the {call.group} group of ranks {spans(part.groups[0])}"
            problem = f"{group} lacks the links for {call.collective} in {self.machine.name}"
            raise MslError(Diagnostic("no-link", problem, None, ("try other degrees or order",)))
        return price

    def price(self, topology: Topology, call: GroupCall, is_ring: bool = False) -> Baseline:
        key = topology, call.collective, call.size, is_ring
        if key not in self._prices:
            if call.collective == SEND:
                hops = self._different_hops(topology, is_ring)
                time = max(point_to_point(topology, *hop, call.size) for hop in hops)
                self._prices[key] = Baseline(time, "one transfer on its route")
            else:
                self._prices[key] = self._baseline(
                    call.collective, topology, call.size, self._target
                )
        return self._prices[key]

    def _cut(self, axes: Axes) -> list[Part]:
        if axes not in self._parts:
            self._parts[axes] = self._splitter.of(axes.groups())
        return self._parts[axes]

    def _different_hops(self, topology: Topology, is_ring: bool) -> list[tuple[int, int]]:
        """One pair of neighbouring ranks for each kind of route between neighbours."""
        if (topology, is_ring) not in self._hops:
            onward = list(pairwise(range(topology.ranks)))
            if is_ring:
                onward.append((topology.ranks - 1, 0))
            hops = [*onward, *((dst, src) for src, dst in onward)]
            by_route = {
                tuple(wire[2:] for wire in route_wires(topology, *hop)): hop for hop in hops
            }
            self._hops[topology, is_ring] = list(by_route.values())
        return self._hops[topology, is_ring]
