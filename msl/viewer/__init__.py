"""Draws schedules on one self-contained HTML page."""

from msl.viewer.page import Page, view

__all__ = ["Page", "view"]
