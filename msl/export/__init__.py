"""Writes schedules and plans in other tools' formats. That needs the `export` extra."""

from msl.export.files import Exported, export

__all__ = ["Exported", "export"]
