import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.solving.backward.backup import Backup
from jaxrl_recover.solving.backward.features import unscaled_features
from jaxrl_recover.solving.backward.regression import FittedLevel
from jaxrl_recover.solving.backward.sizes import ProblemSize, Sizes
from jaxrl_recover.solving.backward.values import blank_level
from tests.solving.backward.support import FLOAT, model_of, rng, simulator

STATES, MOVES = np.linspace(-1, 1, 64), np.array([[-1.0], [0.0], [1.0]])
RAW = unscaled_features((0,), STATES[:, None])
SIZES = Sizes(samples=16, own=0, pool=64, draws=(1,), repeats=2, shared=True, batches=1)


def sinh_of(slope):
    """A level whose value is sinh(slope * x)."""
    level = blank_level(rng(), 1, 3, 2, FLOAT, FLOAT)
    level.value.layers.output[0] = slope
    one = np.ones(())
    level = level._replace(value=level.value._replace(scale=one), spread=one)
    return level._replace(bounds=np.array([-99.0, 99.0]))


LATER = [FittedLevel(sinh_of(0.5), sinh_of(1.0)), FittedLevel(sinh_of(0.0), sinh_of(0.25))]


@pytest.fixture(scope="module")
def transitions():
    model = model_of(simulator(lambda key, h, x, a: (x * a + h, x + a), discount=0.5))
    found, steps = Backup().stored_transitions(model, RAW, 2, STATES, SIZES)
    assert steps == Backup().steps(ProblemSize(8, 3, 1), SIZES, 0) == 64 * 3 * 2
    return found


def test_labels_without_noise_match_the_closed_form(transitions):
    labels = Backup().by_transitions(transitions, 0.5, LATER, repeat=True, slips=True)
    first, x = STATES * MOVES + 2, STATES + MOVES
    twice = first + 0.5 * (x * MOVES + 3) + 0.25 * np.sinh(0.25 * (x + MOVES))
    np.testing.assert_allclose(labels.returns[0], [first + 0.5 * np.sinh(x), twice], atol=1e-12)
    np.testing.assert_allclose(labels.actual, first + 0.5 * np.sinh(0.5 * x), atol=1e-12)


def test_a_draw_of_transitions_keeps_each_state_with_its_outcomes(transitions):
    x, _, (once, _) = transitions.draw(rng(), 16)
    assert len(np.unique(x)) == 16
    np.testing.assert_allclose(once.x[:, 0], x + MOVES, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("at_once", [1, 64], ids=["on a CPU", "on an accelerator"])
def test_labels_with_few_outcomes_are_exact_and_masks_and_terminals_hold(at_once, monkeypatch):
    monkeypatch.setattr("jaxrl_recover.solving.backward.sizes.at_once", lambda size: at_once)

    def step(key, h, x, move):
        return move, x + move + jax.random.bernoulli(key, 0.25)

    def allowed(h, x):
        return jnp.array([x > 0, True, True])

    model = model_of(simulator(step, terminal=lambda h, x: x > 2.5, allowed=allowed))
    labels, count = Backup().by_scenarios(rng(), model, RAW, 0, STATES, 8, LATER[0])
    moves = np.where((MOVES < 0) & (STATES <= 0), 0, MOVES)
    x = STATES + moves
    expected = moves + 0.75 * np.sinh(x) + 0.25 * np.sinh(x + 1) * (x + 1 <= 2.5)
    np.testing.assert_allclose(labels.returns[:, 0], [expected], atol=0.01)
    np.testing.assert_allclose(labels.x[0], STATES)
    assert count.each * count.calls == count.most == 64 * 3 * 2
    assert count.calls == (2 if at_once == 1 else 1)


@pytest.mark.slow
def test_all_actions_meet_the_same_noise():
    model = model_of(simulator(lambda key, h, x, a: (a + jax.random.normal(key), x)))
    returns = Backup().by_scenarios(rng(), model, RAW, 7, STATES, 4, LATER[0])[0].returns[:, 0]
    assert len(returns) == 2 and returns[:, 0].std() > 0.1
    np.testing.assert_allclose(np.diff(returns, axis=1), 1)


def test_a_next_state_that_is_not_finite_names_the_action():
    model = model_of(simulator(lambda key, h, x, a: (a, x / (a - 1))))
    with pytest.raises(ValueError, match="near level 0, for the action 1"):
        Backup().stored_transitions(model, RAW, 0, STATES, SIZES._replace(repeats=1))


SHARDED = """
import jax, jax.numpy as jnp, jaxrl_recover as rr
from jaxrl_recover.solving.backward import backup

shards, plain = [], backup.try_actions

def watched(*arguments):
    found = plain(*arguments)
    shards.append(len({str(it.index) for it in found[0].outcomes[0].rewards.addressable_shards}))
    return found

backup.try_actions = watched
for noise in (0.1, 0.0):
    def step(key, h, place, move):
        return -jnp.abs(place + move), place + move + noise * jax.random.normal(key)

    sim = rr.Simulator(horizon=3, actions=rr.Finite([-1, 0, 1]), step=step, reset=lambda key: 2.0)
    method, key = rr.Backward(width=6, samples=256, passes=1), jax.random.key(0)
    shards.clear()
    state = method.init(key, sim, None)
    while not state.done:
        state = method.step(key, sim, state)
    assert set(shards) == {4}, shards
    assert [method.policies(sim, state)[0](h, 2.0 - h) for h in range(3)] == [-1, -1, 0]
"""


@pytest.mark.slow
def test_labels_are_sharded_over_four_devices():
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, "-c", SHARDED], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
