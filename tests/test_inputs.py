"""Integers, booleans and data frames give what the same numbers give as floats."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl_recover as rr
from tests.support import KEY

NETWORK = rr.Network([1.0, -1.0], [[1.0, 2.0], [0.5, -1.0]], activation="squared_relu")
NESTED = pd.MultiIndex.from_product([range(2), range(3)])


def cube(x):
    return np.einsum("a,ia,ja,ka->ijk", [1, 1], *[np.eye(2, dtype=bool)] * 3) * x[0, 0]


def earned(x):
    sim = rr.Simulator(
        horizon=4,
        actions=rr.Finite(x),
        step=lambda key, h, state, action: (action[0], state),
        reset=lambda key: x[1],
    )
    return rr.evaluate(KEY, sim, lambda h, state: x[0], episodes=3).mean


def regulated(x):
    cost = x[0, 0] * np.eye(2, dtype=bool)
    return rr.envs.lqr(x[:2], x[2:4], cost, cost, horizon=2, start=x[0]).optimal_return


def found_by(solver):
    return lambda x: solver(lambda w: w * x[:, 0] - x[:, 1], 1.0, max_steps=3).norm


CALLS = {
    "hermite_moment": lambda x: rr.numerics.hermite_moment(x, x[:, 0], None, x.T, x[0]),
    "decompose_symmetric": lambda x: rr.numerics.decompose_symmetric(KEY, cube(x), 2).weights,
    "decompose": lambda x: rr.decompose(KEY, cube(x), 2).weights,
    "least_squares": found_by(rr.numerics.least_squares),
    "gradient_descent": found_by(rr.numerics.gradient_descent),
    "network": lambda x: rr.Network(x[:, 0], x, x[:, 1], x[0, 0], "squared_relu")(x),
    "activation": lambda x: rr.monomial(3)(x) + rr.leaky_relu(0.5)(x),
    "power_sum": lambda x: rr.PowerSum(x[0], x[:2], (2, 3))(x),
    "ridge": lambda x: rr.RidgePolynomial(x[:3, 0], x[:1], 2)(x),
    "polynomial": lambda x: rr.DensePolynomial(x[:3].ravel(), 2, 2)(x),
    "parameter_error": lambda x: rr.parameter_error(
        rr.Network(x[0], x[:2]), rr.Network(x[1], x[2:4])
    ),
    "leaves_error": lambda x: rr.parameter_error([x[1]], [x[0]]),
    "recover": lambda x: rr.recover(KEY, rr.Polynomial(1), x, x[:, 0]).model.coefficients,
    "chunks": lambda x: rr.Chunks.from_array(x).map(NETWORK),
    "ball": lambda x: [
        *rr.Ball(2, 1 * x[1, 1]).project(x[0]),
        rr.Ball(2, 1 * x[0, 0]).contains(x[0]),
    ],
    "box": lambda x: [*rr.Box(x[2], x[0]).project(x[3]), rr.Box(x[2], x[0]).contains(x[3])],
    "finite": lambda x: [*rr.Finite(x[1:]).project(x[0]), rr.Finite(x).contains(x[0])],
    "evaluate": earned,
    "lqr": regulated,
}


def extremes(dtype):
    """Their squares, sums and differences all overflow."""
    if dtype is bool:
        return np.array([[1, 1], [0, 1], [1, 0], [0, 1], [0, 0], [1, 1]], bool)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    rows = [[high, high - 1], [low, 100], [90, 0], [0, 110], [low, low], [3, high]]
    return np.array(rows, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
def test_small_integers_and_booleans_never_wrap(name):
    for x in map(extremes, (np.uint8, np.int8, np.int16, bool)):
        found, expected = (np.array(CALLS[name](it), float) for it in (x, x.astype(float)))
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(found, expected, 1e-6, 1e-9, err_msg=x.dtype.name)


def test_the_second_moment_of_bytes():
    x, y = np.uint8([[200], [100]]), np.uint8([3, 5])
    assert rr.numerics.hermite_moment(x, y, None, None)[0, 0] == (3 * 39_999 + 5 * 9_999) / 2


@pytest.mark.slow
def test_models_take_integers_beyond_32_bits_without_x64():
    milliseconds = np.array([[1_700_000_000_000]])
    with jax.enable_x64(False):
        models = (
            rr.Network([1], [[1]]),
            rr.PowerSum([1], [[1]], (1,)),
            rr.DensePolynomial([0, 1], 1, 1),
        )
        for model in models:
            assert model(milliseconds) == jnp.float32(1.7e12)


def plane(x_index, y_index):
    x = pd.DataFrame(np.array(extremes(np.int8), float), x_index)
    return x, pd.Series((x[0] - 2 * x[1]).to_numpy(), y_index)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, y: rr.recover(KEY, rr.Polynomial(1), x, y),
        lambda x, y: rr.select(KEY, [rr.Polynomial(1)], x, y),
        lambda x, y: rr.numerics.hermite_moment(x, y, None),
        lambda x, y: rr.Box(x[0] - 1000, y),
    ],
)
@pytest.mark.parametrize(
    "index", [range(6), list("abcdef"), pd.date_range("2020", periods=6), NESTED]
)
def test_indexes_in_different_orders_are_refused(call, index):
    x, y = plane(index, index)
    with pytest.raises(ValueError, match=r"their index in different orders.*\.loc\["):
        call(x, y.sort_values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "x_index", [range(6), range(1, 7), [9, 4, 0, 7, 2, 8], list("abcdef"), NESTED]
)
def test_rows_pair_by_position_where_no_index_contradicts_it(x_index):
    fit = rr.recover(KEY, rr.Polynomial(1), *plane(x_index, range(6)))
    np.testing.assert_allclose(fit.model.coefficients, [0, 1, -2], atol=1e-9)
