"""Writes times as nccl-tests prints them, for tests and for checking `mslc calibrate`."""

from collections.abc import Mapping, Sequence

from msl.ir.collectives import bus_factor

_PROGRAMS = {"allreduce": "all_reduce", "allgather": "all_gather"}
_DIVIDED = "allgather", "reduce_scatter", "alltoall", "gather", "scatter"
_REDUCING = "allreduce", "reduce_scatter", "reduce", "sendrecv"
_ROOTED = "broadcast", "reduce", "gather", "scatter"
_HEADER = "size count type redop root time algbw busbw #wrong time algbw busbw #wrong"


def row_pieces(collective: str, ranks: int, size: int, times: Sequence[float]) -> list[str]:
    """The three pieces in which a row is printed. `times` are out of place and in place."""
    count = size // 4 // (ranks if collective in _DIVIDED else 1)
    op = "sum" if collective in _REDUCING else "none"
    pieces = [f"{size:12}  {count:12}     float  {op:>6}  {0 if collective in _ROOTED else -1:6}"]
    in_place_check = "N/A" if collective in ("alltoall", "sendrecv") else "0"
    for time, wrong in zip(times, ("0", in_place_check), strict=True):
        algbw = size / time / 1e3
        busbw = algbw * bus_factor(collective, ranks)
        pieces.append(f"  {time:7.2f}  {algbw:6.2f}  {busbw:6.2f}  {wrong:>5}")
    return pieces


def log_text(
    collective: str,
    times: Mapping[int, float | Sequence[float]],
    ranks: int = 8,
    nodes: int = 1,
    gpu: str = "GPU",
    is_named: bool = True,
) -> str:
    """A log with a row for each size, whose time is that of both placements or one for each."""
    program = f"{_PROGRAMS.get(collective, collective)}_perf"
    lines = [f"# Collective test starting: {program}"] if is_named else []
    lines += ["# nThread 1 nGpus 1 agg iters: 1 validation: 1 graph: 0", "# Using devices"]
    for rank in range(ranks):
        node, device = divmod(rank, ranks // nodes)
        place = f"on host{node} device {device:2} [0x{device:02x}]"
        lines.append(f"#  Rank {rank:2} Group  0 Pid {100 + rank:6} {place} {gpu}")
    lines.append(f"#  {_HEADER}")
    for size, time in times.items():
        both = time if isinstance(time, Sequence) else (time, time)
        lines.append("".join(row_pieces(collective, ranks, size, both)))
    lines += ["# Out of bounds values : 0 OK", "# Avg bus bandwidth    : 1"]
    return "".join(f"{line}\n" for line in lines)
