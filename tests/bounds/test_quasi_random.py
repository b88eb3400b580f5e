"""Stratified draws keep the law of the noise, and know when they cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jaxrl_recover as rr
from jaxrl_recover.bounds.quasi_random import QuasiRandom, masks
from jaxrl_recover.mdp.noise import split_step
from jaxrl_recover.mdp.simulator import find_signature
from tests.support import KEY

DRAWS = 64


def opened(draw):
    """Return it as `split_step` gives it, from a step whose next state is the draw."""
    start = jax.tree.map(lambda it: np.zeros(it.shape, it.dtype), jax.eval_shape(draw, KEY))
    fields = {"step": lambda key, h, state, action: (0.0, draw(key)), "reset": lambda key: start}
    sim = rr.Simulator(horizon=1, actions=rr.Finite([0, 1]), **fields)
    return split_step(sim, find_signature(sim, np.dtype(float))).draw


def stratified(draw, keys=1):
    """Return (keys, DRAWS, ...) of each array that `draw` gives."""
    quasi = QuasiRandom.of(opened(draw))

    def draws(key):
        words, columns = quasi.seed(key)
        return jax.vmap(lambda number: quasi.noise(words ^ masks(number, quasi.size)[columns]))(
            jnp.arange(DRAWS)
        )

    return jax.device_get(jax.jit(jax.vmap(draws))(jax.random.split(KEY, keys)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float64])
def test_draws_are_stratified_and_paired_and_each_has_the_plain_law(dtype):
    def draw(key):
        first, second, third = jax.random.split(key, 3)
        uniform, normal = (
            jax.random.uniform(first, (2,), dtype),
            jax.random.normal(second, (), dtype),
        )
        return [uniform, normal, jax.random.randint(third, (), 0, 4)]

    uniforms, normals, integers = stratified(draw, 2000)
    plain = jax.jit(draw)(jax.random.split(KEY, 2000)[0])
    np.testing.assert_allclose(uniforms[0, 0], plain[0])
    strata = np.sort((uniforms[:, ::2] * DRAWS / 2).astype(int), axis=1)
    assert np.all(strata == np.arange(DRAWS // 2)[:, None])
    np.testing.assert_allclose(normals[:, ::2], -normals[:, 1::2], atol=0.01)
    assert integers.mean(axis=1).std() < integers.std() / DRAWS**0.5
    for number in (1, 6, 63):
        assert stats.kstest(normals[:, number], "norm").pvalue > 0.001
        numbers = [*uniforms[:, number].T, normals[:, number], integers[:, number]]
        np.testing.assert_allclose(np.corrcoef(numbers), np.eye(4), atol=0.08)


def test_a_key_that_is_used_twice_gives_equal_numbers_and_a_fixed_key_a_constant():
    def draw(key):
        constant = jax.random.uniform(jax.random.key(7)) + 0 * jax.random.uniform(key)
        return [jax.random.uniform(key), jax.random.uniform(key, (2,)), constant]

    first, again, constant = stratified(draw)
    assert np.all(first == again[..., 0]) and np.all(first != again[..., 1])
    assert np.ptp(constant) == 0 < np.ptp(first)


def test_the_masks_of_a_power_of_two_draws_are_a_group():
    table = np.asarray(jax.jit(jax.vmap(lambda number: masks(number, 5)))(jnp.arange(DRAWS)))
    numbers = np.arange(DRAWS)
    assert np.all(table[numbers[:, None] ^ numbers] == table[:, None] ^ table)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: [jax.random.normal(key), jax.random.poisson(key, 3)],
        lambda key: [jax.random.normal(key), jax.random.key_data(key)],
        lambda key: [
            jax.random.bits(jax.random.fold_in(key, jax.random.bits(key, dtype="uint32")))
        ],
        lambda key: [jnp.zeros(())],
    ],
    ids=["loop", "raw key", "key from a draw", "no draw"],
)
def test_a_use_of_the_key_that_is_out_of_reach_leaves_plain_draws(draw):
    assert QuasiRandom.of(opened(draw)) is None
