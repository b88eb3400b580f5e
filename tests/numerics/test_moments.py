import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial
from scipy.special import eval_hermitenorm

from jaxrl_recover.numerics import hermite_moment, power_iteration
from tests.support import KEY, gaussian, largest_array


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


@pytest.mark.slow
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


def with_spectrum(seed, values):
    basis = np.linalg.qr(gaussian(seed, len(values), len(values)))[0]
    return basis * values @ basis.T, basis


@pytest.mark.parametrize("shifted", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        [-3, 2, -1.5, *np.linspace(-0.5, 0.5, 17)],
        [3, -2, 1, 0.1],  # With d near k, both shifted runs hold the same vectors.
        [3, 2, 1],
        [2, -1, 0.5, 0, 0, 0, 0, 0],
    ],
)
def test_finds_the_largest_magnitudes(values, shifted):
    matrix, basis = with_spectrum(0, values)
    pairs = power_iteration(KEY, Partial(jnp.matmul, matrix), len(values), 3, shifted=shifted)
    assert pairs.converged
    np.testing.assert_allclose(pairs.values, values[:3], atol=1e-12)
    np.testing.assert_allclose(np.abs(basis[:, :3].T @ pairs.vectors), np.eye(3), atol=1e-11)


def test_says_when_it_ran_out_of_steps():
    matrix, _ = with_spectrum(0, np.linspace(1, 0.9, 20))
    pairs = power_iteration(KEY, lambda block: matrix @ block, 20, 2, max_steps=5)
    assert not pairs.converged
    assert pairs.steps == 5


def test_vmaps_in_float32():
    matrices = np.float32([with_spectrum(seed, [seed + 2, -1, 0.1, 0])[0] for seed in range(3)])
    pairs = jax.vmap(lambda m: power_iteration(KEY, lambda b: m @ b, 4, 2, dtype="float32"))(
        matrices
    )
    assert pairs.values.dtype == np.float32
    np.testing.assert_allclose(pairs.values, [[2, -1], [3, -1], [4, -1]], atol=1e-5)


def test_builds_no_square_matrix():
    def subspace(x):
        return power_iteration(KEY, Partial(hermite_moment, x, x[:, 0], None), 500, 3, shifted=True)

    assert largest_array(subspace, gaussian(0, 20, 500)) <= 20 * 500


def test_rank_above_dim_is_refused():
    with pytest.raises(ValueError, match="rank must be at most dim"):
        power_iteration(KEY, lambda block: block, 2, 3)
