"""Mesh collectives against real gloo groups. Run as a script, this file is the six processes."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from datetime import timedelta
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

SHAPE = 2, 3
RANKS = 6
OPERATORS = "SUM", "PRODUCT", "MIN", "MAX"


def data(rank):
    return np.random.default_rng(rank).integers(-1000, 1000, (6, 12))


def on_gloo(rank, folder):
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh

    patience = timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{folder}/store", patience, RANKS, rank)
    mesh, found = init_device_mesh("cpu", SHAPE), {}
    for dim, members in enumerate(SHAPE):
        group, own = mesh.get_group(dim), torch.from_numpy(data(rank))
        first = dist.get_global_rank(group, 0)
        pieces = [piece.contiguous() for piece in own.chunk(members, 1)]
        for name in OPERATORS:
            op, total, part = getattr(dist.ReduceOp, name), own.clone(), pieces[0].clone()
            dist.all_reduce(total, op, group)
            dist.reduce_scatter(part, [piece.clone() for piece in pieces], op, group)
            found |= {(dim, "all_reduce", name): total, (dim, "reduce_scatter", name): part}
        dist.all_gather(parts := [own.clone() for _ in pieces], own, group)
        dist.all_to_all_single(exchanged := torch.stack(pieces), torch.stack(pieces), group=group)
        dist.broadcast(shared := own.clone(), first, group)
        dist.scatter(part := pieces[0].clone(), pieces if rank == first else None, first, group)
        found |= {(dim, "all_gather"): torch.cat(parts, 1), (dim, "all_to_all"): exchanged}
        found |= {(dim, "broadcast"): shared, (dim, "scatter"): part}
    dist.barrier()
    dist.destroy_process_group()
    Path(folder, str(rank)).write_bytes(pickle.dumps({k: v.tolist() for k, v in found.items()}))


def emulated():
    from msl import emulator as dist

    mesh, tensors, found = dist.init_device_mesh("cpu", SHAPE), list(map(data, range(RANKS))), {}
    for dim, members in enumerate(SHAPE):
        lists = [np.split(tensor, members, 1) for tensor in tensors]
        for op in OPERATORS:
            found[dim, "all_reduce", op] = dist.mesh_all_reduce(tensors, mesh, op, dim)
            found[dim, "reduce_scatter", op] = dist.mesh_reduce_scatter(tensors, mesh, op, 1, dim)
        found[dim, "all_gather"] = dist.mesh_all_gather(tensors, mesh, 1, dim)
        found[dim, "broadcast"] = dist.mesh_broadcast(tensors, mesh, dim)
        dist.mesh_all_to_all(found.setdefault((dim, "all_to_all"), []), lists, mesh, dim)
        dist.mesh_scatter(found.setdefault((dim, "scatter"), []), lists, mesh, dim)
    return found


@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_mesh_collectives_agree_with_gloo(tmp_path):
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command, env = [sys.executable, "-P", __file__, tmp_path], os.environ | loopback
    with subprocess.Popen(command, env=env, start_new_session=True) as job:
        try:
            assert job.wait(300) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    ours = emulated()
    assert len(ours) == 24
    for rank in range(RANKS):
        theirs = pickle.loads((tmp_path / str(rank)).read_bytes())
        assert {call: np.array(results[rank]).tolist() for call, results in ours.items()} == theirs


if __name__ == "__main__":
    import torch.multiprocessing

    # Forked, so that torch is imported once.
    torch.multiprocessing.start_processes(on_gloo, (sys.argv[1],), RANKS, start_method="fork")
