"""Writes the log that a communicator's ranks would print, in the wording of any release."""

import random

RELEASES = (
    *("2.12.12", "2.13.4", "2.14.3", "2.15.5", "2.16.5", "2.17.1", "2.18.1", "2.18.6", "2.19.3"),
    *("2.20.5", "2.21.5", "2.22.3", "2.23.4", "2.24.3", "2.26.2", "2.27.7", "2.29.2", "2.30.7"),
)


def rank_lines(
    communicator,
    release="2.19.3",
    *,
    name="0xabc",
    gpus=None,
    host="node-{node}",
    same_pids=False,
    with_graph=True,
    with_connections=True,
    split=None,
):
    """Each rank's lines. `gpus` has each rank's node and device; `split` a parent and a color."""
    made, channels = communicator.machine, communicator.channels
    version = tuple(map(int, release.split(".")))[1:]
    local = {r: (n, d) for n, node in enumerate(made.node_ranks) for d, r in enumerate(node)}
    gpus = gpus or local

    def init(rank, stage):
        device = gpus[rank][1]
        text = f"comm {name}{device} rank {rank} nranks {made.ranks} cudaDev {device}"
        text += f" nvmlDev {device}" if version >= (18, 3) else ""
        text += f" busId {device + 1}a000"
        if split and version >= (21,):
            count = " childCount 1" if version >= (29,) else " splitCount 1"
            count = count if version >= (24,) else ""
            text = f"ncclCommSplit {text} parent {split[0]}{device}{count} color {split[1]} key 0"
            if version >= (23,):
                return f"{text}- Init START" if stage == "START" else f"{text} - Init {stage}"
        elif version >= (21,):
            tag = f"[Rank {rank}] " if version >= (29,) and stage == "START" else ""
            text = f"{tag}ncclCommInitRankConfig {text}"
        return f"{text}{f' commId {name}' if version >= (16,) else ''} - Init {stage}"

    def connection(channel, sender, receiver, way):
        sides = [
            f"{r}[{gpus[r][1]}]" if version >= (18, 3) else f"{r}[{gpus[r][1] + 1}a000]"
            for r in (sender, receiver)
        ]
        pair = " -> ".join(sides)
        if gpus[sender][0] != gpus[receiver][0]:
            return [f"Channel {channel:02}/0 : {pair} [{way}] via NET/IB/0/GDRDMA"]
        index = "/0" if version >= (14,) else ""
        return [f"Channel {channel:02}{index} : {pair} via P2P/IPC"] if way == "send" else []

    def ring_line(number, ring):
        start = f"Channel {number:02}/{len(channels):02} :"
        if version < (23,):
            return f"{start} " + "".join(f" {each:3}" for each in ring[:20])
        line = start + "".join(f" {each:{len(str(len(ring) - 1))}}" for each in ring)
        return line if len(line) < 128 else f"{line[:124]}..."

    def said_by(rank):
        node, place = local[rank]
        said = [f"{key} set by environment to {v}." for key, v in communicator.env.items()]
        said += [init(rank, "START")] if version >= (18, 3) else []
        for graph in (made.ring_graph, made.tree_graph) if with_graph else ():
            said.append(
                f"Pattern {graph.pattern}, crossNic 0, nChannels {len(graph.orderings)}, "
                f"{'bw' if version >= (14,) else 'speed'} {graph.speedintra:f}/{graph.speedinter:f}"
                f", type {graph.typeintra}/{graph.typeinter}, sameChannels {graph.samechannels}"
            )
        if version >= (20,):
            said.append(
                f"comm {name}{gpus[rank][1]} rank {rank} nRanks {made.ranks} nNodes {made.nodes} "
                f"localRanks {len(made.node_ranks[node])} localRank {place} MNNVL 0"
            )
        if rank == 0:
            said += [ring_line(number, ring) for number, (ring, _) in enumerate(channels)]
        trees, on_rings, on_trees = "", [], []
        for number, (ring, tree) in enumerate(channels):
            at = ring.index(rank)
            before, after = ring[at - 1], ring[(at + 1) % len(ring)]
            if with_graph:
                said.append(f"Ring {number:02} : {before} -> {rank} -> {after}")
            on_rings += connection(number, before, rank, "receive")
            on_rings += connection(number, rank, after, "send")
            parent = next((r for r, below in enumerate(tree.children) if rank in below), -1)
            children = "/".join(map(str, [*tree.children[rank], -1, -1, -1][:3]))
            trees += f" [{number}] {children}->{rank}->{parent}"
            for peer in {*tree.children[rank], parent} - {-1, after}:
                on_trees += connection(number, rank, peer, "send")
        said.append(f"Trees{trees[:1022]}")
        connections = [*on_rings, "Connected all rings", *on_trees, "Connected all trees"]
        connections = connections if with_connections and made.ranks > 1 else []
        if version < (22,):
            return [*said, *connections, init(rank, "COMPLETE")], []
        return [*said, init(rank, "COMPLETE")], connections

    lines = []
    for rank in range(made.ranks):
        node, device = gpus[rank]
        pid = 100 + device + (0 if same_pids else 10 * node)
        lines.append(
            [
                f"{host.format(node=node)}:{pid}:{pid + thread} [{device}] NCCL INFO {text}"
                for thread, texts in zip((100, 200), said_by(rank), strict=True)
                for text in texts
            ]
        )
    return lines


def interleaved(streams, release="2.19.3", seed=0):
    """The streams' lines in a random order that keeps the order of each."""
    turns = [number for number, stream in enumerate(streams) for _ in stream]
    random.Random(seed).shuffle(turns)
    remaining = list(map(iter, streams))
    banner = [f"NCCL version {release}+cuda12.3"] if release else []
    return "\n".join([*banner, *(next(remaining[turn]) for turn in turns), ""])


def log_text(communicator, release="2.19.3", **options):
    return interleaved(rank_lines(communicator, release, **options), release)
