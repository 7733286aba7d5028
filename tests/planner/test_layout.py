from hypothesis import assume, given
from hypothesis import strategies as st

from msl.parallel import NamedSharding
from msl.planner.checks import SHAPE_RULES, failed
from msl.planner.job import DEFAULT_ORDER
from msl.planner.traffic import dense_sizes, expert_sizes, group_axes
from tests.planner.jobs import EXPERTS, job


def groups(**keys):
    return {name: axes.groups() for name, axes in group_axes(job(**keys)).items()}


def pairs(apart):
    return [[rank, rank + apart] for rank in range(16) if not rank & apart]


def test_sixteen_ranks_with_tp_2_and_pp_4():
    assert groups(nodes=2, tp=2, pp=4, tied_embeddings=True) == {
        "tp": pairs(1),
        "dp": [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]],
        "pp": [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]],
        "embedding": [[0, 12], [1, 13], [2, 14], [3, 15]],
    }


def test_sixteen_ranks_with_context_and_experts():
    keys = EXPERTS | {"nodes": 2, "tp": 2, "cp": 2, "pp": 2, "ep": 4, "etp": 1}
    assert job(**keys).degrees == {"tp": 2, "cp": 2, "pp": 2, "dp": 2, "ep": 4, "etp": 1, "edp": 2}
    assert groups(**keys) == {
        "tp": pairs(1),
        "cp": pairs(2),
        "dp-cp": [[0, 2, 4, 6], [1, 3, 5, 7], [8, 10, 12, 14], [9, 11, 13, 15]],
        "pp": pairs(8),
        "ep": [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [12, 13, 14, 15]],
        "edp": pairs(4),
    }


def test_another_order():
    assert groups(tp=2, pp=2, order="tp-pp-dp")["dp"] == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_etp_is_tp_unless_given():
    made = groups(**EXPERTS, tp=2, ep=2)
    assert made["etp"] == made["tp"]


@given(st.permutations(DEFAULT_ORDER), *[st.sampled_from([1, 2, 4])] * 5)
def test_groups_and_the_order_check_agree_with_the_two_meshes(order, tp, cp, pp, ep, etp):
    assume(etp * ep <= tp * cp * 2)
    planned = job(**EXPERTS, tp=tp, cp=cp, pp=pp, dp=2, ep=ep, etp=etp, order=order)
    dense = NamedSharding.from_sizes(dense_sizes(planned), order)
    experts = NamedSharding.from_sizes(expert_sizes(planned), order)
    for name, axes in group_axes(planned).items():
        mesh = experts if name.startswith("e") else dense
        assert axes.groups() == mesh.groups({"etp": "tp", "edp": "dp"}.get(name, name))
    is_refused = "rank_order" in [rule.name for rule in failed(planned, SHAPE_RULES)]
    assert is_refused == (dense.groups("pp") != experts.groups("pp"))
