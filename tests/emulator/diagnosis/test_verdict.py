from functools import cache
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError
from msl.emulator import ProcessGroup
from msl.emulator.diagnosis.error_bounds import Rules, element_errors
from msl.emulator.diagnosis.verdict import diagnose
from msl.emulator.numerics import FLOAT_TYPES, bits, combine, element_type

SEEDS = st.integers(0, 1 << 30)


def normal(ranks, dtype="float32", elements=200, seed=0):
    data = np.random.default_rng(seed).standard_normal((ranks, elements))
    return list(data.astype(element_type(dtype)))


def in_random_order(op, terms, random):
    terms = list(terms)
    while len(terms) > 1:
        first = terms.pop(-1 if random.random() < 0.7 else random.integers(len(terms)))
        terms.append(combine(op, first, terms.pop(random.integers(len(terms)))))
    return terms[0]


def awkward(random, dtype, shape):
    """Columns of ordinary numbers, any bits at all, integers, and the type's extremes."""
    raw = np.frombuffer(random.bytes(shape[0] * shape[1] * dtype.itemsize), dtype).reshape(shape)
    extremes = raw.copy()
    top = bits(np.array([np.inf], dtype))[0]
    sign = bits(np.array([-0.0], dtype))[0]
    edges = np.array(
        [0, 1, 3, top >> 1, top - 1, top - 2, top - (top & ~(top - 1)), top], top.dtype
    )
    bits(extremes)[:] = random.choice(edges, shape) | random.choice([sign, sign & 0], shape)
    scaled = random.standard_normal(shape) * 2.0 ** random.integers(-9, 9, shape)
    kinds = random.standard_normal(shape), scaled, random.integers(-300, 300, shape)
    return np.concatenate([*(kind.astype(dtype) for kind in kinds), raw, extremes], axis=1)


@pytest.mark.parametrize("name", FLOAT_TYPES)
@pytest.mark.parametrize("op", ["sum", "prod", "max"])
@given(seed=SEEDS, ranks=st.sampled_from([1, 2, 3, 4, 6, 9, 20]))
def test_no_order_is_ever_called_an_error(name, op, seed, ranks):
    random = np.random.default_rng(seed)
    terms = awkward(random, element_type(name), (ranks, 60))
    verdict = diagnose(terms, in_random_order(op, terms, random), op=op)
    assert verdict.kind != "error", str(verdict)


@pytest.mark.parametrize("name", FLOAT_TYPES)
@given(seed=SEEDS, ranks=st.sampled_from([2, 3, 6, 11]))
def test_nccls_average_is_never_called_an_error(name, seed, ranks):
    terms = awkward(np.random.default_rng(seed), element_type(name), (ranks, 20))
    ProcessGroup(range(ranks)).all_reduce(results := terms.copy(), "avg")
    verdict = diagnose(terms, results[0], op="avg")
    assert verdict.kind != "error", str(verdict)


@pytest.mark.parametrize("op", ["sum", "avg"])
@pytest.mark.parametrize(("times", "named"), [(0, (7, None)), (1, (None, None)), (2, (None, 7))])
def test_a_mistake_within_the_worst_rounding_of_many_ranks_is_still_named(op, times, named):
    terms = normal(128, "bfloat16")
    results = [
        (term * times if r == 7 else term).astype(term.dtype) for r, term in enumerate(terms)
    ]
    ProcessGroup(range(128)).all_reduce(results, op)
    verdict = diagnose(terms, results[0], op=op)
    assert (verdict.kind, verdict.missing_rank, verdict.doubled_rank) == ("rounding", *named)
    assert ("as if the input of rank 7 is" in str(verdict)) == (times != 1)


@given(seed=SEEDS, ranks=st.sampled_from([3, 8, 64]), mean=st.sampled_from([0, 1, 100]))
def test_rounding_alone_blames_no_rank(seed, ranks, mean):
    random = np.random.default_rng(seed)
    scaled = (mean + random.standard_normal((ranks, 200))) * 10 ** random.uniform(-3, 0, (ranks, 1))
    terms = scaled.astype(element_type("bfloat16"))
    assert diagnose(terms, in_random_order("sum", terms, random)).cause is None


