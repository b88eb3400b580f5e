import sys
from collections import Counter

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.envs import GymState, from_gymnasium
from tests.support import KEY

gymnasium = pytest.importorskip("gymnasium")
Box, Discrete = gymnasium.spaces.Box, gymnasium.spaces.Discrete


class Doubling(gymnasium.Env):
    """s' = 2 s + a at the cost s^2 + a^2. From 1, over two levels, the best return is -3."""

    observation_space = action_space = Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(self, wall=np.inf, noise=0):
        self.wall, self.noise, self.resets = wall, noise, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.ended, self.resets = np.ones(1), False, self.resets + 1
        return self.state, {}

    def step(self, action):
        assert not self.ended
        cost = self.state @ self.state + action @ action
        self.state = 2 * self.state + action + self.noise * self.np_random.normal()
        self.ended = self.state[0] > self.wall
        return self.state, -cost, self.ended, False, {}


def get_state(env):
    return env.unwrapped.state


def set_state(env, state):
    vars(env.unwrapped).update(state=state, ended=False, steps_beyond_terminated=None)


ACCESS = dict(get_state=get_state, set_state=set_state)


def idle(h, state):
    return np.zeros(1)


def real_return(env, policy, horizon, start):
    env.reset(seed=0)
    env.unwrapped.state, total = np.array(start), 0
    for h in range(horizon):
        action = np.asarray(policy(h, GymState(get_state(env))), env.action_space.dtype)
        _, reward, terminated, truncated, _ = env.step(action[()])
        total += reward
        if terminated or truncated:
            break
    return total


@pytest.mark.slow
def test_plans_the_known_optimum_under_a_time_limit():
    sim = from_gymnasium(gymnasium.wrappers.TimeLimit(Doubling(), 2), **ACCESS)
    plan = rr.plan(KEY, sim, rr.Polynomial(2), labels="backup", samples=30)
    assert sim.horizon == 2 and plan.ok and plan.exact_argmax.all()
    assert real_return(Doubling(), plan.policy, 2, [1.0]) == pytest.approx(-3, abs=1e-10)
    ends = [sim.step(KEY, h, GymState([1.0]), np.zeros(1))[1].done for h in (1, 0, 0, 0, 1)]
    assert ends == [True, False, False, False, True]


@pytest.mark.slow
def test_without_set_state_it_plans_online_alone():
    env = Doubling()
    sim = from_gymnasium(env, horizon=2)
    with pytest.raises(ValueError, match="Use plan_online"):
        rr.plan(KEY, sim, rr.Polynomial(2))
    plan = rr.plan_online(KEY, sim, rr.Polynomial(2), explore_prefix=True)
    assert plan.ok
    assert real_return(Doubling(), plan.policy, 2, [1.0]) == pytest.approx(-3, abs=1e-9)
    old = sim.reset(KEY)
    sim.reset(KEY)
    with pytest.raises(Exception, match="only the latest state"):
        jax.block_until_ready(sim.step(KEY, 0, old, np.zeros(1)))


@pytest.mark.slow
@pytest.mark.parametrize("access", [ACCESS, {}], ids=["set_state", "live"])
def test_an_ended_episode_is_neither_stepped_nor_reset(access):
    env = Doubling(wall=3)
    sim = from_gymnasium(env, horizon=6, **access)
    env.resets = 0
    assert rr.evaluate(KEY, sim, idle, episodes=3).mean == -(1 + 4)
    assert env.resets == 3


@pytest.mark.slow
def test_own_features_reward_start_and_probes():
    sim = from_gymnasium(
        Doubling(),
        horizon=3,
        features=lambda h, states, actions: np.hstack([states * actions, actions, states + h]),
        reward=lambda h, states, actions, following: (following - states)[:, 0],
        probe_states=rr.Box(4, 5),
        probe_actions=rr.Box(-2, -1),
        start=3,
        value_range=(0, 9),
        **ACCESS,
    )
    assert rr.evaluate(KEY, sim, idle, 1).mean == 24 - 3
    assert sim.dim == 3 and sim.value_range == (0, 9) and not sim.affine
    slope = jax.jacfwd(sim.features, 2)(1, sim.reset(KEY), np.ones(1))
    np.testing.assert_allclose(slope[:, 0], [3, 1, 0], atol=1e-9)
    states, actions = jax.vmap(sim.probe, (0, None))(jax.random.split(KEY, 100), 0)
    assert np.all(np.abs(states.vector - 4.5) <= 0.5) and np.all(np.abs(actions + 1.5) <= 0.5)


