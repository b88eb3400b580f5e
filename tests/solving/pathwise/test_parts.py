"""The parts of `Pathwise`, and the choice among methods, against answers found another way."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.solving.choice import choose
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.pathwise.continuity import examine, jumps_at_whole_numbers
from jaxrl_recover.solving.pathwise.episodes import Shapes, TrainingProblem, play
from jaxrl_recover.solving.pathwise.gradients import by_differences, through_simulator, towards
from jaxrl_recover.solving.pathwise.networks import HARD, Actor, Scaling
from jaxrl_recover.solving.pathwise.soap import scale_by_soap
from jaxrl_recover.solving.pathwise.training import first_trainee
from tests.support import KEY

FLOAT = np.dtype(float)
COSTS = {
    "kinked": lambda key, x, a: jnp.abs(x + a).sum(),
    "barrier": lambda key, x, a: jnp.sum(a - jnp.log(a)),
    "threshold": lambda key, x, a: a @ a + (x[0] > 0.7),
    "rounded": lambda key, x, a: jnp.sum((jnp.round(a) - 1) ** 2),
    "chance": lambda key, x, a: a @ a + jax.random.bernoulli(key, jnp.exp(-a[0])),
    "fixed cost": lambda key, x, a: jnp.sum((a - 1) ** 2 + (a > 0)),
    "bonus": lambda key, x, a: a[0] - 5 * (a[0] > 1.8),
    "sixes": lambda key, x, a: a @ a - 9 * (a[0] % 6 == 0),
    "stopped": lambda key, x, a: a[0] + jax.lax.stop_gradient(a @ a),
    "nan slope": lambda key, x, a: jnp.sum(jnp.where(a < 9, a**2, jnp.sqrt(a - 9))),
}


def step(kind, key, h, x, action):
    costs = [lambda *it, cost=cost: jnp.asarray(cost(*it), float) for cost in COSTS.values()]
    cost = jax.lax.switch(kind, costs, key, x, action)
    return -cost, 0.5 * (x + action) + 0.2 * jax.random.normal(key, (2,))


def simulator(name, **changes):
    """All share their compiled programs."""
    fields = {"horizon": 3, "actions": rr.Box([0, 0], 2), "reset": Partial(start)} | changes
    return rr.Simulator(step=Partial(step, list(COSTS).index(name)), **fields)


def start(key):
    return jax.random.normal(key, (2,))


def untrained(sim, batch=48, seed=0):
    task = TrainingProblem.of(
        sim, dataclasses.replace(Shapes.of(sim, FLOAT), batch=batch, blocks=3)
    )
    trainee = jax.jit(first_trainee, static_argnums=2)(jax.random.key(seed), task, 4)
    return task, trainee.actor, trainee.batch


@pytest.mark.parametrize("name", [it for it in COSTS if it not in ("bonus", "sixes")])
def test_paired_differences_find_each_kind_of_false_gradient_and_no_other(name):
    smooth = name in ("kinked", "barrier", "stopped", "nan slope")
    for seed in range(5):
        found = examine(*untrained(simulator(name), seed=seed), through_simulator)
        assert bool(found.jumps) != smooth
        if name not in ("chance", "threshold"):  # So many jumps may discredit the slope too.
            assert bool(found.wrong) == (name in ("rounded", "stopped", "nan slope"))


def test_a_threshold_is_found_near_a_bound_and_beside_a_pinned_entry():
    task, actor, batch = untrained(simulator("bonus", actions=rr.Box([0, 1], [2, 1])))
    actor = actor._replace(outputs=Scaling(jnp.ones(2), jnp.array([0.15, 1e-16])))
    assert examine(task, actor, batch, through_simulator).jumps


@pytest.mark.parametrize("name", ["kinked", "sixes"])
def test_a_cost_that_only_whole_numbers_have_is_found(name):
    task, actor, batch = untrained(simulator(name, actions=rr.Integers([0, 0], 20)))
    assert jumps_at_whole_numbers(task, play(task, actor, batch)) == (name == "sixes")


def test_whole_states_may_be_indices_of_observe_and_of_a_guide():
    sim = rr.Simulator(
        horizon=2,
        actions=rr.Integers([0] * 3, 9),
        step=lambda key, h, day, order: (-jnp.sum((order - 3.0) ** 2), (day + 1) % 7),
        reset=lambda key: 0,
    )
    seen = dataclasses.replace(sim, observe=lambda h, day: jnp.eye(7)[day])
    assert [Shapes.of(it, FLOAT).relaxation for it in (sim, seen)] == [0, 1]
    task, actor, batch = untrained(sim)
    guide = Partial(lambda h, day: jnp.full((7, 3), 99)[day])
    assert np.all(towards(guide, task, actor, batch, play(task, actor, batch))[0] > 0)


def test_the_costate_gives_the_slope_of_an_endless_return():
    task, actor, batch = untrained(simulator("barrier", horizon=None, discount=0.9))
    output = jax.random.normal(KEY, actor.weights.output.shape) / 4
    actor = actor._replace(weights=actor.weights._replace(output=output))
    pulls = through_simulator(task, actor, batch, play(task, actor, batch)).proposals

    def returns(shift):
        moved = batch._replace(shifts=batch.shifts.at[:, 1].set(shift), first=batch.first + 5)
        rewards = play(task, actor, moved._replace(last=moved.first)).rewards
        assert np.all(rewards[63] != 0) and np.all(rewards[64:] == 0)
        return 0.9 ** np.arange(len(rewards) - 5) @ rewards[5:]

    np.testing.assert_allclose(pulls[5, :, 1], (returns(1e-5) - returns(-1e-5)) / 2e-5, rtol=1e-5)


def test_differences_agree_with_the_gradient_in_the_mean():
    task, actor, batch = untrained(simulator("kinked"))
    twins, means = jnp.arange(48, dtype=jnp.int32) // 4 * 4, []
    for seed in range(200):
        key = jax.random.key_data(jax.random.key(seed))
        own = batch._replace(key=key, twins=twins, starts=batch.starts[twins])
        steps = play(task, actor, own)
        pulls = (it(task, actor, own, steps) for it in (by_differences, through_simulator))
        means.append([it.proposals.mean(axis=1) for it in pulls])
    differences, gradient = np.mean(means, axis=0)
    # An episode is a quarter of its own baseline.
    np.testing.assert_allclose(differences / 0.75, gradient, atol=0.03)


@given(st.floats(-1e6, 1e6), st.floats(-5, 5), st.floats(0, 5), st.floats(-7, 1))
def test_an_action_is_within_its_limits_and_a_hard_clip_is_exact(proposal, low, width, softness):
    def action(softness):
        actor = Actor(None, jnp.full((1, 1), softness), None, Scaling(jnp.zeros(1), jnp.ones(1)))
        return actor.between(jnp.full((1, 1), proposal), low, low + width).item()

    assert low <= action(softness) <= low + width
    assert action(HARD) == pytest.approx(np.clip(proposal, low, low + width), abs=1e-300)


def test_soap_solves_a_badly_conditioned_regression_that_adam_does_not():
    rng = np.random.default_rng(0)
    mixing = np.linalg.qr(rng.normal(size=(8, 8)))[0] * np.geomspace(1, 1e-2, 8)
    x, truth = rng.normal(size=(1000, 32, 8)) @ mixing.T, rng.normal(size=(3, 8))

    def error(scaling):
        optimiser = optax.chain(
            scaling, optax.scale_by_learning_rate(optax.linear_schedule(0.1, 0, 1000))
        )

        def fit(carry, x):
            moves, state = optimiser.update((carry[0] - truth) @ x.T @ x, carry[1])
            return (carry[0] + moves, state), None

        weights = jax.lax.scan(fit, (0 * truth, optimiser.init(0 * truth)), x)[0][0]
        return np.abs(weights - truth).max()

    assert error(scale_by_soap()) < 0.05 < 0.5 < error(optax.scale_by_adam())


@pytest.mark.parametrize(
    ("sim", "methods", "contestants"),
    [
        (simulator("kinked"), "Pathwise Backward", 1),
        (simulator("threshold"), "Pathwise Backward", 2),
        (simulator("fixed cost"), "Pathwise Backward", 2),
        (simulator("kinked", horizon=None, average=True), "Pathwise", 1),
        (simulator("kinked", actions=rr.Integers([0, 0], 3)), "Tabular Backward Pathwise", 1),
        (simulator("kinked", actions=rr.Integers([0, 0], 99)), "Tabular Pathwise", 1),
    ],
)
def test_backward_gets_a_trial_unless_the_problem_is_concave(sim, methods, contestants):
    choice = choose(KEY, sim, diagnose(sim, FLOAT), None)
    assert [type(it).__name__ for it in choice.methods] == methods.split()
    assert choice.contestants == contestants