def test_a_zero_of_the_other_sign_is_not_identical():
    inputs = np.float32([[-0.0], [0.0]])
    assert diagnose(inputs, inputs[0], op="min").kind == "identical"
    assert diagnose(inputs, inputs[1], op="min").kind == "rounding"
    assert diagnose(inputs, inputs[1], collective="broadcast").kind == "rounding"


def test_a_tolerance_tells_large_integers_apart():
    inputs = np.int64([[1 << 62], [0]])
    assert diagnose(inputs, inputs[0] + 3, tolerance=2).kind == "error"
    assert diagnose(inputs, inputs[0] - 3, tolerance=3).kind == "rounding"


@given(seed=SEEDS, ranks=st.sampled_from([2, 3, 9]))
def test_a_clamp_excuses_only_what_it_could_give(seed, ranks):
    terms = awkward(np.random.default_rng(seed), element_type("float16"), (ranks, 40))
    total, rules = terms[0], Rules("sum", clamps=True)
    for term in terms[1:]:
        total = np.clip(combine("sum", total, term), -65504, 65504)
    assert not element_errors(terms, total, rules).wrong.any()
    assert element_errors(
        np.float16([[np.inf, -np.inf], [1, 1]]), np.float16([-5, 5]), rules
    ).wrong.all()


def test_it_reads_the_lists_of_tensors_that_a_group_takes_and_gives():
    torch = pytest.importorskip("torch")
    tensors = [torch.full((2,), rank, dtype=torch.bfloat16).requires_grad_() for rank in range(2)]
    ProcessGroup([0, 1]).all_gather(out := [], tensors)
    assert diagnose(tensors, out, collective="allgather").kind == "identical"
    assert diagnose(out, tensors, collective="reduce_scatter").wrong == 2


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
@given(seed=SEEDS, ranks=st.sampled_from([4, 6, 12]))
def test_wider_accumulators_are_rounding_too(name, seed, ranks):
    terms, wide = normal(ranks, name, seed=seed), np.float64 if name == "float32" else np.float32
    halves = [
        np.sum(half, axis=0, dtype=wide).astype(terms[0].dtype) for half in (terms[:3], terms[3:])
    ]
    for observed in np.sum(terms, axis=0, dtype=wide).astype(terms[0].dtype), halves[0] + halves[1]:
        assert diagnose(terms, observed).kind == "rounding"


@pytest.mark.parametrize("ranks", [2, 3, 4, 5])
def test_for_few_ranks_the_next_number_past_every_order_is_an_error(ranks):
    terms = np.array(normal(ranks, "float64"))

    @cache
    def sums(group):
        if len(group) == 1:
            return [terms[group[0]]]
        parts = [part for n in range(len(group) - 1) for part in combinations(group[1:], n)]
        splits = [((group[0], *p), tuple(r for r in group[1:] if r not in p)) for p in parts]
        return [a + b for left, right in splits for a in sums(left) for b in sums(right)]

    exact = element_errors(terms, terms[0], Rules("sum")).exact
    results = [*sums(tuple(range(ranks))), exact]
    for edge, outwards in (np.max(results, axis=0), np.inf), (np.min(results, axis=0), -np.inf):
        assert diagnose(terms, edge).wrong == 0
        assert diagnose(terms, np.nextafter(edge, outwards)).wrong == 200


@pytest.mark.parametrize("op", ["sum", "prod"])
def test_for_many_ranks_the_bound_is_within_an_ulp_a_rank(op):
    terms = np.random.default_rng(0).uniform(0.9, 1.1, (32, 200)).astype(np.float32)
    off = element_errors(terms, terms[0], Rules(op)).exact.copy()
    bits(off)[:] += 33
    assert diagnose(terms, off, op=op).wrong == 200


def test_sums_of_whole_numbers_that_cannot_round_must_be_exact():
    terms = np.random.default_rng(0).integers(1, 1000, (40, 50)).astype(np.float32)
    assert diagnose(terms, np.nextafter(terms.sum(axis=0), np.inf)).wrong == 50


