"""Sets up the checkout's private virtual environment, `.venv`, and runs modules in it.

`python3 tools/bootstrap.py [EXTRA...]` does the set-up alone and prints the environment's Python.
The `synth` extra is included without being named.

This file and those that import it keep to the syntax of Python 3.6, so that an old interpreter
gets as far as saying that it is too old.
"""

import json
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

OLDEST_PYTHON = (3, 11)
CHECKOUT = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))

_USUAL_EXTRAS = ("synth",)
_LOCK = "mslc.lock"
_OURS = "mslc.private"
_RECORD = "mslc.json"
_PACKAGES = "msl", "algorithms", "topologies"
# These would send pip's files somewhere other than the environment.
_PIP_DESTINATIONS = "PIP_PREFIX", "PIP_PYTHON", "PIP_ROOT", "PIP_TARGET"


class SetupError(Exception):
    """The environment cannot be made; the message says what to do about it."""


class VirtualEnvironment:
    """The `.venv` of a checkout. Its record is written last, so one that has it is whole."""

    def __init__(self, checkout: str) -> None:
        self.checkout = checkout
        self.folder = os.path.join(checkout, ".venv")
        self.python = self._path("Scripts/python.exe" if os.name == "nt" else "bin/python")
        self._inherited_locks: list[int] = []

    def prepare(self, extras: "Sequence[str]" = (), optional: "Sequence[str]" = ()) -> None:
        """Installs the checkout and the named extras of pyproject.toml, unless that is done.

        The `optional` extras are tried once, and their failure does not stop the run.
        """
        finished = self._finished_extras()
        if finished is not None and all(map(finished.get, extras)) and {*optional} <= {*finished}:
            return
        with self._locked():
            finished = self._finished_extras()  # another run may have held the lock
            if finished is None:
                finished = {}
                self._create()
                self._write_record(finished)
            for extra in extras:
                if not finished.get(extra):
                    self._add_extra(extra, finished)
            for extra in optional:
                try:
                    if extra not in finished:
                        self._add_extra(extra, finished)
                except SetupError:
                    _say(f"going on without the {extra} extra; a command that needs it tries again")

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, *name.split("/"))

    def _project_file(self) -> bytes:
        with open(os.path.join(self.checkout, "pyproject.toml"), "rb") as file:
            return file.read()

    def _identity(self) -> "list[object]":
        """What the environment was made from; it is made again when any of this changes."""
        return [self.checkout, os.path.realpath(self.python), zlib.crc32(self._project_file())]

    def _finished_extras(self) -> "dict[str, bool] | None":
        """Whether each extra that was begun is finished; None if the environment is unusable."""
        try:
            with open(self._path(_RECORD), encoding="utf-8") as file:
                record = json.load(file)
            if record["identity"] == self._identity() and os.path.exists(self.python):
                return dict(record["extras"])
        except (OSError, ValueError, LookupError, TypeError):
            pass
        return None

    def _write_record(self, extras: "dict[str, bool]") -> None:
        draft = self._path(_RECORD + ".new")
        with open(draft, "w", encoding="utf-8") as file:
            json.dump({"identity": self._identity(), "extras": extras}, file)
        os.replace(draft, self._path(_RECORD))

    def _create(self) -> None:
        _require_venv_modules()
        _say(f"setting up {self.folder}; later runs skip this")
        self._clear()
        self._must_run("creating the environment", sys.executable, "-I", "-m", "venv", self.folder)
        self._install("--editable", self.checkout)
        # Where PYTHONDONTWRITEBYTECODE is set, every run would compile the sources again.
        folders = [os.path.join(self.checkout, package) for package in _PACKAGES]
        self._call(self.python, "-m", "compileall", "-q", *folders)

    def _clear(self) -> None:
        """Empties the folder, unless it holds something that its user put there first."""
        import shutil

        names = set(os.listdir(self.folder)) - {_LOCK}
        if _RECORD in names:
            os.remove(self._path(_RECORD))
            names.remove(_RECORD)
        if not names:
            with open(self._path(_OURS), "w", encoding="utf-8") as file:
                file.write("tools/bootstrap.py made this folder, and may empty it.\n")
        elif _OURS in names:
            for path in map(self._path, names - {_OURS}):
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                else:
                    os.remove(path)

    def _add_extra(self, extra: str, finished: "dict[str, bool]") -> None:
        import tomllib

        known = tomllib.loads(self._project_file().decode())["project"]["optional-dependencies"]
        if extra not in known:
            raise SetupError(f"there is no extra {extra!r}; choose from {', '.join(known)}")
        _say(f"installing {', '.join(known[extra])}")
        # pip would take a half-written package for a whole one.
        retry = ["--ignore-installed"] if extra in finished else []
        finished[extra] = False
        self._write_record(finished)
        # Naming the project instead would reinstall it under a run that is using it.
        self._install(*retry, *known[extra])
        finished[extra] = True
        self._write_record(finished)

    def _install(self, *arguments: str) -> None:
        pip = self.python, "-I", "-m", "pip", "--disable-pip-version-check", "--quiet"
        self._must_run("pip install", *pip, "install", "--no-user", *arguments)

    def _must_run(self, what: str, *command: str) -> None:
        if self._call(*command):
            raise SetupError(
                f"{what} failed, as shown above. Run this again once that is put right; "
                f"it is also safe to delete {self.folder} first"
            )

    def _call(self, *command: str) -> int:
        import subprocess

        return subprocess.call(
            command,
            stdin=subprocess.DEVNULL,
            stdout=2,
            cwd=self.folder,
            env={k: v for k, v in os.environ.items() if k not in _PIP_DESTINATIONS},
            pass_fds=self._inherited_locks,
        )

    @contextmanager
    def _locked(self) -> "Iterator[None]":
        """The system drops this lock when its holders end, so a killed run leaves none behind."""
        os.makedirs(self.folder, exist_ok=True)
        with open(self._path(_LOCK), "ab") as file:
            if not _try_lock(file.fileno()):
                import time

                _say("waiting for another run to finish setting up")
                while not _try_lock(file.fileno()):
                    time.sleep(0.1)
            # A pip that outlives this process must go on holding the lock.
            self._inherited_locks = [] if os.name == "nt" else [file.fileno()]
            yield


