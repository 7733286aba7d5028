"""Answers `import msccl...` by building each module when it is first asked for."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType


def install(target: str | None = None, *, check_result: bool | None = None) -> None:
    """Makes `msccl` importable in this process, ahead of any installed package of that name.

    From then on, `XML()` and `generate_xml()` compile for `target` (at first `msccl`), and accept a
    partial program if `check_result` is False. An option that is left out keeps its value.
    """
    if target is not None or check_result is not None:
        _set_options(target, check_result)
    if _FINDER in sys.meta_path:
        sys.meta_path.remove(_FINDER)
    sys.meta_path.insert(0, _FINDER)
    for name in [name for name in sys.modules if _is_msccl(name)]:
        if not isinstance(sys.modules[name], _Module):
            del sys.modules[name]


def _set_options(target: str | None, check_result: bool | None) -> None:
    from msl.backends.registry import TARGETS, backend_of
    from msl.diagnostics import bad_call
    from msl.pipeline import script_options

    options = script_options.get()()
    if target is not None:
        with_xml = [name for name in TARGETS if backend_of(name).suffix == ".xml"]
        if target not in with_xml:
            problem = f"XML() prints a file for one of {', '.join(with_xml)}, not {target!r:.60}"
            advice = 'for a plan, call msl.compile_program(program, target="mscclpp")'
            raise bad_call("bad-argument", problem, advice)
        options = options._replace(target=target)
    if check_result is not None:
        if not isinstance(check_result, bool):
            problem = f"check_result must be True or False, not {check_result!r:.60}"
            raise bad_call("bad-argument", problem)
        options = options._replace(check_result=check_result)
    script_options.set(lambda: options)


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
