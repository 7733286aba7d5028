"""Made-up machines for the tests, and the reference vectors."""

import json

from msl.nccl.machine import Machine


def description(orderings, nodes=1, pattern=1, cc=80, cpu="intel", **figures):
    graph = {
        "speedintra": 20,
        "speedinter": 20,
        "latencyinter": 0,
        "typeintra": "NVL",
        "typeinter": "PIX",
        "samechannels": 1,
        "orderings": [list(ordering) for ordering in orderings],
        **figures,
    }
    return {
        "nodes": nodes,
        "ranks_per_node": len(graph["orderings"][0]),
        "cc": cc,
        "cpu": cpu,
        "ring_graph": {"pattern": 4, **graph},
        "tree_graph": {"pattern": pattern, **graph},
    }


def machine(*orderings, **options):
    return Machine.from_dict(description(orderings, **options))


def golden(shared):
    return json.loads((shared / "corpus" / "nccl-golden.json").read_text())


def dump_text(rings, trees=None, ring_speed=20, tree_speed=20, spelled=str, extra=""):
    """A graph dump with the tree graph first, which a reader must not mind."""
    lines = ['<graphs version="1">']
    for number, pattern, orderings, speed in (
        (1, 1, trees or rings, tree_speed),
        (0, 4, rings, ring_speed),
    ):
        lines.append(
            f'  <graph id="{number}" pattern="{pattern}" crossnic="0" '
            f'nchannels="{len(orderings)}" speedintra="{speed}" speedinter="{speed}" '
            'typeintra="NVL" typeinter="PIX" samechannels="1">'
        )
        for ordering in orderings:
            gpus = (f'      <gpu dev="{spelled(gpu)}"/>' for gpu in ordering)
            lines += ["    <channel>", '      <net dev="9"/>', *gpus, "    </channel>"]
        lines.append("  </graph>")
    return "\n".join([*lines, f"{extra}</graphs>", ""])
