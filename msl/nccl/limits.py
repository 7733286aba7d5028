"""The one version of NCCL that is reproduced, and the refusal of everything else."""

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
