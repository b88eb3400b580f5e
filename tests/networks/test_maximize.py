import itertools

import jax
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.networks.maximize import maximize_network
from tests.support import gaussian, predict

maximize = jax.jit(maximize_network)
KINDS = ["dense", "rank one", "some zero", "zero", "kinks meet", "integers", "concave"]


def instance(seed, kind, width, dim, activation="relu"):
    """A network of (offset + action), whose biases are the units' offsets."""
    rng = np.random.default_rng(seed)
    v, w, b = rng.choice([-1, 1], width), rng.normal(size=(width, dim)), rng.normal(size=width)
    if kind == "rank one":
        w = np.outer(w[:, 0], w[0])
    elif kind == "some zero":
        w = w * (rng.random((width, 1)) < 0.5) * (rng.random(dim) < 0.7)
    elif kind == "zero":
        w = 0 * w
    elif kind == "kinks meet":
        b = -w @ rng.uniform(-0.3, 0.3, dim)
    elif kind == "integers":
        w, b = np.round(w), np.round(b)
    elif kind == "concave":
        v, b = -np.ones(width), b / 4
    return rr.Network(v, w, b, activation=activation)


def best_action(network, actions):
    dtype = network.w.dtype
    found = maximize(
        network, np.zeros(actions.dim, dtype), np.eye(actions.dim, dtype=dtype), actions
    )
    assert found.exact
    assert actions.contains(found.action)
    return np.asarray(found.action)


def concave_pieces(network):
    """For each on/off pattern of the positive units: a linear gain, and the negative units."""
    v, w, b = (np.asarray(part) for part in (network.v, network.w, network.b))
    for on in itertools.product([0, 1], repeat=np.sum(v > 0)):
        yield np.array(on) @ w[v > 0], w[v < 0], b[v < 0]


def scipy_on_box(network, low, high):
    values = []
    for gain, w, b in concave_pieces(network):
        program = scipy.optimize.linprog(
            np.concatenate([-gain, np.ones(len(b))]),
            A_ub=np.hstack([w, -np.eye(len(b))]),
            b_ub=-b,
            bounds=[*zip(low, high, strict=True), *[(0, None)] * len(b)],
        )
        values.append(predict(network, program.x[: len(low)]))
    return max(values)


def scipy_on_ball(network, radius):
    dim, values = network.w.shape[1], []
    for gain, w, b in concave_pieces(network):
        cost, rows = np.concatenate([-gain, np.ones(len(b))]), np.hstack([-w, np.eye(len(b))])
        constraints = [{"type": "ineq", "fun": lambda u: radius**2 - u[:dim] @ u[:dim]}]
        if len(b):
            constraints.append(scipy.optimize.LinearConstraint(rows, lb=b))
        program = scipy.optimize.minimize(
            cost.dot,
            np.concatenate([np.zeros(dim), np.abs(b)]),
            jac=lambda _, cost=cost: cost,
            bounds=[(None, None)] * dim + [(0, None)] * len(b),
            constraints=constraints,
            method="SLSQP",
            tol=1e-13,
        )
        action = program.x[:dim]
        values.append(predict(network, action * radius / max(radius, np.linalg.norm(action))))
    return max(values)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dim"), [(8, 2), (8, 5), (3, 12)])
@pytest.mark.parametrize("kind", KINDS)
def test_box_agrees_with_scipy(kind, width, dim):
    low, high = -np.linspace(0.5, 2, dim), np.linspace(1, 0.5, dim)
    for seed in range(6):
        network = instance(seed, kind, width, dim)
        value = predict(network, best_action(network, rr.Box(low, high)))
        assert value == pytest.approx(scipy_on_box(network, low, high), abs=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(("width", "dim"), [(8, 2), (8, 5), (3, 12)])
@pytest.mark.parametrize("kind", KINDS)
def test_ball_agrees_with_scipy(kind, width, dim):
    for seed in range(6):
        network = instance(seed, kind, width, dim)
        value = predict(network, best_action(network, rr.Ball(dim, 1.5)))
        # SciPy's point is feasible, so it may fall short but must never be better.
        assert -1e-12 <= value - scipy_on_ball(network, 1.5) <= 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "abs", rr.leaky_relu(0.25)], ids=repr)
@pytest.mark.parametrize(("dtype", "margin"), [("float64", 1e-12), ("float32", 2e-5)])
@given(seed=st.integers(0, 10_000), kind=st.sampled_from(KINDS))
def test_no_grid_point_is_better(activation, dtype, margin, seed, kind):
    network = jax.tree.map(lambda leaf: leaf.astype(dtype), instance(seed, kind, 6, 2, activation))
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 201)] * 2), axis=-1).reshape(-1, 2)
    disc = grid / np.maximum(1, np.linalg.norm(grid, axis=1, keepdims=True))
    box = rr.Box(-np.ones(2, dtype), np.ones(2, dtype))
    for actions, points in ((box, grid), (rr.Ball(2), disc)):
        assert (
            predict(network, best_action(network, actions))
            >= predict(network, points).max() - margin
        )


@pytest.mark.slow
@pytest.mark.parametrize("actions", [rr.Ball(2), rr.Box(-1, [1, 1])])
def test_peak_at_an_interior_kink(actions):
    peak, w = np.array([0.3, -0.2]), np.array([[1, 0], [0, 1], [-1, -1], [0.1, 0.1]])
    network = rr.Network([-1, -1, -1, 1], w, -w @ peak)
    np.testing.assert_allclose(best_action(network, actions), peak, atol=1e-14)


def test_declines_what_it_cannot_do_exactly():
    offset, slope = np.zeros(2), np.eye(2)
    for width, activation, actions in (
        (11, "relu", rr.Ball(2)),
        (2, "squared_relu", rr.Ball(2)),
        (2, "relu", rr.Unbounded(2)),
    ):
        network = rr.Network(np.ones(width), gaussian(0, width, 2), activation=activation)
        assert maximize_network(network, offset, slope, actions) is None


@pytest.mark.parametrize("actions", [rr.Ball(2), rr.Box([-1, -1], [1, 1])], ids=["ball", "box"])
def test_products_keep_full_precision_on_a_gpu(actions):
    traced = jax.jit(maximize).trace(instance(0, "dense", 3, 2), np.zeros(2), np.eye(2), actions)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)
