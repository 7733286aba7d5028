"""Fits a machine file to benchmark logs from the user's own cluster.

1. `logs` and `json_logs` read `runs`, with only what a log itself shows.
2. `collectives` and `placing` work out what each run timed, and on which GPUs.
3. `stock` makes curves of the stock library's times, and fits the network's costs to them.
4. `bundles` finds the file that served each call. `programs` sets its times beside the predicted
   ones, and `simulator_fit` fits the simulator to them. Both fits use `cleaning` and `fitting`.
5. `calibration` drives these steps, and `results` holds and words what they found.
"""

from msl.calibration.calibration import calibrate
from msl.calibration.logs import read_log
from msl.calibration.results import Calibrated

__all__ = ["Calibrated", "calibrate", "read_log"]
