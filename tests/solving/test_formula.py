"""A saved `terminal` answers as the function does, or says that it cannot."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover._jax import replace
from jaxrl_recover.solving.formula import Formula
from tests.storage.released_2 import DATA, PROBLEMS

LIKE = {"cell": jax.ShapeDtypeStruct((2,), np.int32), "x": jax.ShapeDtypeStruct((3,), np.float32)}
HOLES = np.eye(4, dtype=bool)
RNG = np.random.default_rng(0)
STATES = {"cell": RNG.integers(4, size=(40, 2), dtype=np.int32), "x": RNG.normal(size=(40, 3))}


def several(h, state):
    (row, column), x = state["cell"], state["x"].astype(np.float32)
    far = jnp.linalg.norm(x - jnp.stack([x[1], x[0], -jnp.cos(x[2])])) > 3
    holes = jnp.asarray(HOLES)
    return far | holes[row, column] | holes[0, state["cell"]].all() | (x @ x < 0.1 * (h % 4))


def reached(goal, h, state):
    return (state["cell"] == goal).any()


def answers(function):
    return jax.jit(jax.vmap(function))(np.arange(40, dtype=np.int32), STATES)


def reloaded(formula, path):
    rr.save(path, (formula.arrays, formula.shapes, formula.steps))
    return Formula(*rr.load(path))


def test_a_formula_survives_a_file(tmp_path):
    formula = reloaded(Formula.of(Partial(several), (), LIKE), tmp_path / "file")
    np.testing.assert_array_equal(answers(formula), answers(several))
    assert 10 < answers(several).sum() < 30


def test_a_long_formula_is_kept_and_an_unused_loop_does_no_harm():
    def terminal(h, state):
        x = state["x"][0]
        jax.lax.while_loop(lambda it: it > 1, jax.lax.log, x)
        for _ in range(1200):
            x = jax.lax.neg(x)
        return x > 0

    formula = Formula.of(Partial(terminal), (), LIKE)
    for sign in (-1, 1):
        state = {"cell": np.zeros(2, np.int32), "x": np.full(3, sign, np.float32)}
        assert formula.reads(state) and formula(np.int32(0), state) == (sign > 0)


def test_the_arrays_of_a_stack_stay_stacked(tmp_path):
    goals = np.int32([[0, 1], [2, 3]])
    formula = reloaded(Formula.of(Partial(reached, goals), [LIKE["cell"]], LIKE), tmp_path / "file")
    np.testing.assert_array_equal(
        jax.vmap(answers)(formula), (STATES["cell"] == goals[:, None]).any(2)
    )


def test_q_raises_if_terminal_could_not_be_saved(tmp_path):
    make, states, _ = PROBLEMS["largest"]
    policy = rr.load(DATA / "solve_largest.safetensors", simulator=make())["result"].policy
    looping = Partial(lambda h, state: jax.lax.while_loop(lambda it: it > 1, jnp.log, state[4]) > 0)
    reader = replace(policy.reader, terminal=looping)
    rr.save(tmp_path / "file", replace(policy, reader=reader))
    with pytest.raises(ValueError, match=r"load\(path, simulator=...\)"):
        rr.load(tmp_path / "file").q(0, states[0], 1)
