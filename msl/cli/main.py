"""Picks the subcommand, and turns its outcome into an exit status."""

import gc
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

from msl import __version__
from msl.cli.commands import COMMANDS
from msl.diagnostics import Diagnostic, MslError
from msl.support.console import in_command
from msl.support.outputs import separate_inputs

_USAGE = "usage: mslc [-h] [--version] COMMAND ..."


def run() -> NoReturn:
    """The installed command: `main`, with the process set up for a short life."""
    # No BLAS call is made, and starting its threads costs as much as a small compile.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Passes make millions of objects and few cycles; scanning them often is wasted time.
    gc.set_threshold(2_000_000)
    if sys.argv[1:2] == ["compile"]:
        # This also imports NumPy, whose imports nest deeply. From deep within msl's, they would
        # cross the end of a block of Python's stack, which is then mapped anew for each call.
        from msl.support.heap import reserve_heap

        reserve_heap()
        import_module("msl.cli.compile")
        gc.freeze()  # spares the scan of every module at exit
    _reopen_closed_streams()
    status = main(sys.argv[1:])
    with suppress(OSError):
        sys.stdout.flush()
    os.dup2(2, 1)  # for what a script prints at exit
    sys.exit(status)


def _reopen_closed_streams() -> None:
    """Python sets a stream that the shell closed to None, and the next file would take its number.

    Input is then empty and errors are dropped, but writing a result fails, as it should.
    """
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_WRONLY if number == 2 else os.O_RDONLY), number)
            os.set_inheritable(number, True)
            setattr(sys, name, os.fdopen(number, "w" if number else "r"))


def main(arguments: Sequence[str]) -> int:
    """Runs `mslc` with `arguments`, and returns its exit status."""
    arguments = list(arguments)
    own = arguments[: arguments.index("--")] if "--" in arguments else arguments
    name = next((word for word in own if word not in ("--debug", "-q", "--quiet")), None)
    token = in_command.set(True)
    try:
        if name in COMMANDS:
            arguments.remove(name)
            with separate_inputs():
                status: int = import_module(f"msl.cli.{name}").main(arguments)
        else:
            status = _without_command(name)
        sys.stdout.flush()
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(bool(stop.code))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except Exception as error:
        if "--debug" in own:
            import traceback

            traceback.print_exc()
        print(_printable_error(error), file=sys.stderr)
        return 1
    finally:
        in_command.reset(token)
    return status


def _printable_error(error: Exception) -> object:
    if isinstance(error, MslError):
        return error
    if isinstance(error, OSError):
        return Diagnostic("io", f"{error.filename or 'the output'}: {error.strerror or error}")
    if isinstance(error, MemoryError):
        return Diagnostic("limit", "out of memory")
    advice = "this is a bug in msl; run again with --debug and report the traceback"
    return Diagnostic("internal", f"{type(error).__name__}: {error}", None, (advice,))


def _without_command(word: str | None) -> int:
    """Answers --version or --help, or reports that `word` is no command."""
    commands = "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())
    if word == "--version":
        print(f"mslc {__version__}")
        return 0
    if word in ("-h", "--help", "help"):
        print(f"{_USAGE}\n\n{commands}\n\n`mslc COMMAND --help` describes a command.")
        return 0
    problem = "a command is required" if word is None else f"unknown command {word!r}"
    from difflib import get_close_matches

    if similar := get_close_matches(word or "", COMMANDS, 1):
        problem += f"; did you mean {similar[0]}?"
    print(f"{_USAGE}\n\n{commands}\n\nmslc: error: {problem}", file=sys.stderr)
    return 2
