"""Whether a job's layout can run: the expert-parallel checks, Megatron's rules and memory."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msl.parallel import ConstraintResult, EpConstraints, StageExperts
from msl.planner.job import PRECISIONS, Job, stages_of
from msl.planner.memory import peak_memory
from msl.planner.traffic import dense_sizes, expert_sizes, stride
from msl.support.units import format_size

_Outcome = tuple[bool, str]
"""Whether a job passes a rule, and a message that says why."""


class Rule(NamedTuple):
    """A condition that a job must meet in order to run."""

    name: str
    keys: tuple[str, ...]
    """The job's keys that can repair a failure, the likeliest first."""
    evaluate: Callable[[Job], _Outcome]


def _outcome(result: ConstraintResult) -> _Outcome:
    return result.passed, result.message


def _divides(*pairs: tuple[str, int, str, int]) -> _Outcome:
    """Whether each number divides. A pair is a name, a number, and its divisor's name and value."""
    for name, number, parts, divisor in pairs:
        if number % divisor:
            return False, f"{name}={number} not divisible by {parts}={divisor}"
    return True, ", ".join(f"{name}={n}/{parts}={d} = {n // d}" for name, n, parts, d in pairs)


def not_positive(job: Job) -> dict[str, int]:
    """The degrees that are below 1, by key."""
    values = ((key, getattr(job, key)) for key in POSITIVE.keys)
    return {key: value for key, value in values if value is not None and value < 1}


def _positive(job: Job) -> _Outcome:
    low = ", ".join(f"{key}={value}" for key, value in not_positive(job).items())
    if low:
        return False, f"{low} must be >= 1"
    return True, "every degree is at least 1"


def _experts(job: Job) -> _Outcome:
    return _outcome(EpConstraints.check_ep_divisibility(max(job.model.experts, 1), job.ep))


def _expert_width(job: Job) -> _Outcome:
    width = job.model.expert_width
    return _outcome(EpConstraints.check_expert_hidden_divisibility(width, job.expert_split))


def _devices(job: Job) -> _Outcome:
    degrees = job.data_ranks, job.tp, job.pp, job.cp
    return _outcome(EpConstraints.check_device_limit(*degrees, job.gpus))


def _stage_experts(job: Job) -> _Outcome:
    model = job.model
    if job.pp == 1 and model.expert_layers:
        return True, "pp=1: left to the memory check"
    layers = max(stage.expert_layers for stage in stages_of(job))
    sizes = model.experts, model.routed_width, model.expert_width, PRECISIONS[job.precision]
    stage = StageExperts(layers, *sizes, model.matrices)
    return _outcome(
        EpConstraints.check_ep_pp_stage_feasibility(
            stage, job.ep, job.data_ranks, job.memory / 1e9, job.zero, job.expert_split
        )
    )


def _dense_ranks(job: Job) -> _Outcome:
    ranks = job.gpus if job.dp is None else job.ranks
    return _divides(("ranks", ranks, "(tp*cp*pp)", job.tp * job.cp * job.pp))


def _expert_ranks(job: Job) -> _Outcome:
    if not job.model.experts:
        return True, "no experts"
    return _divides(("ranks", job.ranks, "(etp*ep*pp)", job.expert_split * job.ep * job.pp))


def _order(job: Job) -> _Outcome:
    order = "-".join(job.order)
    meshes = [dense_sizes(job)]
    if job.model.experts:
        meshes.append(expert_sizes(job))
    for sizes in meshes:
        for axis, size in sizes.items():
            if size > 1 and axis not in job.order:
                return False, f"order {order} leaves out {axis}, of size {size}"
    strides = [stride("pp", sizes, job.order) for sizes in meshes if job.pp > 1]
    if len(set(strides)) > 1 and _expert_ranks(job)[0]:
        apart = f"{strides[0]} ranks apart for dense layers, but {strides[1]} for experts"
        return False, f"in order {order}, pipeline stages are {apart}"
    return True, f"{order}, fastest first"


