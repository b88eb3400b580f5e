import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.numerics import gradient_descent, least_squares, power_iteration
from tests.support import KEY, gaussian

ONE = np.ones(1)


def bent(level, p):
    """Its minimum, at p^2 = level - 1/2, leaves a residual that Gauss-Newton would ignore."""
    return jnp.concatenate([p**2 - level, p])


@pytest.mark.slow
def test_a_minimum_moves_by_the_true_hessian_and_so_does_its_derivative():
    def found(level):
        solution = least_squares(Partial(bent, level), ONE, stall=0.0)
        return jnp.append(solution.params, solution.norm)

    def exact(level):
        return jnp.sqrt(level - jnp.array([0.5, 0.25]))

    first, second = jax.jvp(jax.jacrev(found), (1.0,), (1.0,))
    np.testing.assert_allclose(first, jax.jacfwd(exact)(1.0), rtol=1e-6)
    np.testing.assert_allclose(second, jax.hessian(exact)(1.0), rtol=1e-6)


@pytest.mark.slow
def test_closures_are_differentiated_and_a_failure_under_jit_is_nan():
    def found(level, steps):
        return least_squares(
            lambda p: jnp.sqrt(np.array([1.0, 0.0])) * bent(level, p),
            ONE,
            preconditioner=lambda p: lambda gradient: gradient / (4 * level),
            max_steps=steps,
        ).params[0]

    slopes = jax.jit(jax.vmap(jax.grad(found)))(np.array([4.0, 1.0, 4.0]), np.array([50, 50, 1]))
    np.testing.assert_allclose(slopes, [0.25, 0.5, np.nan])  # The second takes no step.


@pytest.mark.slow
def test_open_parameters_keep_their_start():
    def found(given):
        return gradient_descent(lambda p: p.sum() - given[0], given[1:], target=1e-14).params

    slopes = jax.jacrev(found)(np.array([1.0, 0.0, 0.0]))
    np.testing.assert_allclose(slopes[0] + slopes[1], [1, 0, 0], atol=1e-12)
    np.testing.assert_allclose(slopes[:, 1:] @ np.array([1, -1]), [1, -1])


def test_a_minimum_that_has_no_derivative_says_so():
    with pytest.raises(rr.RecoveryError, match="did not converge"):
        jax.grad(lambda it: least_squares(Partial(bent, it), ONE, max_steps=1).norm)(9.0)

    def bowl(centre):
        return least_squares(lambda p: 1 + jnp.sum((p - centre) ** 2), ONE).params[0]

    with pytest.raises(rr.RecoveryError, match="singular"):
        jax.grad(bowl)(1.0)


BASIS = np.linalg.qr(gaussian(0, 5, 5))[0]
CHANGE = gaussian(1, 5, 5) + gaussian(1, 5, 5).T


def matrix(*values):
    return BASIS * values @ BASIS.T


def leading(matrix):
    pairs = power_iteration(KEY, Partial(jnp.matmul, matrix), 5, 2)
    return pairs.values, pairs.vectors @ pairs.vectors.T, pairs.vectors[:, 0] ** 2


def dense(matrix):
    values, vectors = np.linalg.eigh(matrix)
    kept = np.argsort(-abs(values))[:2]
    return values[kept], vectors[:, kept] @ vectors[:, kept].T, vectors[:, kept[0]] ** 2


def differences(matrix):
    pairs = zip(dense(matrix + 1e-6 * CHANGE), dense(matrix - 1e-6 * CHANGE), strict=True)
    return [(high - low) / 2e-6 for high, low in pairs]


@pytest.mark.slow
def test_eigenpairs_move_as_finite_differences_do():
    apart = matrix(3, -2, 1, -1, 0)
    found = jax.jvp(leading, (apart,), (CHANGE,))[1]
    for ours, theirs in zip(found, differences(apart), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-7)

    def second(t):
        pairs = power_iteration(KEY, lambda it: (apart + t * CHANGE) @ it, 5, 2, shifted=True)
        return pairs.values[1]

    assert jax.grad(second)(0.0) == pytest.approx(found[0][1])


def test_equal_eigenvalues_have_a_derivative_only_together():
    tied = matrix(3, 3, 1, -1, 0)
    (values, span, _), truth = jax.jvp(leading, (tied,), (CHANGE,))[1], differences(tied)
    assert np.isnan(values).all()
    np.testing.assert_allclose(span, truth[1], atol=1e-7)
    pull_back = jax.vjp(lambda it: leading(it)[0], tied)[1]
    assert np.vdot(pull_back(np.ones(2))[0], CHANGE) == pytest.approx(truth[0].sum())
    assert np.isnan(pull_back(np.array([1.0, 0.0]))[0]).all()
    with pytest.raises(rr.RecoveryError, match="left out equals"):
        jax.jvp(leading, (matrix(3, 2, 2, 1, 0),), (CHANGE,))
