"""Rounded sizes and times, for reports."""


def gibibytes(size: float) -> str:
    return f"{size / (1 << 30):,.1f} GiB"


def rounded_size(size: float) -> str:
    for shift, unit in (30, "GiB"), (20, "MiB"), (10, "KiB"):
        if size >= 1 << shift:
            return f"{size / (1 << shift):,.1f}".removesuffix(".0") + f" {unit}"
    return f"{size:.0f} B"


def milliseconds(time_us: float) -> str:
    return f"{time_us / 1000:,.2f}"
