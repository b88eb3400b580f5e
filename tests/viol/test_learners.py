import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import jaxrl_recover as rr
from jaxrl_recover.viol.feedback import Probes
from jaxrl_recover.viol.learners import diverged
from tests.support import KEY, gaussian
from tests.viol.watching import Watched, quiet, sparse_vector


def solve(problem, key=KEY, **options):
    return rr.viol.bandit(key, problem.reward, problem.learner, problem.actions, **options)


@given(seed=st.integers(0, 999), limit=st.floats(0.1, 10))
def test_the_loss_has_the_terms_of_the_slides(seed, limit):
    previous, current, u, v, slope, *bend = gaussian(seed, 8, 3)
    hessian, step = np.array(bend) + np.transpose(bend), 1e-4

    def error(a):
        return slope @ a + a @ hessian @ a / 2

    points = previous + step * np.array([0 * u, (current - previous) / step, u, v, u + v])
    limits = np.array([np.inf, np.inf, limit, limit, 2 * limit])
    gradient = slope + hessian @ previous
    terms = [error(previous), error(current), gradient @ u, gradient @ v, u @ hessian @ v]
    probes = Probes(jnp.array(points), jnp.array(np.sin(points).sum(1)), step, limits)
    found = probes.residuals(lambda a: jnp.sin(a).sum() + error(a))
    np.testing.assert_allclose(found, np.clip(terms, -limits, limits), atol=5e-3)


class Recorder:
    """A user's learner that is no pytree: two fixed models, and a log of one model's losses."""

    def eta(self, theta, action):
        return -jnp.sum((action - theta["peak"]) ** 2)

    def init(self, key, example, rounds):
        return jnp.zeros(())

    def update(self, key, state, feedback):
        return state + feedback.loss(jnp.sum)

    def mixture(self, state):
        peaks = jnp.array([[1.0, 0.0], [-1.0, 8.0]])
        return jnp.array([0.75, 0.25]), {"peak": peaks, "losses": jnp.stack([state, state])}


RECORDER, SQUARE = Recorder(), rr.Box([-1, -1], 1)


def test_a_users_learner_gets_the_loss_and_its_mean_is_maximised():
    reward = Watched(lambda a: np.sum(a) + a[0] ** 2)
    with pytest.warns(rr.RecoveryWarning, match="BUDGET_SPENT"):
        run = rr.viol.bandit(KEY, reward, RECORDER, SQUARE, rounds=2, start=[1, 0])
    first, probe, second, last_probe = reward.points
    np.testing.assert_allclose([first, second], [[1, 0], [0.5, 1]], atol=1e-9)
    slopes = [(point[0] ** 2 - 1) / (0.05 / 2**0.5) for point in (probe, last_probe)]
    assert run.theta["losses"] == pytest.approx(3 + 0.5**4 + np.sum(np.square(slopes)))
    assert run.queries == 4


def test_a_learner_that_diverges_stops_the_run_with_its_last_finite_state():
    with pytest.warns(rr.RecoveryWarning, match="NOT_CONVERGED"):  # The loss overflows.
        run = rr.viol.bandit(KEY, lambda a: 1e200, RECORDER, SQUARE, rounds=2, start=[1, 0])
    assert (run.rounds, run.theta["losses"]) == (1, 0)


def bowl(theta, action):
    return theta["level"] - theta["depth"] * jnp.sqrt(1 + jnp.sum((action - theta["peak"]) ** 2))


BOWLS = rr.viol.ExponentialWeights(
    bowl, [{"peak": [x, y], "depth": 1, "level": 0} for x in range(-5, 6) for y in range(-5, 6)]
)


@pytest.mark.slow
@given(row=st.integers(0, 120), power=st.integers(-6, 6), level=st.floats(-100, 100))
def test_exponential_weights_ignore_the_scale_and_models_that_give_nan(row, power, level):
    scale, peaks = 10.0**power, BOWLS.thetas["peak"]
    depths = np.where(np.arange(121) == (row + 60) % 121, 1e308, scale)  # This one overflows.
    thetas = {"peak": peaks, "depth": depths, "level": np.full(121, scale * level)}
    learner = rr.viol.ExponentialWeights(BOWLS.eta, thetas)

    def reward(action):
        return scale * (level - np.hypot(1, np.linalg.norm(action - peaks[row])))

    run = rr.viol.bandit(KEY, reward, learner, rr.Unbounded(2), rounds=12)
    assert run.ok
    assert run.weights[row] > 0.99
    np.testing.assert_allclose(run.action, peaks[row], atol=1e-4)


