"""NCCL's limits, and the environment variables that change its decisions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msl.diagnostics import ArgumentError, Diagnostic, Site, script_site

VERSION = "2.19.3"
MAX_CHANNELS = 32
MAX_RANKS = 65536
MAX_NODE_SIZE = 1024
ALGORITHMS = "Tree", "Ring"
PROTOCOLS = "LL", "LL128", "Simple"
"""Like the algorithms, in the order that settles a tie."""


def refusal(code: str, problem: str, site: Site | None = None, *details: str) -> ArgumentError:
    """An error in a file of NCCL's, which is not quoted, or else at the caller's line."""
    where = site or script_site()
    return ArgumentError(Diagnostic(code, problem, where, details, quotes_source=not site))


def check_version(version: object, site: Site | None = None, *details: str) -> None:
    if str(version).removeprefix("v").removesuffix("-1") != VERSION:
        problem = f"NCCL {version} is not emulated, only NCCL {VERSION}"
        reason = "other versions cut and tune a call differently, and so round differently"
        raise refusal("not-emulated", problem, site, reason, *details)


def check_size(ranks: int, node_size: int = 1) -> None:
    if ranks > MAX_RANKS or node_size > MAX_NODE_SIZE:
        most = f"{MAX_RANKS:,} ranks, and {MAX_NODE_SIZE:,} in a node"
        raise refusal("limit", f"{ranks:,} ranks are too many: the emulator takes {most}")


_BUFFERS = {
    "LL": ("NCCL_LL_BUFFSIZE", 524288),
    "LL128": ("NCCL_LL128_BUFFSIZE", 4915200),
    "Simple": ("NCCL_BUFFSIZE", 4194304),
}
_LEAST_BUFFER = 1024
_IN_SWITCHES = {
    "NVLS": ("NCCL_NVLS_ENABLE", ("NVLS", "NVLSTree")),
    "CollNet": ("NCCL_COLLNET_ENABLE", ("CollNetDirect", "CollNetChain")),
}
_SWITCH_ALGORITHMS = [name for _, names in _IN_SWITCHES.values() for name in names]
_NOT_FOLLOWED = (
    "NCCL_NTHREADS",
    "NCCL_LL128_NTHREADS",
    "NCCL_THREAD_THRESHOLDS",
    "NCCL_TUNER_PLUGIN",
    "NCCL_MIN_CTAS",
    "NCCL_MAX_CTAS",
    "NCCL_NET_OVERHEAD",
)


class Settings(NamedTuple):
    """`algorithms` and `protocols` are None where their variable is not set."""

    algorithms: frozenset[str] | None
    protocols: frozenset[str] | None
    min_channels: int
    max_channels: int
    buffer_bytes: Mapping[str, int]


def read_settings(env: Mapping[str, object], offered: Sequence[str] = ()) -> Settings:
    """What `env` asks for, on a machine that has `offered` NVLS or CollNet. Others are ignored."""
    texts = {name: text for name, value in env.items() if (text := str(value).strip())}
    for name in _NOT_FOLLOWED:
        if name in texts:
            raise refusal("not-emulated", f"{name} changes NCCL's plan, and is not emulated")
    algorithms = _chosen(texts, "NCCL_ALGO", [*ALGORITHMS, *_SWITCH_ALGORITHMS, "MSCCL"])
    _refuse_switches(texts, algorithms, offered)
    # The older names are still read.
    least = whole_setting(texts, "NCCL_MIN_NCHANNELS", whole_setting(texts, "NCCL_MIN_NRINGS", 0))
    most = whole_setting(texts, "NCCL_MAX_NRINGS", MAX_CHANNELS)
    return Settings(
        algorithms,
        _chosen(texts, "NCCL_PROTO", PROTOCOLS),
        min(least, MAX_CHANNELS),
        max(1, min(whole_setting(texts, "NCCL_MAX_NCHANNELS", most), MAX_CHANNELS)),
        {protocol: _buffer(texts, *spec) for protocol, spec in _BUFFERS.items()},
    )


def whole_setting(env: Mapping[str, object], name: str, default: int) -> int:
    """Read as C reads it, so that 0x10 is 16 and 010 is 8."""
    text = str(env.get(name, "")).strip()
    try:
        return int(text, 8 if text.isdigit() and text.startswith("0") else 0) if text else default
    except ValueError:
        raise refusal("bad-setting", f"{name} must be a whole number, not {text!r:.60}") from None


def _buffer(texts: Mapping[str, str], name: str, default: int) -> int:
    size = whole_setting(texts, name, default)
    if not _LEAST_BUFFER <= size < 1 << 31:
        problem = f"{name} is {size}; it must be at least {_LEAST_BUFFER} bytes, and under 2 GiB"
        raise refusal("bad-setting", problem)
    return size


def _chosen(texts: Mapping[str, str], variable: str, names: Sequence[str]) -> frozenset[str] | None:
    if variable not in texts:
        return None
    text, spelled = texts[variable], {name.lower(): name for name in names}
    words = [word for word in text.removeprefix("^").split(",") if word]
    for word in words:
        if word.lower() not in spelled:
            problem = f"{variable} lists {word!r:.60}, which NCCL would skip without a word"
            advice = f"give some of {','.join(names)}, with no spaces"
            raise refusal("bad-setting", problem, None, advice)
    listed = frozenset(spelled[word.lower()] for word in words)
    return frozenset(names) - listed if text.startswith("^") else listed


def _refuse_switches(
    texts: Mapping[str, str], algorithms: frozenset[str] | None, offered: Sequence[str]
) -> None:
    for kind, (variable, names) in _IN_SWITCHES.items():
        allowed = [name for name in names if algorithms is None or name in algorithms]
        is_named = algorithms is not None and not texts["NCCL_ALGO"].startswith("^")
        is_on = whole_setting(texts, variable, int(is_named or kind in offered))
        is_all_there_is = is_named and not (algorithms or frozenset()).intersection(ALGORITHMS)
        if allowed and (is_on or is_all_there_is):
            subject = allowed[0] if is_named else kind
            problem = f"{subject} is not emulated: it adds inside switches, in an unknown order"
            advice = f"run with NCCL_ALGO=Ring,Tree or {variable}=0, and give the same in env"
            raise refusal("not-emulated", problem, None, advice)
