"""`dimension` against the numerical rank of Jacobians written out by hand."""

import itertools

import numpy as np
import pytest

import jaxrl_recover as rr
from tests.polynomials.teachers import all_monomials, index_tuples

MIXED = [(1, 2), (2, 2, 3), (1, 1, 4), (3, 2, 3, 4), (2, 2, 2, 2, 1, 3, 3, 3)]


def rank_of(slopes, features, x):
    jacobian = np.hstack([(slopes[:, :, None] * x[:, None]).reshape(len(x), -1), features])
    lengths = np.linalg.norm(jacobian, axis=0)
    values = np.linalg.svd(jacobian / lengths, compute_uv=False)
    assert not np.any((values > 1e-12) & (values < 1e-9)), "the rank is not clear"
    return np.sum(values > 1e-10)


def power_sum_rank(dim, degrees, constant):
    rng, powers = np.random.default_rng([dim, *degrees]), np.array(degrees)
    x = rng.normal(size=(3 * dim * len(degrees) + 10, dim))
    z = x @ rng.normal(size=(dim, len(degrees)))
    return rank_of(z ** (powers - 1), np.hstack([z**powers, np.ones((len(x), int(constant)))]), x)


@pytest.mark.parametrize("dim", range(1, 7))
def test_low_rank(dim):
    pure = [(degree,) * count for degree in range(1, 6) for count in range(1, 9)]
    for degrees, constant in itertools.product(pure + MIXED, (False, True)):
        expected = power_sum_rank(dim, degrees, constant)
        assert rr.LowRank(degrees, constant).dimension(dim) == expected, degrees


@pytest.mark.parametrize(
    ("dim", "degree", "count", "dimension"),
    [(3, 4, 5, 14), (4, 4, 9, 34), (5, 4, 14, 69), (5, 3, 7, 34)],
)
def test_the_defective_cases_and_their_neighbours(dim, degree, count, dimension):
    assert rr.LowRank((degree,) * count).dimension(dim) == dimension
    for terms in (count - 1, count, count + 1):
        degrees = (degree,) * terms + (2,)
        assert rr.LowRank(degrees).dimension(dim) == power_sum_rank(dim, degrees, False)


@pytest.mark.parametrize("dim", range(1, 7))
def test_ridge(dim):
    for rank, degree in itertools.product(range(1, 5), range(1, 5)):
        rng, count = np.random.default_rng([dim, rank, degree]), len(index_tuples(rank, degree))
        x = rng.normal(size=(3 * (count + rank * dim), dim))
        z, coefficients = x @ rng.normal(size=(dim, rank)), rng.normal(size=count)
        # A complex step gives q's gradient to round-off.
        steps = [all_monomials(z + 1e-30j * step, degree) @ coefficients for step in np.eye(rank)]
        expected = rank_of(1e30 * np.column_stack(steps).imag, all_monomials(z, degree), x)
        assert rr.Ridge(rank, degree).dimension(dim) == expected, (rank, degree)
