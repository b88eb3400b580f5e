"""The tests of the validation rollouts, on hand-made steps, and the random-shooting sequences."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature, without_functions
from jaxrl_recover.planning.objections import (
    ON_POLICY,
    REPEATS,
    TRIALS,
    BellmanSteps,
    LabelScales,
    Objection,
    find_objections,
)
from jaxrl_recover.planning.settings import ValidationTuning
from jaxrl_recover.planning.shooting import shooting_sequences
from tests.planning.drift import drift
from tests.support import KEY, gaussian

TUNING, SHAPE = ValidationTuning(), (3, 4, 100)
judge = jax.jit(find_objections, static_argnames=("labels", "tuning"))


def true_steps(noise=0.0):
    """Every action earns 1 on each of four levels, and Q knows it."""
    q, zeros = np.broadcast_to([[4.0], [3], [2], [1]], SHAPE), np.zeros(SHAPE)
    rewards = 1 + noise * gaussian(0, *SHAPE)
    return BellmanSteps(*map(np.array, (zeros == 0, rewards, q, zeros, q, q, q - 1, zeros)))


def objections(steps, noise=0.0, gain=0.0, labels="backup", tuning=TUNING):
    scales = LabelScales(np.zeros(4), np.ones(4), np.full(4, noise), np.array(1.0))
    return judge(
        without_functions(drift(stochastic=noise > 0)), steps, scales, gain, labels, tuning
    ).tolist()


def test_an_error_of_the_policy_is_laid_on_its_level():
    steps = true_steps()
    assert objections(steps) == [0, 0, 0, 0]
    steps.q[ON_POLICY, 2] += 1e-3
    assert objections(steps) == [0, 0, Objection.POLICY_ACTION, 0]


@pytest.mark.parametrize(("change", "expected"), [(1e-3, Objection.OTHER_ACTION), (-1, 0)])
def test_a_continuous_trial_counts_only_if_it_beats_the_policy(change, expected):
    steps = true_steps()
    steps.rewards[TRIALS, 1, 7] += change
    assert objections(steps) == [0, expected, 0, 0]


def test_a_better_sequence_is_reported_only_if_nothing_names_a_level():
    steps = true_steps()
    assert objections(steps, gain=1e-3) == [Objection.BETTER_SEQUENCE, 0, 0, 0]
    steps.rewards[TRIALS, 3, 0] += 1
    assert objections(steps, gain=1e-3) == [0, 0, 0, Objection.OTHER_ACTION]


def test_errors_that_each_level_tolerates_may_add_up():
    steps = true_steps(0.1)
    assert objections(steps, 0.1) == [0, 0, 0, 0]
    steps.rewards[ON_POLICY] += 0.035 - (steps.rewards[ON_POLICY] - 1).mean(axis=1, keepdims=True)
    assert objections(steps, 0.1) == [Objection.TOTAL_RETURN, 0, 0, 0]


def test_a_noisy_trial_must_err_again_when_it_is_repeated():
    steps = true_steps(0.1)
    steps.rewards[TRIALS, 1, 7] += 5
    assert objections(steps, 0.1) == [0, 0, 0, 0]
    steps.rewards[REPEATS, 1] += 5
    assert objections(steps, 0.1) == [0, Objection.OTHER_ACTION, 0, 0]


def test_standard_errors_account_for_no_more_than_the_rewards_allow():
    steps = true_steps(0.1)
    steps.stderr[:, 2], steps.q[ON_POLICY, 2] = 100, 50
    assert objections(steps, 0.1) == [0, 0, Objection.POLICY_ACTION, 0]
    unlimited = dataclasses.replace(TUNING, share_of_spread=np.inf)
    assert objections(steps, 0.1, tuning=unlimited) == [0, 0, 0, 0]


@pytest.mark.parametrize(
    "actions", [rr.Finite(jnp.arange(5)), rr.Box([0, 1, 2], 4), rr.Ball(3, 2), rr.Unbounded(3)]
)
def test_sequences_keep_to_one_action_switch_once_and_reach_every_corner(actions):
    sim = rr.Simulator(horizon=20, actions=actions, step=lambda *_: (0.0, 0.0), reset=lambda _: 0.0)

    @jax.jit
    def draw(key):
        found = shooting_sequences(key, sim, find_signature(sim, np.dtype(float)), 128)
        return found, jax.vmap(jax.vmap(actions.contains))(found).all()

    found, allowed = draw(KEY)
    assert allowed
    sequences = np.array(found).reshape(20, 256, -1)
    switches = np.diff(sequences, axis=0).any(axis=2).sum(axis=0)
    assert (switches == 1).sum() >= 16 and (switches > 10).sum() >= 128
    constant = set(map(tuple, sequences[0, switches == 0]))
    if isinstance(actions, rr.Box):
        assert constant >= set(itertools.product([0, 4], [1, 4], [2, 4]))
    if isinstance(actions, rr.Ball):
        assert constant >= {(2, 0, 0), (0, -2, 0), (0, 0, 0)}
    assert len(constant) >= 5
