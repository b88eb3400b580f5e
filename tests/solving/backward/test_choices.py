import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import jaxrl_recover as rr
from jaxrl_recover.solving.backward.choices import greedy_choice, make_choices, mix_at, value_at
from tests.support import gaussian

SETS = {"line": rr.Box(2, 7), "box": rr.Box([-1, 0, 3], [1, 4, 5]), "ball": rr.Ball(2, 3.0)}
CHOICES = {name: make_choices(it, np.dtype(float)) for name, it in SETS.items()}
best, mix = jax.jit(greedy_choice), jax.jit(mix_at)


@pytest.mark.parametrize("name", SETS)
@given(seed=st.integers(0, 1000))
def test_a_concave_quadratic_is_reproduced_and_maximised(name, seed):
    actions, choices = SETS[name], CHOICES[name]
    tried = np.asarray(choices.tried)
    root = np.eye(actions.dim) + 0.2 * gaussian(seed, actions.dim, actions.dim)
    peak = tried[0] + 2 * gaussian(seed + 1, actions.dim)

    def cost(action):
        return np.sum(((action - peak) @ root) ** 2, axis=-1)

    inside = {"constraints": {"type": "ineq", "fun": lambda a: 9 - a @ a}}
    if name != "ball":
        inside = {"bounds": np.column_stack([actions.low, actions.high])}
    optimum = minimize(cost, tried[0], **inside)
    found = np.asarray(best(choices, -cost(tried)[:, None]).action[0])
    assert actions.contains(found)
    assert cost(found) <= optimum.fun + 1e-3 * np.ptp(cost(tried))
    assert mix(choices, found) @ cost(tried) == pytest.approx(cost(found), abs=1e-8)


def test_the_value_beside_a_jump_does_not_overshoot():
    choices = CHOICES["line"]
    labels = jnp.where(choices.tried > 4, 10.0, 0.0)
    assert value_at(choices, best(choices, labels).mix, labels) == pytest.approx(10)
