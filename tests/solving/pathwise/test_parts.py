"""The parts of `Pathwise`, and the choice among methods, against answers found another way."""

import dataclasses
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.choice import choose
from jaxrl_recover.solving.diagnose import diagnose
from jaxrl_recover.solving.pathwise.actor import (
    init_actor,
    next_cutoff,
    update_actor,
    watch_rewards,
)
from jaxrl_recover.solving.pathwise.cycles import pretraining_schedule
from jaxrl_recover.solving.pathwise.episodes import Window, play
from jaxrl_recover.solving.pathwise.gradient_check import check_gradient, jumps_at_whole_numbers
from jaxrl_recover.solving.pathwise.gradients import (
    difference_gradients,
    imitation_gradients,
    pathwise_gradients,
)
from jaxrl_recover.solving.pathwise.networks import HARD, Actor, Scaling
from jaxrl_recover.solving.pathwise.problem import TrainingProblem, TrainingSpec
from jaxrl_recover.solving.pathwise.settings import (
    ActorUpdate,
    CriticUpdate,
    EpisodeSampling,
    GradientTest,
    Sizing,
)
from jaxrl_recover.solving.pathwise.soap import scale_by_soap
from tests.support import KEY, gaussian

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


def training_problem(sim, **parts):
    spec = dataclasses.replace(TrainingSpec.of(sim, FLOAT), batch_size=48, blocks=3, **parts)
    return TrainingProblem.of(sim, spec)


def first_state(problem, seed=0):
    return jax.jit(init_actor, static_argnums=2)(jax.random.key(seed), problem, 4)


def untrained(sim, seed=0):
    state = first_state(problem := training_problem(sim), seed)
    return problem, state.actor, state.draws


@pytest.mark.parametrize("name", [it for it in COSTS if it not in ("bonus", "sixes")])
@pytest.mark.slow
def test_paired_differences_find_each_kind_of_false_gradient_and_no_other(name):
    smooth = name in ("kinked", "barrier", "stopped", "nan slope")
    for seed in range(5):
        found = check_gradient(*untrained(simulator(name), seed=seed), pathwise_gradients)
        assert bool(found.jumps) != smooth
        if name not in ("chance", "threshold"):  # So many jumps may discredit the slope too.
            assert bool(found.wrong) == (name in ("rounded", "stopped", "nan slope"))


@pytest.mark.slow
def test_a_threshold_is_found_near_a_bound_and_beside_a_pinned_entry():
    problem, actor, draws = untrained(simulator("bonus", actions=rr.Box([0, 1], [2, 1])))
    actor = actor._replace(outputs=Scaling(jnp.ones(2), jnp.array([0.15, 1e-16])))
    assert check_gradient(problem, actor, draws, pathwise_gradients).jumps


@pytest.mark.parametrize("name", ["kinked", "sixes"])
@pytest.mark.slow
def test_a_cost_that_only_whole_numbers_have_is_found(name):
    problem, actor, draws = untrained(simulator(name, actions=rr.Integers([0, 0], 20)))
    assert jumps_at_whole_numbers(problem, play(problem, actor, draws)) == (name == "sixes")


@pytest.mark.slow
def test_whole_states_may_be_indices_of_observe_and_of_an_expert():
    sim = rr.Simulator(
        horizon=2,
        actions=rr.Integers([0] * 3, 9),
        step=lambda key, h, day, order: (-jnp.sum((order - 3.0) ** 2), (day + 1) % 7),
        reset=lambda key: 0,
    )
    seen = dataclasses.replace(sim, observe=lambda h, day: jnp.eye(7)[day])
    assert [TrainingSpec.of(it, FLOAT).relaxation for it in (sim, seen)] == [0, 1]
    problem, actor, draws = untrained(sim)
    expert = Partial(lambda h, day: jnp.full((7, 3), 99)[day])
    assert np.all(
        imitation_gradients(expert, problem, actor, draws, play(problem, actor, draws))[0] > 0
    )


