import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.recovery.derivatives import follow_fit
from jaxrl_recover.recovery.noise import Sketch
from jaxrl_recover.recovery.residual_tests import Strata
from scripts.bench.tensors import random_tensor
from tests.support import KEY, gaussian, samples

# As in test_weights.py, so that the fits are compiled already.
LINE, X = rr.Polynomial(1), gaussian(0, 600, 3)
DESIGN, AT = np.column_stack([np.ones(600), X]), np.array([0.5, -1.0, 2.0])


@pytest.mark.slow
def test_an_exact_fit_moves_by_the_hat_matrix_even_from_a_perfect_start():
    start = rr.recover(KEY, LINE, X, X[:, 0]).model

    def predict(y):
        fit = rr.recover(KEY, LINE, X, y, start=start)
        return fit.model(AT) + fit.residual

    expected = np.r_[1, AT] @ np.linalg.pinv(DESIGN)
    np.testing.assert_allclose(jax.grad(predict)(X[:, 0]), expected, atol=1e-12)
    with pytest.raises(rr.RecoveryError, match=r"no derivative.*MISFIT"):
        jax.grad(predict)(X[:, 0] ** 2)


@pytest.mark.slow
def test_a_noisy_fit_moves_with_its_weights_through_the_noise_that_it_estimates():
    y, weights = X[:, 0] + 0.1 * np.exp(X[:, 1]) * gaussian(1, 600), np.ones(600)

    def predict(weights):
        return rr.recover(KEY, LINE, X, y, noisy=True, weights=weights).model(AT)

    gradient = np.asarray(jax.grad(predict)(weights))
    change = 1e-7 * gradient / np.linalg.norm(gradient)
    assert gradient @ change == pytest.approx(
        float(predict(weights + change) - predict(weights)), 0.02
    )
    with pytest.raises(TypeError, match="stderr"):
        jax.grad(lambda it: rr.recover(KEY, LINE, X, y, noisy=True, weights=it).stderr(AT))(weights)


def biweight(x, y, weights, kept):
    """Return Tukey's M-estimate and its trust, with the scale from the `kept` rows' median."""
    design, trust = np.column_stack([np.ones(len(x)), x]), 1.0
    for _ in range(100):
        rows = design.T * (weights * trust)
        coefficients = np.linalg.solve(rows @ design, rows @ y)
        squares = weights * (y - design @ coefficients) ** 2
        reach = 4.685 * 1.4826 * np.median(np.sqrt(squares[kept]))
        trust = np.maximum(1 - squares / reach**2, 0) ** 2
    return coefficients, trust


@pytest.mark.slow
def test_a_robust_fit_moves_with_its_inputs_its_labels_and_even_its_weights_of_zero():
    kept = np.arange(600) % 2 == 0
    y = X[:, 0] + 0.1 * gaussian(1, 600) + 9 * (np.arange(600) % 30 == 0)
    given, changes = (X, y, kept * np.exp(0.3 * X[:, 1])), (X[::-1], y[::-1], gaussian(2, 600) ** 2)
    coefficients, trust = biweight(*given, kept)
    sketch = Sketch(np.zeros(0), np.zeros(0), Strata.even(np.tile(trust[kept], 2)))
    fit = rr.Fit(rr.DensePolynomial(coefficients, 3, 1), 1, 0.1, 300, sketch)

    def found(*samples):
        return follow_fit(LINE, fit, *samples, robust=True).model.coefficients

    moved = biweight(*(it + 1e-8 * more for it, more in zip(given, changes, strict=True)), kept)[0]
    derivative = jax.jit(lambda *it: jax.jvp(found, *it)[1])(given, changes)
    np.testing.assert_allclose(derivative, (moved - coefficients) / 1e-8, atol=1e-6)


@pytest.mark.slow
def test_a_robust_recovery_moves_as_finite_differences_do():
    y, change = X[:, 0] + 0.1 * gaussian(1, 600) + 9 * (np.arange(600) % 30 == 0), gaussian(2, 600)

    def found(y):
        return rr.recover(KEY, LINE, X, y, noisy=True, robust=True).model.coefficients

    differences = (found(y + 1e-5 * change) - found(y - 1e-5 * change)) / 2e-5
    derivative = jax.jvp(found, (y,), (change,))[1]
    assert np.linalg.norm(derivative - differences) < 0.005 * np.linalg.norm(differences)


@pytest.mark.slow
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


@pytest.mark.slow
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
