"""The `msccl` import surface, so that MSCCLang scripts run unchanged."""

from msl.compat.finder import install

__all__ = ["install"]