def _try_lock(descriptor: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:  # some cluster file systems have no locks
        pass
    return True


def _require_venv_modules() -> None:
    from importlib.util import find_spec

    for module in "venv", "ensurepip":
        if find_spec(module) is None:
            package = f"python{sys.version_info[0]}.{sys.version_info[1]}-venv"
            raise SetupError(
                f"{sys.executable} lacks the `{module}` module, which makes virtual environments. "
                f"On Debian and Ubuntu: sudo apt-get install {package}"
            )


def _require_new_python() -> None:
    if tuple(sys.version_info[:2]) < OLDEST_PYTHON:
        needed, found = (".".join(map(str, v[:2])) for v in (OLDEST_PYTHON, sys.version_info))
        raise SetupError(
            f"Python {needed} or newer is needed, but {sys.executable} is {found}. "
            f"Run this with a newer one, such as: python{needed} {sys.argv[0]}"
        )


def _say(message: str) -> None:
    print(f"mslc: {message}", file=sys.stderr, flush=True)


def prepared_python(extras: "Sequence[str]" = ()) -> str:
    """The Python of the finished environment. If it cannot be made, this says why and exits."""
    environment = VirtualEnvironment(CHECKOUT)
    try:
        _require_new_python()
        environment.prepare(extras, _USUAL_EXTRAS)
    except SetupError as error:
        sys.exit(f"mslc: error: {error}")
    except OSError as error:
        sys.exit(f"mslc: error: cannot set up {environment.folder}: {error}")
    except KeyboardInterrupt:
        _say("set-up was interrupted; the next run will finish it")
        sys.exit(130)
    return environment.python


def run_module(module: str, arguments: "Sequence[str]", extras: "Sequence[str]" = ()) -> None:
    """Becomes `python -m module arguments` in the environment, and so ends with its status."""
    # -P keeps files in the working directory from hiding installed modules.
    command = [prepared_python(extras), "-P", "-m", module, *arguments]
    if os.name == "nt":  # there, exec returns to the shell at once and loses the status
        import subprocess

        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


if __name__ == "__main__":
    print(prepared_python(sys.argv[1:]))