@pytest.mark.slow
def test_noise_follows_the_key():
    sim = from_gymnasium(Doubling(noise=1), horizon=2, **ACCESS)
    first, again, other = (
        sim.step(jax.random.key(seed), 0, GymState([1.0]), np.zeros(1))[1].vector
        for seed in (0, 0, 1)
    )
    assert first == again != other
    with pytest.raises(ValueError, match="stochastic=False, but"):
        rr.plan(KEY, sim, rr.Polynomial(2))


@pytest.mark.slow
def test_equal_keys_meet_equal_noise():
    sim = from_gymnasium(Doubling(noise=1), horizon=2, stochastic=True, **ACCESS)

    def noise(key, action):
        return sim.step(key, 0, GymState([0.0]), action[None])[1].vector[0] - action

    keys = jax.random.split(KEY, 4)
    found = jax.vmap(jax.vmap(noise, (None, 0)), (0, None))(keys, np.arange(3.0))
    assert np.ptp(found, axis=1).max() < 1e-12 and len(np.unique(found[:, 0])) == 4
    # Checkpoints rely on the draws of distinct keys, which come in turn from the first.
    expected = np.random.default_rng(np.asarray(jax.random.key_data(keys[0]))).normal(size=4)
    np.testing.assert_allclose(jax.vmap(noise)(keys, np.zeros(4)), expected)
    # Each problem of a batch draws as it would alone.
    problems = keys[np.array([[3, 2, 1, 0], [0, 1, 2, 3], [0, 1, 2, 3]])]
    np.testing.assert_allclose(
        jax.vmap(jax.vmap(noise))(problems, np.zeros((3, 4)))[1:], [expected] * 2
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "random"),
    [
        ("Taxi", {}, False),
        ("Taxi", dict(is_rainy=True), True),
        ("FrozenLake8x8", {}, True),
        ("FrozenLake", dict(is_slippery=False), False),
        ("CliffWalking", dict(is_slippery=True), True),
    ],
)
@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_restored_toy_text_steps_as_the_environment_does(name, options, random):
    env, draws = gymnasium.make(name, **options).unwrapped, 600
    sim = from_gymnasium(gymnasium.make(name, **options), horizon=20, restore=True)
    assert sim.stochastic == random
    keys, rng = jax.random.split(KEY, draws), np.random.default_rng(0)
    starts = np.asarray(jax.jit(jax.vmap(sim.reset))(keys).vector, int)
    assert env.initial_state_distrib[starts].all()
    assert len(np.unique(starts)) > 0.8 * np.count_nonzero(env.initial_state_distrib)
    step = jax.jit(jax.vmap(sim.step, (0, None, None, None)))

    def real(state, action):
        env.s = state
        return env.step(action)[:3]

    env.reset(seed=0)
    for state, action in rng.integers([len(env.P), env.action_space.n], size=(12, 2)).tolist():
        env.s = state
        rewards, following = step(keys, 0, GymState.of(env), action)
        seen = sim.observe(1, following)[:, 0]
        ours = Counter(zip(seen.tolist(), rewards.tolist(), following.done.tolist(), strict=True))
        theirs = Counter(real(state, action) for _ in range(draws))
        assert ours.keys() == theirs.keys()
        assert all(abs(ours[it] - theirs[it]) < 0.12 * draws for it in ours)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reward", "earned"), [(None, -13), (lambda h, s, a, t: t[:, 0], sum(range(24, 36)) + 47)]
)
def test_a_toy_text_episode_ends_at_its_goal(reward, earned):
    sim = from_gymnasium(gymnasium.make("CliffWalking-v1"), horizon=20, restore=True, reward=reward)
    route = jax.numpy.array([0] + [1] * 11 + [2] * 8)
    assert rr.evaluate(KEY, sim, lambda h, state: route[h], 2).mean == earned


