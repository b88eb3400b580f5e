import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.recovery.derivatives import follow_fit
from jaxrl_recover.recovery.residual_tests import make_views, noise_variances
from scripts.bench.tensors import random_tensor
from tests.support import KEY, gaussian, samples

# As in test_weights.py, so that the fits are compiled already.
LINE, X = rr.Polynomial(1), gaussian(0, 600, 3)
DESIGN, AT = np.column_stack([np.ones(600), X]), np.array([0.5, -1.0, 2.0])


def test_an_exact_fit_moves_by_the_hat_matrix_even_from_a_perfect_start():
    start = rr.recover(KEY, LINE, X, X[:, 0]).model

    def predict(y):
        fit = rr.recover(KEY, LINE, X, y, start=start)
        return fit.model(AT) + fit.residual

    expected = np.r_[1, AT] @ np.linalg.pinv(DESIGN)
    np.testing.assert_allclose(jax.grad(predict)(X[:, 0]), expected, atol=1e-12)
    with pytest.raises(rr.RecoveryError, match=r"no derivative.*MISFIT"):
        jax.grad(predict)(X[:, 0] ** 2)


def biweight_prediction(x, y, weights, kept):
    """Tukey's M-estimate, with the scale from the median residual of the `kept` rows."""
    design, trust = np.column_stack([np.ones(len(x)), x]), 1.0
    for _ in range(100):
        rows = design.T * (weights * trust)
        coefficients = np.linalg.solve(rows @ design, rows @ y)
        squares = weights * (y - design @ coefficients) ** 2
        reach = 4.685 * 1.4826 * np.median(np.sqrt(squares[kept]))
        trust = np.maximum(1 - squares / reach**2, 0) ** 2
    return np.r_[1, AT] @ coefficients


def test_a_robust_fit_moves_with_its_inputs_labels_and_weights():
    kept = np.arange(600) % 2 == 0
    weights = kept * np.exp(0.3 * X[:, 1])
    y = X[:, 0] + 0.1 * gaussian(1, 600) / np.exp(0.15 * X[:, 1]) + 9 * (np.arange(600) % 30 == 0)

    def predict(x, y, weights):
        fit = rr.recover(KEY, LINE, x, y, weights=weights, robust=True)
        with pytest.raises(TypeError, match="stderr"):
            fit.stderr(AT)
        return fit.model(AT)

    given = X, y, weights
    for place, gradient in enumerate(jax.grad(predict, (0, 1, 2))(*given)):
        change = np.asarray(gradient) / np.linalg.norm(gradient) + gaussian(2, *gradient.shape) / 99
        ends = [*given[:place], given[place] + 1e-6 * change, *given[place + 1 :]], given
        rise = np.subtract(*(biweight_prediction(*it, kept) for it in ends))
        assert np.vdot(gradient, change) == pytest.approx(rise / 1e-6, rel=0.02)


def test_the_strata_give_the_estimated_variances_again():
    @jax.jit
    def both(x, squares):
        found, strata = noise_variances(KEY, make_views(x, x[:, 0]), squares, jnp.ones(600))
        return found, strata.variances(squares)

    found, again = both(X, np.exp(2 * X[:, 0]) * gaussian(1, 600) ** 2)
    assert found.max() > 10 * found.min()
    np.testing.assert_allclose(again, found)


def test_a_network_follows_its_teacher_with_its_signs_and_its_spare_unit_at_rest():
    (truth, x, _), change, family = samples(0, 3, 2, 60), gaussian(1, 2, 3), rr.TwoLayer(3)
    fit = rr.Fit(family.adopt(truth), *np.zeros(2, int), 60)

    def found(t):
        inputs = x + t * gaussian(2, 60, 3)
        y = jax.nn.relu(inputs @ (truth.w + t * change).T) @ truth.v
        return follow_fit(family, fit, inputs, y).model

    moved = jax.jit(jax.jacfwd(found))(0.0)
    np.testing.assert_allclose(moved.w, np.vstack([change, np.zeros(3)]), atol=1e-10)
    assert not moved.v.any()


def test_a_noisy_decomposition_moves_as_finite_differences_do():
    tensor, change = random_tensor(0, 6, 3, 3, noise=1e-3)[0], gaussian(1, 6, 6, 6)

    def found(tensor):
        parts = rr.decompose(KEY, tensor, 6)
        return jnp.hstack([abs(parts.weights), parts.factors[:3].ravel() ** 2, parts.residual])

    differences = (found(tensor + 1e-6 * change) - found(tensor - 1e-6 * change)) / 2e-6
    np.testing.assert_allclose(jax.jvp(found, (tensor,), (change,))[1], differences, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("select", lambda t: rr.select(KEY, [LINE], X, t * X[:, 0])),
        ("extract", lambda t: rr.extract(KEY, LINE, lambda x: t * x[:, 0], 3)),
        ("sweep", lambda t: rr.sweep(KEY, rr.recover, LINE, X[None], t * X[None, :, 0])),
        ("moments", lambda t: rr.recover(KEY, rr.TwoLayer(1), X, t * X[:, 0], method="moments")),
    ],
)
def test_what_has_no_derivative_refuses_by_name(name, call):
    with pytest.raises(TypeError, match=f"{name}.*no derivative"):
        jax.jvp(call, (1.0,), (1.0,))