@pytest.mark.slow
def test_the_costate_gives_the_slope_of_an_endless_return():
    problem, actor, draws = untrained(simulator("barrier", horizon=None, discount=0.9))
    output = jax.random.normal(KEY, actor.weights.output.shape) / 4
    actor = actor._replace(weights=actor.weights._replace(output=output))
    gradients = pathwise_gradients(problem, actor, draws, play(problem, actor, draws)).raw

    def returns(shift):
        moved = draws._replace(
            shifts=draws.shifts.at[:, 1].set(shift), shift_start=draws.shift_start + 5
        )
        rewards = play(problem, actor, moved._replace(shift_end=moved.shift_start)).rewards
        assert np.all(rewards[63] != 0) and np.all(rewards[64:] == 0)
        return 0.9 ** np.arange(len(rewards) - 5) @ rewards[5:]

    np.testing.assert_allclose(
        gradients[5, :, 1], (returns(1e-5) - returns(-1e-5)) / 2e-5, rtol=1e-5
    )


@pytest.mark.slow
def test_under_vmap_each_endless_problem_keeps_its_own_lookahead():
    problem = training_problem(simulator("barrier", horizon=None, discount=0.9))
    state, schedule = first_state(problem), pretraining_schedule(problem, 8, 0.1, 1.0, 0.5)

    def update(lookahead):
        own = state._replace(draws=state.draws._replace(lookahead=lookahead))
        window = play(problem, own.actor, own.draws)
        gradients = pathwise_gradients(problem, own.actor, own.draws, window)
        return (
            window.rewards,
            gradients,
            update_actor(problem, schedule, own, window, gradients).actor,
        )

    together = jax.jit(jax.vmap(update))(jnp.array([1, 3], jnp.int32))
    for index, lookahead in enumerate([1, 3]):
        chex.assert_trees_all_close(take(together, index), update(jnp.int32(lookahead)), atol=1e-6)


@pytest.mark.slow
def test_differences_agree_with_the_gradient_in_the_mean():
    problem, actor, draws = untrained(simulator("kinked"))
    noise_ids, means = jnp.arange(48, dtype=jnp.int32) // 4 * 4, []
    for seed in range(200):
        key = jax.random.key_data(jax.random.key(seed))
        own = draws._replace(key=key, noise_ids=noise_ids, starts=draws.starts[noise_ids])
        window = play(problem, actor, own)
        gradients = (
            it(problem, actor, own, window) for it in (difference_gradients, pathwise_gradients)
        )
        means.append([it.raw.mean(axis=1) for it in gradients])
    differences, gradient = np.mean(means, axis=0)
    # An episode is a quarter of its own baseline.
    np.testing.assert_allclose(differences / 0.75, gradient, atol=0.03)


@given(st.floats(-1e6, 1e6), st.floats(-5, 5), st.floats(0, 5), st.floats(-7, 1))
def test_an_action_is_within_its_limits_and_a_hard_clip_is_exact(raw, low, width, softness):
    def action(softness):
        actor = Actor(None, jnp.full((1, 1), softness), None, Scaling(jnp.zeros(1), jnp.ones(1)))
        return actor.clip_to_box(jnp.full((1, 1), raw), low, low + width).item()

    assert low <= action(softness) <= low + width
    assert action(HARD) == pytest.approx(np.clip(raw, low, low + width), abs=1e-300)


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


def test_soap_under_vmap_gives_a_cpu_no_batched_eigh_and_agrees_with_each_alone():
    """XLA's CPU threads can deadlock on batched ones."""
    soap, gradients = scale_by_soap(), gaussian(0, 2, 3, 3)
    moments = soap.init(gradients[0])[1]

    def bases(gradient, count):
        return soap.update(gradient, (count, moments))[1][1].rows.basis

    counts = jnp.array([9, 4], jnp.int32)  # The tenth update finds the bases.
    lowered = jax.jit(jax.vmap(bases)).lower(gradients, counts)
    assert set(re.findall(r"syevd_ffi.* : \(tensor<(\w+)>", lowered.as_text())) == {"3x3xf64"}
    refreshed, kept = lowered.compile()(gradients, counts)
    expected = np.linalg.eigh(gradients[0] @ gradients[0].T)[1]
    np.testing.assert_allclose(np.abs(refreshed), np.abs(expected))
    np.testing.assert_array_equal(kept, np.eye(3))


