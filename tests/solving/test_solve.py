import contextlib
import io
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import chex
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.storage.checkpoint import Checkpoint
from tests.support import KEY

STATES, ACTIONS, HORIZON = 6, 3, 5
RNG = np.random.default_rng(0)
REWARDS = RNG.uniform(size=(HORIZON, STATES, ACTIONS))
MOVES = RNG.dirichlet(np.full(STATES, 0.5), (STATES, ACTIONS))  # The last state is terminal.


def table_q(policy=None):
    """By dynamic programming: the optimal Q, or that of a table of actions."""
    q, value = np.zeros_like(REWARDS), np.zeros(STATES)
    for h in reversed(range(HORIZON)):
        q[h, :-1] = (REWARDS[h] + MOVES @ value)[:-1]
        value = q[h].max(axis=1) if policy is None else q[h, range(STATES), policy[h]]
    return q


@pytest.fixture(scope="module")
def table():
    """A pytree state of integers, with a key in it, and noise that is not declared."""

    def step(key, h, state, action):
        place = jax.random.choice(key, STATES, p=jnp.asarray(MOVES)[state["place"], action])
        return jnp.asarray(REWARDS)[h, state["place"], action], {**state, "place": place}

    sim = rr.Simulator(
        horizon=HORIZON,
        actions=rr.Finite(range(ACTIONS)),
        step=step,
        reset=lambda key: {"place": 0, "key": key},
        terminal=lambda h, state: state["place"] == STATES - 1,
    )
    return sim, rr.solve(KEY, sim, samples=512, width=12)


@pytest.fixture(scope="module")
def answers(table):
    """The policy's action, and its Q of every action, on each level and in each state."""
    _, result = table

    def at(h, place):
        state = {"place": place, "key": KEY}
        q = jax.vmap(lambda action: result.q(h, state, action))(jnp.arange(ACTIONS))
        return result.policy(h, state), q

    everywhere = jax.jit(jax.vmap(jax.vmap(at, (None, 0)), (0, None)))
    return jax.device_get(everywhere(np.arange(HORIZON), np.arange(STATES)))


@pytest.mark.key
def test_a_noisy_table_is_solved_and_truly_reported(table, answers):
    (_, result), (actions, _) = table, answers
    earned = table_q(actions)[0, 0, actions[0, 0]]
    assert earned > table_q()[0, 0].max() - 0.005
    assert abs(float(result.value.mean) - earned) < 4 * float(result.value.stderr) < 0.01
    assert float(result.predicted) == pytest.approx(earned, abs=0.05)


def test_q_is_near_the_truth_and_the_policy_maximises_it(answers):
    actions, q = answers
    assert np.abs(q - table_q())[1:].mean() < 0.03
    np.testing.assert_array_equal(q[:, -1], 0)
    np.testing.assert_array_equal(q.argmax(axis=2)[:, :-1], actions[:, :-1])


@pytest.mark.slow
def test_a_batch_and_the_visited_states_get_the_answers_of_single_calls(table, answers):
    (_, result), (actions, q) = table, answers
    np.testing.assert_array_equal(result.policy(2, {"place": range(STATES)}), actions[2])
    assert result.table(0).place.tolist() == [0]
    found = result.table(2)
    assert list(found) == ["place", "action", "value"] and found.place.tolist() == [0, 1, 2, 3, 4]
    np.testing.assert_array_equal(found.action, actions[2, :-1])
    np.testing.assert_allclose(found.value, q[2, range(STATES), actions[2]][:-1], rtol=1e-5)


def test_the_result_claims_no_more_than_it_measured(table, answers):
    (_, result), (actions, _) = table, answers
    assert result.status == rr.Status.APPROXIMATE == 10
    gap, bound = jax.device_get((result.gap, result.bound))
    loss = table_q()[0, 0].max() - table_q(actions)[0, 0, actions[0, 0]]
    assert not result.ok and loss - 3 * gap.stderr <= gap.mean < 0.05
    assert bound.mean + 3 * bound.stderr > table_q()[0, 0].max()
    assert f"{float(result.value.mean):.6g}" in repr(result)
    with pytest.raises(rr.RecoveryError, match="no claim that it is optimal"):
        result.check()


