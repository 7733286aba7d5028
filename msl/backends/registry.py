"""The back ends and their targets. Code outside `backends/` reaches a format only through here."""

from msl.backends.backend import Backend
from msl.backends.findings import Hazard
from msl.backends.msccl.backend import MscclBackend
from msl.backends.mscclpp.backend import MscclppBackend
from msl.backends.target import Target
from msl.diagnostics import Diagnostic, bad_call, wrong_type
from msl.support.inputs import leading_text
from msl.topology import Topology

BACKENDS: tuple[Backend, ...] = (MscclBackend(), MscclppBackend())
TARGETS = {name: target for backend in BACKENDS for name, target in backend.targets.items()}
DEFAULT_TARGETS = BACKENDS[0].targets
"""The targets that msl chooses among, and sizes its defaults for. Any other must be named."""


def target_named(name: str) -> Target:
    if not isinstance(name, str):
        raise wrong_type("target", f"one of {', '.join(TARGETS)}", name)
    if name not in TARGETS:
        raise bad_call("bad-argument", f"unknown target {name!r}; use {', '.join(TARGETS)}")
    return TARGETS[name]


def default_target(topology: Topology) -> Target | None:
    """The first default target that runs on the machine's GPUs; None if none does."""
    return next((target for target in DEFAULT_TARGETS.values() if target.runs_on(topology)), None)


def tunable_target(name: str) -> Target:
    """`target_named`, for the commands that search for files and write a bundle."""
    if not backend_of(name).tuned_protocols:
        tunable = ", ".join(other for other in TARGETS if backend_of(other).tuned_protocols)
        problem = f"msl cannot tune or plan for the target {name}"
        raise bad_call("unsupported", problem, f"use one of {tunable}")
    return TARGETS[name]


def backend_of(target: str) -> Backend:
    name = target_named(target).name
    return next(backend for backend in BACKENDS if name in backend.targets)


def backend_for(data: bytes) -> Backend:
    """The back end that recognizes a file's content, or else the first, to say what is wrong."""
    start = leading_text(data)
    return next((backend for backend in BACKENDS if backend.recognizes(start)), BACKENDS[0])


def runtime_hazards(target: Target, topology: Topology | None) -> list[Diagnostic]:
    """The warnings and notes that hold for any file that is deployed on `target`."""
    return backend_of(target.name).runtime_hazards(target.name, topology)


def protocol_hazards(
    protocol: str, collective: str, target: Target, topology: Topology | None
) -> list[Hazard]:
    """The hazards of any file with this protocol and collective."""
    return backend_of(target.name).protocol_hazards(target.name, protocol, collective, topology)