@pytest.mark.filterwarnings("ignore:.*latest versioned")
def test_toy_text_that_its_table_does_not_describe_is_refused():
    with pytest.raises(ValueError, match="BlackjackEnv: its state holds the dealer's card"):
        from_gymnasium(gymnasium.make("Blackjack"), horizon=5, restore=True)
    with pytest.raises(ValueError, match="TaxiEnv: its state holds a fickle passenger"):
        from_gymnasium(gymnasium.make("Taxi", fickle_passenger=True), restore=True)
    env = gymnasium.make("FrozenLake").unwrapped
    env.step = lambda action, step=env.step: step(3 - action)
    with pytest.raises(ValueError, match="table P, which lacks the outcome"):
        from_gymnasium(env, horizon=9, restore=True)


@pytest.mark.slow
def test_an_environment_may_seed_a_legacy_generator():
    class Legacy(Doubling):
        def reset(self, *, seed=None, options=None):
            np.random.RandomState(seed)
            return super().reset(seed=seed)

    assert rr.evaluate(KEY, from_gymnasium(Legacy(), horizon=1), idle, 5).mean == -1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule", "ends"),
    [
        ("CartPole-v1", lambda s: int(s[2] > 0), True),
        ("Pendulum-v1", lambda s: np.float32([np.sign(s[1])]), False),
        ("MountainCar-v0", lambda s: 2 * int(s[1] >= 0), True),
        ("MountainCarContinuous-v0", lambda s: np.float32([1 if s[1] >= 0 else -1]), True),
        ("Acrobot-v1", lambda s: 2 * int(s[3] > 0), True),
    ],
)
def test_restored_steps_are_those_of_an_episode_left_alone(name, rule, ends):
    env = gymnasium.make(name, max_episode_steps=150)
    env.reset(seed=0)
    rows, ended = [], False
    while not ended:
        state = np.array(env.unwrapped.state, float)
        observation, reward, terminated, truncated, _ = env.step(rule(state))
        ended = terminated or truncated
        rows.append((state, rule(state), observation, reward, ended))
    assert terminated == ends
    # Backwards, so that no step can lean on the one before it.
    states, actions, observations, rewards, done = map(np.array, zip(*rows[::-1], strict=True))
    sim = from_gymnasium(
        gymnasium.make(name, max_episode_steps=150),
        restore=True,
        probe_states=rr.Finite(states),
        dtype="float64",
    )

    def step(h, vector, action):
        reward, following = sim.step(KEY, h, GymState(vector), action)
        return sim.observe(h + 1, following), reward, following.done

    levels = np.where(done, len(rows) - 1, 0)
    found = jax.jit(jax.vmap(step))(levels, states, actions)
    for ours, theirs in zip(found, (observations, rewards, done), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert sim.horizon == 150 and not sim.sequential and sim.default_budget == 1_000_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("Ant-v5", "Humanoid-v5", "HumanoidStandup-v5", "HalfCheetah-v5", "Hopper-v5"),
        *("Walker2d-v5", "Swimmer-v5", "Reacher-v5", "Pusher-v5", "InvertedPendulum-v5"),
        *("InvertedDoublePendulum-v5", "Reacher-v4"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*out of date")
def test_restored_mujoco_steps_are_those_of_an_episode_left_alone(name):
    env = gymnasium.make(name)
    env.reset(seed=0), env.action_space.seed(0)
    rows, ended = [], False
    while not ended and len(rows) < 30:
        state, action = GymState.of(env).vector, env.action_space.sample()
        _, reward, ended, _, _ = env.step(action)
        rows.append((state, action, env.unwrapped.state_vector(), reward, ended))
    states, actions, *expected = map(np.array, zip(*rows[::-1], strict=True))
    options = dict(horizon=30, probe_states=rr.Finite(states), dtype="float64")
    sim = from_gymnasium(gymnasium.make(name), restore=True, **options)

    def step(vector, action):
        reward, following = sim.step(KEY, 0, GymState(vector), action)
        return sim.observe(1, following), reward, following.done

    for ours, theirs in zip(jax.jit(jax.vmap(step))(states, actions), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("NormalizeObservation", ()),
        ("NormalizeReward", ()),
        ("FrameStackObservation", (3,)),
        ("DelayObservation", (2,)),
        ("StickyAction", (0.25,)),
        ("TimeAwareObservation", ()),
    ],
)
@pytest.mark.parametrize("access", [ACCESS, dict(restore=True)], ids=["set_state", "restore"])
def test_a_wrapper_that_keeps_state_is_refused_by_name(name, arguments, access):
    env = getattr(gymnasium.wrappers, name)(gymnasium.make("CartPole-v1"), *arguments)
    with pytest.raises(ValueError, match=f"^(restore=True cannot restore )?the wrapper {name}"):
        from_gymnasium(env, horizon=20, **access)


@pytest.mark.parametrize("x64", [False, True])
def test_action_bounds_round_inwards_in_float32(x64):
    space = Box(np.array([-0.4, 0.7, 0.25]), np.array([0.4, 1.1, 0.25]), dtype=np.float64)
    with jax.enable_x64(x64):
        actions = from_gymnasium(with_actions(space), horizon=1, dtype="float32").actions
    for ours, theirs in ((actions.low, space.low), (actions.high, space.high)):
        assert ours.dtype == np.float32 and space.contains(np.asarray(ours))
        np.testing.assert_allclose(ours, theirs, rtol=2e-7)


@pytest.mark.slow
def test_a_nan_action_never_reaches_the_environment():
    env = Doubling()
    sim = from_gymnasium(env, horizon=2, **ACCESS)
    assert np.isnan(rr.evaluate(KEY, sim, lambda h, state: np.full(1, np.nan), 1).mean)
    assert np.isfinite(env.state).all()


def test_an_exception_arrives_as_it_was_raised():
    env, error = Doubling(), OSError("the user's own")

    def step(action):
        raise error

    sim = from_gymnasium(env, horizon=2)
    env.step = step
    with pytest.raises(OSError) as caught:
        rr.evaluate(KEY, sim, idle, 2)
    assert caught.value is error


def test_discrete_actions_earn_what_the_environment_pays():
    start = [0, 0, 0.01, 0]
    sim = from_gymnasium(gymnasium.make("CartPole-v1"), horizon=60, start=start, **ACCESS)

    def policy(h, state):
        return (state.vector[2] > 0).astype(int)

    expected = real_return(gymnasium.make("CartPole-v1"), policy, 60, start)
    assert rr.evaluate(KEY, sim, policy, 3).mean == expected < 60
    np.testing.assert_allclose(sim.features(0, sim.reset(KEY), 1), [*start, 1])


@pytest.mark.slow
def test_an_integer_state_stays_one():
    sim = from_gymnasium(
        gymnasium.make("FrozenLake-v1", is_slippery=False),
        horizon=8,
        get_state=lambda env: env.unwrapped.s,
        set_state=lambda env, state: setattr(env.unwrapped, "s", state),
    )
    route = jax.numpy.array([1, 1, 2, 1, 2, 2, 0, 0])
    assert rr.evaluate(KEY, sim, lambda h, state: route[h], 2).mean == 1


@pytest.mark.slow
def test_pendulum_is_balanced_by_a_plan_that_is_not_ok():
    probes = rr.Box([-0.2, -0.5], [0.2, 0.5])
    sim = from_gymnasium(gymnasium.make("Pendulum-v1"), horizon=100, probe_states=probes, **ACCESS)
    with pytest.warns(rr.RecoveryWarning):
        plan = rr.plan(KEY, sim, rr.Polynomial(2), labels="backup", samples=200)
    assert not plan.ok
    assert real_return(gymnasium.make("Pendulum-v1"), plan.policy, 100, [0.2, 0]) >= -0.35


@pytest.mark.parametrize(
    ("name", "setter"),
    [
        ("Pendulum-v1", lambda env, state: setattr(env, "state", state)),  # On the wrapper.
        ("Pendulum-v1", lambda env, state: env.unwrapped.state.put(0, state[0])),
        ("CartPole-v1", lambda env, state: setattr(env.unwrapped, "state", state)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*already returned terminated")
def test_replay_finds_what_set_state_leaves_out(name, setter):
    with pytest.raises(ValueError, match="do not replay"):
        from_gymnasium(gymnasium.make(name), horizon=50, get_state=get_state, set_state=setter)


def with_actions(space):
    env = Doubling()
    env.action_space = space
    return env


def test_discrete_actions_may_start_anywhere():
    sim = from_gymnasium(with_actions(Discrete(3, start=-1)), horizon=1)
    assert sim.actions.array.tolist() == [-1, 0, 1]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pendulum-v1", {}, "env must be one gymnasium.Env"),
        (gymnasium.wrappers.Autoreset(Doubling()), {}, "must not reset by itself"),
        (gymnasium.wrappers.TimeLimit(Doubling(), 1), {}, "horizon must be at most 1"),
        (with_actions(Box(0, np.inf)), {}, "action space must be Discrete, or a Box"),
        (Doubling(), dict(horizon=None), "horizon must be given"),
        (Doubling(), dict(get_state=get_state), "must be given together"),
        (Doubling(), dict(restore=True), "knows CartPole, .* but env is a Doubling"),
        (Doubling(), ACCESS | dict(restore=True), "give one or the other"),
        (
            gymnasium.wrappers.ClipReward(gymnasium.make("Pendulum-v1"), -1, 0),
            dict(restore=True),
            "cannot restore the wrapper ClipReward",
        ),
        (Doubling(), dict(start=1), "need get_state and set_state"),
        (Doubling(), ACCESS | dict(get_state=vars), "get_state must return one array"),
        (Doubling(), ACCESS | dict(start=[1, 2]), "start must hold 1 numbers"),
        (Doubling(), ACCESS | dict(probe_states=rr.Ball(2)), "probe_states must have length 1"),
        (Doubling(), ACCESS | dict(probe_states=(0, 1)), "probe_states must be Finite, Ball"),
        (with_actions(Box(0, 1)), ACCESS | dict(probe_actions=rr.Box(0, 2)), "must lie within"),
        (Doubling(), dict(features=lambda h, s, a: s[0]), "features must return vectors of shape"),
    ],
)
def test_bad_arguments_are_named(env, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        from_gymnasium(env, **dict(horizon=2) | options)


def test_a_missing_gymnasium_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"jaxrl_recover\[gym\]"):
        from_gymnasium(Doubling(), horizon=1)


class Drifting(gymnasium.Env):
    """Two entries that wander, and a coin that is tossed once. `show` gives the observation."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)

    def __init__(self, show):
        self.show = show

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = np.append(self.np_random.normal(size=2), self.np_random.integers(2))
        return self.show(self.state, self.np_random), {}

    def step(self, action):
        self.state = self.state + np.append(0.3 * self.np_random.normal(size=2), 0)
        return self.show(self.state, self.np_random), action == self.state[2], False, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("show", "hidden"),
    [
        (lambda s, rng: np.float32(2 * s[::-1] + 1), False),
        (lambda s, rng: np.array([np.cos(3 * s[0]), np.sin(3 * s[0]), *s[1:]]), True),
        (lambda s, rng: np.array([np.cos(s[0]), np.sin(s[0]), *s[1:]]), False),
        (lambda s, rng: np.array([np.exp(s[0]), s[1] ** 3 + s[0], s[2]]), False),
        (lambda s, rng: s[:2], True),
        (lambda s, rng: s[1:], True),
        (lambda s, rng: np.round(s), True),
        (lambda s, rng: s + 0.01 * rng.normal(size=3), True),
    ],
    ids=["affine", "aliased", "angle", "curved", "coin", "masked", "rounded", "noisy"],
)
def test_a_hidden_state_is_told_from_one_that_is_shown_in_another_form(show, hidden):
    sim = from_gymnasium(Drifting(show), horizon=10, **ACCESS)
    assert (jax.eval_shape(sim.reset, KEY).observation is not None) == hidden


@pytest.mark.slow
def test_a_policy_sees_only_the_observation_of_a_hidden_state():
    env = Drifting(lambda s, rng: (s[0], {"second": s[1]}))
    env.observation_space = gymnasium.spaces.Tuple(
        [Box(-9, 9, ()), gymnasium.spaces.Dict(second=Box(-9, 9, ()))]
    )
    sim = from_gymnasium(env, horizon=2, reward=lambda h, s, a, t: t[:, -1], **ACCESS)

    @jax.jit
    def visit(key):
        states = [sim.reset(key), sim.probe(key, 0)[0]]
        reward, following = sim.step(key, 0, states[0], 1)
        return reward, [
            (it.vector, sim.observe(0, it), sim.features(0, it, 1)) for it in (*states, following)
        ]

    reward, visits = visit(KEY)
    for vector, seen, features in jax.device_get(visits):
        assert seen.tolist() == vector[:2].tolist() and features.tolist() == [*seen, 1]
    assert reward == visits[0][0][2]
    with pytest.raises(ValueError, match="hidden=False"):
        from_gymnasium(env, horizon=2, start=[0, 0, 1], **ACCESS)
    assert from_gymnasium(env, horizon=2, start=[0, 0, 1], hidden=False, **ACCESS).dim == 4
