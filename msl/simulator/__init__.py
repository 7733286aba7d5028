"""Predicted times of schedules, and lower bounds."""

from msl.bounds.lower_bound import Bound, lower_bound
from msl.simulator.predict import simulate, timeline_trace
from msl.simulator.results import Prediction

__all__ = ["Bound", "Prediction", "lower_bound", "simulate", "timeline_trace"]