def test_the_policy_explains_a_bad_level_or_state(table):
    _, result = table
    with pytest.raises(ValueError, match="h must be a level from 0 to 4"):
        result.policy(HORIZON, {"place": 0, "key": KEY})
    with pytest.raises(ValueError, match="state must have shape"):
        result.policy(0, 0)


@pytest.mark.slow
def test_a_box_in_float32_far_from_the_origin_matches_riccati():
    horizon, origin = 12, 1000.0

    def step(key, h, x, push):
        return -((x - origin) ** 2) - push[0] ** 2, x + push[0]

    def reset(key):
        return origin + jax.random.uniform(key, minval=-1)

    with jax.enable_x64(False):
        sim = rr.Simulator(horizon=horizon, actions=rr.Box(-1, 1), step=step, reset=reset)
        result = rr.solve(KEY, sim, samples=512, width=16)
        pushes = [float(result.policy(0, origin + x)[0]) for x in (-0.8, 0.5)]
    curvature = 0
    for _ in range(horizon):
        gain = curvature / (1 + curvature)
        curvature = 1 + gain
    assert result.value.mean.dtype == np.float32
    assert abs(result.value.mean + curvature / 3) < 0.02 * curvature / 3 + 3 * result.value.stderr
    np.testing.assert_allclose(pushes, [0.8 * gain, -0.5 * gain], atol=0.06)


@pytest.mark.slow
def test_a_saved_policy_runs_in_a_new_process_with_no_simulator(table, answers, tmp_path):
    _, result = table
    rr.save(tmp_path / "result", result)
    code = "import jaxrl_recover as rr; policy = rr.load('result').policy; "
    code += "print([int(policy(1, {'place': it})) for it in range(5)])"
    shown = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert shown.strip() == str(answers[0][1, :5].tolist())


class Walk:
    """In NumPy: a noisy walk is paid for being near 2. It counts its steps, and can fail."""

    def __init__(self, goal=2.0):
        self.goal, self.steps, self.fails_after = goal, 0, np.inf
        self.sim = rr.envs.from_numpy(
            horizon=4,
            actions=rr.Finite([-1.0, 0.0, 1.0]),
            step=self.step,
            reset=lambda rng, n: np.zeros(n),
            stochastic=True,
        )
        self.steps = 0

    def step(self, rng, h, x, move):
        self.steps += len(x)
        x = x + move + 0.1 * rng.normal(size=len(x))
        return np.where(self.steps > self.fails_after, np.nan, -np.abs(x - self.goal)), x

    def solve(self, **options):
        self.steps = 0
        return rr.solve(KEY, self.sim, **{"budget": 200_000, "width": 8, **options})


class Finished(NamedTuple):
    """A whole run of the walk: its result, its true steps, its checkpoint and what it printed."""

    walk: Walk
    result: rr.SolveResult
    steps: int
    path: Path
    printed: str


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    walk, path = Walk(), tmp_path_factory.mktemp("walk") / "run.safetensors"
    with contextlib.redirect_stderr(io.StringIO()) as screen:
        result = walk.solve(checkpoint=path, progress=True)
    return Finished(walk, result, walk.steps, path, screen.getvalue())


def assert_same(result, other):
    chex.assert_trees_all_equal(jax.tree.leaves(result), jax.tree.leaves(other))


