"""NCCL's limits, and the environment variables that change its decisions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msl.diagnostics import bad_call

VERSION = "2.19.3"
VERSION_ADVICE = f'to emulate {VERSION} on these rings and trees, pass version="{VERSION}"'
MAX_CHANNELS = 32
MAX_RANKS = 65536
MAX_NODE_SIZE = 1024
ALGORITHMS = "Tree", "Ring"
PROTOCOL_ORDER = "LL", "LL128", "Simple"
"""The algorithms and the protocols in NCCL's own order, in which the earliest wins a tie."""

_EMULATED_VERSIONS = "2.19.1", VERSION, "2.19.4"
"""These share their kernels and tuning model, and cut a ring's or a tree's call alike."""

_BUFFERS = {
    "LL": ("NCCL_LL_BUFFSIZE", 524288),
    "LL128": ("NCCL_LL128_BUFFSIZE", 4915200),
    "Simple": ("NCCL_BUFFSIZE", 4194304),
}
_MIN_BUFFER_BYTES = 1024
_IN_SWITCHES = {
    "NVLS": ("NCCL_NVLS_ENABLE", ("NVLS", "NVLSTree")),
    "CollNet": ("NCCL_COLLNET_ENABLE", ("CollNetDirect", "CollNetChain")),
}
_SWITCH_ALGORITHMS = [name for _, names in _IN_SWITCHES.values() for name in names]
_OTHER_ALGORITHMS = "MSCCL", "PAT"
"""Names that a fork or a later release knows, and that the emulated one passes over."""
_NOT_EMULATED = (
    "NCCL_NTHREADS",
    "NCCL_LL128_NTHREADS",
    "NCCL_THREAD_THRESHOLDS",
    "NCCL_TUNER_PLUGIN",
    "NCCL_MIN_CTAS",
    "NCCL_MAX_CTAS",
    "NCCL_NET_OVERHEAD",
)


class Settings(NamedTuple):
    """What the environment asks of NCCL.

    `algorithms` and `protocols` are None where their variable is not set.
    """

    algorithms: frozenset[str] | None
    protocols: frozenset[str] | None
    min_channels: int
    max_channels: int
    buffer_bytes: Mapping[str, int]


def is_emulated(version: object) -> bool:
    """Whether a release of NCCL gives the bits of the emulated one, on the same channels."""
    return str(version).removeprefix("v").removesuffix("-1") in _EMULATED_VERSIONS


def check_version(version: object) -> None:
    """Raises an error if a caller asks for the bits of a release that is not emulated."""
    if not is_emulated(version):
        problem = f"NCCL {version} is not emulated, only NCCL {VERSION}"
        reason = "other versions cut and tune a call differently, and so round differently"
        raise bad_call("not-emulated", problem, reason, VERSION_ADVICE)


def version_assumption(release: str) -> str:
    """What is assumed in emulating a machine that another release has described."""
    return (
        f"it is of {release}, whose rings and trees are kept, but calls are tuned, cut and added "
        f"as in NCCL {VERSION}, so the bits may differ from the real run's"
    )


def check_size(ranks: int, node_size: int = 1) -> None:
    if ranks > MAX_RANKS or node_size > MAX_NODE_SIZE:
        limits = f"{MAX_RANKS:,} ranks, and {MAX_NODE_SIZE:,} in a node"
        raise bad_call("limit", f"{ranks:,} ranks are too many: the emulator takes {limits}")


def read_settings(env: Mapping[str, object], offered: Sequence[str] = ()) -> Settings:
    """The settings in `env`, whose other variables are ignored.

    `offered` has NVLS or CollNet if the machine supports them.
    """
    texts = {name: text for name, value in env.items() if (text := str(value).strip())}
    for name in _NOT_EMULATED:
        if name in texts:
            raise bad_call("not-emulated", f"{name} changes NCCL's choices, and is not emulated")
    names = [*ALGORITHMS, *_SWITCH_ALGORITHMS, *_OTHER_ALGORITHMS]
    algorithms = _listed_names(texts, "NCCL_ALGO", names)
    _check_no_switch_algorithms(texts, algorithms, offered)
    # NCCL still reads the older names, which end in NRINGS.
    minimum = integer_setting(texts, "NCCL_MIN_NRINGS", 0)
    minimum = integer_setting(texts, "NCCL_MIN_NCHANNELS", minimum)
    maximum = integer_setting(texts, "NCCL_MAX_NRINGS", MAX_CHANNELS)
    maximum = integer_setting(texts, "NCCL_MAX_NCHANNELS", maximum)
    return Settings(
        algorithms,
        _listed_names(texts, "NCCL_PROTO", PROTOCOL_ORDER),
        min(minimum, MAX_CHANNELS),
        max(1, min(maximum, MAX_CHANNELS)),
        {protocol: _buffer_bytes(texts, *spec) for protocol, spec in _BUFFERS.items()},
    )


def integer_setting(env: Mapping[str, object], name: str, default: int) -> int:
    """The integer in a variable, read as C reads it, so that 0x10 is 16 and 010 is 8."""
    text = str(env.get(name, "")).strip()
    try:
        return int(text, 8 if text.isdigit() and text.startswith("0") else 0) if text else default
    except ValueError:
        raise bad_call("bad-setting", f"{name} must be an integer, not {text!r:.60}") from None


def _buffer_bytes(texts: Mapping[str, str], name: str, default: int) -> int:
    size = integer_setting(texts, name, default)
    if not _MIN_BUFFER_BYTES <= size < 1 << 31:
        problem = (
            f"{name} is {size}; it must be at least {_MIN_BUFFER_BYTES} bytes, and under 2 GiB"
        )
        raise bad_call("bad-setting", problem)
    return size


def _listed_names(
    texts: Mapping[str, str], variable: str, names: Sequence[str]
) -> frozenset[str] | None:
    """The names that a variable lists, or after a `^`, the others; None if it is not set."""
    if variable not in texts:
        return None
    text, spelled = texts[variable], {name.lower(): name for name in names}
    if ":" in text:
        problem = f"{variable} has a list for each collective, which NCCL {VERSION} cannot read"
        raise bad_call("bad-setting", problem, "give the list for the collective that you emulate")
    words = [word for word in text.removeprefix("^").split(",") if word]
    for word in words:
        if word.lower() not in spelled:
            problem = f"{variable} lists {word!r:.60}, which NCCL would skip without a word"
            advice = f"give some of {','.join(names)}, with no spaces"
            raise bad_call("bad-setting", problem, advice)
    listed = frozenset(spelled[word.lower()] for word in words)
    return frozenset(names) - listed if text.startswith("^") else listed


def _check_no_switch_algorithms(
    texts: Mapping[str, str], algorithms: frozenset[str] | None, offered: Sequence[str]
) -> None:
    """Raises an error if NCCL could choose NVLS or CollNet, which reduce inside switches."""
    for kind, (variable, names) in _IN_SWITCHES.items():
        allowed = [name for name in names if algorithms is None or name in algorithms]
        is_named = algorithms is not None and not texts["NCCL_ALGO"].startswith("^")
        is_on = integer_setting(texts, variable, int(is_named or kind in offered))
        is_all_there_is = is_named and not (algorithms or frozenset()).intersection(ALGORITHMS)
        if allowed and (is_on or is_all_there_is):
            subject = allowed[0] if is_named else kind
            problem = f"{subject} is not emulated: it adds inside switches, in an unknown order"
            advice = f"run with NCCL_ALGO=Ring,Tree or {variable}=0, and give the same in env"
            raise bad_call("not-emulated", problem, advice)
