import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

from jaxrl_recover.numerics import gradient_descent, least_squares
from jaxrl_recover.numerics.least_squares import Iterate, Trial, levenberg_marquardt
from tests.support import gaussian, largest_array


def rosenbrock(point):
    return jnp.array([10 * (point[1] - point[0] ** 2), 1 - point[0]])


def linear_residual(matrix, target, point):
    return matrix @ point - target


@given(st.integers(0, 10_000))
def test_badly_scaled_linear_problem_matches_numpy(seed):
    scales = np.logspace(-4, 4, 6)
    matrix, target = gaussian(seed, 30, 6), gaussian(seed + 1, 30)
    residual = Partial(linear_residual, matrix * scales, target)
    solution = least_squares(residual, jnp.zeros(6), stall=1e-14)
    assert solution.converged
    np.testing.assert_allclose(
        solution.params * scales, np.linalg.lstsq(matrix, target)[0], atol=1e-6
    )


def test_noisy_curve_matches_scipy_and_keeps_integer_leaves():
    times = np.linspace(0, 3, 40)
    data = 2 * np.exp(-1.3 * times) + 0.05 * gaussian(0, 40)
    expected = scipy.optimize.least_squares(
        lambda p: p[0] * np.exp(-p[1] * times) - data, [1, 1], xtol=1e-14, ftol=1e-14
    )
    solution = least_squares(
        lambda p: p["size"] * jnp.exp(-p["rate"] * times ** p["power"]) - data,
        {"size": 1.0, "rate": 1.0, "power": jnp.int32(1)},
        stall=1e-14,
    )
    np.testing.assert_allclose([solution.params["size"], solution.params["rate"]], expected.x, 1e-6)
    assert solution.params["power"] == 1
    assert solution.norm == pytest.approx(np.linalg.norm(expected.fun))


@pytest.mark.parametrize(("dtype", "error"), [("float64", 1e-12), ("float32", 1e-5)])
def test_rosenbrock_under_vmap(dtype, error):
    starts = jnp.array([[-1.2, 1], [3, -2], [1, 1]], dtype)
    solution = jax.vmap(lambda start: least_squares(rosenbrock, start))(starts)
    assert solution.params.dtype == dtype
    assert solution.converged.all()
    np.testing.assert_allclose(solution.params, 1, atol=error)


@pytest.mark.parametrize("solver", [least_squares, gradient_descent])
def test_failure_is_flagged(solver):
    assert not solver(rosenbrock, jnp.array([-1.2, 1]), max_steps=2).converged
    assert not solver(rosenbrock, jnp.array([jnp.nan, 1])).converged


def test_never_forms_the_jacobian():
    def solve(start):
        return least_squares(lambda point: jnp.cumsum(point) - 1, start).params

    assert largest_array(solve, jnp.zeros(1000)) <= 16 * 1000


def test_gradient_descent_reaches_round_off():
    matrix, truth = gaussian(0, 30, 6), gaussian(1, 6)
    solution = gradient_descent(Partial(linear_residual, matrix, matrix @ truth), jnp.zeros(6))
    assert solution.converged
    np.testing.assert_allclose(solution.params, truth, atol=1e-13)


@pytest.mark.parametrize(
    ("tries", "point", "damping"), [(1, 1, 0.1), (2, 1, 0.3), (4, -1 / 9, 0.9)]
)
def test_dampings_are_tried_on_one_linearisation_until_the_loss_falls(tries, point, damping):
    def approximate(state):
        def propose(damping):
            trial = state.point - state.point / damping
            return Trial(trial, trial**2)

        return propose

    first = Iterate(jnp.float64(1), jnp.float64(1), jnp.float64(0.1))
    last = levenberg_marquardt(
        approximate, lambda it, _: (it.damping, None), first, max_steps=1, tries=tries, backoff=3
    )
    np.testing.assert_allclose([last.point, last.loss, last.damping], [point, point**2, damping])


@pytest.mark.parametrize("solver", [least_squares, gradient_descent])
@pytest.mark.parametrize(("dtype", "error"), [("float32", 2e-3), ("float64", 1e-7)])
def test_convergence_is_at_the_minimum_at_any_scale_and_any_height(solver, dtype, error):
    matrix, truth, start = gaussian(0, 30, 6), gaussian(1, 6), jnp.zeros(6, dtype)
    for target in (matrix @ truth, matrix @ truth + gaussian(2, 30)):
        expected = np.linalg.lstsq(matrix, target)[0]
        for scale in (1e-25, 1e-9, 1, 1e25):
            data = ((scale * it).astype(dtype) for it in (matrix, target))
            options = {"stall": 1e-14} if solver is least_squares else {}
            solution = solver(Partial(linear_residual, *data), start, **options)
            assert solution.converged
            np.testing.assert_allclose(solution.params, expected, atol=error)


@pytest.mark.parametrize("solver", [least_squares, gradient_descent])
def test_an_infinite_slope_is_not_convergence(solver):
    assert not solver(lambda point: jnp.sqrt(point) - 1, jnp.zeros(1)).converged


def test_gradient_descent_needs_only_a_reverse_rule():
    identity = jax.custom_vjp(lambda point: point)
    identity.defvjp(lambda point: (point, None), lambda _, cotangent: (cotangent,))
    solution = gradient_descent(lambda point: identity(point) - jnp.array([1, 5]), 0.0)
    assert solution.converged and solution.params == pytest.approx(3)
