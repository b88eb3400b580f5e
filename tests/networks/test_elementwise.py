"""Activations that are given as functions."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.storage import files
from tests.support import KEY, gaussian, teacher

X, W = gaussian(0, 400, 4), teacher(0, 4, 2).w


@pytest.mark.parametrize(
    ("function", "built_in"),
    [
        (jax.nn.relu, "relu"),
        (jnp.tanh, "tanh"),
        (lambda z: jnp.maximum(z, 0) ** 2, "squared_relu"),
        (jax.nn.leaky_relu, rr.leaky_relu(0.01)),
        (lambda z: z**3, rr.monomial(3)),
        (partial(jax.nn.gelu, approximate=False), "gelu_exact"),
    ],
)
def test_a_function_that_equals_a_built_in_becomes_it(function, built_in):
    assert rr.TwoLayer(2, function) == rr.TwoLayer(2, built_in)


def test_a_function_that_differs_only_far_out_stays_itself():
    assert rr.Network([1], [[1]], activation=lambda z: jnp.clip(z, 0, 50))([70]) == 50


@pytest.mark.slow
def test_a_network_is_recovered_with_the_constant_that_its_activation_reads_now():
    alpha = 1.0
    family = rr.TwoLayer(2, lambda z: jax.nn.elu(z, alpha))
    y = np.where(X @ W.T > 0, X @ W.T, 0.3 * np.expm1(X @ W.T)) @ [2, -0.5]
    before, predict = (
        rr.Network([1], [[1]], activation=family.activation),
        jax.jit(rr.Network.__call__),
    )
    assert predict(before, -np.ones(1)) == pytest.approx(np.expm1(-1))
    alpha = 0.3
    fit = rr.recover(KEY, family, X, y, method="tensor")
    assert fit.status == rr.Status.EXACT
    np.testing.assert_allclose(np.sort(fit.model.v), [-0.5, 2], rtol=1e-8)
    after = rr.Network([1], [[1]], activation=fit.model.activation)
    assert predict(after, -np.ones(1)) == pytest.approx(0.3 * np.expm1(-1))
    assert before(-np.ones((3, 1), "float32")) == pytest.approx(np.expm1(-1))


def test_it_is_saved_by_its_registered_name(tmp_path, request):
    request.addfinalizer(files.FUNCTIONS.clear)
    path, network = tmp_path / "network", rr.Network([1, -1], W, activation=jnp.sin)
    with pytest.raises(TypeError, match=r"activation sin.*rr.register"):
        rr.save(path, network)
    rr.register(jnp.sin, "tests.wave")
    rr.save(path, [network, rr.TwoLayer(2, jnp.sin)])
    loaded, family = rr.load(path)
    np.testing.assert_allclose(loaded(X), np.sin(X @ W.T) @ [1, -1])
    assert family == rr.TwoLayer(2, lambda z: jnp.sin(z))
    rr.register(jnp.cos, "tests.wave")
    with pytest.raises(ValueError, match="not the one that was saved"):
        rr.load(path)
    files.FUNCTIONS.clear()
    with pytest.raises(ValueError, match=r"rr.register\(function, 'tests.wave'\)"):
        rr.load(path)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (jax.nn.softmax, "depends on the other entries"),
        (jnp.sum, "must be elementwise"),
        (jax.nn.glu, "must be an elementwise"),
        (np.tanh, "written with jax.numpy"),
        (jnp.log, "no usable Hermite moments: it is nan"),
        (lambda z: jnp.exp(z**2), "grows too fast"),
        (jnp.sign, "derivative is zero"),
        (lambda z: 2 * z + 1, "it is linear"),
    ],
)
def test_what_cannot_be_an_activation_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        rr.TwoLayer(2, function)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "kinks"),
    [
        (jax.nn.relu6, (0, 6)),
        (jax.nn.hard_swish, (-3, 3)),
        (lambda z: jax.nn.relu(z - 0.3) ** 3, (0.3,)),
        (jax.nn.mish, ()),
        (lambda z: 1 + jnp.maximum(z, 0) + jnp.log1p(jnp.exp(-abs(z))), ()),
    ],
)
def test_kinks_are_found_where_a_derivative_jumps_and_not_where_pieces_only_meet(function, kinks):
    assert sorted(rr.TwoLayer(2, function).act.kinks) == pytest.approx(kinks)
