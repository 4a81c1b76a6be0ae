"""Amounts as messages print them."""

PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def gigabytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.{1 if 0 < count < 1e7 else 0}f} MB"


def duration(seconds: float) -> str:
    for size, unit, from_count in ((86400, "days", 2), (3600, "hours", 2), (60, "min", 5), (1, "s", 1)):
        if seconds >= from_count * size:
            return f"{seconds / size:,.{int(seconds < 10 * size)}f} {unit}"
    return f"{seconds * 1000:.3g} ms"


def scale_of(value: float) -> tuple[float, str]:
    """Return the power of 1,000 in which to give the value, and that power's prefix."""
    power = min((len(f"{float(f'{value:.3g}'):.0f}") - 1) // 3, len(PREFIXES) - 1)
    return 1000.0**power, PREFIXES[power]


def engineering(value: float, unit: str) -> str:
    scale, prefix = scale_of(value)
    return f"{value / scale:.3g} {prefix}{unit}"
