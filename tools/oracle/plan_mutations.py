"""Small changes to a good plan's JSON. Most break it; the interpreter says which.

A mutation changes the plan that it is given, in one place unless it says otherwise, and leaves it
alone if it has no such place. `mutate` works on a copy.
"""

import copy
import json
import random
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

Object = dict[str, Any]
Mutation = Callable[[Object, random.Random], None]

SIGNALS = "signal", "rlxsignal"
WAITS = "wait", "rlxwait"
SYNCHRONISATION = *SIGNALS, *WAITS, "nop", "barrier", "flush", "sem_release", "sem_acquire"

MUTATIONS: dict[str, Mutation] = {}


def mutate(
    plan: Mapping[str, Any], rng: random.Random, names: Collection[str] = ()
) -> tuple[str, Object]:
    """A changed copy of the plan, and the name of the mutation, drawn from `names` if given."""
    text = json.dumps(plan)
    original, mutant = json.loads(text), json.loads(text)
    candidates = sorted(names or MUTATIONS)
    # A mutation can pick a place where it changes nothing, so each gets a few tries.
    for _ in range(4):
        rng.shuffle(candidates)
        for name in candidates:
            MUTATIONS[name](mutant, rng)
            if mutant != original:
                return name, mutant
    raise LookupError(f"None of these changes the plan: {', '.join(sorted(candidates))}.")


class Site(NamedTuple):
    """An operation's place: its block, and the block's or pipeline's list that holds it."""

    block: Object
    siblings: list[Object]
    position: int

    @property
    def operation(self) -> Object:
        return self.siblings[self.position]

    @property
    def name(self) -> str:
        return str(self.operation["name"])

    @property
    def spans(self) -> list[Object]:
        return [*self.operation.get("src_buff", []), *self.operation.get("dst_buff", [])]


SiteChange = Callable[[Site, random.Random], None]


def _sites(plan: Object) -> Iterator[Site]:
    for gpu in plan["gpus"]:
        for block in gpu["threadblocks"]:
            bodies = [operation["ops"] for operation in block["ops"] if "ops" in operation]
            for siblings in block["ops"], *bodies:
                for position in range(len(siblings)):
                    yield Site(block, siblings, position)


def _mutation(change: Mutation) -> Mutation:
    MUTATIONS[change.__name__] = change
    return change


def _at_one(eligible: Callable[[Site], object]) -> Callable[[SiteChange], Mutation]:
    """Registers a change that is made at one random site among the eligible."""

    def register(change: SiteChange) -> Mutation:
        def mutation(plan: Object, rng: random.Random) -> None:
            if sites := [site for site in _sites(plan) if eligible(site)]:
                change(rng.choice(sites), rng)

        mutation.__name__ = change.__name__
        return _mutation(mutation)

    return register


def _named(*names: str) -> Callable[[Site], bool]:
    return lambda site: site.name in names


def _nudged(value: int, rng: random.Random, minimum: int = 0) -> int:
    return value + 1 if value <= minimum else value + rng.choice((-1, 1))


def _swap_two(values: list[Any], rng: random.Random) -> None:
    first, second = rng.sample(range(len(values)), 2)
    values[first], values[second] = values[second], values[first]


# Synchronisation


@_at_one(_named("nop"))
def drop_nop(site: Site, rng: random.Random) -> None:
    del site.siblings[site.position]


@_at_one(_named(*SIGNALS))
def drop_signal(site: Site, rng: random.Random) -> None:
    del site.siblings[site.position]


@_at_one(_named(*WAITS))
def drop_wait(site: Site, rng: random.Random) -> None:
    del site.siblings[site.position]


@_at_one(_named("flush", "pwsf"))
def drop_flush(site: Site, rng: random.Random) -> None:
    if site.name == "pwsf":
        site.operation["name"] = "pws"
    else:
        del site.siblings[site.position]


@_at_one(_named("flush"))
def drop_flush_spans(site: Site, rng: random.Random) -> None:
    site.operation["dst_buff"] = []


@_at_one(_named("sem_release"))
def drop_release(site: Site, rng: random.Random) -> None:
    del site.siblings[site.position]


@_at_one(_named("sem_acquire"))
def drop_acquire(site: Site, rng: random.Random) -> None:
    del site.siblings[site.position]


@_at_one(_named("barrier"))
def barrier_to_nop(site: Site, rng: random.Random) -> None:
    site.siblings[site.position] = {"name": "nop"}


@_at_one(_named("barrier"))
def change_barrier(site: Site, rng: random.Random) -> None:
    key = rng.choice(("barrier_id", "num_threadblocks"))
    site.operation[key] = _nudged(site.operation[key], rng)


@_at_one(_named("signal", "wait"))
def relax(site: Site, rng: random.Random) -> None:
    site.operation["name"] = f"rlx{site.name}"


@_at_one(lambda site: site.name in SYNCHRONISATION and len(site.siblings) > 1)
def move_synchronisation(site: Site, rng: random.Random) -> None:
    others = [position for position in range(len(site.siblings)) if position != site.position]
    nearby = [position for position in others if abs(position - site.position) <= 3]
    site.siblings.insert(rng.choice(nearby), site.siblings.pop(site.position))


