import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxrl_recover.mdp.rollouts import Episodes, map_states
from tests.planning.drift import drift
from tests.support import KEY

COUNT = 2000


@pytest.mark.slow
@pytest.mark.parametrize(("distinct", "most_calls"), [(1, 500), (30, 500), (COUNT, COUNT)])
def test_equal_states_share_a_call_and_others_do_not(distinct, most_calls):
    # These differ below float32's resolution, in which states are sorted.
    index = np.sort(np.arange(COUNT) % distinct)
    place = np.random.default_rng(0).normal(size=(distinct, 2))[index]
    states = {
        "place": jnp.asarray(place),
        "fine": jnp.asarray(1 + 1e-12 * (np.arange(COUNT) >= COUNT // 2)),
        "key": jnp.broadcast_to(KEY, (COUNT,)),
        "nothing": jnp.zeros((COUNT, 0)),
    }
    seen = []

    def function(state):
        jax.debug.callback(lambda _: seen.append(1), state["fine"])
        return state["place"] * state["fine"]

    episodes = Episodes(states, jnp.zeros(COUNT), jnp.ones(COUNT, bool), 0)
    found = jax.block_until_ready(map_states(drift(), function, episodes))
    np.testing.assert_array_equal(found, place * np.asarray(states["fine"])[:, None])
    assert len(seen) <= most_calls
