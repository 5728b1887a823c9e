"""Numbers and their intervals as text."""

import math

MISSING = "n/a"


def number_text(value: float, digits: int = 4, sign: str = "-") -> str:
    """To so many significant digits, and empty if missing. `sign` is as in a format string."""
    return "" if math.isnan(value) else f"{float(f'{value:.{digits}g}'):{sign}zg}"


def interval_text(value: float, low: float, high: float, sign: str = "-") -> str:
    """As in "0.12 [0.1, 0.15]", or the value alone if it has no interval."""
    middle, *ends = (number_text(number, 3, sign) for number in (value, low, high))
    return f"{middle} [{', '.join(ends)}]" if middle and all(ends) else middle


def margin_text(mean: float, margin: float) -> str:
    """As in "0.123 ± 0.004": the digits that the margin leaves meaningful, and at most five."""
    if math.isnan(mean):
        return MISSING
    if not margin > 0:
        return f"{mean:z.5g} ± 0" if margin == 0 else f"{mean:z.4g}"
    size = max(abs(mean), margin)
    if not 1e-5 < size < 1e7:
        return f"{mean:z.3g} ± {margin:.2g}"
    decimals = max(-math.floor(math.log10(max(margin / 2, size / 1e4))), 0)
    return f"{mean:z.{decimals}f} ± {margin:.{decimals}f}"
