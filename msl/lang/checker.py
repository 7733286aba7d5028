"""Compares what a program leaves in the outputs with what its collective demands."""

import numpy as np

from msl.diagnostics import Diagnostic, Site, plural, warning
from msl.ir import values
from msl.ir.collectives import OUTPUT, Collective
from msl.ir.columns import expand, filled
from msl.ir.custom import Tabulated
from msl.ir.trace import Moves, Sites
from msl.ir.values import Contents, Value

_MAX_GROUPS = 4
_MAX_CLASSIFIED = 2000


def wrong_results(
    collective: Collective,
    outputs: list[Contents],
    moves: Moves,
    sites: Sites,
    program_site: Site | None,
) -> list[Diagnostic]:
    """Returns an error for each kind of wrong chunk and each line that last wrote one."""
    wrong: list[tuple[int, int, Value, Value | None]] = []
    total = 0
    for rank, output in enumerate(outputs):
        found = values.mismatches(collective.ends_with(rank), output)
        wrong += [(rank, *mismatch) for mismatch in found[: _MAX_CLASSIFIED - len(wrong)]]
        total += len(found)
    if not wrong:
        return []

    writers = _last_writers(collective, moves)
    groups: dict[tuple[Site | None, str], Diagnostic] = {}
    repeats: dict[tuple[Site | None, str], int] = {}
    for rank, index, want, got in wrong:
        writer = writers[rank][collective.window(rank, OUTPUT)[1] + index]
        site = sites[moves.statement[writer]] if writer >= 0 else None
        kind, words = values.fault(want, got)
        repeats[site, kind] = repeats.get((site, kind), -1) + 1
        if (site, kind) not in groups and len(groups) < _MAX_GROUPS:
            last = "this line wrote it last" if site else "no copy or reduce writes it"
            groups[site, kind] = Diagnostic(
                "wrong-result",
                f"rank {rank} output[{index}] {words}",
                site or program_site,
                (f"expected: {values.describe(want)}", f"found:    {values.describe(got)}", last),
            )
    errors = [_with_more(error, repeats[key], "in the same way") for key, error in groups.items()]
    unlisted = total - sum(repeats[key] + 1 for key in groups)
    errors[-1] = _with_more(errors[-1], unlisted, "as well")
    return errors


def partial(collective: Collective, outputs: list[Contents]) -> Collective:
    """Returns `collective` with its postcondition replaced by what is really in `outputs`."""
    ranks = range(collective.ranks)
    ends = [
        [
            got if want else None
            for want, got in zip(collective.ends_with(r), outputs[r], strict=True)
        ]
        for r in ranks
    ]
    starts = [collective.starts_with(rank) for rank in ranks]
    return Tabulated(starts, ends, collective.inplace, like=collective)


def partial_warning(errors: list[Diagnostic]) -> Diagnostic:
    """The warning that replaces `errors` when the user has turned the result check off."""
    message = f"the result check is skipped, and would fail: {errors[0].message}"
    return warning("partial-result", message, errors[0].site)


def _with_more(error: Diagnostic, count: int, how: str) -> Diagnostic:
    if not count:
        return error
    note = f"{plural(count, 'more chunk')} {'fails' if count == 1 else 'fail'} {how}"
    return error._replace(notes=(*error.notes, (None, note)))


def _last_writers(collective: Collective, moves: Moves) -> list[list[int]]:
    """For each rank and each chunk of the buffer with the output, its last writer or -1."""
    rows = np.flatnonzero(moves.dst_buffer == collective.window(0, OUTPUT)[0])
    owner, position = expand(moves.count[rows])
    move, width = rows[owner], collective.largest_buffer
    writers = filled(collective.ranks * width, -1)
    np.maximum.at(writers, moves.dst_rank[move] * width + moves.dst_offset[move] + position, move)
    return [row.tolist() for row in writers.reshape(-1, width)]
