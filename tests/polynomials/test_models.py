"""The structured models and the families' small hooks. Nothing here runs a search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.polynomials.models import PowerSum, RidgePolynomial
from tests.polynomials.teachers import all_monomials, orthonormal, power_sum, ridge
from tests.support import KEY, gaussian, largest_array

WEIGHTS, DIRECTIONS = np.array([2.0, -1, 0.5, 3, -2]), gaussian(0, 5, 4)
DEGREES = (3, 1, 4, 2, 4)
POWERS = PowerSum(WEIGHTS, DIRECTIONS, DEGREES, 0.7)
COEFFICIENTS, PLANE = gaussian(1, 10), gaussian(2, 2, 4)
RIDGE = RidgePolynomial(COEFFICIENTS, PLANE, 3)
X = gaussian(3, 30, 4)


@pytest.mark.parametrize(
    ("model", "teacher"),
    [
        (POWERS, power_sum(WEIGHTS, DIRECTIONS, DEGREES, 0.7)),
        (RIDGE, ridge(COEFFICIENTS, PLANE, 3)),
    ],
)
def test_values_and_derivatives(model, teacher):
    np.testing.assert_allclose(model(X.reshape(5, 6, 4)), teacher(X).reshape(5, 6), rtol=1e-12)
    assert model(X[0].tolist()).shape == ()
    step, point = 1e-4 * np.eye(4), X[0]
    gradient = teacher(point + 1e-20j * np.eye(4)).imag * 1e20
    np.testing.assert_allclose(jax.jit(jax.grad(model.__call__))(point), gradient, rtol=1e-12)
    curvature = (teacher(point + step) + teacher(point - step) - 2 * teacher(X[:1])) * 1e8
    hessian = jax.jit(jax.hessian(model.__call__))(point)
    np.testing.assert_allclose(np.diag(hessian), curvature, rtol=1e-4)


def test_power_sum_error_ignores_order_length_and_sign():
    order, stretch = [0, 1, 4, 3, 2], np.array([-2, 3, -0.5, -1, 4])
    weights = WEIGHTS[order] / stretch ** np.array(DEGREES)
    same = PowerSum(weights, stretch[:, None] * DIRECTIONS[order], DEGREES, 0.7)
    assert rr.parameter_error(same, POWERS) < 1e-14
    larger = PowerSum(1.25 * weights, same.directions, DEGREES, 1.25 * 0.7)
    assert rr.parameter_error(larger, POWERS) == pytest.approx(0.25)
    flipped = PowerSum(WEIGHTS * [1, 1, 1, 1, -1], DIRECTIONS, DEGREES, 0.7)
    assert rr.parameter_error(flipped, POWERS) > 0.1


def test_power_sum_error_compares_low_degrees_as_forms():
    # x^2 - y^2 + x + y = ((2x + y)^2 - (x + 2y)^2) / 3 + (x + y)
    first = PowerSum([1, -1, 1, 1], [[1, 0], [0, 1], [1, 0], [0, 1]], (2, 2, 1, 1))
    second = PowerSum([1, 1 / 3, -1 / 3], [[1, 1], [2, 1], [1, 2]], (1, 2, 2))
    assert rr.parameter_error(first, second) < 1e-14


def test_ridge_error_ignores_basis_and_shift():
    directions, shift = gaussian(4, 2, 2) @ PLANE, np.array([0.3, -1])
    features = all_monomials(X @ directions.T + shift, 3)
    coefficients = np.linalg.lstsq(features, ridge(COEFFICIENTS, PLANE, 3)(X))[0]
    assert rr.parameter_error(RidgePolynomial(coefficients, directions, 3, shift), RIDGE) < 1e-10


def test_ridge_error_is_the_distance_between_tensors():
    # The matrices of x y and x^2 are [[0, 1/2], [1/2, 0]] and [[1, 0], [0, 0]].
    product = RidgePolynomial([0, 0, 0, 0, 1, 0], np.eye(2, 3), 2)
    square = RidgePolynomial([0, 0, 1], np.eye(1, 3), 2)
    assert rr.parameter_error(product, square) == pytest.approx(1.5**0.5)


@pytest.mark.parametrize(
    ("family", "model"),
    [(rr.LowRank([4, 4, 4, 3, 2, 1, 5], constant=True), POWERS), (rr.Ridge(3, 4), RIDGE)],
)
def test_adopt_and_storage_keep_the_function(family, model, tmp_path):
    rr.save(tmp_path / "file", (family, family.adopt(model)))
    loaded_family, adopted = rr.load(tmp_path / "file")
    assert loaded_family == family
    assert hash(loaded_family) == hash(family)
    like = jax.eval_shape(family.init, KEY, X, X[:, 0])
    assert jax.tree.map(jnp.shape, jax.tree.leaves(adopted)) == [
        leaf.shape for leaf in jax.tree.leaves(like)
    ]
    np.testing.assert_allclose(adopted(X), model(X), rtol=1e-12)


def test_homogeneity_and_default_samples():
    families = rr.LowRank((3, 3)), rr.LowRank((3, 3), True), rr.LowRank((3, 2)), rr.Ridge(2, 3)
    assert [family.homogeneity for family in families] == [3, None, None, None]
    assert [family.default_samples(10) for family in families] == [40, 42, 40, 52]


def test_quadratics_are_maximised_exactly():
    directions, ball = orthonormal(np.random.default_rng(0), 2, 3), rr.Ball(3, radius=2.0)
    for family, model in (
        (rr.LowRank((2, 2)), PowerSum([3, -5], directions, (2, 2))),
        (rr.Ridge(2, 2), RidgePolynomial([0, 0, 0, 3, 0, -5], directions, 2)),
    ):
        best = jax.jit(family.maximize)(model, jnp.zeros(3), jnp.eye(3), ball)
        assert best.exact
        assert model(best.action) == pytest.approx(12, rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("family", [rr.LowRank((2, 4, 4), constant=True), rr.Ridge(3, 3)])
def test_no_array_is_larger_than_the_inputs(family):
    x = jax.ShapeDtypeStruct((family.default_samples(600), 600), float)
    y = jax.ShapeDtypeStruct(x.shape[:1], float)
    assert largest_array(lambda x, y: rr.recover(KEY, family, x, y), x, y) <= x.size


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: rr.LowRank(3), TypeError, "degrees must list"),
        (lambda: rr.LowRank([]), ValueError, "at least one"),
        (lambda: rr.LowRank([2, 0]), ValueError, "degrees must be at least 1"),
        (lambda: rr.LowRank([2.5]), TypeError, "degrees must be an integer"),
        (lambda: rr.LowRank([2], constant=1), TypeError, "constant"),
        (lambda: rr.Ridge(0, 2), ValueError, "rank"),
        (lambda: rr.Ridge(2, "3"), TypeError, "degree"),
        (lambda: rr.Ridge(2, 2).dimension(0), ValueError, "d must"),
        (lambda: rr.recover(KEY, rr.Ridge(20, 5), X, X[:, 0]), ValueError, "53,130 coefficients"),
        (lambda: rr.recover(KEY, rr.Ridge(2, 2), X, X[:, 0], method="paper"), ValueError, "auto"),
        (lambda: rr.recover(KEY, rr.LowRank([2]), X, X[:, 0], method="paper"), ValueError, "auto"),
        (lambda: rr.LowRank(DEGREES).adopt(POWERS), ValueError, "constant=True"),
        (lambda: rr.LowRank([4, 3, 2, 1], True).adopt(POWERS), ValueError, "within"),
        (lambda: rr.LowRank([3]).adopt(RIDGE), TypeError, "PowerSum"),
        (lambda: rr.Ridge(2, 2).adopt(RIDGE), ValueError, "degree 3"),
        (lambda: rr.Ridge(2, 3).adopt(POWERS), TypeError, "RidgePolynomial"),
        (lambda: PowerSum([1, 2], np.eye(2), (3,)), ValueError, "degrees"),
        (lambda: PowerSum([1], np.eye(2), (3, 3)), ValueError, "weights"),
        (lambda: PowerSum([1], [1, 2], (3,)), ValueError, "directions"),
        (lambda: PowerSum([np.nan], [[1]], (3,)), ValueError, "finite"),
        (lambda: RidgePolynomial([1, 2], PLANE, 3), ValueError, r"shape \(10,\)"),
        (lambda: RidgePolynomial(COEFFICIENTS, PLANE, 3, [1]), ValueError, "shift"),
        (lambda: RIDGE(X[:, :3]), ValueError, "x must"),
        (lambda: jax.tree.map(lambda it: it[None], POWERS)(X), ValueError, "vmap"),
        (lambda: POWERS.parameter_error(PowerSum([1], [[1]], [3])), ValueError, "one length"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