@pytest.mark.slow
@quiet
def test_curvature_escapes_a_saddle_that_is_otherwise_not_called_a_maximum():
    problem = rr.envs.saddle_bandit(KEY, 130, 200)
    stuck, curved = (solve(problem, rounds=30, curvature=flag) for flag in (False, True))
    assert (stuck.reward, stuck.status) == (0, rr.Status.MISFIT)
    assert curved.ok
    assert curved.queries_to_reach(0.9) <= stuck.queries / 2


@pytest.mark.slow
def test_stays_at_the_local_maximum_while_ucb_hunts_the_needle():
    problem = rr.envs.needle_bandit(KEY, 130, 4, 600)
    run = solve(problem, rounds=8)
    known = problem.reward, problem.learner.eta, problem.learner.thetas, problem.actions
    ucb = rr.baselines.model_ucb(KEY, *known, rounds=610, argmax=problem.argmax)
    assert run.ok
    assert run.reward == pytest.approx(1)
    assert ucb.reward == pytest.approx(problem.optimum)
    assert 10 * run.queries_to_reach(0.9) <= ucb.queries_to_reach(0.9)


@pytest.mark.slow
def test_opens_a_lock_in_a_few_queries_a_bit():
    for seed in range(5):
        problem = rr.envs.lock_bandit(jax.random.key(seed), 6)
        run = solve(problem, rounds=12)
        assert run.ok
        assert run.queries_to_reach(5.9) <= 3 * 6


@pytest.mark.slow
@quiet
def test_clipping_protects_the_sparse_fit_from_one_wild_probe():
    theta, reward = (
        sparse_vector(0, 20),
        Watched(lambda a: theta @ a + (len(reward.points) == 4) / 9),
    )
    run = rr.viol.bandit(KEY, reward, rr.viol.SparseLinear(20, 3), rr.Ball(20), rounds=40, clip=3)
    np.testing.assert_allclose(run.theta["w"], theta, atol=1e-8)


@pytest.mark.slow
def test_a_swap_mends_the_support_that_greed_gets_wrong():
    points = gaussian(0, 4, 3, 3)
    points[..., 2] = points[..., 0] + points[..., 1] + 0.2 * points[..., 2]  # It tempts greed.
    points = points[..., [2, 0, 1]]
    fits = [
        train(rr.viol.SparseLinear(3, 2, swaps=swaps), points, points @ [0, 1, 1]).theta["w"]
        for swaps in (0, 8)
    ]
    assert abs(fits[0][0]) > 0.1
    np.testing.assert_allclose(fits[1], [0, 1, 1], atol=1e-9)


@pytest.mark.slow
def test_the_sparse_fit_is_the_best_of_all_supports():
    learner, points = rr.viol.SparseLinear(8, 2), gaussian(0, 12, 3, 8)
    rewards = points @ gaussian(1, 8) + 5
    state = train(learner, points, rewards)
    design = np.concatenate([points, np.ones((12, 3, 1))], axis=2)
    design, target = (np.concatenate([x[:, 1], x[:, 2] - x[:, 0]]) for x in (design, rewards))
    supports = itertools.combinations(range(8), 2)
    least = min(np.linalg.lstsq(design[:, [*pair, 8]], target)[1][0] for pair in supports)
    found = np.append(state.theta["w"], state.theta["c"])
    assert np.sum((design @ found - target) ** 2) == pytest.approx(least)


@pytest.mark.slow
@quiet
def test_a_concave_network_needs_fewer_queries_than_it_has_inputs():
    problem = rr.envs.concave_bandit(KEY, 150, dtype="float32")
    run = solve(problem, rounds=35, dtype="float32")
    assert run.reward > -0.1
    assert np.all(run.theta["v"] <= 0)


@pytest.mark.slow
def test_a_network_within_its_bounds_reaches_the_maximum_that_scipy_finds():
    w, low = np.array([[1, -1, 0, 0], [0, 0.5, 1, 0]]) / 50, np.full(4, 100.0)

    def reward(action):
        return 7 + 300 * np.tanh(w @ (action - 150) + [0.3, 0.5]) @ [1, -1]

    def within(row_norm, output_norm):
        learner = rr.viol.L1Network(4, 2, "tanh", row_norm=row_norm, output_norm=output_norm)
        return rr.viol.bandit(KEY, reward, learner, rr.Box(low, low + 100), rounds=30)

    run = within(0.06, 900)
    best = minimize(lambda a: -reward(a), low + 50, bounds=[(100, 200)] * 4, tol=1e-14)
    assert run.ok
    assert run.reward == pytest.approx(-best.fun, rel=1e-4)
    with pytest.warns(rr.RecoveryWarning, match="MISFIT"):
        cramped = within(0.005, 100).theta
    assert np.abs(cramped["w"]).sum(1).max() == pytest.approx(0.005)
    assert np.abs(cramped["v"]).sum() <= 100 + 1e-9


