"""A random orthonormal basis of a large space, held in O(d) numbers on the host."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


class Rotation:
    """Cyclic shifts of a vector with a flat spectrum, in random order and under random signs.

    Any fixed vector, sparse or not, has coordinates of about equal size in this basis.
    """

    def __init__(self, rng: np.random.Generator, dim: int) -> None:
        spectrum = np.fft.rfft(rng.normal(size=dim))
        self._spectrum = spectrum / np.abs(spectrum)
        self._signs, self._shifts = rng.choice([-1.0, 1.0], dim), rng.permutation(dim)
        self._windows = sliding_window_view(np.tile(np.fft.irfft(self._spectrum, dim), 2), dim)

    def axes(self, indices: np.ndarray) -> np.ndarray:
        """Those basis vectors, one a row."""
        return self._windows[len(self._signs) - self._shifts[indices]] * self._signs

    def combine(self, coordinates: np.ndarray) -> np.ndarray:
        """`coordinates @ axes`, for rows of d coordinates."""
        spectrum = np.fft.rfft(coordinates[:, np.argsort(self._shifts)]) * self._spectrum
        return np.fft.irfft(spectrum, len(self._signs)) * self._signs
