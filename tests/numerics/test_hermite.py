import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import eval_hermitenorm

from jaxrl_recover.numerics import hermite_moment
from tests.support import gaussian, largest_array


def explicit_moment(x, y, order):
    """Each entry of He_j is a product of one-dimensional Hermite polynomials."""
    dim = x.shape[1]
    tensor = np.empty((dim,) * order)
    for index in itertools.product(range(dim), repeat=order):
        degrees = np.bincount(index, minlength=dim)
        tensor[index] = np.mean(y * eval_hermitenorm(degrees, x).prod(axis=1))
    return tensor


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_open_moment_is_the_hermite_tensor(order):
    x, y = gaussian(0, 50, 3), gaussian(1, 50) + 1
    found = hermite_moment(x, y, *[None] * order)
    np.testing.assert_allclose(found, explicit_moment(x, y, order), atol=1e-12)


@given(st.lists(st.sampled_from([None, (3,), (3, 2)]), min_size=1, max_size=4), st.integers(0, 99))
def test_implicit_contraction_equals_explicit(shapes, seed):
    x, y = gaussian(seed, 50, 3), gaussian(seed + 1, 50) + 1
    factors = [shape and gaussian(seed + slot, *shape) for slot, shape in enumerate(shapes)]
    expected = explicit_moment(x, y, len(shapes))
    for factor in factors:
        expected = np.tensordot(expected, np.eye(3) if factor is None else factor, axes=(0, 0))
    np.testing.assert_allclose(hermite_moment(x, y, *factors), expected, atol=1e-11)


def test_fourth_order_constant_term_has_three_pairings():
    at_origin = hermite_moment(np.zeros((1, 2)), np.ones(1), None, None, None, None)
    assert at_origin[0, 0, 0, 0] == 3
    assert at_origin[0, 0, 1, 1] == 1


def test_many_samples_are_summed_in_blocks():
    x, y = gaussian(0, 70_001, 4), gaussian(1, 70_001)
    found = hermite_moment(x, y, None, None, None, None)
    np.testing.assert_allclose(found[:2, :2, :2, :2], explicit_moment(x[:, :2], y, 4), atol=1e-12)


def test_vmap_matches_a_loop():
    x, y = gaussian(0, 2, 30, 3), gaussian(1, 2, 30)
    found = jax.vmap(lambda x, y: hermite_moment(x, y, None, None, None))(x, y)
    expected = [explicit_moment(*pair, 3) for pair in zip(x, y, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_block_product_builds_nothing_larger_than_the_data():
    x, block, alpha = gaussian(0, 20, 500), gaussian(1, 500, 3), gaussian(2, 500)

    def product(x, block, alpha):
        return hermite_moment(x, x[:, 0], None, block, alpha, alpha)

    assert largest_array(product, x, block, alpha) <= x.size


@pytest.mark.parametrize(
    ("labels", "factors", "message"),
    [
        (5, [], "factors"),
        (5, [None] * 5, "factors"),
        (5, [np.ones(4)], "factors"),
        (4, [None], "y"),
    ],
)
def test_bad_shapes_are_named(labels, factors, message):
    with pytest.raises(ValueError, match=message):
        hermite_moment(np.ones((5, 3)), np.ones(labels), *factors)
