import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import SMOOTH, gaussian, predict, random_network

X, ORDER = gaussian(0, 50, 3), np.array([2, 0, 1])


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_activations_and_their_mirrors(name):
    network = random_network(0, 3, 4, name, outputs=2)
    np.testing.assert_allclose(network(X), predict(network, X), atol=1e-14)
    sign, slope, offset = network.act.mirror
    np.testing.assert_allclose(
        SMOOTH[name](X), sign * SMOOTH[name](-X) + slope * X + offset, atol=1e-14
    )


def rewritten(v, w, b, c, name):
    """The same function: units reordered, and the first turned round or rescaled."""
    v, w, b = (np.array(it)[ORDER] for it in (v, w, b))
    factor, c = {"relu": 3.0, "softplus": 1.0}.get(name, -1.0), c + (name == "sigmoid") * v[0]
    v[0], w[0], b[0] = v[0] / factor, w[0] * factor, b[0] * factor
    return v, w, b, c


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tanh", "sigmoid", "softplus", "relu"])
def test_parameter_error_is_zero_only_for_the_same_function(name):
    deep = random_network(0, 3, (3, 3), name, outputs=2)
    top = deep.top
    v, w, b, c = rewritten(top.v, top.w, top.b, top.c, name)
    above, first, biases, b_after = rewritten(w.T, deep.w, deep.b, b, name)
    twins = {
        top: lambda shift: rr.Network(v, w + shift, b, c, name),
        deep: lambda shift: rr.DeepNetwork(
            first, biases, rr.Network(v, above.T + shift, b_after, c, name)
        ),
    }
    for network, twin in twins.items():
        np.testing.assert_allclose(predict(twin(0), X), predict(network, X), atol=1e-13)
        assert rr.parameter_error(twin(0), network) < 1e-14
        assert 1e-4 < rr.parameter_error(twin(1e-3), network) < 1e-2


def test_turning_a_softplus_unit_round_is_an_error():
    one, turned = (rr.Network([1], [[side]], activation="softplus") for side in (1, -1))
    assert rr.parameter_error(turned, one) > 1
    with pytest.raises(ValueError, match="2 outputs, but reference has 1"):
        rr.parameter_error(rr.Network([[1, 2]], [[1]], activation="softplus"), one)
