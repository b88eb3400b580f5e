"""Wide, smooth, deep and many-output networks, through the public calls."""

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_iris
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import scale

import jaxrl_recover as rr
from jaxrl_recover.networks.signs import best_subset
from tests.recovery.shared import as_floats
from tests.support import (
    KEY,
    by_precision,
    fresh_error,
    gaussian,
    predict,
    random_network,
    relative_error,
)

TANH, X = rr.TwoLayer(6, "tanh", bias=True), gaussian(0, 1000, 4)


def assert_recovers(family, truth, x=X, seed=0):
    fit = rr.recover(jax.random.key(seed), family, *as_floats(x, predict(truth, x)))
    assert fit.status == rr.Status.EXACT
    assert fresh_error(fit.model, truth) < by_precision(1e-9, 1e-4)
    return fit


@pytest.mark.key
def test_a_tanh_network_is_recovered():
    assert_recovers(TANH, random_network(0, 4, 6, "tanh"))


@pytest.mark.slow
@given(seed=st.integers(0, 10_000), width=st.integers(1, 6))
def test_tanh_is_exact_with_spare_units_zeroed(seed, width):
    truth = random_network(seed, 4, width, "tanh")
    fit = assert_recovers(TANH, truth, seed=seed)
    assert np.count_nonzero(fit.model.v) == width
    assert rr.parameter_error(fit.model, truth) < 1e-6


@pytest.mark.slow
def test_relu_with_more_units_than_inputs():
    family, x = rr.TwoLayer(12, bias=True), gaussian(0, 1500, 3)
    for seed in range(5):
        fit = assert_recovers(family, random_network(seed, 3, 12, "relu"), x)
        assert set(fit.model.v.tolist()) <= {-1, 1}
    # A unit that is always on is a linear term, and one that is always off leaves a slot empty.
    for bias in (40, -40):
        truth = random_network(1, 3, 12, "relu")
        assert_recovers(family, rr.Network(truth.v, truth.w, truth.b.at[0].set(bias), truth.c), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("activation", "bias", "outputs"),
    [
        ("sigmoid", False, None),
        ("gelu", True, 3),
        ("relu", False, 2),
    ],
)
def test_other_activations_and_several_outputs(activation, bias, outputs):
    truth = random_network(1, 4, 6, activation, outputs or 1, bias)
    fit = assert_recovers(rr.TwoLayer(6, activation, bias, outputs), truth)
    assert fit.model.v.shape == truth.v.shape
    assert fit.queries == len(X)
    assert rr.parameter_error(fit.model, truth) < 1e-7


@pytest.mark.slow
@pytest.mark.key
def test_two_hidden_layers_are_exact_and_save(tmp_path):
    family = rr.Deep([4, 3])
    for seed in range(3):
        truth = random_network(seed, 4, (4, 3), "tanh")
        fit = assert_recovers(family, truth)
        assert rr.parameter_error(fit.model, truth) < by_precision(1e-6, 1e-2)
    rr.save(tmp_path / "deep", (family, fit))
    loaded_family, loaded = rr.load(tmp_path / "deep")
    assert loaded_family == family
    np.testing.assert_array_equal(loaded.model(X), fit.model(X))


@pytest.mark.slow
def test_a_trained_network_comes_back():
    table, labels = load_iris(return_X_y=True)
    trained = MLPRegressor(
        hidden_layer_sizes=(6,), activation="tanh", max_iter=2000, random_state=0
    )
    trained.fit(scale(table), labels)
    fit = rr.recover(KEY, TANH, X, trained.predict(X))
    assert fit.ok
    assert relative_error(fit.model(scale(table)), trained.predict(scale(table))) < 1e-9


@pytest.mark.slow
def test_labels_outside_the_family_or_too_few_inputs_are_not_ok():
    truth = random_network(0, 4, 6, "tanh")
    flat, few = X * [1, 1, 1, 0], X[np.arange(len(X)) % 30]
    for x, y, status in [
        (X, predict(random_network(0, 4, 7, "tanh"), X), "MISFIT"),
        (X, predict(random_network(0, 4, 2, "relu"), X), "MISFIT"),
        (flat, predict(truth, flat), "UNDERDETERMINED"),
        (few, predict(truth, few), "UNDERDETERMINED"),
    ]:
        with pytest.warns(rr.RecoveryWarning, match=status):
            assert not rr.recover(KEY, TANH, x, y).ok


