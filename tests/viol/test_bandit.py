import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.tree_util import Partial

import jaxrl_recover as rr
from tests.support import KEY, by_precision, compilations, largest_array
from tests.viol.watching import Watched, quiet, sparse_vector

DIM, ROUNDS = 60, 30
LEARNER, BALL, THETA = rr.viol.SparseLinear(DIM, 3), rr.Ball(DIM), sparse_vector(0, DIM)


def solve(reward, actions=BALL, key=KEY, **options):
    return rr.viol.bandit(key, reward, LEARNER, actions, rounds=ROUNDS, **options)


@pytest.mark.key
def test_finds_and_confirms_a_sparse_maximum():
    run = solve(lambda a: THETA @ a)
    assert run.ok and float(run.queries_to_reach(0.9)) < int(run.queries) == 2 * ROUNDS + 8
    np.testing.assert_allclose(run.action, THETA, atol=by_precision(1e-6, 1e-3))


@pytest.mark.slow
@given(seed=st.integers(0, 999), power=st.integers(-8, 8), offset=st.floats(-1000, 1000))
def test_finds_a_sparse_maximum_at_any_scale_and_counts_its_queries(seed, power, offset):
    theta = sparse_vector(seed, DIM)
    reward = Watched(lambda a: 10.0**power * (theta @ a + offset))
    run = solve(reward, key=jax.random.key(seed))
    assert run.ok
    np.testing.assert_allclose(run.action, theta, atol=1e-6)
    assert run.queries == len(reward.values) == 2 * ROUNDS + 8
    np.testing.assert_array_equal(run.rewards, reward.values[: 2 * ROUNDS : 2])
    first = next(i for i, a in enumerate(reward.points[::2]) if theta @ a >= 0.9)
    assert run.queries_to_reach(10.0**power * (0.9 + offset)) == 2 * first + 2
    assert run.queries_to_reach(10.0**power * (1.1 + offset)) == np.inf


@pytest.mark.slow
@quiet
@pytest.mark.parametrize("curvature", [False, True])
@given(seed=st.integers(0, 999), size=st.floats(0.01, 100), step=st.floats(1e-3, 1))
def test_float32_queries_lie_exactly_in_the_set(curvature, seed, size, step):
    reward = Watched(lambda a: sparse_vector(seed, DIM) @ a)
    options = {"step": step, "curvature": curvature, "dtype": "float32"}
    if curvature:
        run = solve(reward, rr.Ball(DIM, size), **options)
        assert np.linalg.norm(reward.points, axis=1).max() <= size
        assert run.queries == len(reward.points) == 4 * ROUNDS + 8
    else:
        low = size * np.random.default_rng(seed).normal(size=DIM)
        run = solve(reward, rr.Box(low, low + size), **options)
        assert np.all((low <= reward.points) & (reward.points <= low + size))
    assert run.action.dtype == run.rewards.dtype == np.float32


