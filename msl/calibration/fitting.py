"""Fits the constants of a timing model to measured times, by robust least squares."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from itertools import pairwise
from math import inf
from typing import Any, NamedTuple, TypeVar

import numpy as np

from msl.ir.columns import Floats
from msl.topology.timings import Calibration

_Name = TypeVar("_Name", bound=Hashable)
_Table = TypeVar("_Table", bound=NamedTuple)

_SHARED = "least_call", "wait", "local_overhead", "local_rate", "link_efficiency"
_OF_PROTOCOL = "launch", "overhead", "hop", "send_rate", "recv_rate", "least_bytes"
_USUAL_ERROR = 0.05
"""The scale of the robust loss. Larger errors count less than their square, to damp outliers."""
_TIE_WEIGHT = 5
"""How many times harder tied constants are pulled together than each is pulled to its prior."""
_MAX_DROP = 6
"""How far the logarithm of a constant may fall below that of its prior."""
_NEARLY_ZERO = 0.01
"""Stands in for a prior of zero, which has no logarithm."""
_FIRST_PASS_DIVISOR = 8
_JUST_BELOW = 0.95
_STEPS = 12


class Constant(NamedTuple):
    """A positive number to be fitted. The search begins at `start`, or else at the prior."""

    prior: float
    maximum: float = inf
    start: float | None = None


class Unknowns(NamedTuple):
    """The constants that are to be fitted in one table of costs."""

    constants: Mapping[Any, Constant]
    table_with: Callable[[Mapping[Any, float]], Any]
    """Gives the table with these values for the constants."""
    ties: Sequence[tuple[Any, Any]] = ()


def fit_constants(
    constants: Mapping[_Name, Constant],
    predict: Callable[[dict[_Name, float]], Sequence[float]],
    measured: Sequence[float],
    pull: float,
    ties: Sequence[tuple[_Name, _Name]] = (),
    steps: int = _STEPS,
) -> dict[_Name, float]:
    """The values, to three digits, with which `predict` comes nearest to the `measured` times.

    The fit is on the logarithms of times and constants. `pull` weights a ridge penalty towards
    the priors, which settles the constants that the times leave free. Each pair in `ties` is also
    pulled together. A plain and then a robust loss each get `steps` steps, and a step calls
    `predict` once for each constant.
    """
    from scipy.optimize import least_squares

    if not constants:
        return {}
    names = list(constants)
    upper = np.log([each.maximum for each in constants.values()])
    priors = np.minimum(np.log([each.prior or _NEARLY_ZERO for each in constants.values()]), upper)
    starts = np.log([each.start or each.prior or _NEARLY_ZERO for each in constants.values()])
    firsts, seconds = ([names.index(tie[side]) for tie in ties] for side in (0, 1))
    wanted = np.log(measured)

    def residuals(logarithms: Floats) -> Floats:
        predicted = predict(dict(zip(names, np.exp(logarithms).tolist(), strict=True)))
        gaps = _TIE_WEIGHT * (logarithms[firsts] - logarithms[seconds])
        return np.concatenate(
            [np.log(predicted) - wanted, pull * (logarithms - priors), pull * gaps]
        )

    bounds = priors - _MAX_DROP, upper
    found = np.clip(starts, *bounds)
    # Far from the answer every error looks like an outlier, so a plain loss goes first.
    for loss in "linear", "soft_l1":
        found = least_squares(
            residuals, found, bounds=bounds, loss=loss, f_scale=_USUAL_ERROR, max_nfev=steps
        ).x
    return {name: rounded(value) for name, value in zip(names, np.exp(found), strict=True)}


def fit_tables(
    tables: Sequence[Unknowns],
    predict: Callable[..., Sequence[float]],
    measured: Sequence[float],
    pull: float,
    steps: int = _STEPS,
) -> list[Any]:
    """Fits several tables of costs together. `predict` takes one argument for each."""
    constants = {
        (index, name): constant
        for index, table in enumerate(tables)
        for name, constant in table.constants.items()
    }
    ties = [((index, a), (index, b)) for index, table in enumerate(tables) for a, b in table.ties]

    def tables_with(values: Mapping[tuple[int, Any], float]) -> list[Any]:
        return [
            table.table_with({name: values[index, name] for name in table.constants})
            for index, table in enumerate(tables)
        ]

    return tables_with(
        fit_constants(
            constants, lambda values: predict(*tables_with(values)), measured, pull, ties, steps
        )
    )


def fit_fields(
    predict: Callable[[_Table], Sequence[float]],
    measured: Sequence[float],
    prior: _Table,
    names: Iterable[str],
    pull: float,
    steps: int = _STEPS,
) -> _Table:
    """Fits the fields `names` of a flat table, such as NetworkCosts or PlanCosts."""
    fitted: _Table = fit_tables([field_unknowns(prior, names)], predict, measured, pull, steps)[0]
    return fitted


def fit_calibration(
    predict: Callable[[Calibration], Sequence[float]],
    measured: Sequence[float],
    prior: Calibration,
    pull: float,
    held: Collection[str] = (),
) -> Calibration:
    """Fits the constants for MSCCL XML, apart from those in `held`."""
    unknowns = calibration_unknowns(prior, min(measured), held)
    fitted: Calibration = fit_tables([unknowns], predict, measured, pull)[0]
    return fitted


def field_unknowns(prior: NamedTuple, names: Iterable[str]) -> Unknowns:
    """The fields `names` of a flat table."""
    constants = {name: _constant(name, getattr(prior, name)) for name in names}
    return Unknowns(constants, lambda values: prior._replace(**values))


def calibration_unknowns(
    prior: Calibration,
    shortest_time: float | None,
    held: Collection[str] = (),
    protocols: Collection[str] | None = None,
    nic_share: float | None = None,
) -> Unknowns:
    """The shared constants and those of `protocols` (all by default), apart from those in `held`.

    `shortest_time` is the minimum of the measured times. Without it, the prior is taken to be
    near the answer already, and the search begins there. For times across nodes, `nic_share` is
    the usable share of a NIC's bandwidth, and the runtime's own costs on a network are fitted too.
    """
    chosen = [name for name in prior.protocols if protocols is None or name in protocols]
    constants: dict[tuple[str | None, str], Constant] = {
        (None, key): _constant(key, getattr(prior, key)) for key in _SHARED
    }
    if shortest_time:  # a floor that began below every measured time would have no gradient
        constants[None, "least_call"] = Constant(1.05 * shortest_time)
    for protocol in chosen:
        costs = prior.protocols[protocol]
        constants |= {(protocol, key): Constant(getattr(costs, key)) for key in _OF_PROTOCOL}
        # Where one pass of the threads covers a piece, its rate has no effect, and a search that
        # begins there stays there. So it begins with small passes.
        small_pass = costs.least_bytes / _FIRST_PASS_DIVISOR if shortest_time else None
        constants[protocol, "least_bytes"] = Constant(costs.least_bytes, start=small_pass)
        if nic_share:
            constants[protocol, "network_hop"] = Constant(costs.network_hop)
    if nic_share:  # above that share, the runtime's own has no effect
        start = _JUST_BELOW * min(prior.network_efficiency, nic_share)
        constants[None, "network_efficiency"] = Constant(prior.network_efficiency, 1.0, start)
    constants = {name: constant for name, constant in constants.items() if name[1] not in held}
    # Most times fix only the sum of the two rates, and a launch is hard to tell from latency.
    ties = [((protocol, "send_rate"), (protocol, "recv_rate")) for protocol in chosen]
    ties += [((later, "launch"), (earlier, "launch")) for earlier, later in pairwise(chosen)]

    def table_with(values: Mapping[tuple[str | None, str], float]) -> Calibration:
        def of(owner: str | None) -> dict[str, Any]:
            return {key: value for (protocol, key), value in values.items() if protocol == owner}

        costs = {name: each._replace(**of(name)) for name, each in prior.protocols.items()}
        return prior._replace(**of(None), protocols=costs)

    return Unknowns(constants, table_with, [tie for tie in ties if set(tie) <= constants.keys()])


def rounded(value: float) -> float:
    """`value` to three significant digits."""
    return float(f"{value:.3g}")


def _constant(name: str, prior: float) -> Constant:
    return Constant(prior, maximum=1.0 if name.endswith("efficiency") else inf)
