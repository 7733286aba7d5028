"""Writes schedules in the synthesizers' formats."""

from itertools import product


def chunks_of(name, ranks, root=0):
    """Each chunk of a collective, as its first rank, its last ranks and its address."""
    every = list(range(ranks))
    return {
        "Allgather": [(r, every, r) for r in every],
        "Alltoall": [(s, [d], d * ranks + s) for d, s in product(every, every)],
        "ReduceScatter": [(s, [d], d) for d, s in product(every, every)],
        "Allreduce": [(r, every, 0) for r in every],
        "Broadcast": [(root, every, 0)],
        "Reduce": [(r, [root], 0) for r in every],
        "Gather": [(r, [root], r) for r in every],
        "Scatter": [(root, [r], r) for r in every],
        "Scan": [(r, every[r:], 0) for r in every],
    }[name]


def sccl(name, ranks, steps, parts=1, root=0, tag="msccl_type"):
    chunks = chunks_of(name, ranks, root)

    def addresses(holders):
        found = {}
        for source, ends, address in chunks:
            for rank in holders(source, ends):
                found.setdefault(str(rank), set()).update(
                    range(address * parts, (address + 1) * parts)
                )
        return {rank: sorted(own, reverse=True) for rank, own in found.items()}

    return {
        tag: "algorithm",
        "name": "test",
        "instance": {"chunks": parts},
        "input_map": addresses(lambda source, ends: [source]),
        "output_map": addresses(lambda source, ends: ends),
        "steps": [{"rounds": 1, "sends": sends} for sends in steps],
        "collective": {
            "name": f"{name}(n={ranks})",
            "nodes": ranks,
            "chunks": [{"pre": [s], "post": ends, "addr": address} for s, ends, address in chunks],
        },
    }


def teccl(flows, demands=None, key="7-Flows"):
    """A flow is (chunk, origin, sender, receiver, epoch), and then any volume."""
    sentences = [
        f"Chunk {chunk} from {origin} traveled over {hop(*rest)}" for chunk, origin, *rest in flows
    ]
    paths = {
        f"Demand at {vertex} for chunk {chunk} from {origin} met by epoch 9": listed
        for (vertex, chunk, origin), listed in (demands or {}).items()
    }
    return {"1-Epoch_Duration": 1e-6, key: sentences, "8-Chunk paths": paths}


def hop(sender, receiver, epoch, volume=None):
    share = "" if volume is None else f" with volume {volume}"
    return f"{sender}->{receiver}{share} in epoch {epoch}"