def state_of(problem, **fields):
    """Return an actor's state whose arrays are zeros, but for these fields."""
    shapes = jax.eval_shape(lambda: init_actor(KEY, problem, 1))
    return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)._replace(**fields)


@pytest.mark.parametrize(("growth", "cutoff"), [(100, 4), (np.inf, 20)])
def test_an_unstable_systems_episodes_are_truncated_unless_that_is_off(growth, cutoff):
    sampling = EpisodeSampling(truncation_growth=growth)
    problem = training_problem(simulator("kinked", horizon=20), episodes=sampling)
    state, schedule = state_of(problem), pretraining_schedule(problem, 8, 0.1, 1.0, 0.5)
    state = state._replace(draws=state.draws._replace(cutoff=np.int32(20)))
    rewards = -(3.0 ** np.arange(20))[:, None]  # Step 9 is the first over 100 times step t // 2.
    assert jax.jit(next_cutoff)(problem, schedule, state, rewards) == cutoff


@pytest.mark.parametrize(("after", "rollbacks"), [(2, [2, 4]), (None, [])])
def test_training_rolls_back_after_bad_batches_unless_that_is_off(after, rollbacks):
    problem = training_problem(simulator("kinked"), actor=ActorUpdate(rollback_after=after))
    schedule = pretraining_schedule(problem, 8, 0.1, 1.0, 0.5)._replace(may_roll_back=np.True_)
    state, found = state_of(problem), []
    state = state._replace(
        draws=state.draws._replace(cutoff=np.int32(3)),
        rollback=state.rollback._replace(rate_scale=np.float64(1)),
    )
    for number, reward in enumerate([1.0, -9.0, -9.0, -9.0, -9.0]):
        window = Window(*[None] * 5, rewards=np.full((3, 1), reward), weights=None)
        rollback, diverged = jax.jit(watch_rewards)(problem, schedule, state, window)
        state = state._replace(rollback=rollback, updates=np.int32(99))
        found += [number] * bool(diverged)
    assert (found, rollback.rate_scale) == (rollbacks, 0.5 ** len(rollbacks))


@pytest.mark.parametrize(
    ("part", "setting", "error", "message"),
    [
        (Sizing, {"first_cycle": 16}, ValueError, "first_cycle must be at least 32"),
        (EpisodeSampling, {"rare_share": 2}, ValueError, "rare_share must be a number from 0 to 1"),
        (ActorUpdate, {"most_clip": 1}, ValueError, "most_clip must be a number from 3 to"),
        (CriticUpdate, {"rate": np.nan}, ValueError, "rate must be a number"),
        (GradientTest, {"halvings": 9.5}, TypeError, "halvings must be an integer"),
        (rr.Pathwise, {"critic": {"rate": 1}}, TypeError, r"replace\(rr.Pathwise\(\).critic"),
    ],
)
def test_a_bad_setting_is_explained(part, setting, error, message):
    with pytest.raises(error, match=message):
        part(**setting)


@pytest.mark.parametrize(
    ("sim", "methods", "always_tried"),
    [
        (simulator("kinked"), "Pathwise Backward", 1),
        (simulator("threshold"), "Pathwise Backward", 2),
        (simulator("fixed cost"), "Pathwise Backward", 2),
        (simulator("kinked", horizon=None, average=True), "Pathwise", 1),
        (simulator("kinked", actions=rr.Integers([0, 0], 3)), "Tabular Backward Pathwise", 1),
        (simulator("kinked", actions=rr.Integers([0, 0], 99)), "Tabular Pathwise", 1),
    ],
)
@pytest.mark.slow
def test_backward_gets_a_trial_unless_the_problem_is_concave(sim, methods, always_tried):
    choice = choose(KEY, sim, diagnose(sim, FLOAT), None)
    assert [type(it).__name__ for it in choice.methods] == methods.split()
    assert choice.always_tried == always_tried
