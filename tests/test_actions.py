import functools

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import kstest

import jaxrl_recover as rr
from jaxrl_recover.mdp import limits
from tests.support import KEY

SETS = [rr.Finite([[0, 1], [2, 2], [-1, 0]]), rr.Ball(2, 1.5), rr.Box([-1, 0], 2), rr.Unbounded(2)]


@functools.cache
def draw(actions):
    return np.asarray(jax.jit(jax.vmap(actions.sample))(jax.random.split(KEY, 2000)))


@pytest.mark.parametrize("actions", SETS)
@given(point=st.tuples(*[st.floats(-5, 5)] * 2))
def test_projection_is_the_nearest_member(actions, point):
    point = np.array(point)
    nearest = actions.project(point)
    distance = np.linalg.norm(nearest - point)
    assert actions.contains(nearest)
    assert distance <= np.linalg.norm(draw(actions) - point, axis=1).min() + 1e-12
    assert distance < 1e-9 or not actions.contains(point)


@pytest.mark.parametrize("actions", SETS)
def test_samples_are_members(actions):
    assert jax.jit(jax.vmap(actions.contains))(draw(actions)).all()


def test_ball_samples_are_uniform():
    volumes = (np.linalg.norm(draw(rr.Ball(3, 2)), axis=1) / 2) ** 3
    assert kstest(volumes, "uniform").pvalue > 1e-3


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: rr.Finite([]), "array must hold"),
        (lambda: rr.Finite([1, np.nan]), "array must be finite"),
        (lambda: rr.Ball(0), "dim must be at least 1"),
        (lambda: rr.Ball(2, -1), "radius must be positive"),
        (lambda: rr.Ball(2, np.inf), "radius must be finite"),
        (lambda: rr.Box([0, 2], [1, 1]), "low must not exceed high"),
        (lambda: rr.Box([0, 0], [1, 1, 1]), "one length"),
        (lambda: rr.Box(0, np.inf), "high must be finite"),
    ],
)
def test_impossible_sets_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("dtype", [np.int8, np.float32, np.float64])
def test_an_action_of_any_type_is_taken_under_strict_promotion(dtype):
    action, box = np.array([3, 0], dtype), rr.Box([-1, 0], 2)

    def calls(action):
        sets = [*SETS, rr.Integers([0, 0], 2)]
        within = limits.clip(box, lambda h, state: (0, state), 0, np.int32(1), action)
        return [(it.project(action), it.contains(action)) for it in sets], within

    expected = jax.eval_shape(calls, action)
    with jax.numpy_dtype_promotion("strict"):
        chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(calls, action), expected)
