"""Labels from tabulated values are those of the network itself."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.solving.backward import labels
from jaxrl_recover.solving.backward.lattice import empty_lattice

KEY = jax.random.key(0)


def queue(leap):
    """Now and then the first entry leaps, which may take it off any lattice."""

    def step(key, h, state, order):
        arrivals, chance = jax.random.randint(key, (), 0, 4), jax.random.uniform(key)
        first = jnp.maximum(state[0] + state[1] - arrivals, 0) + leap * (chance < 0.002)
        return -jnp.abs(state[0] - 3.0), jnp.array([first, order])

    return {"step": step, "reset": lambda key: jnp.array([2.0, 1.0])}


@pytest.fixture(scope="module")
def policy():
    sim = rr.Simulator(horizon=3, actions=rr.Finite(range(4)), discount=0.9, **queue(0))
    return rr.solve(KEY, sim, width=6, samples=256, budget=60_000).policy


@pytest.mark.parametrize("leap", [0, 40, 0.5])
def test_labels_are_the_same_with_a_lattice(policy, leap, monkeypatch):
    sim = rr.Simulator(horizon=3, actions=rr.Finite(range(4)), discount=0.9, **queue(leap))
    states = jax.random.randint(KEY, (256, 2), 0, 4).astype(float)
    filled, fill = [], labels.fill_lattice
    monkeypatch.setattr(labels, "fill_lattice", lambda *it: filled.append(fill(*it)) or filled[-1])
    for h in map(jnp.int32, (0, 2)):
        plain, cost = labels.label_by_draws(KEY, sim, policy, h, states, 40)
        empty = empty_lattice(2, states.dtype)
        found, same = labels.label_by_draws(KEY, sim, policy, h, states, 40, empty)
        np.testing.assert_allclose(found.returns, plain.returns, atol=1e-5)
        np.testing.assert_array_equal(same.steps, cost.steps)
    assert all(it.counts[1] == 4 and it.counts[0] > 7 for it in filled)
