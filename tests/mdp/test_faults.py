"""A policy and its `q` give no plausible answer to a call that has none."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.mdp.faults import Faults
from tests.planning.drift import drift
from tests.support import KEY

DATA = Path(__file__).parents[1] / "data"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def walk():
    """The walk ends at 2, and nothing is allowed below -5, where it never goes."""
    sim = rr.Simulator(
        horizon=3,
        actions=rr.Finite([0, 1]),
        step=lambda key, h, place, move: (1.0 + move, place + move),
        reset=lambda key: 0.0,
        terminal=lambda h, place: place >= 2,
        allowed=lambda h, place: jnp.full(2, ~(place < -5)),
    )
    return sim, rr.solve(KEY, sim, method=rr.Tabular())


@pytest.mark.parametrize(
    ("h", "state", "message"),
    [
        (0, np.nan, "NaN or infinite"),
        (0, np.inf, "NaN or infinite"),
        (3, 0.0, "level from 0 to 2"),
        (-1, 0.0, "level from 0 to 2"),
        (0, -9.0, "permits no action"),
    ],
)
def test_a_bad_level_or_state_raises_or_gives_no_answer(walk, h, state, message):
    policy = walk[1].policy
    for call in (policy, lambda *at: policy.q(*at, 1)):
        with pytest.raises(ValueError, match=message):
            call(h, state)
    action, q = both(policy, h, state, 1)
    assert action not in (0, 1) and np.isnan(q)


@jax.jit
def both(policy, h, state, action):
    return policy(h, state), policy.q(h, state, action)


def test_an_action_outside_the_set_has_no_q(walk):
    with pytest.raises(ValueError, match="must be one of actions"):
        walk[1].q(0, 0.0, 2)
    assert np.isnan(both(walk[1].policy, 0, 0.0, 2)[1])


def test_a_loaded_q_knows_the_terminal_states(walk, tmp_path):
    sim, result = walk
    rr.save(tmp_path / "file", result)
    rr.save(tmp_path / "file", rr.load(tmp_path / "file", allowed=sim.allowed))
    loaded = rr.load(tmp_path / "file", allowed=sim.allowed)
    assert loaded.q(2, 2.0, 1) == 0 and loaded.q(2, 1.0, 1) == pytest.approx(2)


def test_a_plan_gives_no_answer_either():
    policy = rr.load(DATA / "plan_1.safetensors", simulator=drift()).policy
    lost = {"position": np.nan, "budget": 1.0}
    with pytest.raises(ValueError, match="NaN or infinite"):
        policy(0, lost)
    with pytest.raises(ValueError, match="must be one of actions"):
        policy.q(0, {"position": 0.0, "budget": 1.0}, [1.5])
    for h, state in ((0, lost), (4, lost | {"position": 0.0})):
        assert np.isnan(np.hstack(both(policy, h, state, np.ones(1)))).all()


@pytest.mark.parametrize("rows", [np.uint8([0, 255]), np.int8([-128, 0]), np.int32([-1, 0])])
def test_the_integer_for_no_action_is_outside_the_set(rows):
    assert Faults(state=True).mark(jnp.asarray(rows[0]), rr.Finite(rows)).item() not in rows