@pytest.mark.parametrize(
    ("fails_at", "failure"), [(1, np.nan), (7, np.inf), (12, np.nan), (63, -np.inf)]
)
@pytest.mark.usefixtures("unchecked")
def test_a_bad_reward_stops_the_run_and_keeps_the_history(fails_at, failure):
    reward = Watched(lambda a: THETA @ a, fails_at, failure)
    with pytest.warns(rr.RecoveryWarning, match="NON_FINITE") as caught:
        run = solve(reward)
    done = min((fails_at - 1) // 2, ROUNDS)
    assert caught[0].filename == __file__
    assert (run.status, run.rounds, run.queries) == (rr.Status.NON_FINITE, done, len(reward.values))
    assert run.queries == 2 * done + (8 if done == ROUNDS else 2)
    np.testing.assert_array_equal(run.rewards[:done], reward.values[: 2 * done : 2])
    assert np.isnan(run.rewards[done:]).all()
    assert np.isfinite(run.action).all()


@pytest.mark.slow
def test_the_compiled_loop_matches_ask_and_tell_and_is_compiled_once():
    calls = []

    @jax.custom_jvp
    def opaque(theta, action):
        jax.debug.callback(lambda a: calls.append(np.linalg.norm(a)), action)
        return theta @ action

    opaque.defjvp(lambda *_: pytest.fail("the reward was differentiated"))

    def reward(theta, action):
        return opaque(theta, action)

    solve(Partial(reward, sparse_vector(1, DIM)), key=jax.random.key(1))
    calls.clear()
    with compilations() as names:
        run = solve(Partial(reward, THETA))
    assert not names
    assert run.queries == len(calls)
    assert max(calls) <= 1

    search = rr.viol.AskTell(KEY, LEARNER, BALL, rounds=ROUNDS)
    while not search.done:
        search.tell((search.ask() @ THETA).tolist())
    np.testing.assert_allclose(search.result().rewards, run.rewards, atol=1e-9)
    assert (search.result().queries, search.result().status) == (run.queries, run.status)


def test_misuse_of_ask_and_tell_loses_nothing():
    search = rr.viol.AskTell(KEY, LEARNER, BALL, rounds=ROUNDS)
    with pytest.raises(RuntimeError, match="call ask"):
        search.tell([0, 0])
    points = search.ask()
    for bad, message in (([1], "each of the 2"), ([1, None], "None"), (["a", "b"], "real numbers")):
        with pytest.raises((TypeError, ValueError), match=message):
            search.tell(bad)
    search.ask()[:] = 7
    np.testing.assert_array_equal(search.ask(), points)
    search.tell([3, 4])
    with pytest.raises(RuntimeError, match="call ask"):
        search.tell([3, 4])
    assert repr(search) == "AskTell(rounds=1/30, queries=2)"
    assert (search.result().reward, search.result().ok) == (3, False)
    search.ask()
    search.tell([np.nan, 0])
    assert search.done
    with pytest.raises(RuntimeError, match="over"):
        search.ask()
    with pytest.warns(rr.RecoveryWarning, match="NON_FINITE"):
        assert search.result().rewards[0] == 3


@pytest.mark.slow
def test_under_vmap_failure_is_data_and_runs_can_be_saved(tmp_path):
    # Only the reward's closure is batched, so nothing in the arguments shows the vmap.
    def run_with(limit):
        return solve(lambda a: jnp.where(THETA @ a > limit, jnp.nan, THETA @ a))

    runs = jax.vmap(run_with)(jnp.array([2.0, 0.5]))
    assert runs.status.tolist() == [rr.Status.EXACT, rr.Status.NON_FINITE]
    assert runs.queries[1] == 2 * runs.rounds[1] + 2 < runs.queries[0]
    with pytest.raises(rr.RecoveryError, match=r"1 of 2 runs .* NON_FINITE"):
        runs.check()
    rr.save(tmp_path / "runs", runs)
    loaded = rr.load(tmp_path / "runs")
    assert repr(loaded).startswith("Run(1 EXACT, 1 NON_FINITE, reward=")
    np.testing.assert_allclose(loaded.theta["w"][0], THETA, atol=1e-9)


@pytest.mark.slow
@quiet
@given(seed=st.integers(0, 999), tail=st.floats(-6, 0))
def test_a_reward_outside_the_class_is_ok_only_near_its_maximum(seed, tail):
    theta = sparse_vector(seed, DIM) + 10**tail * np.random.default_rng(seed).normal(size=DIM)
    box = rr.Box(-np.ones(DIM), 1)
    run = solve(lambda a: theta @ a, box, key=jax.random.key(seed), step=0.05, dtype="float32")
    assert not run.ok or run.reward >= 0.97 * np.abs(theta).sum()
    assert run.ok or tail > -4.5


@pytest.mark.parametrize(
    ("reward", "status"),
    [(lambda a: 3, "UNDERDETERMINED"), (lambda a: THETA @ a - a @ a, "MISFIT")],
)
def test_says_why_nothing_is_confirmed(reward, status):
    with pytest.warns(rr.RecoveryWarning, match=status):
        assert not solve(reward).ok


@pytest.mark.slow
def test_an_unbounded_reward_stops_the_run():
    with pytest.warns(rr.RecoveryWarning, match="UNBOUNDED"):
        run = solve(lambda a: THETA @ a, rr.Unbounded(DIM), dtype="float32")
    assert run.rounds < ROUNDS


@pytest.mark.slow
@pytest.mark.parametrize("learner", [rr.viol.SparseLinear(10_000, 3), rr.viol.L1Network(10_000, 3)])
def test_memory_grows_with_neither_the_rounds_nor_the_square_of_the_dimension(learner):
    def run(key):
        return rr.viol.bandit(key, jnp.sum, learner, rr.Ball(10_000), rounds=100_000)

    assert largest_array(run, KEY) < 2000 * 10_000


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key": 0}, "key must be"),
        ({"reward": 1.0}, "reward must be a function"),
        ({"reward": lambda a: a}, "one number for one action"),
        ({"reward": lambda a: None}, "got None"),
        ({"reward": Partial(np.linalg.norm)}, "AskTell"),
        ({"learner": rr.TwoLayer(2)}, "learner must be"),
        ({"actions": rr.Finite(np.eye(DIM))}, "Finite has none"),
        ({"actions": rr.Ball(3)}, "dim 60, but actions have dim 3"),
        ({"rounds": 0}, "rounds must be at least 1"),
        ({"curvature": "yes"}, "curvature must be True or False"),
        ({"start": np.ones(DIM)}, "start must lie in"),
        ({"start": [0]}, "start must have shape"),
        ({"step": 2}, "step is relative"),
        ({"clip": (1, 2, 3)}, "clip must be a number or a pair"),
        ({"clip": -1}, "clip must be positive"),
        ({"tolerance": 0}, "tolerance must be positive"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"key": KEY, "reward": np.sum, "learner": LEARNER, "actions": BALL, "rounds": ROUNDS}
    with pytest.raises((TypeError, ValueError), match=message):
        rr.viol.bandit(**good | change)


@pytest.mark.slow
def test_lowers_for_cuda_with_full_precision_products():
    def run(key):
        problems = [rr.envs.sparse_bandit(key), rr.envs.concave_bandit(key)]
        problems.append(needle := rr.envs.needle_bandit(key, 200))
        runs = [rr.viol.bandit(key, p.reward, p.learner, p.actions, rounds=8) for p in problems]
        known = needle.reward, needle.learner.eta, needle.learner.thetas, needle.actions
        hill = rr.envs.hill_mdp(key)
        task = hill.simulator, rr.viol.neural_dynamics(hill.simulator), hill.policy
        return (
            runs,
            rr.baselines.model_ucb(key, *known, rounds=8, argmax=needle.argmax),
            rr.baselines.zero_order_ascent(key, needle.reward, needle.actions, rounds=8),
            rr.viol.rl(key, *task, reward=hill.reward, episodes=3),
        )

    text = jax.jit(run).trace(KEY).lower(lowering_platforms=("cuda",)).as_text()
    assert 0 < text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]")
    assert "callback" not in text
