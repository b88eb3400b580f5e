import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxrl_recover.numerics import decompose_symmetric
from scripts.bench.tensors import factor_error, random_tensor
from tests.support import KEY, gaussian


@pytest.mark.slow
@pytest.mark.parametrize(("dim", "rank", "order"), [(6, 4, 3), (5, 5, 3), (5, 5, 4), (3, 1, 4)])
@given(seed=st.integers(0, 10_000))
def test_exact_on_signed_non_orthogonal_factors(dim, rank, order, seed):
    tensor, weights, factors = random_tensor(seed, dim, rank, order)
    parts = decompose_symmetric(jax.random.key(seed), tensor, rank)
    assert factor_error(parts.factors, factors) < 1e-8
    np.testing.assert_allclose(np.abs(parts.weights), np.sort(np.abs(weights))[::-1], rtol=1e-8)


@pytest.mark.slow
def test_error_is_of_the_order_of_the_noise():
    errors = []
    for seed in range(10):
        tensor, _, factors = random_tensor(seed, 6, 4, 3, noise=1e-3)
        errors.append(factor_error(decompose_symmetric(KEY, tensor, 4).factors, factors))
    assert np.median(errors) < 1e-2


@pytest.mark.slow
def test_vmaps_in_float32():
    tensors, _, factors = zip(*(random_tensor(seed, 6, 3, 3) for seed in range(3)), strict=True)
    parts = jax.vmap(lambda tensor: decompose_symmetric(KEY, tensor, 3))(np.float32(tensors))
    assert parts.factors.dtype == np.float32
    assert max(map(factor_error, parts.factors, factors)) < 1e-4


@pytest.mark.parametrize(("shape", "rank", "name"), [((3, 3), 1, "tensor"), ((3, 3, 3), 4, "rank")])
def test_bad_shapes_are_named(shape, rank, name):
    with pytest.raises(ValueError, match=name):
        decompose_symmetric(KEY, gaussian(0, *shape), rank)
