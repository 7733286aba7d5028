"""Schedules as MSCCL XML."""

from msl.xml.writer import to_xml

__all__ = ["to_xml"]
