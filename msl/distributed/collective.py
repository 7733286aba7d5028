"""A schedule as a collective that ranks of an existing process group call on their own tensors."""

from collections.abc import Sequence
from typing import Any

from msl.diagnostics import MslError, bad_call
from msl.distributed import settings
from msl.distributed.trials import fingerprint, plan_rounds
from msl.emulator.contract import bytes_per_chunk
from msl.emulator.interpreter import (
    Call,
    chosen_placement,
    counts_bytes,
    list_instructions,
    make_call,
    standing_faults,
)
from msl.emulator.numerics import OPERATORS, TYPES, element_type, is_tensor, operator_named
from msl.loader.sources import Source, load_schedule


class ScheduledCollective:
    """Loads `source` for the ranks of `group` (the world). Raises MslError if it is faulty.

    `inplace` picks the placement whose steps are run; the caller's tensor is never changed.
    """

    def __init__(
        self,
        source: Source,
        *,
        target: str | None = None,
        arguments: Sequence[str] = (),
        inplace: bool | None = None,
        group: Any = None,
        timeout: float = settings.DEFAULT_TIMEOUT,
    ) -> None:
        settings.require_torch()
        from msl.distributed.group import own_group

        self._group, self._timeout = own_group(group), settings.checked_timeout(timeout)
        self._loaded = loaded = load_schedule(source, target, arguments)
        settings.require_ranks(loaded.name, loaded.schedule.ranks, self._group.size())
        self._listing = listing = list_instructions(loaded, chosen_placement(loaded, inplace))
        if faults := [d for d in standing_faults(loaded, listing.inplace) if d.severity == "error"]:
            raise MslError(*faults)
        self._rounds = plan_rounds(listing, self._group.rank())
        self._fingerprint = fingerprint(listing)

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
            given = given if self._listing.contract.input_chunks[link.rank] else given[:0]
            output = execute_rank(link, self._listing, self._rounds, call, given)
        output = retyped(output, tensor.dtype)
        return output.view(tensor.shape) if output.numel() == tensor.numel() else output

    def _agreed_call(self, everyone: list[list[int]]) -> Call:
        """Every rank refuses a call that does not match, where the backend would abort or hang."""
        _, _, kind, op = everyone[0]
        dtype, chunks = element_type(TYPES[kind]), self._listing.contract.input_chunks
        for column, what in enumerate(("schedule", "element type", "operator"), 1):
            for rank, theirs in enumerate(everyone):
                if theirs[column] != everyone[0][column]:
                    raise bad_call("bad-argument", f"rank {rank} has another {what} than rank 0")
        sizes = {
            rank: bytes_per_chunk(size, dtype, rank, chunks[rank], counts_bytes(self._loaded))
            for rank, (size, *_) in enumerate(everyone)
            if chunks[rank]
        }
        first = min(sizes, default=0)
        for rank, size in sizes.items():
            if size != sizes[first]:
                problem = f"the input of rank {rank} does not match that of rank {first} in size"
                raise bad_call("bad-argument", problem)
        return make_call(self._loaded, dtype, sizes.get(first, 0), OPERATORS[op])