@pytest.mark.slow
def test_every_step_is_counted_and_within_the_budget(finished):
    walk, result = finished.walk, finished.walk.solve()
    assert 100_000 < walk.steps == result.steps <= 200_000
    assert_same(result, finished.result)  # A checkpoint changes nothing.
    assert re.search(r"Solving by Backward: +\d+%", finished.printed)
    walk.steps = 0
    assert [result.policy(0, 0.0), result.policy(1, 1.0), result.policy(2, 2.0)] == [1, 1, 0]
    assert result.q(3, 2.0, -1.0) == pytest.approx(-1, abs=0.1)
    assert walk.steps == 0


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.25, 0.7])
def test_a_nan_is_named_and_the_run_resumes_to_the_same_result(
    finished, share, tmp_path, monkeypatch
):
    walk, path = finished.walk, tmp_path / "run.safetensors"
    monkeypatch.setattr(Checkpoint, "work_per_write", 0)
    monkeypatch.setattr(walk, "fails_after", share * finished.steps)
    with pytest.raises(ValueError, match=r"NaN or infinite (at|near) level \d, for the action"):
        walk.solve(checkpoint=path)
    walk.fails_after = np.inf
    # The second finds the passes finished, and takes only the pilot and the measurement again.
    for least in (share / 2, 0.5):
        saved = rr.load(path)["position"]
        done = saved["position"]["steps"] + saved["state"]["steps"]
        assert_same(walk.solve(checkpoint=path), finished.result)
        assert done > least * finished.steps and walk.steps < 1.15 * finished.steps - done


@pytest.mark.slow
def test_a_larger_budget_adds_passes_and_loses_no_work(finished, tmp_path, monkeypatch):
    walk, first = finished.walk, finished.result
    whole, broken = (shutil.copy(finished.path, tmp_path / name) for name in ("whole", "broken"))
    more = walk.solve(checkpoint=whole, budget=500_000)
    taken, passes = walk.steps, len(first.pass_values)
    assert len(more.pass_values) > passes
    np.testing.assert_array_equal(more.pass_values[:passes], first.pass_values)
    assert first.steps < more.steps <= 500_000 and taken < more.steps - first.steps / 2
    assert more.value.mean > first.value.mean - 4 * first.value.stderr
    monkeypatch.setattr(walk, "fails_after", taken / 2)
    with pytest.raises(ValueError, match="NaN or infinite"):
        walk.solve(checkpoint=broken, budget=500_000)
    walk.fails_after = np.inf
    assert_same(walk.solve(checkpoint=broken, budget=500_000), more)
    with pytest.raises(ValueError, match="budget was 500000, and is now 200000"):
        walk.solve(checkpoint=whole)


@pytest.mark.slow
def test_another_runs_checkpoint_is_refused_and_kept(finished, monkeypatch):
    walk, path = finished.walk, finished.path
    saved = path.read_bytes()
    with pytest.raises(ValueError, match="width was 8, and is now 9"):
        walk.solve(checkpoint=path, width=9)
    monkeypatch.setattr(walk, "goal", 3.0)
    with pytest.raises(ValueError, match="another simulator"):
        walk.solve(checkpoint=path)
    assert path.read_bytes() == saved


def counter(**changes):
    fields = {"step": lambda key, h, state, action: (1.0 * action, state + action)}
    fields |= {"horizon": 10, "actions": rr.Finite([0, 1]), "reset": lambda key: jnp.zeros(2)}
    return rr.Simulator(**fields | changes)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"budget": 100}, r"budget must be at least about [\d,]+ steps.*got 100"),
        ({}, {"budget": 2000, "samples": 1000}, "one pass with samples=1,000"),
        ({}, {"samples": 10**9}, "samples must be at most"),
        ({}, {"width": 10**6}, "width must be at most"),
        ({}, {"epsilon": -0.1}, "epsilon must be positive"),
        ({"horizon": 10**7}, {}, "horizon times the numbers in a state"),
        (
            {"actions": rr.Unbounded(2), "step": lambda k, h, s, a: (0.0, s)},
            {"width": 4},
            "Box or Ball",
        ),
        ({}, {"method": rr.Pathwise()}, "Finite actions have no slope"),
        ({"step": lambda k, h, s, a: (0.0, jnp.append(s, a))}, {}, "shaped like reset's"),
        ({"step": lambda k, h, s, a: (0.0, jnp.log(s - 1))}, {}, "NaN or infinite at level 1"),
        ({"step": lambda k, h, s, a: (jnp.nan, s)}, {}, "NaN or infinite at level 0"),
        ({"observe": lambda h, s: s / h}, {}, "observation is NaN or infinite at level 0"),
        ({"step": lambda k, h, s, a: (0.0, s), "reset": lambda key: ()}, {}, "holds a number"),
        ({"terminal": lambda h, s: s[0] == 0}, {}, "nothing to solve"),
        ({"sequential": True}, {}, "restore=True"),
    ],
)
def test_bad_input_names_its_cause(changes, options, message):
    with pytest.raises(ValueError, match=message):
        rr.solve(KEY, counter(**changes), **options)


