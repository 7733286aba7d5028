"""The oracle is only worth something if it can fail, and if its programs are right."""

import lzma
import random
from collections import Counter, defaultdict
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.handmade import block, local, step, swap_and_add, two_ranks
from tools.oracle.metrics import measure
from tools.oracle.programs import COLLECTIVES, random_program
from tools.oracle.xml_interpreter import explain, faults

CORPUS = Path(__file__).resolve().parents[3] / "shared" / "corpus" / "xml"


SWAP = block(step("s"), step("r", dst="s0", hasdep=1), talks=True)
GOOD = swap_and_add()


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_a_correct_file_has_no_faults(target):
    assert explain(GOOD, target) == []


@pytest.mark.parametrize(
    ("target", "text"),
    [
        ("msccl", '<?xml version="1.0"?>\n' + GOOD),
        ("msccl", GOOD.replace("<tb", "\t<tb")),
        ("msccl", GOOD.replace("</algo>", "")),
        ("msccl", GOOD.replace('chan="0"', 'chan="2"')),
        ("msccl", GOOD.replace('chan="0"', 'chan="1"', 1)),
        ("msccl", GOOD.replace('s_chunks="40"', 's_chunks="0"')),
        ("msccl", GOOD.replace('i_chunks="1"', 'i_chunks="2"')),
        ("azure", GOOD.replace(' outofplace="0"', "")),
        ("msccl", swap_and_add(maxBytes=0)),
        ("azure", swap_and_add(coll="custom")),
        ("msccl", two_ranks(SWAP, SWAP)),
        ("msccl", local(block(step("cpy", dst="s0", cnt=2)))),
        ("msccl", local(block(step("cpy", dst="o0", cnt=72)), chunks=72)),
        ("msccl", local(block(step("nop", wait=(0, 0)), step("cpy", dst="s0")))),
        ("msccl", local(*[block(step("cpy", dst="s0", hasdep=1))] + [block()] * 216)),
        ("rccl", two_ranks(block(step("s"), step("rrc"), talks=True))),
        ("azure", two_ranks(block(*[step("cpy", dst="s0")] * 65))),
    ],
    ids=lambda value: value if len(value) < 9 else "",
)
def test_load_faults(target, text):
    assert faults(text, target, check_result=False) == {"load"}


@pytest.mark.parametrize(
    ("cnt", "header", "hangs"),
    [
        (2, {}, False),
        (3, {}, True),
        (3, {"maxBytes": 3 << 20}, False),
        (3, {"maxBytes": (3 << 20) + 4}, True),
        (8, {"proto": "LL"}, False),
        (9, {"proto": "LL"}, True),
    ],
)
def test_fifos_are_bounded(cnt, header, hangs):
    assert faults(swap_and_add(cnt, **header)) == ({"deadlock"} if hangs else set())


def test_every_size_ignores_the_bound():
    assert faults(swap_and_add(3, maxBytes=1024), every_size=True) == {"deadlock"}


def test_ends_of_a_connection_must_agree():
    sender = block(step("s", cnt=2), talks=True)
    receiver = block(step("r", dst="s0"), step("r", dst="s1"), talks=True)
    assert faults(local(sender, other=[receiver], chunks=2)) == {"deadlock"}


def test_a_wait_needs_a_publication():
    add = block(step("re", "s0", wait=(0, 1)))
    assert faults(two_ranks(SWAP, add)) == set()
    assert faults(two_ranks(SWAP, add).replace('hasdep="1"', 'hasdep="0"')) == {"deadlock"}


def test_a_bare_nop_is_not_counted():
    writer = block(step("nop"), step("cpy", dst="s0", hasdep=1))
    assert faults(local(writer, block(step("cpy", "s0", "s1", wait=(0, 1))))) == {"deadlock"}


@pytest.mark.parametrize("seed", range(8))
def test_races_do_not_depend_on_luck(seed):
    writes = block(step("cpy", dst="s0", hasdep=1), step("cpy", dst="s1", hasdep=1))
    for racer in (
        step("cpy", "s1", "s2", wait=(0, 0)),
        step("cpy", "i0", "s1", wait=(0, 0)),
        step("cpy", "s0", "o0", wait=(0, 0)),
    ):
        assert faults(local(writes, block(racer)), seed=seed, runs=1) == {"race"}


