"""The `mslc` command: one small module for each subcommand."""

from msl.cli.main import main, run

__all__ = ["main", "run"]
