"""Arithmetic on counts, which may be too large for a float."""


def ceil_div(count: int, size: int) -> int:
    """How many parts of this size it takes to hold `count`."""
    return -(-count // size)
