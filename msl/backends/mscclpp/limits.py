"""The constants of MSCCL++'s executor. Its loader enforces only `MAX_OPERATIONS`."""

MAX_OPERATIONS = 64
"""In one threadblock, counting every `nop`, a pipeline's header and its body."""

MAX_THREADBLOCK_CHANNELS = 16
"""Of each type."""

MAX_THREADBLOCK_REMOTE_BUFFERS = 16
"""For each of memory and port."""

MAX_OPERATION_CHANNELS = 8
MAX_OPERATION_SPANS = 10
"""Sources, and likewise destinations."""

MAX_OPERATION_SEMAPHORES = 16
MAX_BARRIERS = 16
MAX_PIPELINE_PASSES = 65535
MAX_THREADS = 1024

MAX_PORT_CHANNELS = 1024
"""Of one rank, over an executor's life."""

MAX_PROXY_REGIONS = 512
"""Over an executor's life. A context takes `CONTEXT_REGIONS`, plus its remote port buffers."""

CONTEXT_REGIONS = 3

MAX_MIN_MESSAGE_SIZE = (1 << 31) - 1
"""`min_message_size` is read as a signed 32-bit integer."""

MAX_MESSAGE_SIZE = (1 << 64) - 1
ADDRESSABLE_BYTES = 1 << 32
"""Offsets and sizes are 32-bit."""

VECTOR_BYTES = 16
"""What one thread moves at a time in a plain operation, and the default `buffer_alignment`."""

SHARED_SCRATCH_BYTES = 1 << 27
"""The one scratch buffer of all plans with `reuse_resources`."""

DIVIDED_SCRATCH_BYTES = 1 << 26
"""The part of it that is divided among a plan's scratch chunks."""

MAX_CALLER_CHUNKS = 1 << 20
"""Of all ranks' inputs and outputs; it bounds the verifier's memory."""


def scratch_share(scratch_chunks: int, double_scratch: bool, alignment: int = VECTOR_BYTES) -> int:
    """The bytes that each scratch chunk gets under `reuse_resources`."""
    if scratch_chunks == 0:
        return 0
    divided = DIVIDED_SCRATCH_BYTES // 2 if double_scratch else DIVIDED_SCRATCH_BYTES
    return -(-divided // (scratch_chunks * alignment)) * alignment