def test_tracing_is_refused():
    with pytest.raises(TypeError, match="cannot run under jit"):
        jax.jit(lambda key: rr.solve(key, counter()))(KEY)


@pytest.mark.slow
def test_a_huge_penalty_forbids_an_action_without_hiding_the_others():
    def step(key, h, state, amount):
        stock, nothing = state
        return jnp.where(amount > stock, -1e30, amount**0.5), (
            jnp.maximum(stock - amount, 0),
            nothing,
        )

    with jax.enable_x64(False):
        start = 8, jnp.zeros(0)
        sim = counter(horizon=4, actions=rr.Finite(range(5)), step=step, reset=lambda key: start)
        result = rr.solve(KEY, sim, samples=512)
    assert result.value.mean == pytest.approx(4 * 2**0.5)


@pytest.mark.slow
def test_one_level_on_a_ball_with_a_checkpoint(tmp_path):
    def step(key, h, state, action):
        return 1e-25 * (state @ action), state

    reset = jax.tree_util.Partial(lambda size, key: size * jax.random.normal(key, (2,)), 1.0)
    sim = counter(horizon=1, actions=rr.Ball(2), step=step, reset=reset)
    result = rr.solve(KEY, sim, samples=512, checkpoint=tmp_path / "run")
    np.testing.assert_allclose(result.policy(0, [0.6, -0.8]), [0.6, -0.8], atol=0.05)


@pytest.mark.slow
def test_a_probe_shows_what_random_episodes_cannot_find():
    """Only one sequence in 2^16 reaches the prize, and any wrong action ends the episode."""
    code = jnp.asarray(np.random.default_rng(1).integers(2, size=16))

    def step(key, h, state, action):
        right = state & (action == code[h])
        return jnp.where(h == 15, 10.0 * right, 0.1 * (action != code[h])), right

    sim = counter(horizon=16, step=step, reset=lambda key: True, probe=lambda key, h: (True, 0))
    assert rr.solve(KEY, sim, samples=256, width=8).value.mean == pytest.approx(10)


@pytest.mark.slow
@pytest.mark.optimized
def test_gymnasiums_cartpole_stays_up_in_a_fresh_environment(tmp_path):
    sim = rr.envs.from_gymnasium(gymnasium.make("CartPole-v1"), restore=True, horizon=100)
    rr.save(tmp_path / "result", result := rr.solve(KEY, sim, budget=300_000))
    loaded, whole = (rr.load(tmp_path / "result", simulator=it).policy for it in (None, sim))
    env = gymnasium.make("CartPole-v1")
    seen, _ = env.reset(seed=0)
    for h in range(100):
        action = loaded(h, seen)
        assert action == result.policy(h, seen) == result.policy(h, rr.envs.GymState(seen))
        assert action == whole(h, seen) == whole(h, rr.envs.GymState(seen))
        seen, _, fell, *_ = env.step(int(action))
        assert not fell
    assert result.value.mean > 98
