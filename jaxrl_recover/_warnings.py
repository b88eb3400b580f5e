"""Warnings that point at the user's own line."""

import inspect
import warnings

_SKIPPED_PACKAGES = ("jaxrl_recover", "jax")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning, and attribute it to the first caller outside this package and JAX."""
    frame, stacklevel = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _SKIPPED_PACKAGES:
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(message, category, stacklevel=stacklevel)
