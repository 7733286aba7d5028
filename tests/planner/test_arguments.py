from pathlib import Path

import numpy as np
import pytest

from msl import MslError
from msl.planner import check_job, plan_job, search_layouts
from msl.topology import load_topology
from tests.planner.jobs import EXAMPLES, GIB, TINY, job, tables

SMALL = TINY | {"tp": 8}


def test_each_way_to_give_the_machine_gives_the_same_plan():
    node, unset = load_topology("dgx_h100"), SMALL | {"topology": None}
    plans = [
        plan_job(tables(**SMALL, topology="dgx_h100", nodes=2), tune=False),
        plan_job(tables(**SMALL, topology=node, nodes=np.int64(2)), tune=False),
        plan_job(tables(**SMALL, nodes=2), tune=False, topology="dgx_h100"),
        plan_job(tables(**unset, nodes=4), tune=False, topology=node, nodes=2),
        plan_job(tables(**unset), tune=False, topology=node.joined(2)),
    ]
    assert plans[0].degrees["dp"] == 2 and all(plan == plans[0] for plan in plans)


def test_a_check_and_a_search_take_the_machine_too():
    wide = tables(**TINY, tp=8, cp=1, pp=2, dp=1)
    assert not all(check_job(wide)) and all(check_job(wide, nodes=2))
    assert search_layouts(wide, topology="dgx_h100", nodes=2).machine == "2xDGX_H100"


def test_a_dict_takes_bytes_paths_and_ranges():
    read = job(memory=80 * GIB, reserve=0, bucket=2.0**20, tp=range(2, 3))
    assert (read.memory, read.reserve, read.bucket, read.tp) == (80 * GIB, 0, 1 << 20, 2)
    assert job(config=Path(EXAMPLES, "mixtral.json")).model.experts == 8


@pytest.mark.parametrize(
    ("keys", "options", "words"),
    [
        ({"memory": 80}, {}, "with its unit"),
        ({"reserve": 4}, {}, "with its unit"),
        ({"topology": 8}, {}, "a name or a path"),
        ({}, {"topology": 8}, "a name, a path or a Topology"),
        ({"nodes": 2}, {"topology": "gb200_nvl72", "nodes": 15}, "at most 1,024"),
        ({}, {"nodes": "two"}, "nodes must be an integer"),
        ({}, {"nodes": 0}, "at least 1"),
        ({}, {"target": ["rccl"]}, "target"),
        ({}, {"output": 3}, "output must be the path"),
        ({}, {"output": "out", "against": 3}, "against must be the path"),
        ({}, {"output": "out", "max_channels": "2"}, "max_channels must be an integer"),
        ({}, {"node": 2}, "did you mean nodes"),
    ],
)
@pytest.mark.parametrize("function", [plan_job, search_layouts])
def test_a_wrong_argument_is_an_msl_error(function, keys, options, words):
    with pytest.raises(MslError, match=words):
        function(tables(**keys), **options)


def test_a_joined_machine_is_not_silently_joined_again():
    with pytest.raises(MslError, match="has several nodes already"):
        check_job(tables(nodes=2), topology=load_topology("dgx_a100", 2))
