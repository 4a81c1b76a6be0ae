"""Large numbers, as people read them."""

PREFIXES = ("", "k", "M", "G", "T", "P", "E", "Z")


def scale_of(value: float) -> tuple[float, str]:
    """The power of 1,000 in which to give it, and that power's prefix."""
    power = min((len(f"{float(f'{value:.3g}'):.0f}") - 1) // 3, len(PREFIXES) - 1)
    return 1000.0**power, PREFIXES[power]


def engineering(value: float, unit: str) -> str:
    scale, prefix = scale_of(value)
    return f"{value / scale:.3g} {prefix}{unit}"
