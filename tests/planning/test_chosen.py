import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.planning.drift import drift
from tests.planning.stopping import assert_same, count_writes
from tests.support import KEY, Linear, by_precision, gaussian

DIM = 200


@pytest.fixture(scope="module")
def problem():
    return rr.envs.budget_mdp(KEY, DIM, horizon=3)


@pytest.fixture(scope="module")
def plan(problem):
    return rr.plan(KEY, problem.simulator, problem.family, design="chosen")


@pytest.mark.slow
@pytest.mark.key
def test_the_plan_is_optimal_from_about_one_label_a_parameter(problem, plan):
    sim = problem.simulator
    assert plan.ok
    assert rr.evaluate(KEY, sim, plan.policy).mean == pytest.approx(
        float(problem.optimal_return), rel=by_precision(1e-6, 1e-4)
    )
    assert np.all(plan.level_queries < 3 * DIM + 600)
    np.testing.assert_array_equal(plan.level_steps, plan.level_queries * np.array([3, 2, 1]))
    for h, x in enumerate(gaussian(0, 3, DIM)):
        query = h, *sim.locate(h, x)
        assert plan.q(*query) == pytest.approx(
            float(problem.q(*query)), abs=by_precision(1e-10, 1e-3)
        )


@pytest.mark.slow
def test_it_saves_and_resumes(problem, plan, tmp_path):
    sim, path = problem.simulator, tmp_path / "run"
    for _ in range(2):
        again = rr.plan(KEY, sim, problem.family, design="chosen", checkpoint=path)
    rr.save(tmp_path / "plan", again)
    loaded = rr.load(tmp_path / "plan", simulator=sim)
    np.testing.assert_array_equal(loaded.fits[0].model.w, plan.fits[0].model.w)
    with pytest.raises(ValueError, match="design was chosen"):
        rr.plan(KEY, sim, problem.family, checkpoint=path)


@pytest.mark.slow
def test_samples_is_a_limit(problem):
    with pytest.warns(rr.RecoveryWarning, match="budget"):
        plan = rr.plan(KEY, problem.simulator, problem.family, design="chosen", samples=100)
    assert np.all(plan.status == rr.Status.BUDGET_SPENT)
    assert np.all(plan.level_queries <= 100)


@pytest.mark.slow
def test_a_larger_limit_resumes_at_the_level_that_ran_out(problem, plan, tmp_path, monkeypatch):
    run = partial(
        rr.plan,
        KEY,
        problem.simulator,
        problem.family,
        design="chosen",
        checkpoint=tmp_path / "run",
    )
    count_writes(monkeypatch, stop_after=2)
    with pytest.raises(KeyboardInterrupt):
        run(samples=10_000)
    levels = count_writes(monkeypatch)
    assert_same(run(), plan)
    assert levels == [1, 2, 3]
    with pytest.warns(rr.RecoveryWarning, match="budget"):
        run(samples=100, checkpoint=tmp_path / "short")
    assert_same(run(checkpoint=tmp_path / "short"), plan)


REWARDS = (
    lambda s, a: jnp.where(s**2 + a**2 <= 0.25, -((a - 2 * s) ** 2), jnp.nan),
    lambda s, a: a + s**2,
    lambda s, a: -(a**2),
)


def plan_on_a_line(key, kind, radius=np.inf, start=1.0, width=np.inf):
    """Its numbers are leaves, so all its calls share their programs."""

    def step(kind, key, h, state, action):
        return jax.lax.switch(kind, REWARDS, state, action[0]), state

    sim = rr.Simulator(
        horizon=1,
        dim=2,
        actions=rr.Unbounded(1),
        features=lambda h, state, action: jnp.append(state, action),
        step=Partial(step, kind),
        reset=Partial(lambda start, key: start, start),
        terminal=Partial(lambda width, h, state: jnp.abs(state - 1) > width, width),
        locate=lambda h, x: (x[0], x[1:]),
        radius=radius,
        affine=True,
    )
    return rr.plan(key, sim, rr.Polynomial(2), design="chosen", labels="backup")


@pytest.mark.slow
def test_backup_labels_within_a_radius():
    plan = plan_on_a_line(KEY, 0, radius=0.5, start=0.1)
    assert plan.ok
    np.testing.assert_allclose(plan.policy(0, 0.1), [0.2])


@pytest.mark.slow
def test_a_maximum_that_round_off_made_is_not_ok():
    with pytest.warns(rr.RecoveryWarning):
        plans = [plan_on_a_line(key, 1) for key in jax.random.split(KEY, 6)]
    assert all(plan.status[0] == rr.Status.UNBOUNDED for plan in plans)


@pytest.mark.slow
def test_queries_that_are_all_terminal_determine_nothing():
    with pytest.warns(rr.RecoveryWarning, match="every query was a terminal state"):
        assert not plan_on_a_line(KEY, 2, width=0.0).ok


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"stochastic": True}, {}, "exact labels, but the simulator is stochastic"),
        ({"locate": None}, {}, "locate"),
        ({}, {"method": "paper"}, 'method="auto"'),
        ({}, {"epsilon": 0.1}, "no epsilon"),
    ],
)
def test_it_is_refused_with_the_reason(problem, changes, options, message):
    sim = dataclasses.replace(problem.simulator, **changes)
    with pytest.raises(ValueError, match=message):
        rr.plan(KEY, sim, problem.family, design="chosen", **options)


def test_it_refuses_to_be_traced():
    sim = drift(locate=lambda h, x: ({"position": x[0], "budget": x[2]}, x[1:2] / x[2]))
    with pytest.raises(TypeError, match='design="chosen" is driven from the host'):
        jax.jit(lambda key: rr.plan(key, sim, Linear(), design="chosen"))(KEY)
