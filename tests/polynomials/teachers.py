"""Structured polynomials and inputs in NumPy, which owe nothing to the code under test."""

import itertools
import warnings

import numpy as np

import jaxrl_recover as rr
from tests.support import KEY, gaussian

WRONG = {np.dtype("float64"): 1e-6, np.dtype("float32"): 1e-3}


def orthonormal(rng, count, dim):
    return np.linalg.qr(rng.normal(size=(dim, count)))[0].T


def power_sum(weights, directions, degrees, constant=0.0):
    return lambda x: (x @ np.transpose(directions)) ** np.array(degrees) @ weights + constant


def random_power_sum(seed, dim, degrees, constant=0.0):
    rng = np.random.default_rng([seed, 3])
    weights = rng.choice([-1, 1], len(degrees)) * rng.uniform(0.5, 2, len(degrees))
    return power_sum(weights, rng.normal(size=(len(degrees), dim)) / dim**0.5, degrees, constant)


def index_tuples(rank, degree):
    """(), (0,), (1,), ..., (0, 0), (0, 1), ...: the documented order of q's monomials."""
    choose = itertools.combinations_with_replacement
    return [indices for size in range(degree + 1) for indices in choose(range(rank), size)]


def all_monomials(z, degree):
    columns = [z[:, list(indices)].prod(axis=1) for indices in index_tuples(z.shape[1], degree)]
    return np.column_stack(columns)


def ridge(coefficients, directions, degree):
    return lambda x: all_monomials(x @ np.transpose(directions), degree) @ coefficients


def random_ridge(seed, dim, rank, degree):
    rng = np.random.default_rng([seed, 4])
    coefficients = rng.normal(size=len(index_tuples(rank, degree)))
    return ridge(coefficients, orthonormal(rng, rank, dim), degree)


def correlated(x):
    lags = np.abs(np.subtract.outer(*[np.arange(x.shape[1])] * 2))
    return x @ np.linalg.cholesky(0.8**lags).T


AWKWARD_INPUTS = {
    "shifted": lambda x: x + 1,
    "correlated": correlated,
    "unevenly scaled": lambda x: x * np.logspace(-1, 1, x.shape[1]),
}
DEFICIENT_INPUTS = {
    "dependent column": lambda x: np.column_stack([x[:, 1:], x[:, 1] - x[:, 2]]),
    "zero column": lambda x: np.column_stack([x[:, 1:], 0 * x[:, 0]]),
    "constant column": lambda x: np.column_stack([x[:, 1:], 1 + 0 * x[:, 0]]),
    "repeated rows": lambda x: x[np.arange(len(x)) % x.shape[1]],
}


def repeated(x, count):
    """Repeat the rows, which adds no information, to share another test's compiled programs."""
    return x[np.arange(count) % len(x)]


def error_on_fresh_inputs(model, teacher, x):
    """Relative, on independent columns with the means and scales of those of `x`."""
    x = np.asarray(x, float)
    fresh = x.mean(axis=0) + x.std(axis=0) * gaussian(12345, 2000, x.shape[1])
    truth = teacher(fresh)
    return np.linalg.norm(np.asarray(model(fresh)) - truth) / (np.linalg.norm(truth) or 1)


def quiet_recover(family, x, y, **options):
    with warnings.catch_warnings(action="ignore", category=rr.RecoveryWarning):
        return rr.recover(KEY, family, x, y, **options)


def assert_exact(family, teacher, x, error=1e-9):
    fit = rr.recover(KEY, family, x, teacher(x))
    assert fit.status == rr.Status.EXACT
    assert error_on_fresh_inputs(fit.model, teacher, x) < error
    return fit


def assert_honest(family, teacher, x):
    """The fit is finite, and right if it says so."""
    fit = quiet_recover(family, x, teacher(x))
    assert np.isfinite(fit.residual)
    assert not fit.ok or error_on_fresh_inputs(fit.model, teacher, x) < WRONG[x.dtype]
    return fit
