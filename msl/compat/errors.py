"""Explains the Python exceptions that an error in an MSCCLang script leads to."""

import re
from collections.abc import Mapping
from types import TracebackType

from msl.diagnostics import ArgumentError, Diagnostic, Site, is_script
from msl.lang import Ref
from msl.lang.memory import unwritten
from msl.lang.program import store_of

EmptyRefs = Mapping[Site | None, Ref]
"""For each line on which `chunk()` returned None, the latest such address; the newest is last."""

_MAX_NOTES = 3
_OLD_REDUCE_CALL = r"Ref\.reduce\(\) got (an unexpected .* '(dst|buffer|index)'|multiple values)"
_TODAYS_FORM = {
    "send": "ref.copy(dst, buffer, index)",
    "reduce": "chunk(dst, buffer, index).reduce(ref)",
}


def explained(error: BaseException, empty_refs: EmptyRefs) -> ArgumentError | None:
    """A located error for `error`, if it comes from an empty chunk or the old dialect."""
    site = raising_site(error.__traceback__)
    if isinstance(error, AttributeError) and error.name:
        if error.obj is None and empty_refs and hasattr(Ref, error.name):
            return empty_chunk_used(empty_refs, site)
        if isinstance(error.obj, Ref) and error.name == "send":
            return old_dialect("send", site)
    if isinstance(error, TypeError) and re.match(_OLD_REDUCE_CALL, str(error)):
        return old_dialect("reduce", site)
    return None


def empty_chunk_used(empty_refs: EmptyRefs, site: Site | None) -> ArgumentError:
    """The error for using the None that `chunk()` returns for an unwritten chunk."""
    # None does not say where it came from, so blame this line's, or else the latest.
    newest_first = list(reversed(list(empty_refs)))
    blamed = site if site in empty_refs else newest_first[0]
    ref = empty_refs[blamed]
    notes = [] if blamed == site else [(blamed, "chunk() returned None for it here")]
    notes += [
        (other, f"chunk() also returned None here, for {empty_refs[other]}")
        for other in newest_first[:_MAX_NOTES]
        if other != blamed
    ]
    [diagnostic] = unwritten(store_of(ref), ref.index, ref.size).diagnostics
    return ArgumentError(diagnostic._replace(site=site, notes=tuple(notes)))


def old_dialect(method: str, site: Site | None) -> ArgumentError:
    message = f"`ref.{method}(dst, buffer, index)` is an old form, which msccl-tools dropped too"
    details = (f"write: {_TODAYS_FORM[method]}",)
    return ArgumentError(Diagnostic("old-dialect", message, site, details))


def raising_site(traceback: TracebackType | None) -> Site | None:
    """The innermost script line of a traceback."""
    site = None
    while traceback is not None:
        if is_script(file := traceback.tb_frame.f_code.co_filename):
            site = Site(file, traceback.tb_lineno)
        traceback = traceback.tb_next
    return site
