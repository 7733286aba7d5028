"""Draws schedules on one self-contained HTML page."""
