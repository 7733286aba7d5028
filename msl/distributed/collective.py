"""A schedule as a collective that ranks of an existing process group call on their own tensors."""

from functools import lru_cache, partial
from typing import Any

from msl.diagnostics import MslError, bad_call
from msl.distributed import settings
from msl.distributed.rounds import rounds_of
from msl.distributed.trials import fingerprint
from msl.emulator.calls import PreparedFile
from msl.emulator.contract import bytes_per_chunk
from msl.emulator.interpreter import KernelCall
from msl.emulator.numerics import OPERATORS, TYPES, element_type, is_tensor, operator_named
from msl.loader.sources import Source, load_executable
from msl.support.arguments import Arguments

_MAX_CACHED_SIZES = 8


class ScheduledCollective:
    """A file as a function that every rank of `group` (the world) calls on its own tensor.

    Raises MslError if `source` is faulty. `inplace` picks whether the steps run as in an in-place
    call; the caller's tensor is never changed.
    """

    def __init__(
        self,
        source: Source,
        *,
        target: str | None = None,
        arguments: Arguments = (),
        inplace: bool | None = None,
        group: Any = None,
        timeout: float = settings.DEFAULT_TIMEOUT,
    ) -> None:
        settings.require_torch()
        from msl.distributed.group import own_group

        self._group, self._timeout = own_group(group), settings.checked_timeout(timeout)
        executable = load_executable(source, target, arguments)
        settings.require_ranks(executable.name, executable.signature.ranks, self._group.size())
        self._file = file = PreparedFile(executable, inplace)
        if faults := [found for found in file.diagnostics() if found.severity == "error"]:
            raise MslError(*faults)
        self._rounds_of = lru_cache(_MAX_CACHED_SIZES)(partial(rounds_of, rank=self._group.rank()))
        self._fingerprint = fingerprint(file.default_listing)

    def __call__(self, tensor: Any, *, op: str = "sum") -> Any:
        """This rank's output: in the shape of `tensor` if it has its size, and otherwise flat.

        A rank without an input still passes a tensor of the type, which may be empty.
        """
        from msl.distributed.executor import execute_rank
        from msl.distributed.group import as_bytes, linked, retyped

        if not is_tensor(tensor):
            raise bad_call(
                "bad-argument", f"the input must be a tensor, not {type(tensor).__name__}"
            )
        kinds = TYPES.index(element_type(tensor.dtype).name), OPERATORS.index(operator_named(op))
        with linked(self._group, tensor.device, self._timeout) as link:
            call = self._agreed_call(link.share([tensor.nbytes, self._fingerprint, *kinds]))
            given = as_bytes(tensor.detach())
            given = given if self._file.contract.input_chunks[link.rank] else given[:0]
            listing = self._file.listing(call.chunk_bytes)
            output = execute_rank(link, listing, self._rounds_of(listing), call, given)
        output = retyped(output, tensor.dtype)
        return output.view(tensor.shape) if output.numel() == tensor.numel() else output

    def _agreed_call(self, everyone: list[list[int]]) -> KernelCall:
        """The call that all ranks describe, each by its size, fingerprint, type and operator.

        If they differ, every rank raises MslError, where the backend would abort or hang.
        """
        _, _, kind, op = everyone[0]
        dtype, chunks = element_type(TYPES[kind]), self._file.contract.input_chunks
        for column, what in enumerate(("schedule", "element type", "operator"), 1):
            for rank, theirs in enumerate(everyone):
                if theirs[column] != everyone[0][column]:
                    raise bad_call(
                        "bad-argument", f"rank {rank} has a different {what} from rank 0"
                    )
        in_bytes = self._file.executable.kernel.counts_bytes
        sizes = {
            rank: bytes_per_chunk(size, dtype, rank, chunks[rank], in_bytes)
            for rank, (size, *_) in enumerate(everyone)
            if chunks[rank]
        }
        first = min(sizes, default=0)
        for rank, size in sizes.items():
            if size != sizes[first]:
                problem = f"the input of rank {rank} does not match that of rank {first} in size"
                raise bad_call("bad-argument", problem)
        return self._file.call(dtype, sizes.get(first, 0), OPERATORS[op])
