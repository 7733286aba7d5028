"""The symbolic contents of every buffer while a script runs."""

from collections.abc import Hashable
from copy import copy
from enum import Enum

from msl.diagnostics import ArgumentError, Diagnostic, bad_call, plural, script_site
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.trace import index_name
from msl.ir.values import Contents
from msl.support.units import MAX_BUFFER_CHUNKS, MAX_MOVED_CHUNKS, checked_integer


class Buffer(Enum):
    """A rank's input and output. Any other hashable, `Buffer.scratch` included, names scratch."""

    input = "i"
    output = "o"
    scratch = "s"

    # Enum's own hash is written in Python, and buffers are looked up on every call.
    __hash__ = object.__hash__

    def __str__(self) -> str:
        return self.value

    def __lt__(self, other: "Buffer") -> bool:
        return self.value < other.value


CALLER_BUFFERS = Buffer.input, Buffer.output


class Store:
    """The values in one physical buffer of one rank. `kind` is INPUT, OUTPUT or SCRATCH.

    `receivers` are the ranks that this rank has sent to, itself included; its stores share the set.
    """

    __slots__ = "kind", "name", "number", "rank", "receivers", "values"

    def __init__(
        self, number: int, rank: int, name: Hashable, kind: int, receivers: set[int]
    ) -> None:
        self.number = number
        self.rank = rank
        self.name = name
        self.kind = kind
        self.receivers = receivers
        self.values: Contents = []

    def holding(self, values: Contents) -> "Store":
        """A stand-in for this store with other values."""
        other = copy(self)
        other.values = values
        return other

    def read(self, index: int, size: int) -> Contents:
        """The values of a range, which must all have been written."""
        found = self.values[index : index + size]
        if len(found) < size or not all(found):
            raise unwritten(self, index, size)
        return found


Window = tuple[Store, int, int]
"""What a buffer's name stands for: a store, and an offset and a length in it."""


class ProgramMemory:
    """All the stores of a program, and the window that each buffer name stands for on each rank.

    In place, the input and the output are two windows on one store.
    """

    def __init__(self, collective: Collective) -> None:
        self.stores: list[Store] = []
        self.windows: dict[int, dict[Hashable, Window]] = {}
        self.receivers: list[set[int]] = [set() for _ in range(collective.ranks)]
        self._spares: dict[tuple[int, int], Store] = {}
        self._scratch_chunks = 0
        for rank in range(collective.ranks):
            self.windows[rank] = {}
            self._open_caller_buffers(collective, rank)

    def _open_caller_buffers(self, collective: Collective, rank: int) -> None:
        stores: dict[int, Store] = {}
        for buffer in INPUT, OUTPUT:
            kind, offset = collective.window(rank, buffer)
            if kind not in stores:
                stores[kind] = self.new_store(rank, CALLER_BUFFERS[kind], kind)
            store, length = stores[kind], collective.size(rank, buffer)
            store.values += [None] * (offset + length - len(store.values))
            if buffer == INPUT:
                store.values[offset : offset + length] = collective.starts_with(rank)
            self.windows[rank][CALLER_BUFFERS[buffer]] = store, offset, length
        # In place, a reference is renamed to the storage, so that name must reach all of it.
        for store in stores.values():
            self.windows[rank][store.name] = store, 0, len(store.values)

    def new_store(self, rank: int, name: Hashable, kind: int = SCRATCH) -> Store:
        self.stores.append(Store(len(self.stores), rank, name, kind, self.receivers[rank]))
        return self.stores[-1]

    def open_scratch(self, rank: int, name: Hashable) -> Window:
        window = self.windows[rank][name] = self.new_store(rank, name), 0, MAX_BUFFER_CHUNKS
        return window

    def spare(self, rank: int, label: int, length: int) -> Store:
        """Returns the unnamed scratch that the steps of one threadblock use in turn."""
        if (rank, label) not in self._spares:
            self._spares[rank, label] = self.new_store(rank, None)
        store = self._spares[rank, label]
        self.grow(store, max(length, len(store.values)))
        return store

    def grow(self, store: Store, length: int) -> None:
        added = length - len(store.values)
        self._scratch_chunks += added
        if self._scratch_chunks > MAX_MOVED_CHUNKS:
            raise bad_call("limit", f"scratch buffers exceed {MAX_MOVED_CHUNKS:,} chunks in all")
        store.values += [None] * added

    def contents(self, rank: int, name: Hashable) -> Contents:
        store, offset, length = self.windows[rank][name]
        return store.values[offset : offset + length]

    def bad_address(self, rank: object, name: object, index: object, size: object) -> ArgumentError:
        """Returns the error that says why a range is in no window."""
        rank = checked_integer(rank, "a rank")
        if rank not in self.windows:
            known = f"the topology's {plural(len(self.windows), 'rank')}"
            return bad_call("bad-rank", f"rank {rank} is not among {known} (0-{max(self.windows)})")
        try:
            window = self.windows[rank].get(name)
        except TypeError:
            return bad_call("bad-argument", f"{name!r} cannot name a buffer: it is not hashable")
        index, size = checked_integer(index, "an index"), checked_integer(size, "a size", minimum=1)
        place = f"rank {rank} {address_name(name, index, size)}"
        if index < 0:
            return bad_call("bad-index", f"{place} has a negative index")
        if name in CALLER_BUFFERS and window:
            length = plural(window[2], "chunk")
            return bad_call("bad-index", f"{place} is out of range: that buffer has {length}")
        if index + size > MAX_BUFFER_CHUNKS:
            return bad_call("limit", f"{place} is past the limit of {MAX_BUFFER_CHUNKS:,} chunks")
        names = [repr(other) for other in self.windows[rank] if other not in CALLER_BUFFERS]
        known = f"its scratch buffers are {', '.join(names[:8])}" if names else "it has no scratch"
        if name in ("input", "output"):
            known = f"a string names scratch; for the {name} buffer, write Buffer.{name}"
        return bad_call("unwritten", f"{place} is used before anything is copied there", known)


def unwritten(store: Store, index: int, size: int) -> ArgumentError:
    """The error for reading a range that has an unwritten chunk."""
    held = [*store.values[index : index + size], None]
    place = f"rank {store.rank} {address_name(store.name, index + held.index(None), 1)}"
    part = (f"it is part of {address_name(store.name, index, size)}",) if size > 1 else ()
    message = f"{place} is read before anything is written there"
    return ArgumentError(Diagnostic("unwritten", message, script_site(), part))


def address_name(name: object, index: int, size: int) -> str:
    """A range as the script would name it, such as `input[2]` or `scratch 'tmp'[0:4]`."""
    buffer = name.name if isinstance(name, Buffer) else f"scratch {name!r}"
    return buffer + index_name(index, size)
