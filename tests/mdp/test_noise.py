import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.solving.diagnose import diagnose
from tests.support import KEY

random = jax.random
# Each step, the types of its noise, and whether it uses the level.
STEPS = {
    "none": (lambda k, h, s, a: (1.0, s + a), [], False),
    "unused": (lambda k, h, s, a: (1.0 * h, (random.normal(k), s)[1]), [], True),
    "count": (
        lambda k, h, s, a: (0.5 * a, jnp.minimum(s, random.randint(k, (), 0, 5))),
        ["i"],
        False,
    ),
    "threshold": (lambda k, h, s, a: (0.0, s + random.bernoulli(k, 1 / (1 + s))), ["f"], False),
    "inner jit": (jax.jit(lambda k, h, s, a: (s * random.normal(k), s)), ["f"], False),
    "by state": (lambda k, h, s, a: (0.0, random.poisson(k, s)), ["u"], False),
    "late draw": (
        lambda k, h, s, a: (jax.lax.cond(h > a, random.normal, random.uniform, k), s),
        ["u"],
        True,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_the_two_parts_make_the_step(name):
    step, kinds, timed = STEPS[name]
    sim = rr.Simulator(horizon=3, actions=rr.Finite([0, 1]), step=step, reset=lambda key: 3)
    draw, transition, draws_by_state = split_step(sim, find_signature(sim, float))
    keys, at = random.split(KEY, 20), (jnp.int32(2), jnp.array(3), jnp.array(1))
    noise = jax.jit(jax.vmap(draw))(keys)
    assert [it.dtype.kind for it in noise] == kinds
    found = jax.jit(jax.vmap(lambda it: transition(it, *at), axis_size=20))(noise)
    np.testing.assert_allclose(found, jax.jit(jax.vmap(lambda key: step(key, *at)))(keys))
    assert draws_by_state == (name == "by state")
    facts = diagnose(sim, np.dtype(float))
    assert (facts.noisy, facts.timed, facts.random_start) == (bool(kinds), timed, False)