def test_messages_order_accesses_piece_by_piece():
    def echo(source, landing, **header):
        blocks = [step("s", source, cnt=2)], [step("r", dst=landing, cnt=2)]
        relay = block(step("rcs", dst="s0", cnt=2), talks=True)
        text = local(*(block(*b, talks=True) for b in blocks), other=[relay], chunks=3, **header)
        # Rank 0 sends and receives on separate threadblocks, which only the echo orders.
        text = text.replace('id="0" send="1" recv="1"', 'id="0" send="1" recv="-1"')
        return text.replace('id="1" send="1" recv="1"', 'id="1" send="-1" recv="1"')

    assert faults(echo("i0", "i0")) == faults(echo("i1", "i0")) == set()
    assert faults(echo("i0", "i1")) == {"race"}
    assert faults(echo("i0", "i1", maxBytes=1024)) == set()


def test_a_shifted_overlap_is_a_race():
    assert faults(local(block(step("cpy", "i0", "o1", cnt=2)), chunks=3)) == {"race"}
    assert faults(local(block(step("cpy", "i0", "o1", cnt=2)), chunks=3, inplace=0)) == set()


def test_unwritten_scratch():
    assert faults(local(block(step("cpy", "s0", "s1")))) == {"unwritten"}


def test_every_admitted_placement_is_run():
    assert faults(swap_and_add(outofplace=1), "azure") == {"input-overwritten", "result"}


def test_wrong_results():
    twice = block(step("re", "s0", wait=(0, 1)), step("re", "s0"))
    assert faults(two_ranks(SWAP, twice)) == {"result"}
    assert faults(two_ranks(SWAP, twice), check_result=False) == set()
    assert faults(two_ranks(block(step("s"), step("rrs"), step("r", dst="s0"), talks=True))) == {
        "result"
    }


def test_custom_results():
    text = swap_and_add(coll="custom")
    assert faults(text, expected={(1, 0): [(0, 0), (1, 0)]}) == set()
    assert faults(text, expected={(1, 0): [(0, 0)]}) == {"result"}


def test_only_the_root_has_a_broadcast_input():
    def broadcast(landing):
        root = block(step("s"), step("cpy", dst="o0"), talks=True)
        leaf = block(step("r", dst=landing), step("cpy", landing, "o0"), talks=True)
        return two_ranks(root, other=[leaf], coll="broadcast", inplace=0)

    assert faults(broadcast("s0")) == set()
    assert faults(broadcast("i0")) == {"load", "input-overwritten"}
    assert "result" in faults(broadcast("s0"), root=1)


def test_fused_reduces():
    def adding(*reduces, **header):
        return local(block(step("cpy", dst="s0", cnt=2), *reduces), chunks=2, **header)

    add = step("re", "s0")
    assert faults(adding(*[add] * 15)) == set()
    assert faults(adding(*[add] * 16)) == {"load"}
    assert faults(adding(*[add] * 33, proto="LL")) == set()
    assert faults(adding(*[add] * 34, proto="LL")) == {"load"}
    # The last count applies to the whole run, unless hasdep cuts it.
    doubled = {(0, 1): [(0, 1)] * 2}
    assert faults(adding(step("re", "s0", cnt=2), add), expected=doubled) == {"result"}
    assert faults(adding(step("re", "s0", cnt=2, hasdep=1), add), expected=doubled) == set()


def test_a_wait_inside_a_fused_run_is_lost():
    def adder(hasdep):
        first = step("re", "i0", "s1", hasdep=hasdep)
        last = step("re", "i1", "s1", wait=(0, 0) if hasdep else (-1, -1))
        return block(step("cpy", dst="s1"), first, step("nop", wait=(0, 0)), last)

    writer = block(step("cpy", "i0", "i1", hasdep=1))
    assert faults(local(writer, adder(hasdep=1), chunks=2)) == set()
    assert faults(local(writer, adder(hasdep=0), chunks=2)) == {"race"}


