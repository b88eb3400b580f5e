import itertools
from functools import partial

import jax
import numpy as np
import pytest
from scipy.optimize import minimize

import jaxrl_recover as rr
from tests.support import KEY, gaussian


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "optimum"),
    [
        (partial(rr.envs.linear_bandit, models=5), 1),
        (partial(rr.envs.sparse_bandit, sparsity=2), 1),
        (partial(rr.envs.concave_bandit, sparsity=1), 0),
        (partial(rr.envs.flat_bandit, models=5), 0.1),
        (partial(rr.envs.saddle_bandit, models=5), 1),
        (partial(rr.envs.needle_bandit, slopes=2, needles=5), None),
    ],
)
def test_the_optimum_is_what_a_search_finds(build, optimum):
    problem, points = build(KEY, 3), gaussian(0, 5000, 3)
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    reward = jax.jit(problem.reward)
    start = points[np.argmax(jax.vmap(reward)(points))]
    inside = {"type": "ineq", "fun": lambda a: 1 - a @ a}
    found = minimize(lambda a: -float(reward(a)), start, constraints=inside, tol=1e-9)
    assert problem.optimum == pytest.approx(-found.fun, abs=1e-5)
    assert problem.reward(problem.best_action.tolist()) == pytest.approx(problem.optimum)
    assert problem.actions.contains(problem.best_action)
    assert optimum is None or problem.optimum == pytest.approx(optimum)


@pytest.mark.slow
def test_no_query_tells_half_of_the_locks_apart():
    problem = rr.envs.lock_bandit(KEY, 5)
    thetas = np.asarray(problem.learner.thetas)
    assert set(map(tuple, thetas)) == set(itertools.product([-1, 1], repeat=5))
    for action in np.clip(gaussian(0, 20, 5), -1, 1):
        agreement = thetas * action
        gates = np.cumprod(np.c_[np.ones(32), np.maximum(agreement[:, :-1], 0)], axis=1)
        values = jax.vmap(problem.learner.eta, (0, None))(thetas, action)
        np.testing.assert_allclose(values, np.sum(gates * (1 + agreement) / 2, axis=1))
        assert np.unique(values, return_counts=True)[1].max() >= 16
    assert problem.optimum == 5


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(rr.envs.concave_bandit, dim=5), "dim must be at least"),
        (partial(rr.envs.lock_bandit, bits=40), "bits must be at most"),
        (partial(rr.envs.needle_bandit, needles=0), "needles must be at least"),
    ],
)
def test_impossible_sizes_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build(KEY)
