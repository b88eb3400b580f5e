"""`solve` on a batch of problems."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover._jax import replace
from jaxrl_recover.solving.backward.features import full_view, unscaled_view

KEY = jax.random.key(0)
OPTIONS = {"width": 6, "samples": 256, "budget": 60_000}
GOALS = jnp.array([-2.0, 0.0, 2.0])


def walk(goal):
    """Four steps of -1, 0 or 1 from 0, each paid by its distance from the goal."""

    def step(key, h, place, move):
        return -jnp.abs(place + move - goal), place + move

    return rr.Simulator(
        horizon=4,
        actions=rr.Finite([-1, 0, 1]),
        step=step,
        reset=lambda key: 0,
        terminal=lambda h, place: jnp.abs(place - goal) > 5,
    )


def solve_walk(key, goal):
    return rr.solve(key, walk(goal), **OPTIONS)


@pytest.mark.filterwarnings("error")
@pytest.mark.key
def test_a_sweep_solves_each_problem_resumes_and_saves(tmp_path):
    results = rr.sweep(KEY, solve_walk, GOALS, checkpoint=tmp_path / "sweep")
    assert (results.status == rr.Status.APPROXIMATE).all()
    assert (results.steps <= OPTIONS["budget"]).all()
    np.testing.assert_allclose(results.value.mean, [-1, 0, -1], atol=1e-6)
    np.testing.assert_allclose(results.bound.mean, [-1, 0, -1], atol=1e-4)
    assert jax.vmap(lambda it: it.policy(0, 0))(results).tolist() == [-1, 0, 1]

    last = jax.tree.map(lambda leaf: leaf[2], results)
    assert rr.evaluate(KEY, walk(2.0), last.policy, 2).mean == -1
    rr.save(tmp_path / "one", last)
    assert rr.load(tmp_path / "one").policy(1, 1) == 1

    resumed = rr.sweep(KEY, solve_walk, GOALS, checkpoint=tmp_path / "sweep")
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (resumed, results)))
    with pytest.raises(ValueError, match="another function"):
        rr.sweep(
            KEY, lambda key, goal: solve_walk(key, -goal), GOALS, checkpoint=tmp_path / "sweep"
        )


@pytest.mark.slow
def test_a_swept_result_is_that_of_the_same_call():
    def problem(pull):
        def step(key, h, place, push):
            return -(place**2), pull * place + push[0] + 0.1 * jax.random.normal(key)

        return rr.Simulator(horizon=3, actions=rr.Box(-1, 1), step=step, reset=jax.random.normal)

    keys, pulls = jax.random.split(KEY), jnp.array([0.5, 1.0])
    results = rr.sweep(keys, lambda key, it: rr.solve(key, problem(it), **OPTIONS), pulls)
    swept = jax.tree.map(lambda leaf: leaf[1], results)
    alone = rr.solve(keys[1], problem(1.0), **OPTIONS)
    assert swept.steps == alone.steps
    assert np.isnan(swept.bound.mean)
    np.testing.assert_allclose(swept.value.mean, alone.value.mean, rtol=1e-3)
    np.testing.assert_allclose(swept.q(0, 0.4, [0.1]), alone.q(0, 0.4, [0.1]), rtol=1e-2)
    np.testing.assert_allclose(swept.policy(0, 0.4), -0.4, atol=0.15)


@given(st.integers(0, 10**6), st.sampled_from([-2, 0, 3]), st.booleans(), st.booleans())
def test_a_full_view_holds_the_inputs_of_any_other(seed, ranks, labelled, listed):
    rng = np.random.default_rng(seed)
    seen = rng.integers(3, size=(20, 5)) * rng.normal(size=5)
    table = jnp.asarray(seen[:8, [1, 4]]) if listed else None
    view = unscaled_view(
        (4, 0), seen, (2,), (0, 1, 3) if ranks else (), ranks, labelled, (1, 4) * listed, table
    )
    view = replace(view, centre=rng.normal(size=view.centre.shape))
    full, places = full_view(view, 5)
    assert np.isfinite(full(seen)).all()
    np.testing.assert_allclose(full(seen)[places], view(seen), atol=1e-12)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_other_transformations_are_refused(transform):
    with pytest.raises(TypeError, match=r"driven from the host.*rr\.sweep"):
        transform(partial(solve_walk, KEY))(GOALS if transform is jax.vmap else 1.0)


def test_a_sweep_asks_for_a_width_and_samples():
    with pytest.raises(TypeError, match="width and samples"):
        rr.sweep(KEY, lambda key, goal: rr.solve(key, walk(goal)), GOALS)
