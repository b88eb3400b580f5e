import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.planning.argmax import follow_maximum
from jaxrl_recover.planning.jumps import has_jump
from tests.support import KEY


@pytest.mark.slow
def test_q_the_policy_and_the_value_move_as_the_riccati_equation_says():
    def planned(cost):
        sim = rr.Simulator(
            horizon=2,
            actions=rr.Ball(1, 9.0),
            features=lambda h, state, action: jnp.append(state, action),
            step=lambda key, h, s, a: (-(s**2) - cost * a[0] ** 2, cost * s + a[0]),
            reset=lambda key: 1.0,
            locate=lambda h, x: (x[0], x[1:]),
            radius=8.0,
            affine=True,
        )
        plan = rr.plan(KEY, sim, rr.Polynomial(2, homogeneous=True))
        return jnp.hstack([plan.q(0, 1.0, np.ones(1)), plan.policy(0, 1.0), plan.value.mean])

    def exact(cost):
        q, gain = -1 - cost - (cost + 1) ** 2, cost / (cost + 1)
        return jnp.stack([q, -gain, -1 - cost**2 * gain])

    weights = np.array([1.0, 2.0, 5.0])
    found, expected = (jax.grad(lambda it, f=f: f(it) @ weights)(0.5) for f in (planned, exact))
    np.testing.assert_allclose(found, expected, rtol=1e-9)


# a0 + a1 / 2, less a steep penalty once a0 passes 0.6.
def peaked(t):
    return rr.Network([1, -1], [[1, 0.5], [3, 0]], jnp.array([9, -3 * (0.6 + t)]))


@pytest.mark.parametrize(
    ("actions", "best", "slopes"),
    [
        (lambda t: rr.Box(-1, jnp.array([1, 1 + 2 * t])), [0.6, 1], [1, 2]),
        (lambda t: rr.Ball(2, 1 + 2 * t), [0.6, 0.8], [1, (2 - 0.6) / 0.8]),
    ],
    ids=["box", "ball"],
)
def test_a_maximiser_stays_on_its_kink_and_its_bound(actions, best, slopes):
    def found(t, best):
        return follow_maximum(best, peaked(t), Partial(jnp.positive), actions(t))

    derivative = jax.jit(jax.jacrev(found))
    np.testing.assert_allclose(derivative(0.0, np.array(best)), slopes, rtol=1e-8)
    assert np.isnan(derivative(0.0, np.zeros(2))).all(), "it is no maximum"


@pytest.mark.slow
def test_a_parameter_that_moves_a_chance_is_told_from_one_that_moves_outcomes_smoothly():
    def step(drift, prize, key, h, state, action):
        return prize * jax.random.bernoulli(key, state), state + drift

    def jumps(*marks):
        parts = {"step": Partial(step, 0.02, 3.0), "reset": lambda key: 0.0}
        sim = rr.Simulator(horizon=2, actions=rr.Finite([0]), stochastic=True, **parts)
        return has_jump(sim, marks, np.dtype(float))

    assert jumps(True, False) and not jumps(False, True)
