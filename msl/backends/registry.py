"""The back ends and their targets. Code outside `backends/` reaches a format only through here."""

from msl.backends.backend import Backend
from msl.backends.msccl.backend import MscclBackend
from msl.backends.target import Target
from msl.diagnostics import bad_call
from msl.support.inputs import leading_text

BACKENDS: tuple[Backend, ...] = (MscclBackend(),)
TARGETS = {name: target for backend in BACKENDS for name, target in backend.targets.items()}


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise bad_call("bad-argument", f"unknown target {name!r}; use {', '.join(TARGETS)}")
    return TARGETS[name]


def backend_of(target: str) -> Backend:
    name = target_named(target).name
    return next(backend for backend in BACKENDS if name in backend.targets)


def backend_for(data: bytes) -> Backend:
    """The back end that recognizes a file's content, or else the first, to say what is wrong."""
    start = leading_text(data)
    return next((backend for backend in BACKENDS if backend.recognizes(start)), BACKENDS[0])