@pytest.mark.parametrize(
    ("terms", "possible", "impossible"),
    [
        ([6e4, 6e4, -6e4], [6e4, np.inf], [-np.inf, np.nan, 0]),
        ([6e4, 6e4, -6e4, -6e4], [0, np.inf, -np.inf, np.nan], [6e4]),
        ([np.inf, 1, 2], [np.inf], [3, np.nan, -np.inf, 65504]),
        ([np.inf, -np.inf, 2], [np.nan], [2, np.inf]),
        ([np.nan, 1, 2], [np.nan], [3, np.inf]),
        ([65504, 1, 0], [65504], [np.inf, np.nan]),
    ],
)
def test_infinities_and_nans_count_only_where_an_order_gives_them(terms, possible, impossible):
    inputs = np.float16(terms)[:, None]
    kinds = [diagnose(inputs, np.float16([value])).kind for value in possible + impossible]
    assert kinds == ["rounding"] * len(possible) + ["error"] * len(impossible)


def test_a_product_may_underflow_on_the_way_but_not_change_sign():
    inputs = np.float16([[1e-4], [1e-4], [1e4], [1e4]])
    kinds = [diagnose(inputs, np.float16([v]), op="prod").kind for v in (0, 1, np.inf, -1, -np.inf)]
    assert kinds == ["rounding"] * 3 + ["error"] * 2


@pytest.mark.parametrize("ranks", [2, 8, 100])
@pytest.mark.parametrize(
    ("dtype", "op"), [("float32", "sum"), ("int32", "sum"), ("float64", "prod")]
)
def test_a_missing_or_doubled_rank_is_named(ranks, dtype, op):
    terms = [(10 * t).astype(dtype) for t in normal(ranks, "float64")]
    random = np.random.default_rng(0)
    without = diagnose(terms, in_random_order(op, terms[:1] + terms[2:], random), op=op)
    twice = diagnose(terms, in_random_order(op, [*terms, terms[1]], random), op=op)
    assert (without.kind, without.missing_rank, without.doubled_rank) == ("error", 1, None)
    assert (twice.kind, twice.missing_rank, twice.doubled_rank) == ("error", None, 1)


def test_no_rank_is_blamed_without_evidence():
    terms = normal(4)
    noise = diagnose(terms, sum(terms) + 1)
    alike = diagnose([terms[0]] * 4, 3 * terms[0])
    assert (noise.kind, noise.cause) == ("error", None)
    assert (alike.missing_rank, alike.doubled_rank) == (None, None)
    assert "several ranks would fit" in alike.cause


def test_other_mistakes_are_named():
    terms = normal(4)
    mixed = np.concatenate([sum(terms[1:])[:50], sum(terms[:3])[50:]])
    assert diagnose(terms, sum(terms) / 4).cause == "the inputs were averaged, not summed"
    assert diagnose(terms, sum(terms), op="avg").cause == "the inputs were summed, not averaged"
    assert diagnose(terms, terms[2]).cause == "it is the input of rank 2 alone, not reduced"
    assert diagnose(terms, mixed).cause.endswith("0 is missing, in the first 50 wrong elements")
    assert diagnose(terms, sum(terms[:3]) / 4, op="avg").missing_rank == 3


@pytest.mark.parametrize("name", FLOAT_TYPES)
def test_an_average_may_scale_first_or_last(name):
    terms = normal(3, name)
    third, three = (terms[0].dtype.type(value) for value in (1 / 3, 3))
    for observed in (
        (terms[0] * third + terms[1] * third) + terms[2] * third,
        sum(terms[1:], terms[0]) / three,
    ):
        assert diagnose(terms, observed, op="avg").kind == "rounding"


def test_an_integer_average_goes_towards_zero():
    assert diagnose(np.int8([[-5, 5], [-2, 2]]), np.int8([-3, 3]), op="avg").kind == "identical"
    assert diagnose(np.int8([[-5, 5], [-2, 2]]), np.int8([-4, 3]), op="avg").wrong == 1