def test_an_ll_send_on_rccl_outlives_its_step():
    hasty = two_ranks(block(step("s"), step("r"), talks=True), proto="LL")
    hazards = partial(faults, check_result=False, ll_send_rule=True)
    assert hazards(hasty, "rccl") == {"race"}
    assert hazards(hasty, "rccl", ll_send_rule=False) == hazards(hasty, "azure") == set()
    assert hazards(swap_and_add(proto="LL"), "rccl") == set()
    ping = block(step("s"), step("r"), talks=True)
    pong = block(step("r", dst="s0"), step("s", "s0"), talks=True)
    assert hazards(two_ranks(ping, other=[pong], proto="LL"), "rccl") == set()


def test_metrics():
    add = block(step("nop", wait=(0, 0)), step("re", "s0", wait=(0, 1)))
    figures = measure(two_ranks(SWAP, add))
    assert (figures.steps, figures.threadblocks, figures.channels, figures.waits) == (8, 4, 1, 4)
    assert (figures.chain_steps, figures.chain_hops, figures.chunks_sent) == (3, 1, (1, 1))
    assert figures.step_types == {"s": 2, "r": 2, "re": 2, "nop": 2}


def smaller_corpus_files():
    if not CORPUS.is_dir():
        yield pytest.param("", "", "", marks=pytest.mark.skip(reason="no corpus of real XML"))
        return
    for line in (CORPUS / "README.md").read_text().splitlines():
        if line.startswith("| `"):
            name, _, _, target, verdict = (cell.strip(" `") for cell in line.split("|")[1:6])
            if name.endswith(".xml") or (CORPUS / name).stat().st_size < 3000:
                yield pytest.param(name, target, verdict, id=name)


@pytest.mark.parametrize(("name", "target", "verdict"), list(smaller_corpus_files()))
def test_real_files_get_their_known_verdicts(name, target, verdict):
    data = (CORPUS / name).read_bytes()
    text = (lzma.decompress(data) if name.endswith(".xz") else data).decode()
    kinds = set() if verdict.startswith("ok") else set(verdict.split(", "))
    assert faults(text, target, runs=1) == kinds


