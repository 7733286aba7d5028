"""A stand-in for the `mscclpp` module and for torch.cuda, on CPU tensors and gloo.

Its Executor reads and writes raw addresses and computes with msl's emulator. It raises Misuse
wherever the real one throws, hangs or gives a wrong result without a word.
"""

import ctypes
import enum
import json
import socket
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from msl.distributed import installation, launches
from msl.emulator import emulate
from msl.emulator.numerics import element_type
from msl.pipeline import Compiled, read_executables

DataType = enum.Enum("DataType", "int32 uint32 float16 float32 bfloat16 uint8 float8_e4m3fn")


class Misuse(AssertionError):
    pass


def require(condition, problem):
    if not condition:
        raise Misuse(problem)


class Stream:
    """`follows` holds the launches, by number, that its next kernel is ordered after."""

    def __init__(self, process):
        self.cuda_stream = len(process.streams)
        self.follows = set()
        process.streams.append(self)

    def wait_stream(self, other):
        self.follows |= other.follows

    wait_event = wait_stream

    def record_event(self):
        return SimpleNamespace(follows=set(self.follows), query=lambda: True)


class Process:
    """What MSCCL++ and CUDA keep for one process, and the machine that it seems to be on."""

    def __init__(self):
        self.flag = 0
        self.launched = []
        """The name of each plan that was launched."""
        self.streams = []
        self.stream = Stream(self)
        self.graph = None
        self.last_kernel = None
        self.half_in_use = None
        """The Executor and half that a slow peer may still be reading."""
        self.groups = {}
        """By their ranks: the gloo groups that stand for MSCCL++'s own connections."""
        self.selector = None
        self.reset_machine()

    def reset_machine(self):
        self.host, self.multiprocessors, self.has_switch = "host0", 132, True
        self.ranks_per_domain = None
        """None for release 0.9, which has no domains."""
        self.skips_kernels = False

    @contextmanager
    def on_stream(self, stream):
        previous, self.stream = self.stream, stream
        try:
            yield
        finally:
            self.stream = previous

    @contextmanager
    def capture(self):
        """Gives a function that replays the graph's flags. Data moves once, at the capture."""
        graph = self.graph = []
        try:
            yield lambda: [kernel() for kernel in graph]
        finally:
            self.graph = None

    def enqueue(self, kernel):
        if self.graph is None:
            kernel()
        else:
            self.graph.append(kernel)

    def meet(self):
        self.half_in_use = None


PROCESS = Process()


class TcpBootstrap:
    def __init__(self, rank, ranks):
        self.rank, self.ranks = rank, ranks

    @classmethod
    def create(cls, rank, nRanks):
        return cls(rank, nRanks)

    @staticmethod
    def create_unique_id():
        return SimpleNamespace(root=dist.get_rank())

    def initialize(self, unique_id, timeout_sec=30):
        members = tuple(range(unique_id.root, unique_id.root + self.ranks))
        require(members[self.rank] == dist.get_rank(), "the id is not from the group's rank 0")
        self.group = PROCESS.groups[members]

    def barrier(self):
        dist.barrier(self.group)
        PROCESS.meet()


class Communicator:
    def __init__(self, bootstrap, context=None):
        self.group, self.rank, self.ranks = bootstrap.group, bootstrap.rank, bootstrap.ranks


class ExecutionPlan:
    def __init__(self, planPath, rank):
        require(isinstance(planPath, str), "the path must be a string")
        self.path, self.rank = planPath, rank
        self.name = self.parsed()["name"]

    def parsed(self):
        return json.loads(Path(self.path).read_text())