@_mutation
def drop_handshake(plan: Object, rng: random.Random) -> None:
    """Drops every block's n-th signal and n-th wait, which tends to leave the counters balanced."""
    by_block: dict[tuple[int, bool], list[Site]] = {}
    for site in _sites(plan):
        if site.name in SIGNALS + WAITS:
            by_block.setdefault((id(site.block), site.name in SIGNALS), []).append(site)
    nth = rng.randrange(max(map(len, by_block.values()), default=1))
    doomed = [sites[nth] for sites in by_block.values() if nth < len(sites)]
    for site in sorted(doomed, key=lambda site: site.position, reverse=True):
        del site.siblings[site.position]


@_mutation
def change_initial_value(plan: Object, rng: random.Random) -> None:
    if semaphores := [each for gpu in plan["gpus"] for each in gpu.get("semaphores", [])]:
        semaphore = rng.choice(semaphores)
        semaphore["init_value"] = _nudged(semaphore["init_value"], rng)


# Operations


@_at_one(lambda site: site.position > 0)
def swap_operations(site: Site, rng: random.Random) -> None:
    site.siblings.insert(site.position - 1, site.siblings.pop(site.position))


@_at_one(lambda site: site.name not in SYNCHRONISATION)
def drop_operation(site: Site, rng: random.Random) -> None:
    del site.siblings[site.position]


@_at_one(lambda site: True)
def repeat_operation(site: Site, rng: random.Random) -> None:
    site.siblings.insert(site.position, copy.deepcopy(site.operation))


@_at_one(lambda site: site.spans)
def shift_span(site: Site, rng: random.Random) -> None:
    span = rng.choice(site.spans)
    span["index"] = _nudged(span["index"], rng)


@_at_one(lambda site: site.spans)
def resize_spans(site: Site, rng: random.Random) -> None:
    size = _nudged(site.spans[0]["size"], rng, minimum=1)
    for span in site.spans:
        span["size"] = size


@_at_one(lambda site: any("type" in span for span in site.spans))
def change_buffer(site: Site, rng: random.Random) -> None:
    span = rng.choice([span for span in site.spans if "type" in span])
    span["type"] = rng.choice([buffer for buffer in "ios" if buffer != span["type"]])


@_at_one(lambda site: any("buffer_id" in span for span in site.spans))
def change_remote_buffer(site: Site, rng: random.Random) -> None:
    span = rng.choice([span for span in site.spans if "buffer_id" in span])
    span["buffer_id"] = _nudged(span["buffer_id"], rng)


@_at_one(lambda site: len(site.operation.get("src_buff", [])) > 1)
def swap_sources(site: Site, rng: random.Random) -> None:
    _swap_two(site.operation["src_buff"], rng)


@_at_one(lambda site: len(site.operation.get("channel_ids", [])) > 1)
def swap_channels(site: Site, rng: random.Random) -> None:
    _swap_two(site.operation["channel_ids"], rng)


@_at_one(lambda site: site.operation.get("channel_ids"))
def change_channel(site: Site, rng: random.Random) -> None:
    ids = site.operation["channel_ids"]
    position = rng.randrange(len(ids))
    ids[position] = _nudged(ids[position], rng)


@_at_one(lambda site: site.spans)
def change_slice(site: Site, rng: random.Random) -> None:
    slicing = site.operation.setdefault("tbg_info", {"tb_id": 0, "tbg_size": 1})
    if slicing["tbg_size"] > 1 and rng.random() < 0.5:
        slicing["tb_id"] = (slicing["tb_id"] + rng.choice((-1, 1))) % slicing["tbg_size"]
    else:
        slicing["tbg_size"] = _nudged(slicing["tbg_size"], rng, minimum=slicing["tb_id"] + 1)


@_at_one(lambda site: "tbg_info" in site.operation)
def drop_slice(site: Site, rng: random.Random) -> None:
    del site.operation["tbg_info"]


@_at_one(_named("pipeline"))
def change_passes(site: Site, rng: random.Random) -> None:
    passes = site.operation["iter_context"]
    if rng.random() < 0.5:
        passes["unit_size"] *= rng.choice((2, 3))
    else:
        passes["num_chunks"] = _nudged(passes["num_chunks"], rng)


# Tables and the plan as a whole


@_mutation
def swap_peers(plan: Object, rng: random.Random) -> None:
    tables = [each.get("connected_to", []) for gpu in plan["gpus"] for each in gpu["channels"]]
    if tables := [peers for peers in tables if len(set(peers)) > 1]:
        _swap_two(rng.choice(tables), rng)


@_mutation
def shrink_scratch(plan: Object, rng: random.Random) -> None:
    """On every rank."""
    for gpu in plan["gpus"]:
        gpu["scratch_chunks"] = max(0, gpu["scratch_chunks"] - 1)


@_mutation
def toggle_double_scratch(plan: Object, rng: random.Random) -> None:
    plan["use_double_scratch_buffer"] = not plan.get("use_double_scratch_buffer", False)


@_mutation
def toggle_reuse(plan: Object, rng: random.Random) -> None:
    plan["reuse_resources"] = not plan.get("reuse_resources", False)


@_mutation
def toggle_in_place(plan: Object, rng: random.Random) -> None:
    plan["inplace"] = not plan["inplace"]


@_mutation
def toggle_protocol(plan: Object, rng: random.Random) -> None:
    plan["protocol"] = "Simple" if plan["protocol"] == "LL" else "LL"
