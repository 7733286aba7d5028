"""Runs a schedule on real processes, and checks it against the backend and the emulator."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from msl.diagnostics import Diagnostic, bad_call, plural
from msl.distributed import settings
from msl.distributed.launcher import launch
from msl.distributed.trials import RunReport, RunRow, Trial, list_trials
from msl.emulator.calls import check_fits_in_memory
from msl.emulator.numerics import element_type
from msl.loader.sources import Source, load_executable
from msl.support.arguments import Arguments, Sizes, public_call
from msl.support.units import checked_integer, format_size

_COPIES_OF_THE_BUFFERS = 3
"""A rank also holds its input, its messages and the backend's result."""


@public_call
def run(
    source: Source,
    *,
    target: str | None = None,
    arguments: Arguments = (),
    sizes: Sizes | None = None,
    dtype: object = "float32",
    op: str = "sum",
    inplace: bool | None = None,
    seed: int = 0,
    backend: str | None = None,
    device: object = None,
    group: Any = None,
    timeout: float = settings.DEFAULT_TIMEOUT,
) -> RunReport:
    """Runs a file, a script, a library name or a program at each of `sizes`, which are in bytes.

    Where torch.distributed is initialized, every rank of `group` (the world) must call this. Under
    torchrun it joins that job, and otherwise it starts the ranks on this machine. Raises MslError
    if a rank dies, or keeps the others waiting for over `timeout` seconds.
    """
    chosen = settings.make_settings(backend, device, timeout)
    seed = checked_integer(seed, "the seed", minimum=0)
    executable = load_executable(source, target, arguments)
    trials, found = list_trials(executable, sizes, element_type(dtype), op, inplace)
    settings.require_torch()  # last, so that nobody installs it only to hear of a faulty file
    ranks, work = executable.signature.ranks, partial(_check, trials, seed)
    dist = sys.modules.get("torch.distributed")
    if group is not None or (dist and dist.is_initialized()):
        from msl.distributed.group import device_named, linked, own_group

        group = own_group(group)
        settings.require_ranks(executable.name, ranks, group.size())
        actual = str(sys.modules["torch.distributed"].get_backend(group))
        if backend is not None and backend not in actual:
            raise bad_call(
                "bad-argument", f"the process group's backend is {actual}, not {backend}"
            )
        chosen = settings.make_settings(actual, device, timeout)
        with linked(group, device_named(chosen.device), chosen.timeout) as link:
            rows = work(link)
    elif settings.under_launcher():
        from msl.distributed.group import joined_from_environment

        settings.require_ranks(executable.name, ranks, settings.launcher_number("WORLD_SIZE"))
        with joined_from_environment(chosen) as link:
            rows = work(link)
    else:
        largest = max(trial.listing.chunks_held * trial.call.chunk_bytes for trial in trials)
        check_fits_in_memory(largest * _COPIES_OF_THE_BUFFERS)
        rows = launch(work, ranks, chosen)[0]
    return RunReport(
        name=executable.name,
        target=executable.target.name,
        collective=trials[0].listing.contract.name,
        ranks=ranks,
        backend=chosen.backend,
        device=chosen.device,
        dtype=trials[0].call.dtype.name,
        op=trials[0].call.op,
        rows=tuple(rows),
        diagnostics=(*found, *_failed_checks(rows, chosen.backend)),
    )


def _check(trials: list[Trial], seed: int, link: Any) -> list[RunRow]:
    from msl.distributed.check import check_trials

    return check_trials(trials, seed, link)


def _failed_checks(rows: list[RunRow], backend: str) -> Iterator[Diagnostic]:
    if row := next((row for row in rows if row.wrong), None):
        wrong = f"differs from {backend}'s in {plural(row.wrong, 'element')}"
        yield Diagnostic("wrong-result", f"at {format_size(row.size)} the result {wrong}")
    if row := next((row for row in rows if row.same_bits is False), None):
        message = f"at {format_size(row.size)} the result has other bits than the emulator's"
        yield Diagnostic("other-bits", message, None, ("the device or the network changed them",))