class Executor:
    def __init__(self, comm):
        self._comm = comm
        self._plans = {}
        self._scratch_use = None
        self._packets = {}
        """The flag that each plan and size last left in each half."""

    def execute(
        self, rank, send_buff, recv_buff, send_buff_size, recv_buff_size, data_type, plan, stream
    ):
        require(rank == plan.rank == self._comm.rank, "wrong rank")
        require(data_type.name not in ("uint8", "float8_e4m3fn"), "the kernel skips this type")
        require(send_buff % 16 == recv_buff % 16 == 0, "misaligned address")
        header = plan.parsed()
        compiled = self._context(plan, header)
        _check_sizes(header, rank, send_buff_size, recv_buff_size)
        _check_placement(header, rank, (send_buff, send_buff_size), (recv_buff, recv_buff_size))
        size = max(send_buff_size, recv_buff_size)
        uses_packets = 'pkt"' in json.dumps(header)
        is_double = header.get("use_double_scratch_buffer", False)
        require(self._scratch_use in (None, (uses_packets, is_double)), "scratch is shared")
        self._scratch_use = uses_packets, is_double

        PROCESS.flag += 1
        PROCESS.launched.append(plan.name)
        flag = PROCESS.flag
        _order_on(PROCESS.streams[stream])
        if uses_packets:
            PROCESS.enqueue(lambda: self._write_packets(plan.name, size, flag, is_double))
        else:
            PROCESS.enqueue(PROCESS.meet)

        call = plan.name, size, data_type.name, flag if uses_packets else None
        everyone = [None] * self._comm.ranks
        sent = call, ctypes.string_at(send_buff, send_buff_size)
        dist.all_gather_object(everyone, sent, self._comm.group)
        require(all(theirs == call for theirs, _ in everyone), "ranks differ in the call or flag")
        if PROCESS.skips_kernels:
            return
        inputs = [np.frombuffer(data, element_type(data_type.name)) for _, data in everyone]
        output = emulate(compiled, inputs).outputs[rank].tobytes()
        assert len(output) == recv_buff_size
        if header["inplace"]:
            ctypes.memset(send_buff, 0xAB, send_buff_size)  # a plan may leave anything there
        ctypes.memmove(recv_buff, output, recv_buff_size)

    def _context(self, plan, header):
        require(header["name"] == plan.name, "Plan name does not match")
        require(header.get("reuse_resources"), "each new allocation would need a collective set-up")
        if plan.name not in self._plans:
            require(PROCESS.graph is None, "a plan connects during a capture")
            data = Path(plan.path).read_bytes()
            [executable] = read_executables(data, plan.name, ["mscclpp"])
            self._plans[plan.name] = header, Compiled(executable, "mscclpp", (), ())
        first_header, compiled = self._plans[plan.name]
        require(header == first_header, "the file has changed, or two plans share a name")
        return compiled

    def _write_packets(self, name, size, flag, is_double):
        half = flag % 2 if is_double else 0
        if is_double:
            require(PROCESS.half_in_use != (self, half), "two calls in a row share a half")
        PROCESS.half_in_use = self, half
        require(self._packets.get((name, size, half)) != flag, "stale packets match the flag")
        self._packets[name, size, half] = flag


def _check_sizes(header, rank, input_size, output_size):
    gpu, alignment = header["gpus"][rank], header.get("buffer_alignment", 16)
    for size, chunks in (input_size, gpu["input_chunks"]), (output_size, gpu["output_chunks"]):
        require(size % (alignment * chunks) == 0, "size is not aligned")
    require(input_size * gpu["output_chunks"] == output_size * gpu["input_chunks"], "chunks differ")
    size = output_size if header["collective"] == "allgather" else input_size
    low, high = header.get("min_message_size", 0), header.get("max_message_size", 2**64)
    require(max(low, 1) <= size <= high, "size is not within the valid range")


def _check_placement(header, rank, *buffers):
    (part, part_size), (whole, whole_size) = sorted(buffers, key=lambda buffer: buffer[1])
    if header["inplace"]:
        offset = rank * part_size if part_size < whole_size else 0
        require(part == whole + offset, "an in-place plan is called out of place")
    else:
        is_apart = part + part_size <= whole or whole + whole_size <= part
        require(is_apart, "an out-of-place plan is given buffers that overlap")


def _order_on(stream):
    require(PROCESS.last_kernel in (None, *stream.follows), "two plans may run at once")
    PROCESS.last_kernel = PROCESS.flag
    stream.follows.add(PROCESS.flag)


class Algorithm:
    def __init__(self, id=None, execution_plan=None):
        self._algorithm = SimpleNamespace(id=id, plan=execution_plan)


class AlgorithmCollectionBuilder:
    def set_algorithm_selector(self, selector):
        PROCESS.selector = selector


def set_release_0_10(patch):
    def ranks_per_domain(self):
        return PROCESS.ranks_per_domain

    patch.setattr(TcpBootstrap, "get_n_ranks_per_ipc_domain", ranks_per_domain, raising=False)


def install(patch):
    """Makes the CPU pass for a GPU with MSCCL++ 0.9. `patch` is a pytest.MonkeyPatch."""
    module, extension = ModuleType("mscclpp"), ModuleType("mscclpp.ext")
    for member in TcpBootstrap, Communicator, ExecutionPlan, Executor, DataType, Algorithm:
        setattr(module, member.__name__, member)
    module.is_nvls_supported = lambda: PROCESS.has_switch
    extension.AlgorithmCollectionBuilder = AlgorithmCollectionBuilder
    patch.setitem(sys.modules, "mscclpp", module)
    patch.setitem(sys.modules, "mscclpp.ext", extension)

    def current_gpu():
        return installation.CurrentGpu(torch.device("cpu"), PROCESS.multiprocessors)

    def all_reduce(*arguments, real=dist.all_reduce, **options):
        PROCESS.enqueue(PROCESS.meet)
        return real(*arguments, **options)

    patch.setattr(installation, "current_gpu", current_gpu)
    patch.setattr(launches.LAUNCHES, "claims", type(launches.LAUNCHES.claims)())
    patch.setattr(socket, "gethostname", lambda: PROCESS.host)
    patch.setattr(dist, "all_reduce", all_reduce)
    patch.setattr(torch.cuda, "current_stream", lambda device=None: PROCESS.stream)
    patch.setattr(torch.cuda, "stream", PROCESS.on_stream)
    patch.setattr(torch.cuda, "device", nullcontext)
    patch.setattr(torch.cuda, "synchronize", lambda device=None: None)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: PROCESS.graph is not None)
