"""Four quick checks of an expert-parallel layout. A violation is a result, not an exception."""

from dataclasses import dataclass
from typing import Any, overload

from msl.diagnostics import wrong_type


@dataclass(frozen=True)
class ConstraintResult:
    """The outcome of one check. It is true if the check passed."""

    name: str
    passed: bool
    message: str

    def __bool__(self) -> bool:
        return bool(self.passed)


@dataclass(frozen=True)
class StageExperts:
    """The experts of one pipeline stage, each `n_ff_mm` matrices of `h` by `hff_exp`."""

    n_moe_layers: int
    n_exp: int
    h: int
    hff_exp: int
    bytes_p: float
    n_ff_mm: int = 3


class EpConstraints:
    """Quick checks of an expert-parallel layout.

    Passing them does not prove that a layout runs; `msl.planner.check_job` checks more.
    """

    @staticmethod
    def check_ep_divisibility(n_exp: int, ep: int) -> ConstraintResult:
        """Whether each of `ep` ranks gets the same number of experts."""
        name = "ep_divisibility"
        if ep < 1:
            return _below_one(name, "ep", ep)
        if n_exp < 1:
            return _below_one(name, "n_exp", n_exp)
        return _divided(name, f"n_exp={n_exp}", f"ep={ep}", *divmod(n_exp, ep), " experts/rank")

    @staticmethod
    def check_expert_hidden_divisibility(hff_exp: int, t_exp: int) -> ConstraintResult:
        """Whether an expert's inner width splits evenly over `t_exp` ranks."""
        name = "expert_hidden_divisibility"
        if t_exp < 1:
            return _below_one(name, "t_exp", t_exp)
        width = f"hff_exp={hff_exp}"
        if hff_exp <= 0:
            return ConstraintResult(name, True, f"{width} (dense FFN, no expert TP needed)")
        return _divided(name, width, f"t_exp={t_exp}", *divmod(hff_exp, t_exp))

    @staticmethod
    def check_device_limit(
        dp: int, tp: int, pp: int, cp: int, total_devices: int
    ) -> ConstraintResult:
        """Whether there are enough devices. ep needs none of its own."""
        used = dp * tp * pp * cp
        if used > total_devices:
            message = f"dp={dp}*tp={tp}*pp={pp}*cp={cp}={used} > total_devices={total_devices}"
            return ConstraintResult("device_limit", False, message)
        return ConstraintResult("device_limit", True, f"{used}/{total_devices} devices used")

    @overload
    @staticmethod
    def check_ep_pp_stage_feasibility(
        experts: StageExperts,
        ep: int,
        dp: int,
        device_capacity_gb: float,
        zero_level: int = 2,
        t_exp: int = 1,
    ) -> ConstraintResult: ...

    @overload
    @staticmethod
    def check_ep_pp_stage_feasibility(
        n_moe_layers: int,
        n_exp: int,
        ep: int,
        dp: int,
        h: int,
        hff_exp: int,
        bytes_p: float,
        device_capacity_gb: float,
        zero_level: int = 2,
        t_exp: int = 1,
        n_ffMM: int = 3,
    ) -> ConstraintResult: ...

    @staticmethod
    def check_ep_pp_stage_feasibility(*args: Any, **kwargs: Any) -> ConstraintResult:
        """Whether a stage's experts, with gradients and optimizer state, fit on a device.

        The stage is given as a StageExperts, or as its values among the other arguments.
        """
        is_record = "experts" in kwargs or (bool(args) and isinstance(args[0], StageExperts))
        return _stage_fits(*args, **kwargs) if is_record else _stage_values_fit(*args, **kwargs)

    @staticmethod
    def validate_all(
        ccfg: Any, total_devices: int, device_capacity_gb: float
    ) -> list[ConstraintResult]:
        """The first three checks of `ccfg`, and the fourth if it has stages and experts."""
        t_exp = ccfg.etp if ccfg.etp > 1 else max(ccfg.t, 1)
        results = [
            EpConstraints.check_ep_divisibility(ccfg.n_exp, ccfg.ep),
            EpConstraints.check_expert_hidden_divisibility(ccfg.hff_exp, t_exp),
            EpConstraints.check_device_limit(ccfg.d, ccfg.t, ccfg.p, ccfg.cp, total_devices),
        ]
        if ccfg.p > 1 and ccfg.n_exp > 1:
            layers = getattr(ccfg, "n_lay", 1) // ccfg.p
            matrices = max(getattr(ccfg, "n_ffMM", 3), 1)
            stage = StageExperts(layers, ccfg.n_exp, ccfg.h, ccfg.hff_exp, ccfg.bytes_p, matrices)
            zero = int(ccfg.comm_d_exp)
            results.append(_stage_fits(stage, ccfg.ep, ccfg.d, device_capacity_gb, zero, t_exp))
        return results


def _below_one(name: str, what: str, value: int) -> ConstraintResult:
    return ConstraintResult(name, False, f"{what}={value} must be >= 1")


def _divided(
    name: str, total: str, parts: str, each: int, remainder: int, unit: str = ""
) -> ConstraintResult:
    if remainder:
        message = f"{total} not divisible by {parts}, remainder={remainder}"
        return ConstraintResult(name, False, message)
    return ConstraintResult(name, True, f"{total}/{parts} = {each}{unit}")


def _stage_values_fit(
    n_moe_layers: int,
    n_exp: int,
    ep: int,
    dp: int,
    h: int,
    hff_exp: int,
    bytes_p: float,
    device_capacity_gb: float,
    zero_level: int = 2,
    t_exp: int = 1,
    n_ffMM: int = 3,
) -> ConstraintResult:
    experts = StageExperts(n_moe_layers, n_exp, h, hff_exp, bytes_p, n_ffMM)
    return _stage_fits(experts, ep, dp, device_capacity_gb, zero_level, t_exp)


def _stage_fits(
    experts: StageExperts,
    ep: int,
    dp: int,
    device_capacity_gb: float,
    zero_level: int = 2,
    t_exp: int = 1,
) -> ConstraintResult:
    name = "ep_pp_stage_feasibility"
    if not isinstance(experts, StageExperts):
        raise wrong_type("experts", "a StageExperts", experts)
    if experts.n_moe_layers <= 0:
        return ConstraintResult(name, True, "Dense-only stage, no expert memory")
    if ep < 1:
        return _below_one(name, "ep", ep)
    on_rank, replicas = experts.n_exp / ep, max(dp, 1)
    each = experts.n_ff_mm * experts.h * experts.hff_exp / max(t_exp, 1)
    weights = experts.n_moe_layers * on_rank * each * experts.bytes_p
    if zero_level >= 3:
        total = 4 * weights / replicas
    elif zero_level == 2:
        total = weights + 2 * weights / replicas + weights / replicas
    else:
        total = 4 * weights
    used, capacity = f"Stage expert mem={total / 1e9:.1f}GB", f"capacity={device_capacity_gb:.1f}GB"
    if total / 1e9 > device_capacity_gb:
        message = f"{used} > {capacity} (exp/rank={on_rank:.0f}, ZeRO-{zero_level})"
        return ConstraintResult(name, False, message)
    return ConstraintResult(name, True, f"{used} <= {capacity}")
