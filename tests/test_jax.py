import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import branch, compiled, loop
from tests.support import compilations


def collatz_steps(halve, triple, start):
    def step(state):
        n, steps = state
        return branch(n % 2 == 0, lambda: halve(n), lambda: triple(n)), steps + 1

    return loop(lambda state: state[0] > 1, step, (start, 0))[1]


def stages():
    def halve(n):
        return n // 2

    def triple(n):
        return 3 * n + 1

    return compiled()(halve), compiled()(triple)


def test_an_eager_stage_compiles_only_when_it_is_reached():
    halve, triple = stages()
    with compilations() as names:
        assert collatz_steps(halve, triple, jnp.int32(16)) == 4
    assert names.count("halve") == 1
    assert "triple" not in names


def test_the_same_loop_runs_eagerly_and_under_jit_and_vmap():
    def steps(start):
        return collatz_steps(*stages(), start)

    starts, known = jnp.array([1, 6, 27]), [0, 8, 111]
    assert [steps(it) for it in starts] == known
    assert [jax.jit(steps)(it) for it in starts] == known
    np.testing.assert_array_equal(jax.vmap(steps)(starts), known)


def test_a_stage_on_constants_runs_within_a_users_jit():
    halve, _ = stages()
    assert jax.jit(lambda: halve(np.int32(10)))() == 5
