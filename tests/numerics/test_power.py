import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

from jaxrl_recover.numerics import hermite_moment, power_iteration
from tests.support import KEY, gaussian, largest_array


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