def distance(theta, action):
    return -jnp.sum((action - theta) ** 2)


ONE = np.float64(1)


def train(learner, points, rewards):
    """Return the learner's state after one round on each row of `points`."""
    rounds = [Probes(jnp.array(p), jnp.array(r), ONE) for p, r in zip(points, rewards, strict=True)]
    state, update = (
        learner.init(KEY, rounds[0], len(rounds)),
        jax.jit(lambda *arguments: learner.update(*arguments)),
    )
    for probes in rounds:
        state = update(KEY, state, probes)
    return state


def test_online_gradient_takes_the_optimisers_steps_and_shows_divergence():
    points, truth = gaussian(0, 1, 3, 2), np.array([3.0, -1])
    terms = np.vstack([points[0, :2], points[0, 2] - points[0, 0]])
    for rate in (0.1, np.inf):
        learner = rr.viol.OnlineGradient(jnp.dot, [0, 0], optax.sgd(rate), steps=1, memory=1)
        state = train(learner, points, points @ truth)
        assert diverged(learner, state) == (rate == np.inf)
        if rate < np.inf:
            np.testing.assert_allclose(state.thetas[0], rate * 2 * terms.T @ terms @ truth)


@pytest.mark.slow
def test_online_gradient_runs_a_line_search():
    learner = rr.viol.OnlineGradient(distance, [0, 0, 0], optax.lbfgs(), steps=10)
    points, peak = gaussian(0, 6, 3, 3), np.array([3, -4, 5])
    state = train(learner, points, -np.sum((points - peak) ** 2, axis=-1))
    np.testing.assert_allclose(state.thetas[0], peak, atol=1e-4)


@pytest.mark.slow
def test_the_learners_and_baselines_trace_under_strict_promotion():
    def run(key):
        ball, hill = rr.Ball(3), rr.envs.hill_mdp(key, 3, 2)
        task = hill.simulator, rr.viol.neural_dynamics(hill.simulator), hill.policy
        return (
            rr.viol.bandit(key, jnp.sum, rr.viol.L1Network(3, 2), ball, rounds=2, clip=1),
            rr.viol.rl(key, *task, reward=hill.reward, episodes=3),
            rr.baselines.model_ucb(key, jnp.sum, jnp.dot, jnp.eye(3), ball, rounds=2),
            rr.baselines.zero_order_ascent(key, jnp.sum, ball, rounds=2, patience=2),
            rr.baselines.AdamNetwork(2).fit(key, jnp.eye(3), jnp.ones(3), method="auto").model,
        )

    with jax.enable_x64(False), jax.numpy_dtype_promotion("strict"):
        kinds = {leaf.dtype.name for leaf in jax.tree.leaves(jax.eval_shape(run, KEY))}
    assert kinds == {"float32", "int32"}


def begin(eta):
    return rr.viol.AskTell(KEY, rr.viol.ExponentialWeights(eta, np.eye(2)), rr.Ball(2), rounds=1)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: begin(np.dot), "must be written in JAX"),
        (lambda: begin(jnp.multiply), r"eta\(theta, action\) must have shape \(\)"),
        (lambda: rr.viol.ExponentialWeights(np.eye(2), jnp.dot), "eta must be a function"),
        (lambda: rr.viol.ExponentialWeights(jnp.dot, np.zeros((0, 2))), "one or more models"),
        (lambda: rr.viol.ExponentialWeights(jnp.dot, ([1, 2], [1])), "one or more models"),
        (lambda: rr.viol.ExponentialWeights(jnp.dot, [[1, 2], [1]]), "same shapes"),
        (lambda: rr.viol.ExponentialWeights(jnp.dot, [[np.nan]]), "thetas must be finite"),
        (lambda: rr.viol.SparseLinear(2, 3), "sparsity must be at most"),
        (lambda: rr.viol.L1Network(2, 3, "tanh", concave=True), "convex activation"),
        (lambda: rr.viol.L1Network(2, 3, "gelu"), "activation must be one of"),
        (lambda: rr.viol.L1Network(2, 3, row_norm=0), "row_norm must be positive"),
        (lambda: rr.viol.OnlineGradient(jnp.dot, [0], optax.adam), "optax optimiser"),
        (lambda: rr.viol.OnlineGradient(jnp.dot, [0], optax.sgd(1), members=2), "function of a"),
    ],
)
def test_bad_learners_are_explained(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
