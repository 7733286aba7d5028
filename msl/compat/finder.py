"""Answers `import msccl...` by building each module when it is first asked for."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


def install() -> None:
    """Makes `msccl` importable in this process, ahead of any installed package of that name."""
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
    for name in [name for name in sys.modules if _is_msccl(name)]:
        if not isinstance(sys.modules[name], _Module):
            del sys.modules[name]


class _Module(ModuleType):
    """A module of the `msccl` package, which imports its submodules when they are first used."""

    def __getattr__(self, name: str) -> object:
        from msl.compat.surface import MODULES

        if f"{self.__name__}.{name}" in MODULES:
            return import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: object) -> None:
        # Importing the submodule `msccl.language.chunk` must not replace the function `chunk`.
        if not (isinstance(value, _Module) and name in vars(self)):
            super().__setattr__(name, value)


class _Finder:
    """The import finder and loader of the `msccl` package."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _is_msccl(name):
            return None
        from msl.compat import surface, unsupported

        if name not in surface.MODULES and name not in unsupported.MODULES:
            return None
        is_package = any(other.startswith(f"{name}.") for other in surface.MODULES)
        # Deriving from importlib.abc.Loader would cost more to import than all of this package.
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        from msl.compat import surface

        vars(module).update(surface.namespace(module.__name__))


def _is_msccl(name: str) -> bool:
    return name == "msccl" or name.startswith("msccl.")


_FINDER = _Finder()
