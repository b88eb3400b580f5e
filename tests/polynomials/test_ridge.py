import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.polynomials.models import RidgePolynomial
from tests.polynomials.teachers import (
    AWKWARD_INPUTS,
    DEFICIENT_INPUTS,
    assert_exact,
    assert_honest,
    error_on_fresh_inputs,
    orthonormal,
    random_ridge,
    repeated,
    ridge,
)
from tests.support import KEY, by_precision, gaussian

pytestmark = pytest.mark.slow

# Most tests share this family and one shape of data, and so one compilation.
CUBIC, DIM = rr.Ridge(3, 3), 8
PARAMETERS = CUBIC.dimension(DIM)
SHAPE = 3 * PARAMETERS, DIM
QUADRATIC, NOISY_SHAPE = rr.Ridge(2, 2), (500, 5)


def two_d_samples(seed):
    return repeated(gaussian(seed, 2 * PARAMETERS, DIM), SHAPE[0])


X, TEACHER = two_d_samples(0), random_ridge(0, DIM, 3, 3)


@pytest.mark.key
def test_a_cubic_of_three_forms_from_2d_samples():
    x = X.astype(by_precision("float64", "float32"))
    assert_exact(CUBIC, lambda x: TEACHER(x).astype(x.dtype), x, by_precision(1e-9, 1e-4))


@given(seed=st.integers(0, 999), scale=st.sampled_from([1e-9, 1, 1e9]))
def test_from_2d_samples(seed, scale):
    teacher = random_ridge(seed, DIM, 3, 3)
    assert_exact(CUBIC, lambda x: scale * teacher(x), two_d_samples(seed))


@pytest.mark.parametrize(("family", "shape"), [(QUADRATIC, NOISY_SHAPE), (CUBIC, SHAPE)])
def test_finds_the_hidden_product_of_the_hard_family(family, shape):
    (count, dim), degree = shape, family.degree
    for seed in range(5):
        rng = np.random.default_rng(seed)
        hidden = rng.choice(dim, degree, replace=False)
        x = repeated(rng.uniform(0, degree / dim, (degree * family.dimension(dim), dim)), count)
        fit = assert_exact(family, lambda x, hidden=hidden: 4 + x[:, hidden].prod(axis=1), x)
        assert fit.model(np.eye(dim)[hidden].sum(axis=0)) == pytest.approx(5, abs=1e-7)


@pytest.mark.parametrize(("rank", "degree"), [(2, 3), (1, 3), (3, 2), (1, 1)])
def test_surplus_directions_are_zero(rank, degree):
    model = assert_exact(CUBIC, random_ridge(1, DIM, rank, degree), X).model
    assert np.any(model.directions != 0, axis=1).sum() == rank


@pytest.mark.parametrize("value", [0, -3.5])
def test_constant_labels(value):
    assert not assert_exact(CUBIC, lambda x: value + 0 * x[:, 0], X).model.directions.any()


@pytest.mark.parametrize("kind", AWKWARD_INPUTS)
def test_awkward_inputs(kind):
    assert_exact(CUBIC, TEACHER, AWKWARD_INPUTS[kind](X), 1e-7)


def test_inputs_far_from_the_origin():
    assert_exact(CUBIC, lambda x: TEACHER(x - 1000), X + 1000)


@pytest.mark.parametrize("kind", DEFICIENT_INPUTS)
@pytest.mark.parametrize("teacher", [TEACHER, lambda x: 1 + 0 * x[:, 0]], ids=["full", "constant"])
def test_deficient_inputs_are_underdetermined(kind, teacher):
    fit = assert_honest(CUBIC, teacher, DEFICIENT_INPUTS[kind](X))
    assert fit.status == rr.Status.UNDERDETERMINED


@pytest.mark.parametrize(("rank", "degree"), [(4, 3), (2, 4)])
def test_a_teacher_outside_the_family_is_not_ok(rank, degree):
    assert not assert_honest(CUBIC, random_ridge(2, DIM, rank, degree), X).ok


@pytest.mark.parametrize("spare", [-3, 0, 1, 3])
def test_few_distinct_samples(spare):
    fit = assert_honest(CUBIC, TEACHER, repeated(X[: PARAMETERS + spare], len(X)))
    assert spare > 0 or not fit.ok


def test_float32_under_jit_and_vmap_with_a_rank_above_d():
    teacher, scales = random_ridge(3, 2, 2, 3), np.array([1e-9, 1, 1e9])
    x = gaussian(3, 20, 2).astype(np.float32)
    y = np.outer(scales, teacher(x.astype(float))).astype(np.float32)
    fits = jax.jit(jax.vmap(lambda y: rr.recover(KEY, CUBIC, x, y)))(y)
    assert fits.model.coefficients.dtype == np.float32
    assert fits.ok.all()
    for lane, scale in enumerate(scales):
        model = jax.tree.map(lambda leaf, lane=lane: leaf[lane], fits.model)
        assert error_on_fresh_inputs(model, lambda x, scale=scale: scale * teacher(x), x) < 1e-4


def test_noise_from_a_warm_start_and_from_a_useless_one():
    coefficients, directions = gaussian(4, 6), orthonormal(np.random.default_rng(4), 2, 5)
    teacher, x, fresh = (
        ridge(coefficients, directions, 2),
        gaussian(5, *NOISY_SHAPE),
        gaussian(6, 2000, 5),
    )
    y = teacher(x) + 0.1 * gaussian(7, 500)
    for start in (
        RidgePolynomial(1.1 * coefficients, directions + 0.05, 2),
        RidgePolynomial([0, 0], np.zeros((1, 5)), 1),
    ):
        fit = rr.recover(KEY, QUADRATIC, x, y, noisy=True, start=start)
        assert fit.status == rr.Status.NOISY
        error = np.linalg.norm(fit.model(fresh) - teacher(fresh))
        assert 0.3 < error / np.linalg.norm(fit.stderr(fresh)) < 2.5
        assert error / 2000**0.5 < 0.05
