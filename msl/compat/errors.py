"""Errors for what MSCCLang scripts get wrong, and for what msl does not support."""

import re
from collections.abc import Mapping
from types import TracebackType
from typing import NoReturn

from msl.diagnostics import ArgumentError, Diagnostic, MslError, Site, is_script, script_site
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

_PLANS = "compile each algorithm with `mslc compile`, and give the runtime the XML files"
_SYNTHESIZER = "it belongs to the `msccl` command's synthesizer; msl runs MSCCLang scripts"
_MSCCLPP = "it belongs to the MSCCL++ language, which writes JSON; use MSCCLProgram and XML()"
INTERNALS = "it is internal to that compiler; see `mslc compile --emit schedule` or generate_xml()"

# The modules of msccl-tools that msl lacks, each with advice.
MODULES = {
    "msccl.__main__": "the command is `mslc`",
    "msccl.autosynth": _PLANS,
    "msccl.language.mscclpp": _MSCCLPP,
    "msccl.algorithm": _SYNTHESIZER,
    "msccl.instance": _SYNTHESIZER,
    "msccl.isomorphisms": _SYNTHESIZER,
    "msccl.ncclize": _SYNTHESIZER,
    "msccl.serialization": _SYNTHESIZER,
    "msccl.strategies": _SYNTHESIZER,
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


class UnsupportedImport(MslError, ImportError):
    """The error for importing a module of msccl-tools that msl does not have."""


def missing_module(name: str) -> UnsupportedImport:
    return UnsupportedImport(_diagnostic(name, MODULES[name]))


def unsupported(name: str, advice: str) -> MslError:
    return MslError(_diagnostic(name, advice))


def _diagnostic(name: str, advice: str) -> Diagnostic:
    message = f"msl does not provide `{name}` of msccl-tools"
    return Diagnostic("unsupported", message, script_site(), (advice,))


class _UnsupportedName:
    """A name that can be imported, as star-imports need, but raises an error when it is used."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise unsupported(self._name, self._advice)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise unsupported(self._name, self._advice)


init = _UnsupportedName("msccl.init", _PLANS)
print_plans = _UnsupportedName("msccl.print_plans", "`mslc list` shows msl's own algorithms")
tabulate_plans = _UnsupportedName("msccl.tabulate_plans", "`mslc list` shows msl's own algorithms")
Collective = _UnsupportedName("msccl.Collective", _PLANS)

MSCCLPPProgram = _UnsupportedName("MSCCLPPProgram", _MSCCLPP)
ChannelType = _UnsupportedName("ChannelType", _MSCCLPP)
Json = _UnsupportedName("Json", _MSCCLPP)
rank = _UnsupportedName("rank", _MSCCLPP)

Print = _UnsupportedName("Print", "`mslc compile --emit trace` prints a program")
create_scratch = _UnsupportedName(
    "create_scratch", "the first copy into a scratch buffer creates it"
)
