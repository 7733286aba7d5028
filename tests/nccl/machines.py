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


def log_text(communicator, name="0xabc", with_graph=True, version="2.19.3+cuda12.3"):
    """What the ranks of `communicator` would print, with their lines interleaved."""
    made, channels = communicator.machine, communicator.channels
    by_rank = []
    for node, ranks in enumerate(made.node_ranks):
        for device, rank in enumerate(ranks):
            about = (
                f"comm 0x5f{rank} rank {rank} nranks {made.ranks} cudaDev {device} commId {name}"
            )
            said = [f"{about} - Init START"]
            for graph in (made.ring_graph, made.tree_graph) * with_graph:
                said.append(
                    f"Pattern {graph.pattern}, crossNic 0, nChannels {len(graph.orderings)}, "
                    f"bw {graph.speedintra:f}/{graph.speedinter:f}, "
                    f"type {graph.typeintra}/{graph.typeinter}, sameChannels {graph.samechannels}"
                )
            trees = "Trees"
            for number, (ring, tree) in enumerate(channels):
                if rank == 0:
                    listed = "".join(f" {each:3}" for each in ring[:20])
                    said.append(f"Channel {number:02}/{len(channels):02} : {listed}")
                place = ring.index(rank)
                before, after = ring[place - 1], ring[(place + 1) % len(ring)]
                said += [f"Ring {number:02} : {before} -> {rank} -> {after}"] * with_graph
                parent = next((r for r, below in enumerate(tree.children) if rank in below), -1)
                children = "/".join(map(str, [*tree.children[rank], -1, -1, -1][:3]))
                trees += f" [{number}] {children}->{rank}->{parent}"
            said += [trees, f"Channel 00/0 : {rank}[{device}] -> {after}[1] via P2P/IPC"]
            said += [f"{key} set by environment to {v}." for key, v in communicator.env.items()]
            prefix = f"node-{node}:{100 + rank}:{200 + rank} [{device}] NCCL INFO "
            by_rank.append([prefix + text for text in [*said, f"{about} - Init COMPLETE"]])
    turns = range(max(map(len, by_rank)))
    lines = [own[turn] for turn in turns for own in by_rank if turn < len(own)]
    return "\n".join([f"NCCL version {version}", *lines, ""])
