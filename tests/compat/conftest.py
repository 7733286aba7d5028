import sys
from collections.abc import Iterator

import pytest

from msl.compat import install
from msl.lang.program import current_program


@pytest.fixture(autouse=True)
def msccl_for_this_test_only(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    _forget_msccl()
    install()
    yield
    _forget_msccl()
    left_open = current_program.get()
    current_program.set(None)
    assert left_open is None


def _forget_msccl() -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] == "msccl"]:
        del sys.modules[name]