class SequentialModel:
    """Just enough of the language to run a generated script, one transfer after another."""

    def __init__(self):
        self.memory = defaultdict(dict)
        self.labels = defaultdict(dict)

    def declare(self, name, ranks, chunk_factor, inplace, root=0, pairs=None):
        everyone, k = range(ranks), chunk_factor
        pairs = pairs or [(rank, (rank + 1) % ranks) for rank in everyone]
        sender = {destination: source for source, destination in pairs}
        inputs, outputs, terms = {
            "AllReduce": (k, k, lambda r, j: [(q, j) for q in everyone]),
            "AllGather": (k, ranks * k, lambda r, j: [divmod(j, k)]),
            "ReduceScatter": (ranks * k, k, lambda r, j: [(q, r * k + j) for q in everyone]),
            "AllToAll": (ranks * k, ranks * k, lambda r, j: [(j // k, r * k + j % k)]),
            "Broadcast": (k, k, lambda r, j: [(root, j)]),
            "Reduce": (k, k, lambda r, j: r == root and [(q, j) for q in everyone]),
            "Gather": (k, ranks * k, lambda r, j: r == root and [divmod(j, k)]),
            "Scatter": (ranks * k, k, lambda r, j: [(root, r * k + j)]),
            "SendRecv": (k, k, lambda r, j: r in sender and [(sender[r], j)]),
        }[name]
        owners = [root] if name in ("Broadcast", "Scatter") else everyone
        self.custom(
            [inputs if rank in owners else 0 for rank in everyone],
            [[terms(rank, j) for j in range(outputs)] for rank in everyone],
            inplace,
            block_sizes={"i": k * (inputs < outputs), "o": k * (outputs < inputs)},
        )

    def custom(self, inputs, outputs, inplace, block_sizes=None):
        self.outputs, self.inplace = outputs, inplace
        self.sizes = {"i": inputs, "o": [len(row) for row in outputs]}
        self.block_sizes = block_sizes or {"i": 0, "o": 0}
        for rank, count in enumerate(inputs):
            self.chunk(rank, "i", 0, count).store([[(rank, index)] for index in range(count)])

    def chunk(self, rank, buffer, index, size=1):
        assert index >= 0
        if buffer in self.sizes:
            assert index + size <= self.sizes[buffer][rank]
            if self.inplace:
                return Ref(self, rank, "both", index + rank * self.block_sizes[buffer], size)
        return Ref(self, rank, buffer, index, size)

    def note_hints(self, source, destination, sendtb=None, recvtb=None, ch=None, after=()):
        ends = [(source, sendtb, "send", destination), (destination, recvtb, "recv", source)]
        for rank, label, direction, peer in ends:
            if label is not None and source != destination:
                assert self.labels[rank, label].setdefault(direction, peer) == peer
            if label is not None and ch is not None:
                assert self.labels[rank, label].setdefault("ch", ch) == ch
        for earlier in [after] if isinstance(after, Ref) else after:
            assert earlier.ranks & {source, destination}

    def run(self, body):
        names = {name: partial(self.declare, name) for name in COLLECTIVES}
        names["Custom"] = self.custom
        names["Buffer"] = SimpleNamespace(input="i", output="o", scratch="s")
        names["Program"] = lambda *arguments, **options: nullcontext()
        exec(body, names | {"chunk": self.chunk, "fully_connected": int})


class Ref:
    def __init__(self, model, rank, buffer, index, size):
        self.model, self.rank, self.buffer, self.index, self.size = model, rank, buffer, index, size
        self.slots = model.memory[rank, buffer]

    def load(self):
        return [self.slots[self.index + j] for j in range(self.size)]

    def store(self, values):
        self.slots.update(zip(range(self.index, self.index + self.size), values, strict=True))

    def receive(self, source, values, hints):
        self.model.note_hints(source.rank, self.rank, **hints)
        self.ranks = {source.rank, self.rank}
        self.store(values)
        return self

    def copy(self, dst, buffer=None, index=None, **hints):
        if buffer is None:
            destination = Ref(self.model, dst, self.buffer, self.index, self.size)
        else:
            end = max(self.model.memory[dst, buffer], default=-1) + 1
            destination = self.model.chunk(dst, buffer, end if index is None else index, self.size)
        return destination.receive(self, self.load(), hints)

    def reduce(self, other, **hints):
        sums = [mine + theirs for mine, theirs in zip(self.load(), other.load(), strict=True)]
        return self.receive(other, sums, hints)

    def split(self, count):
        size = self.size // count
        starts = range(self.index, self.index + self.size, size)
        return [Ref(self.model, self.rank, self.buffer, start, size) for start in starts]

    def group(self, later):
        size = later.index + later.size - self.index
        return Ref(self.model, self.rank, self.buffer, self.index, size)


def assert_sequentially_correct(case):
    model = SequentialModel()
    model.run(case.body)
    n, in_file = case.instances, {}
    for rank, row in enumerate(model.outputs):
        for index, terms in enumerate(row):
            if terms:
                terms = terms if isinstance(terms, list) else [terms]
                output = model.chunk(rank, "o", index)
                assert Counter(output.load()[0]) == Counter(terms), case.script()
                for j in range(n):
                    slices = [(q, model.chunk(q, "i", i).index * n + j) for q, i in terms]
                    in_file[rank, output.index * n + j] = slices
    assert case.expected in (None, in_file)


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_seeded_programs_are_sequentially_correct(collective):
    for seed in range(40):
        assert_sequentially_correct(random_program(random.Random(seed), collective=collective))


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=False))
def test_hypothesis_can_drive_the_generator(rng):
    assert_sequentially_correct(random_program(rng))


def test_a_seed_fixes_the_script():
    assert random_program(random.Random(1)).script() == random_program(random.Random(1)).script()
