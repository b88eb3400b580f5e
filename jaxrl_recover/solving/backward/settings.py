"""Checks on the settings of `Backward` and its parts."""

import numbers


def check_share(name: str, value: object) -> None:
    """Raise unless `value` is a number from 0 to 1."""
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, got {value!r}")
