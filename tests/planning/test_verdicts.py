"""Plans whose labels are matched, and which are wrong all the same."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY

pytestmark = pytest.mark.slow

KEYS = jax.random.split(KEY, 16)
REWARDS = {
    "peaked": lambda s, a: 5 - s**2 - (a - 2) ** 2,
    "sloped": lambda s, a: 1 + a,
    "convex": lambda s, a: a**2,
    "clipped": lambda s, a: -((a - s.clip(-10, 10)) ** 2),  # It is quadratic at Gaussian queries.
}


def line(reward, **changes):
    """The features are a scalar state and a scalar action. `reward` takes (key, state, action)."""
    sim = rr.Simulator(
        horizon=2,
        dim=2,
        actions=rr.Unbounded(1),
        features=lambda h, state, action: jnp.append(state, action),
        step=lambda key, h, state, action: (reward(key, state, jnp.sum(action)), state),
        reset=lambda key: jnp.float32(0),
        locate=lambda h, x: (x[0], x[1:]),
        affine=True,
    )
    return dataclasses.replace(sim, **changes)


def planner(noise=0.0, **options):
    """Return one compiled planner for all the rewards. It gives the plan and its first action."""

    @jax.jit
    def run(key, kind, start, radius, width):
        def reward(key, state, action):
            mean = jax.lax.switch(kind, list(REWARDS.values()), state, action)
            return mean + noise * jax.random.normal(key, (), mean.dtype) if noise else mean

        parts = {"reset": lambda key: start, "radius": radius, "stochastic": noise > 0}
        # Only the plain planner pays for the loop that redraws terminal queries.
        parts["terminal"] = None if options else lambda h, state: abs(state) > width
        plan = rr.plan(key, line(reward, **parts), rr.Polynomial(2), **options)
        return plan, plan.policy(0, start)[0]

    def call(key, reward, start=0.0, radius=np.inf, width=np.inf):
        return run(key, list(REWARDS).index(reward), start, radius, width)

    return call


exact = planner()
single = planner(labels="backup", dtype="float32")
noisy = planner(0.1, samples=2000)


def test_terminal_queries_are_drawn_again_and_too_many_are_reported():
    for key in KEYS:
        plan, action = exact(key, "peaked", width=0.1)
        assert plan.status.tolist() == [rr.Status.EXACT] * 2 and action == pytest.approx(2)
    assert exact(KEY, "peaked", width=1e-9)[0].status.tolist() == [rr.Status.UNDERDETERMINED] * 2


def test_an_unbounded_maximum_is_reported():
    plan, _ = exact(KEY, "convex")
    assert plan.fits[1].ok
    with pytest.raises(rr.RecoveryError, match=r"Level 1 is UNBOUNDED.*no maximum"):
        plan.check()


@pytest.mark.parametrize(
    ("run", "radius"), [(noisy, np.inf), (single, 0.01)], ids=["noisy", "single"]
)
def test_a_curvature_that_is_only_error_bounds_nothing(run, radius):
    plans = [run(key, "sloped", radius=radius)[0] for key in KEYS]
    assert all(plan.status[1] == rr.Status.UNBOUNDED for plan in plans)


@pytest.mark.parametrize("run", [exact, single, noisy], ids=["exact", "single", "noisy"])
def test_a_plan_that_starts_where_no_query_fell_is_a_misfit(run):
    starts = zip(KEYS, [0.0, 1.0, 9.0, 20.0], strict=False)
    plans = [run(key, "clipped", start)[0] for key, start in starts]
    assert [plan.ok for plan in plans] == [True, True, True, False]
    assert all(plan.fits[1].ok for plan in plans) and plans[3].status[1] == rr.Status.MISFIT
    with pytest.raises(rr.RecoveryError, match="not the states that the policy reaches"):
        plans[3].check()


def test_an_online_level_that_its_own_episodes_refute_is_a_misfit():
    def step(key, h, state, action):  # Level 1 depends on a state that the features leave out.
        return jnp.where(h == 0, action[0], -((action[0] - state) ** 2)), action[0]

    sim = rr.Simulator(
        horizon=2,
        dim=1,
        actions=rr.Box(-1, 1),
        features=lambda h, s, a: a,
        step=step,
        reset=lambda key: 0.0,
        affine=True,
    )
    with pytest.warns(rr.RecoveryWarning, match="Level 1 is MISFIT"):
        plan = rr.plan_online(KEY, sim, rr.Polynomial(2))
    assert plan.fits[1].residual < 1e-12


def test_an_indicator_need_not_differ_from_its_square_but_a_state_must_vary():
    def probe(spread, key, h):
        state, coin = jax.random.normal(key, (2,))
        return 1 + spread * state, jnp.where(coin > 0, 1, 0)

    def run(spread):
        parts = {"actions": rr.Finite([0, 1]), "locate": None, "probe": Partial(probe, spread)}
        sim = line(lambda _, s, a: s * a, horizon=1, **parts)
        return rr.plan(KEY, sim, rr.Polynomial(2), samples=30)

    plan = run(1.0)
    assert plan.status[0] == rr.Status.EXACT and plan.q(0, -3.0, 1) == pytest.approx(-3)
    with pytest.warns(rr.RecoveryWarning, match="Level 0 is UNDERDETERMINED"):
        run(0.0)


def test_a_regulator_is_trusted_from_far_away_unless_its_actions_saturate():
    def run(start, bound):
        options = {"start": start[None], "actions": rr.Box(-bound, bound), "dtype": "float32"}
        sim = rr.envs.lqr(1.0, 1.0, 1.0, 1.0, horizon=20, **options).simulator
        return rr.plan(KEY, sim, rr.Polynomial(2), labels="backup").ok

    assert run(jnp.float32(1000), jnp.float32(1e4)) and run(jnp.float32(0), jnp.float32(10))
    with pytest.warns(rr.RecoveryWarning):
        assert not run(jnp.float32(100), jnp.float32(10))
