"""Rewards in NumPy, watched from outside the library."""

import numpy as np
import pytest

quiet = pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")


class Watched:
    """Keeps every query, and from query number `fails_at` on returns `failure`."""

    def __init__(self, function, fails_at=np.inf, failure=np.nan):
        self.function, self.fails_at, self.failure = function, fails_at, failure
        self.points, self.values = [], []

    def __call__(self, action):
        assert isinstance(action, np.ndarray)
        self.points.append(action.astype(np.float64))
        failing = len(self.points) >= self.fails_at
        self.values.append(self.failure if failing else self.function(self.points[-1]))
        return self.values[-1]


def sparse_vector(seed, dim, sparsity=3):
    rng = np.random.default_rng(seed)
    theta = np.zeros(dim)
    entries = rng.uniform(0.5, 1, sparsity) * rng.choice([-1, 1], sparsity)
    theta[rng.choice(dim, sparsity, replace=False)] = entries
    return theta / np.linalg.norm(theta)