def _tensor_split(job: Job) -> _Outcome:
    model = job.model
    mixers = [mixer for layer in model.layer_counts for mixer in layer.mixers]
    sizes = [("heads", mixer.heads) for mixer in mixers]
    sizes += (("kv_heads", mixer.kv_heads) for mixer in mixers)
    sizes += sorted(
        ("shared_width" if layer.has_experts else "ffn_width", layer.mlp_width)
        for layer in model.layer_counts
        if layer.mlp_width
    )
    return _divides(*((name, number, "tp", job.tp) for name, number in dict.fromkeys(sizes)))


def _sequence_split(job: Job) -> _Outcome:
    pairs = [("sequence", job.sequence, "cp", job.cp)]
    if job.cp > 1 and job.context == "ulysses":
        attending = filter(None, (layer.attention for layer in job.model.layer_counts))
        for kv_heads in sorted({mixer.kv_heads for mixer in attending}):
            pairs.append(("kv_heads", kv_heads, "(tp*cp)", job.tp * job.cp))
    elif job.cp > 1:  # a rank takes one early and one late slice, to balance causal attention
        pairs = [("sequence", job.sequence, "(2*cp)", 2 * job.cp)]
    if job.splits_sequence:
        pairs.append(("sequence", job.sequence, "(tp*cp)", job.tp * job.cp))
    return _divides(*pairs)


def _layer_split(job: Job) -> _Outcome:
    layers, chunks = len(job.model.layers), job.pp * job.interleave
    parts = "pp" if job.interleave == 1 else "(pp*interleave)"
    if job.interleave > 1 and job.pp == 1:
        return False, f"interleave={job.interleave} needs pp above 1"
    if job.uneven_stages and layers % chunks:
        if layers < chunks:
            return False, f"layers={layers} are fewer than {parts}={chunks}"
        return True, f"layers={layers}/{parts}={chunks} = {layers // chunks} or one more"
    return _divides(("layers", layers, parts, chunks))


def _batch_split(job: Job) -> _Outcome:
    pairs = [("batch", job.batch, "(dp*micro_batch)", job.data_ranks * job.micro_batch)]
    if job.interleave > 1:
        pairs.append(("microbatches", job.microbatches, "pp", job.pp))
    return _divides(*pairs)


def _memory(job: Job) -> _Outcome:
    memory = peak_memory(job)
    capacity = format_size(job.memory, rounded=True)
    needs = f"stage {memory.stage} needs {format_size(memory.total, rounded=True)}"
    if memory.total <= job.memory:
        return True, f"{needs} of {capacity}"
    return False, f"{needs}, but a GPU has {capacity}: {memory.summary}"


POSITIVE = Rule("positive_degrees", ("tp", "cp", "pp", "dp", "ep", "etp", "interleave"), _positive)
"""The other rules need this one to hold."""

SHAPE_RULES = (
    Rule("ep_divisibility", ("ep",), _experts),
    Rule("expert_hidden_divisibility", ("etp",), _expert_width),
    Rule("device_limit", ("dp", "tp", "pp", "cp", "nodes"), _devices),
    Rule("dense_ranks", ("tp", "pp", "cp", "nodes"), _dense_ranks),
    Rule("expert_ranks", ("ep", "etp", "pp", "nodes"), _expert_ranks),
    Rule("rank_order", ("order",), _order),
    Rule("tensor_split", ("tp",), _tensor_split),
    Rule("sequence_split", ("cp", "tp", "sequence"), _sequence_split),
    Rule("layer_split", ("pp", "interleave", "uneven_stages"), _layer_split),
    Rule("batch_split", ("batch", "micro_batch", "interleave"), _batch_split),
)

_MEMORY_SAVING_KEYS = "zero", "recompute", "micro_batch", "sequence_parallel", "nodes"
MEMORY_RULES = (
    Rule("ep_pp_stage_feasibility", ("ep", "pp", "etp", "zero"), _stage_experts),
    Rule("memory", ("tp", "pp", "cp", "ep", "etp", *_MEMORY_SAVING_KEYS), _memory),
)

RULES = *SHAPE_RULES, *MEMORY_RULES


def failed(job: Job, rules: tuple[Rule, ...] = RULES) -> Iterator[Rule]:
    """The rules that the job fails, evaluated one at a time."""
    return (rule for rule in rules if not rule.evaluate(job)[0])


def passes(job: Job, rules: tuple[Rule, ...] = RULES) -> bool:
    return next(failed(job, rules), None) is None