def test_the_three_kinds_against_an_emulation():
    terms = [t.reshape(10, 20) for t in normal(3)]
    emulated, other = [(terms[0] + terms[1]) + terms[2]] * 3, terms[0] + (terms[1] + terms[2])
    broken = emulated[0].copy()
    broken[4, 7] += 1
    same, near, bad = (
        diagnose(terms, seen, emulated=emulated)
        for seen in (np.array(emulated), other, [None, emulated[0], broken])
    )
    assert (same.kind, same.elements, same.differing) == ("identical", 600, 0)
    assert (near.kind, near.differing) == ("rounding", np.count_nonzero(other != emulated[0]))
    assert (bad.kind, bad.elements, bad.wrong) == ("error", 400, 1)
    assert [element[:3] for element in bad.first_wrong] == [(2, (4, 7), broken[4, 7])]


def test_a_clamped_half_is_right_only_if_the_emulation_has_it():
    inputs, clamped = np.float16([[6e4], [6e4]]), np.float16([65504])
    assert diagnose(inputs, clamped).kind == "error"
    assert diagnose(inputs, clamped, emulated=clamped).kind == "identical"


def test_other_collectives():
    terms = normal(4)
    total = sum(terms)
    assert diagnose(terms, total, collective="reduce-scatter").kind == "rounding"
    assert diagnose(terms, np.split(total, 4)[::-1], collective="ReduceScatter").wrong == 200
    assert diagnose(terms, total, collective="reduce", root=2).elements == 200
    assert diagnose(terms, np.ravel(terms), collective="allgather").kind == "identical"
    swapped = diagnose(terms, np.ravel(terms[::-1]), collective="allgather")
    assert swapped.cause == "it holds the input of rank 3, from element 0 on"


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_split_matrix_product_against_a_single_device(name):
    dtype, random = element_type(name), np.random.default_rng(0)
    a, b = (random.standard_normal(s).astype(dtype).astype("f4") for s in ((8, 512), (512, 8)))
    parts = [(a[:, k : k + 128] @ b[k : k + 128]).astype(dtype) for k in range(0, 512, 128)]
    products = a[:, :, None] * b[None]
    single = np.cumsum(products, axis=1)[:, -1].astype(dtype)
    one_term_short = np.cumsum(products, axis=1)[:, -2].astype(dtype)
    longer = {"terms": 512, "magnitudes": abs(a) @ abs(b)}
    assert diagnose(parts, single).kind == "error"
    assert diagnose(parts, single, **longer).kind == "rounding"
    assert diagnose(parts, single, tolerance=1).kind == "rounding"
    assert diagnose(parts, one_term_short, **longer).kind == "error"
    assert diagnose(parts, parts[0] + parts[1] + parts[3], **longer).missing_rank == 2


def test_tensors_are_diagnosed_like_arrays():
    torch = pytest.importorskip("torch")
    tensors = list(torch.randn(4, 50, generator=torch.Generator().manual_seed(0)).bfloat16())
    assert diagnose(tensors, torch.stack(tensors).sum(0)).kind == "rounding"
    assert diagnose(tensors, sum(tensors[1:]).float()).missing_rank == 0


@pytest.mark.parametrize(
    ("observed", "options", "words"),
    [
        (np.ones(5, "f4"), {}, "has 5 elements, which is neither the 4 of one rank nor the 8"),
        ([np.ones(4, "f4")], {}, "lists 1 rank, but there are 2"),
        ([None, None], {}, "has no rank with an output"),
        (np.full(4, 0.1), {}, "is float64, with values that float32 cannot hold"),
        (np.ones(2, "f4"), {"collective": "reduce_scatter"}, "which is not the 4 of all ranks"),
        (np.ones(4), {"collective": "scan"}, "'scan' is none of"),
        (np.ones(4), {"terms": 8}, "go together"),
        (np.ones(4), {"terms": 8, "magnitudes": np.ones(3)}, "in the inputs' shape"),
        (np.ones(4), {"terms": 8, "magnitudes": 1, "op": "max"}, "are for sums"),
        (np.ones(4), {"tolerance": np.nan}, "finite and not negative"),
    ],
)
def test_bad_arguments_are_named(observed, options, words):
    with pytest.raises(MslError, match=words):
        diagnose(np.ones((2, 4), "f4"), observed, **options)
