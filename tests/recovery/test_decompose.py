import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from scripts.bench.tensors import compose, factor_error, ours, peer, random_tensor
from tests.recovery.shared import as_floats
from tests.support import KEY, by_precision, gaussian


@pytest.mark.slow
@pytest.mark.parametrize("order", [3, 4])
@given(seed=st.integers(0, 10_000), rank=st.integers(1, 6), scale=st.sampled_from([1e-9, 1, 1e9]))
def test_exact_up_to_full_rank_with_surplus_terms_zeroed(order, seed, rank, scale):
    tensor, _, factors = random_tensor(seed, 6, rank, order)
    parts = rr.decompose(jax.random.key(seed), scale * tensor, 6)
    assert parts.status == rr.Status.EXACT
    assert not parts.weights[rank:].any()
    assert factor_error(parts.factors[:rank], factors) < 1e-9
    np.testing.assert_allclose(np.linalg.norm(parts.factors, axis=1), 1)
    np.testing.assert_allclose(
        compose(parts.weights / scale, parts.factors, order), tensor, atol=1e-10
    )


@pytest.mark.slow
@given(seed=st.integers(0, 10_000), rank=st.integers(1, 18))
def test_order_4_is_exact_with_more_terms_than_dimensions(seed, rank):
    tensor, _, factors = random_tensor(seed, 8, rank, 4)
    parts = rr.decompose(jax.random.key(seed), tensor, 18)
    assert parts.status == rr.Status.EXACT
    assert np.count_nonzero(parts.weights) == rank
    assert factor_error(parts.factors[:rank], factors) < 1e-9


@pytest.mark.key
def test_a_tensor_is_decomposed():
    tensor, _, factors = random_tensor(0, 6, 4, 3)
    parts = rr.decompose(KEY, *as_floats(tensor), 6)
    assert parts.status == rr.Status.EXACT
    assert factor_error(parts.factors[:4], factors) < by_precision(1e-9, 1e-4)


@pytest.mark.slow
def test_more_terms_than_dimensions_are_ok_only_if_they_are_the_answer():
    tensor, weights, factors = random_tensor(0, 8, 18, 4, noise=1e-4)
    noisy = rr.decompose(KEY, tensor, 18)
    assert noisy.status == rr.Status.NOISY
    assert factor_error(noisy.factors, factors) < 1e-2
    factors[:3, 2:] = 0  # Three terms in a plane can be traded for three others.
    for awkward in (compose(weights, factors, 4), random_tensor(0, 8, 19, 4)[0]):
        with pytest.warns(rr.RecoveryWarning):
            assert not rr.decompose(KEY, awkward, 18).ok


@pytest.mark.slow
def test_with_noise_it_is_as_accurate_as_parafac():
    cases = [random_tensor(seed, 10, 5, 3, noise=1e-3) for seed in range(10)]
    errors, _, ok = np.transpose([ours(*case) for case in cases])
    assert ok.all()
    assert np.median(errors) <= 1.01 * np.median([peer(*case, tol=1e-10)[0] for case in cases])


@pytest.mark.slow
def test_with_noise_surplus_terms_are_zeroed():
    tensor, _, factors = random_tensor(0, 10, 3, 3)
    parts = rr.decompose(KEY, tensor + 1e-3 * gaussian(0, 10, 10, 10), 5)
    assert parts.status == rr.Status.NOISY
    assert not parts.weights[3:].any()
    assert factor_error(parts.factors[:3], factors) < 1e-2


@pytest.mark.slow
@pytest.mark.parametrize("true_rank", [6, 7, 10, 30])
def test_a_rank_too_low_is_not_ok(true_rank):
    with pytest.warns(rr.RecoveryWarning, match="rank"):
        parts = rr.decompose(KEY, random_tensor(0, 10, true_rank, 3)[0], 5)
    with pytest.raises(rr.RecoveryError):
        parts.check()


@pytest.mark.slow
def test_under_vmap_in_float32_failure_is_data():
    tensor, _, factors = random_tensor(0, 4, 2, 3)
    batch = np.float32([tensor, 0 * tensor, np.nan * tensor])
    parts = jax.vmap(lambda tensor: rr.decompose(KEY, tensor, 2))(batch)
    assert parts.status.tolist() == [rr.Status.EXACT, rr.Status.EXACT, rr.Status.NON_FINITE]
    assert parts.factors.dtype == np.float32
    assert factor_error(parts.factors[0], factors) < 1e-5


@pytest.mark.parametrize(
    ("tensor", "rank", "message"),
    [
        (np.ones((3, 3, 2)), 1, "tensor must be"),
        (np.ones((3, 3, 3)), 0, "rank must be at least 1"),
        (np.ones((3, 3, 3)), 4, "rank must be from 1 to d = 3.* order 4"),
        (np.ones((5, 5, 5, 5)), 11, "rank must be from 1 to .* = 10"),
        (np.full((3, 3, 3), np.nan), 1, "tensor must be finite"),
        (gaussian(0, 10, 10, 10), 5, "tensor must be symmetric"),
    ],
)
def test_bad_input_is_named(tensor, rank, message):
    with pytest.raises(ValueError, match=message):
        rr.decompose(KEY, tensor, rank)


@pytest.mark.slow
def test_an_asymmetric_remainder_is_not_exact():
    twist = 1e-2 * gaussian(0, 10, 10, 10)
    tensor = random_tensor(0, 10, 5, 3)[0] + twist - twist.transpose(1, 0, 2)
    assert rr.decompose(KEY, tensor, 5).status == rr.Status.NOISY