@pytest.mark.slow
def test_a_start_of_another_width_is_refined():
    truth = random_network(0, 4, 5, "tanh")
    start = rr.Network(truth.v, truth.w + 0.01, truth.b, truth.c, "tanh")
    fit = rr.recover(KEY, TANH, X, predict(truth, X), start=start, search_rounds=1)
    assert fit.ok
    assert fresh_error(fit.model, truth) < 1e-9


@pytest.mark.slow
def test_float32_heads_under_jit_and_vmap():
    family, x = rr.TwoLayer(3, "silu", bias=True, outputs=2), X[:400].astype("float32")
    truths = [random_network(seed, 4, 3, "silu", 2) for seed in range(3)]
    labels = np.array([predict(it, x) for it in truths], "float32")
    fits = jax.jit(jax.vmap(lambda y: rr.recover(KEY, family, x, y)))(labels)
    assert fits.ok.all()
    assert fits.model.w.dtype == np.float32
    for number, truth in enumerate(truths):
        assert fresh_error(jax.tree.map(lambda it, at=number: it[at], fits.model), truth) < 1e-4


@pytest.mark.slow
def test_under_noise_the_standard_errors_hold_and_select_finds_the_width():
    truth, x, fresh = random_network(0, 4, 2, "tanh", 2), gaussian(1, 3000, 4), gaussian(2, 500, 4)
    y = pd.DataFrame(predict(truth, x) + [0.02, 0.1] * gaussian(3, 3000, 2))
    families = [rr.TwoLayer(width, "tanh", True, 2) for width in (3, 2, 1)]
    family, fit = rr.select(KEY, families, x, y, noisy=True)
    assert (family.width, fit.status) == (2, rr.Status.NOISY)
    errors = (fit.model(fresh) - predict(truth, fresh)) / fit.stderr(fresh)
    assert 0.4 < np.sqrt(np.mean(errors**2)) < 2


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    ("dim", "width", "outputs", "most"), [(60, 2, None, 3), (4, 3, 2, 8), (24, 84, None, 40)]
)
def test_extraction_by_a_core_by_sampling_and_by_hessians(dim, width, outputs, most):
    truth = random_network(0, dim, width, "tanh", outputs or 1)
    family = rr.TwoLayer(width, "tanh", True, outputs)
    fit = rr.extract(KEY, family, lambda x: predict(truth, x), dim)
    assert fit.ok
    assert fresh_error(fit.model, truth) < 1e-9
    assert fit.queries < most * family.dimension(dim) + 300


@given(seed=st.integers(0, 10_000), equations=st.sampled_from([2, 30]))
def test_the_subset_of_signs_is_found(seed, equations):
    rng = np.random.default_rng(seed)
    columns, subset = rng.normal(size=(equations, 22)), rng.random(22) < 0.5
    np.testing.assert_array_equal(jax.jit(best_subset)(columns, columns @ subset), subset)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rr.recover(KEY, TANH, X, X), r"shape \(1000,\).* outputs=4"),
        (lambda: rr.recover(KEY, rr.TwoLayer(2, outputs=3), X, X[:, 0]), r"shape \(1000, 3\)"),
        (lambda: rr.recover(KEY, TANH, X, X[:, 0], method="paper"), "homogeneous.*auto"),
        (lambda: rr.recover(KEY, rr.Deep((2, 2)), X, X[:, 0], method="moments"), "one hidden"),
        (lambda: rr.recover(KEY, rr.TwoLayer(300, "tanh"), X, X[:, 0]), "limit is 256 units"),
        (lambda: rr.recover(KEY, rr.Deep((64, 64)), X, X[:, 0]), "limit for Deep"),
        (lambda: rr.Deep(4), "two hidden layers.*TwoLayer"),
        (lambda: rr.Deep((4, 0)), "widths must be at least 1"),
        (lambda: rr.Deep((4, 4), "squared_relu"), "Polynomial"),
        (lambda: rr.TwoLayer(2, outputs=0), "outputs must be at least 1"),
        (
            lambda: rr.Network(np.ones((2, 3)), np.ones((2, 4)), c=[1, 2]),
            r"c must have shape \(3,\)",
        ),
        (lambda: rr.DeepNetwork(X[:3], X[:3, 0], random_network(0, 4, 2, "tanh")), "3 units"),
    ],
)
def test_what_is_out_of_reach_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
