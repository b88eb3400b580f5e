import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.numerics.projection import (
    Penalty,
    draw_evenly,
    fit_by_projection,
    predict,
    random_hidden,
)
from tests.support import KEY, gaussian, relative_error


def features(hidden, x):
    blocks = [x]
    for weights in map(np.asarray, hidden):
        blocks.append(np.tanh(weights[:, :-1] @ blocks[-1] + weights[:, -1:]))
    return np.vstack([*blocks, np.ones(x.shape[1])])


def problem(widths, outputs, count, dtype="float64"):
    truth = random_hidden(KEY, 3, widths, dtype, gain=1.0)
    output = gaussian(1, 4 + sum(widths), outputs)
    x = gaussian(2, 3, count).astype(dtype)
    start = tuple(it + 0.1 * gaussian(3, *it.shape).astype(dtype) for it in truth)
    return start, x, lambda x: (output.T @ features(truth, x)).astype(dtype)


def fit(start, x, y, weights=None, ridge=0.0, steps=40, **options):
    weights = jnp.ones(x.shape[1], x.dtype) if weights is None else weights
    penalty = Penalty(ridge, 0.0, start)
    return fit_by_projection(
        start, x, y, weights, penalty, activation=jnp.tanh, steps=steps, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(("widths", "outputs", "count"), [((4,), 3, 2501), ((3, 2), 2, 400)])
def test_recovers_a_teacher_from_nearby(widths, outputs, count):
    start, x, teacher = problem(widths, outputs, count)
    fresh = gaussian(4, 3, 100)
    found = fit(start, x, teacher(x))
    assert relative_error(predict(found.layers, fresh, jnp.tanh), teacher(fresh)) < 1e-7
    assert found.residual < 1e-7


@pytest.mark.slow
@pytest.mark.parametrize(("widths", "outputs"), [((4,), 3), ((3, 2), 1)])
def test_sampled_curvature_fits_noisy_labels_down_to_the_noise(widths, outputs):
    start, x, teacher = problem(widths, outputs, 2000)
    noise = 1e-3 * gaussian(7, outputs, 2000)
    floor = np.linalg.norm(noise) / 2000**0.5
    found = [fit(start, x, teacher(x) + noise, steps=it, rows_per_weight=4) for it in (0, 40)]
    assert found[1].residual < 1.02 * floor < found[0].residual / 5


def test_with_no_steps_it_is_weighted_ridge_regression():
    start, x, _ = problem((3, 2), 2, 400)
    y, weights = gaussian(5, 2, 400), gaussian(6, 400) ** 2
    basis, shares = features(start, x), weights / weights.sum()
    normal = basis * shares @ basis.T + 0.01 * np.eye(len(basis))
    found = fit(start, x, y, jnp.asarray(weights), ridge=0.01, steps=0)
    np.testing.assert_allclose(found.layers.output, np.linalg.solve(normal, basis * shares @ y.T))


@pytest.mark.slow
def test_float32_under_vmap_with_saturated_and_repeated_units():
    start, x, teacher = problem((4,), 1, 400, "float32")
    spoiled = (jnp.vstack([start[0], start[0], 1e4 * start[0]]),)
    labels = np.stack([teacher(x), 0 * teacher(x)])
    found = jax.vmap(lambda y: fit(spoiled, x, y, ridge=1e-7))(labels)
    assert found.layers.output.dtype == np.float32
    assert found.residual[0] < 3e-3 and found.residual[1] == 0


@pytest.mark.parametrize("phase", [0.01, 0.5, 0.99])
def test_even_draws_are_within_one_of_their_shares(phase):
    odds = gaussian(8, 50) ** 2 * (np.arange(50) % 5 > 0)
    counts = np.bincount(draw_evenly(jnp.asarray(odds), 200, phase), minlength=50)
    assert np.all(np.abs(counts - 200 * odds / odds.sum()) < 1)


@pytest.mark.slow
def test_a_few_inputs_that_repeat_are_fitted_in_float32():
    for seed in range(20):
        x = np.resize(gaussian(seed, 3), (1, 4096)).astype("float32")
        start = random_hidden(jax.random.key(seed), 1, (3, 3), "float32", gain=6.0)
        found = fit(start, x, np.sin(x), steps=0)
        assert relative_error(predict(found.layers, x, jnp.tanh), np.sin(x)) < 0.3
