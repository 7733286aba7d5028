"""The modules and names of msccl-tools that msl does not provide, each with advice.

Every `import msccl` loads this module, so it must not import NumPy.
"""

from typing import NoReturn

from msl.diagnostics import Diagnostic, MslError, script_site

_PLANS = "compile each algorithm with `mslc compile`, and give the runtime the XML files"
_SYNTHESIZER = "it belongs to the `msccl` command's synthesizer; msl runs MSCCLang scripts"
_MSCCLPP = "it belongs to the MSCCL++ language; use MSCCLProgram, and compile for --target mscclpp"
INTERNALS = "it is internal to that compiler; see `mslc compile --emit schedule` or generate_xml()"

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


class UnsupportedImport(MslError, ImportError):
    """The error for importing a module of msccl-tools that msl does not have."""


def missing_module(name: str) -> UnsupportedImport:
    return UnsupportedImport(_diagnostic(name, MODULES[name]))


def missing_name(name: str, advice: str) -> MslError:
    return MslError(_diagnostic(name, advice))


def _diagnostic(name: str, advice: str) -> Diagnostic:
    message = f"msl does not provide `{name}` of msccl-tools"
    return Diagnostic("unsupported", message, script_site(), (advice,))


class _UnsupportedName:
    """A name that can be imported, as star-imports need, but raises an error when it is used."""

    def __init__(self, name: str, advice: str) -> None:
        self._name, self._advice = name, advice

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise missing_name(self._name, self._advice)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise missing_name(self._name, self._advice)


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
