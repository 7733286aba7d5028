"""Turns what a user asks for into the calls to tune, or says why it cannot be tuned."""

from collections.abc import Iterator, Sequence

from msl.backends.msccl.targets import TARGETS, Target
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import bad_call, plural
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.support.units import format_size, whole_number
from msl.topology import Topology
from msl.tuner.calls import EITHER, IN_PLACE, OUT_OF_PLACE, Calls, common_sizes, size_unit

DEFAULT_MAX_BYTES = 1 << 30
MAX_BYTES = 1 << 40
MAX_SIZES = 100
ELEMENT_BYTES = 1, 2, 4, 8


def size_range(
    sizes: Sequence[int] | None, min_bytes: int | None, max_bytes: int | None
) -> tuple[int, int]:
    """The least and the largest size that the bundle may claim."""
    if sizes is not None and not 0 < len(sizes) <= MAX_SIZES:
        raise bad_call("bad-argument", f"give 1 to {MAX_SIZES} sizes, not {len(sizes):,}")
    listed = [whole_number(size, "a size", least=1) for size in sizes or ()]
    least, most = min(listed, default=0), max(listed, default=DEFAULT_MAX_BYTES)
    least = least if min_bytes is None else whole_number(min_bytes, "min_bytes", least=0)
    most = most if max_bytes is None else whole_number(max_bytes, "max_bytes", least=1)
    span = f"{format_size(least)} to {format_size(most)}"
    if least > most:
        raise bad_call("bad-size-range", f"no size lies from {span}", "raise --max-bytes")
    if most > MAX_BYTES:
        raise bad_call("limit", f"sizes go up to {format_size(MAX_BYTES)}, not {format_size(most)}")
    if outside := [size for size in listed if not least <= size <= most]:
        raise bad_call("bad-size-range", f"the size {format_size(outside[0])} is outside {span}")
    return least, most


def calls_to_tune(
    collectives: Sequence[str],
    topology: Topology,
    target: Target,
    sizes: Sequence[int] | None,
    bounds: tuple[int, int],
    placement: str | None,
    element_bytes: int,
    root: int | None,
) -> Iterator[Calls]:
    names = list(dict.fromkeys(_called(name, target) for name in collectives))
    rooted = [name for name in names if issubclass(COLLECTIVES[name], Rooted)]
    if not names:
        raise bad_call("bad-argument", "name at least one collective")
    if topology.ranks == 1:
        raise bad_call("bad-argument", f"{topology.name} has one rank, so there is nothing to tune")
    if element_bytes not in ELEMENT_BYTES:
        raise bad_call("bad-argument", f"element_bytes must be 1, 2, 4 or 8, not {element_bytes!r}")
    if rooted and root is None:
        problem = f"the runtime ignores the root, so a {rooted[0]} file corrupts calls with another"
        remedy = "if every such call of this size and rank count has one root, give it with --root"
        raise bad_call("fixed-root", problem, remedy)
    if root is not None and not rooted:
        raise bad_call("bad-argument", f"a root was given, but {names[0]} has none")
    for name in names:
        own_root = root if name in rooted else None
        lower_bound(name, topology, root=own_root or 0)  # refuses a machine that is in pieces
        samples = _samples(name, topology, sizes, bounds, element_bytes)
        for each in _placements(name, target, placement, name in rooted):
            yield Calls(name, topology, target, each, samples, element_bytes, own_root, bounds[1])


def _called(name: str, target: Target) -> str:
    if not (kind := isinstance(name, str) and collective_called(name)):
        raise bad_call("bad-argument", f"{name!r} is none of {', '.join(COLLECTIVES)}")
    able = [
        runtime.name
        for runtime in TARGETS.values()
        if kind.name in runtime.spellings and runtime.spellings[kind.name] not in runtime.uncalled
    ]
    if target.name not in able:
        problem = f"{target.name} has no {kind.name} call that would select a file"
        raise bad_call("unsupported", problem, f"only {' and '.join(able)} has")
    return kind.name


def _samples(
    name: str,
    topology: Topology,
    sizes: Sequence[int] | None,
    bounds: tuple[int, int],
    element_bytes: int,
) -> tuple[int, ...]:
    """Common sizes fill what `sizes` leave of the range, so that no file reaches far untested."""
    ranks = topology.ranks
    unit = size_unit(name, ranks, element_bytes)
    samples = common_sizes(unit, *bounds)
    if name == "allreduce" and ranks.bit_count() > 1 and _lacks_links(topology):
        # Only rings and packed trees fit such a machine, and they give each rank a share.
        samples = common_sizes(unit * ranks, *bounds) or samples
    if sizes is not None:
        beyond = (size for size in samples if not min(sizes) <= size <= max(sizes))
        samples = tuple(sorted({*map(int, sizes), *beyond}))
    if samples and not any(size % unit for size in samples):
        return samples
    odd = next((f"of {size} bytes" for size in samples if size % unit), "in that range")
    rule = f"with elements of {plural(element_bytes, 'byte')}, its sizes are multiples of {unit}"
    raise bad_call("bad-size-range", f"no {name} on {ranks} ranks is {odd}", rule)


def _lacks_links(topology: Topology) -> bool:
    """Judged by the first rank and the last, as all pairs would take long on many ranks."""
    ranks = range(topology.ranks)
    return not all(topology.link(a, b) for a in (0, ranks[-1]) for b in ranks if a != b)


def _placements(name: str, target: Target, wanted: str | None, is_rooted: bool) -> list[str]:
    if wanted not in (None, IN_PLACE, OUT_OF_PLACE):
        raise bad_call("bad-argument", f"placement is {IN_PLACE} or {OUT_OF_PLACE}, not {wanted!r}")
    # The ranks of a rooted call often differ in placement, and all must select the same file.
    if is_rooted and target.both_placements:
        return [EITHER]
    if name == "alltoall" and wanted == IN_PLACE and not target.inplace_alltoall:
        raise bad_call("unsupported", f"{target.name} refuses an alltoall in place")
    if wanted:
        return [wanted]
    return [OUT_OF_PLACE] if name == "alltoall" else [IN_PLACE, OUT_OF_PLACE]
