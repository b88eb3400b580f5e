import numpy as np
import pytest
from scipy.integrate import quad
from scipy.special import eval_hermitenorm
from scipy.stats import norm

import jaxrl_recover as rr
from jaxrl_recover.networks.activations import as_activation
from jaxrl_recover.networks.paper import moment_orders
from tests.support import ACTIVATIONS


@pytest.mark.parametrize("name", ACTIVATIONS, ids=repr)
def test_values_and_hermite_constants(name):
    activation, reference = as_activation(name), ACTIVATIONS[name]
    z = np.linspace(-2, 2, 9)
    np.testing.assert_allclose(activation(z), reference(z))
    for order in range(1, 5):
        expected, _ = quad(
            lambda z, j: reference(z) * eval_hermitenorm(j, z) * norm.pdf(z),
            -12,
            12,
            (order,),
            points=[0],
        )
        assert activation.hermite(order) == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("name", "orders"),
    [
        ("relu", (2, 4, 1, 2)),
        (rr.leaky_relu(0.25), (2, 4, 1, 2)),
        ("squared_relu", (2, 3, 1, 2)),
        ("abs", (2, 4, 2, 2)),
        (rr.monomial(3), (3, 3, 1, 3)),
        (rr.monomial(4), (2, 4, 2, 2)),
    ],
)
def test_orders_that_algorithm_7_uses(name, orders):
    assert moment_orders(as_activation(name)) == orders


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rr.TwoLayer(2, "swish"), "activation must be"),
        (lambda: rr.leaky_relu(1), "slope"),
        (lambda: rr.leaky_relu(float("nan")), "slope"),
        (lambda: rr.monomial(1), "p must be at least 2"),
    ],
)
def test_bad_activations_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
