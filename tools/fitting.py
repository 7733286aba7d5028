"""Fits the simulator's constants, and curves for a stock library, to measured times."""

from collections.abc import Iterator
from functools import cache
from itertools import combinations, pairwise
from typing import Any

import numpy as np
from scipy.optimize import least_squares, nnls

from msl.ir.columns import Floats
from msl.topology.timings import Calibration, Segment
from tools.measured import MeasuredPoint, Programs

_SHARED = "least_call", "wait", "local_overhead", "local_rate", "link_efficiency"
_OF_PROTOCOL = "launch", "overhead", "hop", "send_rate", "recv_rate", "least_bytes"
_USUAL_ERROR = 0.05
"""The scale of the robust loss. Larger errors count less than their square, to damp outliers."""
_BALANCE_WEIGHT = 5
"""The weight that pulls the send and receive rates together, because most measurements fix only
their sum. It also pulls the protocols' launch times together, which are hard to tell from
latency."""
_FIRST_PASS_DIVISOR = 8
_SEGMENTS = 4


def fit_constants(
    programs: Programs,
    points: list[MeasuredPoint],
    prior: Calibration,
    pull: float,
    held: tuple[str, ...] = (),
) -> Calibration:
    """Least squares on the logarithms of times and constants.

    `pull` weights a ridge penalty towards `prior`, which settles the constants that the points
    leave free. The constants in `held` are not fitted.
    """
    keys = [(None, key) for key in _SHARED if key not in held]
    names: list[tuple[str | None, str]] = [
        *keys,
        *((p, k) for p in prior.protocols for k in _OF_PROTOCOL),
    ]
    # If this floor began below every measured time, it would have no gradient.
    prior = prior._replace(least_call=1.05 * min(point.time_us for point in points))
    sends, receives = ([key == rate for _, key in names] for rate in ("send_rate", "recv_rate"))
    launches = [key == "launch" for _, key in names]
    start = np.log([getattr(prior.protocols[p] if p else prior, key) for p, key in names])
    measured = np.log([point.time_us for point in points])

    def with_values(values: list[float]) -> Calibration:
        table: dict[str, Any] = prior._asdict() | {"protocols": dict(prior.protocols)}
        for (protocol, key), value in zip(names, values, strict=True):
            if protocol:
                table["protocols"][protocol] = table["protocols"][protocol]._replace(**{key: value})
            else:
                table[key] = value
        return Calibration(**table)

    def residuals(logarithms: Floats) -> Floats:
        predicted = programs.predict(points, with_values(np.exp(logarithms).tolist()))
        gaps = logarithms[sends] - logarithms[receives], np.diff(logarithms[launches])
        drift = np.concatenate([logarithms - start, _BALANCE_WEIGHT * np.concatenate(gaps)])
        return np.concatenate([np.log(predicted) - measured, pull * drift])

    upper_bounds = [0.0 if key == "link_efficiency" else np.inf for _, key in names]
    # Where one pass of the threads covers a piece, its rate has no effect, and a search that
    # begins there stays there. So it begins with small passes, and with a plain loss.
    found = start - np.log(_FIRST_PASS_DIVISOR) * np.array(
        [key == "least_bytes" for _, key in names]
    )
    for loss in "linear", "soft_l1":
        options = {"bounds": (start - 6, upper_bounds), "max_nfev": 12, "f_scale": _USUAL_ERROR}
        found = least_squares(residuals, found, loss=loss, **options).x
    return with_values([rounded(value) for value in np.exp(found)])


def fit_curve(points: list[MeasuredPoint]) -> tuple[Segment, ...]:
    """The piecewise linear curve with minimum relative error. Libraries change method by size."""
    sizes, times = np.array(sorted((point.size, point.time_us) for point in points)).T

    @cache
    def line(first: int, end: int) -> tuple[float, Segment]:
        terms = np.stack([np.ones(end - first), sizes[first:end] / 1e3], 1) / times[first:end, None]
        (latency, per_byte), residual = nnls(terms, np.ones(end - first))
        start = int(sizes[first]) if first else 0
        return residual**2, Segment(start, rounded(latency), rounded(1 / max(per_byte, 1e-5)))

    def splits() -> Iterator[list[tuple[float, Segment]]]:
        for inner in combinations(range(len(sizes)), _SEGMENTS - 1):
            ranges = list(pairwise([0, *inner, len(sizes)]))
            if all(end - first >= 3 for first, end in ranges):
                yield [line(*each) for each in ranges]

    best = min(splits(), key=lambda lines: sum(residual for residual, _ in lines))
    return tuple(segment for _, segment in best)


def rounded(value: float) -> float:
    return float(f"{value:.3g}")
