"""Predicted times of schedules, and lower bounds."""
