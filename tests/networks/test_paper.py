import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.networks.paper import algorithm_7
from scripts.bench.tensors import compose
from tests.support import KEY, samples, teacher

G = 1 / np.sqrt(2 * np.pi)
# The degree, and the Hermite constants c_1 to c_4.
CLOSED_FORMS = {
    "relu": (1, [1 / 2, G, 0, -G]),
    "squared_relu": (2, [2 * G, 1, 2 * G, 0]),
    rr.leaky_relu(0.25): (1, [1.25 / 2, 0.75 * G, 0, -0.75 * G]),
    "abs": (1, [0, 2 * G, 0, -2 * G]),
    rr.monomial(3): (3, [3, 0, 6, 0]),
    rr.monomial(4): (4, [0, 12, 0, 24]),
}


def contract(tensors, *factors):
    tensor = tensors[len(factors) - 1]
    for factor in factors:
        tensor = jnp.tensordot(tensor, jnp.eye(len(tensor)) if factor is None else factor, (0, 0))
    return tensor


def population_moments(network):
    degree, constants = CLOSED_FORMS[network.activation]
    norms = np.linalg.norm(network.w, axis=1)
    weights, directions = network.v * norms**degree, network.w / norms[:, None]
    return Partial(
        contract, [c * compose(weights, directions, j + 1) for j, c in enumerate(constants)]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "dim", "width"),
    [*((name, 10, 3) for name in CLOSED_FORMS), ("relu", 5, 5)],
    ids=repr,
)
def test_algorithm_7_is_exact_on_population_moments(activation, dim, width):
    for seed in range(10):
        truth = teacher(seed, dim, width, activation)
        moments = [population_moments(truth)] * 4
        found, _ = algorithm_7(jax.random.key(seed), moments, dim, width, truth.act, truth.w.dtype)
        assert rr.parameter_error(found, truth) < 1e-10


@pytest.mark.slow
@pytest.mark.optimized
def test_algorithm_7_on_samples():
    errors = []
    for seed in range(7):
        truth, x, y = samples(seed, 10, 3, 500_000, activation="squared_relu")
        family = rr.TwoLayer(3, "squared_relu")
        fit = rr.recover(jax.random.key(seed), family, x, y, method="paper", noisy=True)
        assert fit.status == rr.Status.UNREFINED
        assert not fit.ok
        errors.append(rr.parameter_error(fit.model, truth))
    assert np.median(errors) <= 0.15


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "error"), [("float64", 1e-8), pytest.param("float32", 1e-4, marks=pytest.mark.key)]
)
def test_algorithm_8_is_exact(dtype, error):
    truth, x, y = samples(0, 4, 2, 50_000, activation="squared_relu")
    family = rr.TwoLayer(2, "squared_relu")
    fit = rr.recover(KEY, family, x.astype(dtype), y.astype(dtype), method="paper")
    assert fit.status == rr.Status.EXACT
    assert rr.parameter_error(fit.model, truth) < error


@pytest.mark.slow
@pytest.mark.parametrize("activation", CLOSED_FORMS, ids=repr)
def test_moment_estimate_is_close(activation):
    errors = []
    for seed in range(5):
        truth, x, y = samples(seed, 8, 3, 200_000, activation=activation)
        fit = rr.recover(jax.random.key(seed), rr.TwoLayer(3, activation), x, y, method="moments")
        assert fit.status == rr.Status.UNREFINED
        errors.append(rr.parameter_error(fit.model, truth))
    assert np.median(errors) < 0.08


@pytest.mark.parametrize("method", ["paper", "moments"])
@pytest.mark.parametrize(
    ("family", "reason"),
    [
        (rr.TwoLayer(2, bias=True), "bias=False"),
        (rr.TwoLayer(5), "width of at most d = 4"),
        (rr.TwoLayer(2, rr.monomial(2)), "up to a rotation"),
    ],
)
def test_what_defeats_the_moments_is_refused(method, family, reason):
    _, x, y = samples(0, 4, 2, 100)
    with pytest.raises(ValueError, match=reason):
        rr.recover(KEY, family, x, y, method=method)
