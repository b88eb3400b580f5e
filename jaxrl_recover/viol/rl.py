"""ViOL for reinforcement learning: learn the dynamics online, and ascend a policy on them."""

from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxrl_recover import inputs
from jaxrl_recover._jax import PyTree, compiled, raises_host_errors, replace
from jaxrl_recover.inputs import FloatType, Scalar
from jaxrl_recover.mdp.layout import Layout
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    Simulator,
    State,
    check_finite_and_unmasked,
    check_simulator,
    conform,
    expect_shape,
    find_signature,
    is_terminal,
    result_of,
)
from jaxrl_recover.mdp.snapshot import snapshot
from jaxrl_recover.mdp.traced import traced
from jaxrl_recover.numerics.arrays import all_finite, choose, is_float, take
from jaxrl_recover.status import Status, first_status
from jaxrl_recover.viol.feedback import Episode, predict
from jaxrl_recover.viol.learners import (
    Belief,
    Learner,
    Theta,
    as_learner,
    diverged,
    most_likely,
    snapshot_learner,
)
from jaxrl_recover.viol.policy import GaussianPolicy, improve
from jaxrl_recover.viol.region import Region, as_region, nearest_member, tighten
from jaxrl_recover.viol.results import PolicyRun, warn_unless_ok

KnownReward = Callable[[jax.Array, State, jax.Array, State], jax.Array]
"""(h, state, action, next_state) -> scalar"""
_Transition = Callable[[jax.Array, State, jax.Array], tuple[Scalar, State]]
"""(h, state, action) -> (reward, next_state)"""

_CONFIRMATIONS = 3  # The last episodes, which the model must have predicted.


@raises_host_errors
def rl(
    key: jax.Array,
    sim: Simulator,
    learner: Learner,
    policy: GaussianPolicy,
    *,
    reward: KnownReward,
    episodes: int,
    samples: int = 32,
    tolerance: Scalar = 0.01,
    dtype: FloatType = None,
) -> PolicyRun:
    """Find a locally best policy from real episodes, by ViOL (Dong, Yang and Ma, 2021).

    After each episode the learner suffers sum_h |eta(theta, s_h, a_h) - s_{h+1}|^2, and the
    policy climbs its mean return under the learner's mixture.

    Args:
        key: A JAX random key.
        sim: The real problem. Its `step` runs only in the episodes and is never differentiated.
            States are pytrees of floats, and `features` is not used.
        learner: Its eta is (theta, state, action) -> next state.
        policy: The class of policies, and the first one.
        reward: (h, state, action, next_state) -> scalar, the known reward, in JAX.
        episodes: How many real episodes to run.
        samples: Virtual episodes in the estimate of a policy's return.
        tolerance: The relative prediction error and virtual gain that an `ok` run may have.
        dtype: None is the coarsest float type in `sim`, `learner` and `policy`.

    Examples:
        >>> problem = rr.envs.hill_mdp(key, dim=4, models=10)
        >>> sim, learner, policy = problem.simulator, problem.learner, problem.policy
        >>> run = rr.viol.rl(key, sim, learner, policy, reward=problem.reward, episodes=8)
        >>> bool(problem.value(run.policy.psi) > problem.value(policy.psi))
        True

    References:
        Dong, Yang and Ma (2021).
    """
    check_simulator(sim)
    check_finite_and_unmasked(sim, "viol.rl")
    if sim.discount != 1:
        raise ValueError("viol.rl takes no discount. Multiply the reward by discount ** h instead.")
    as_region("sim.actions", sim.actions)
    if sim.sequential:
        raise ValueError("sim must not be sequential: virtual episodes need its start states")
    if not isinstance(policy, GaussianPolicy):
        raise TypeError(f"policy must be a rr.viol.GaussianPolicy, got {policy!r:.200}")
    if policy.horizon not in (None, sim.horizon):
        raise ValueError(f"policy has horizon {policy.horizon}, but sim has {sim.horizon}")
    inputs.check_share("tolerance", tolerance)
    learner, reward = as_learner(learner), inputs.as_function("reward", reward)
    counts = inputs.as_count("episodes", episodes), inputs.as_count("samples", samples)
    dtype = inputs.as_dtype(dtype, *inputs.dtypes_in(sim, learner, policy))
    sim = snapshot(sim, dtype)
    learner, policy, reward = _snapshot_functions(sim, learner, policy, reward, counts[0], dtype)
    run = _learn(inputs.as_key(key), sim, learner, policy, reward, tolerance, *counts, dtype)
    return warn_unless_ok(run)


def _snapshot_functions(
    sim: Simulator,
    learner: Learner,
    policy: GaussianPolicy,
    reward: KnownReward,
    episodes: int,
    dtype: DTypeLike,
) -> tuple[Learner, GaussianPolicy, KnownReward]:
    """Return the learner, the policy and the reward, with their functions traced anew."""
    state, action = _state_and_action(sim, dtype)
    step = Episode(state, action, state, cast(jax.Array, jax.ShapeDtypeStruct((), bool)))
    example = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((sim.horizon, *leaf.shape), leaf.dtype), step
    )
    psi = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), policy.psi)
    mean = traced("mean", policy.mean, psi, LEVEL, state)
    project = None if policy.project is None else traced("project", policy.project, psi)
    return (
        snapshot_learner(learner, example, episodes, state, action),
        replace(policy, mean=mean, project=project, layout=Layout.of(state)),
        traced("reward", reward, LEVEL, state, action, state),
    )


def _state_and_action(sim: Simulator, dtype: DTypeLike) -> PyTree:
    """Return the shape structs of a state and an action, in the working type."""
    state, action, _ = find_signature(sim, dtype)
    if not all(map(is_float, jax.tree.leaves(state))):
        raise TypeError("sim's states must hold only floats, so that a model can predict them")
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), (state, action))


class _LoopState(NamedTuple):
    run: PolicyRun
    belief: Belief
    settled: Bool[Array, ""]  # The last ascent found nothing that matters.


@compiled("episodes", "samples", "dtype", "starts")
def _learn(
    key: jax.Array,
    sim: Simulator,
    learner: Learner,
    policy: GaussianPolicy,
    reward: KnownReward,
    tolerance: Scalar,
    episodes: int,
    samples: int,
    dtype: DTypeLike,
    starts: int = 3,
) -> PolicyRun:
    """Run the episodes and judge the result. Each ascent of the policy has `starts` starts."""
    setting = _episode_setting(sim, learner, reward, dtype)
    psi = policy.psi if policy.project is None else policy.project(policy.psi)
    policy = replace(policy, psi=jax.tree.map(lambda leaf: leaf.astype(dtype), psi))
    example_key, init_key, loop_key = jax.random.split(key, 3)

    def play(
        key: jax.Array, move: _Transition, policy: GaussianPolicy
    ) -> tuple[jax.Array, Episode]:
        reset_key, noise_key = jax.random.split(key)
        draws = jax.random.normal(noise_key, (sim.horizon, setting.actions.dim), dtype)
        return setting.play(move, policy, setting.reset(reset_key), draws)

    def run_episode(progress: _LoopState) -> _LoopState:
        run, belief, _ = progress
        keys = jax.random.split(jax.random.fold_in(loop_key, run.episodes), 5)
        rewards, episode = play(keys[0], Partial(setting.real_step, keys[1]), run.policy)
        error = _prediction_error(setting, belief, run.policy, rewards, episode).astype(dtype)
        learned = learner.update(keys[2], belief, episode)
        objective = _virtual_return(keys[3], setting, learned, samples)
        improved = improve(keys[4], objective, run.policy, starts)
        first, before, after = map(objective, (policy, run.policy, improved))
        finite = all_finite((rewards, episode))
        status = first_status(
            (~finite, Status.NON_FINITE),
            (diverged(learner, learned) | ~all_finite((after, improved.psi)), Status.NOT_CONVERGED),
            otherwise=run.status,
        )
        running = status == run.status
        belief, psi = choose(running, (learned, improved.psi), (belief, run.policy.psi))
        logs, entries = (run.psis, run.returns, run.errors), (psi, rewards.sum(), error)
        logged = jax.tree.map(lambda log, entry: log.at[run.episodes].set(entry), logs, entries)
        psis, returns, errors = choose(finite, logged, logs)
        done = run.episodes + finite.astype(jnp.int32)
        steps = run.steps + episode.live.sum(dtype=jnp.int32)
        run = PolicyRun(replace(policy, psi=psi), psis, returns, errors, done, steps, status)
        return _LoopState(run, belief, after - before <= tolerance * jnp.abs(after - first))

    def unfinished(progress: _LoopState) -> jax.Array:
        run = progress.run
        return (run.status == int(Status.BUDGET_SPENT)) & (run.episodes < episodes)

    _, example = play(example_key, lambda h, state, action: (0.0, state), policy)
    psis, unknown = jax.tree.map(
        lambda leaf: jnp.full((episodes, *jnp.shape(leaf)), jnp.nan, dtype), (policy.psi, 0)
    )
    zero = jnp.int32(0)
    blank = PolicyRun(policy, psis, unknown, unknown, zero, zero, jnp.int32(Status.BUDGET_SPENT))
    start = _LoopState(blank, learner.init(init_key, example, episodes), jnp.bool_(False))
    run, belief, settled = jax.lax.while_loop(unfinished, run_episode, start)
    status = first_status(
        (~(run.errors[-_CONFIRMATIONS:] <= tolerance).all(), Status.MISFIT),
        (~settled | (episodes < _CONFIRMATIONS), Status.BUDGET_SPENT),
        otherwise=Status.EXACT,
    )
    status = jnp.where(run.status == int(Status.BUDGET_SPENT), status, run.status)
    weights, theta = most_likely(learner, belief)
    return replace(run, status=status, weights=weights, theta=theta)


class _EpisodeSetting(NamedTuple):
    """What real and virtual episodes share. Of `sim`, a virtual one never calls `step`."""

    sim: Simulator
    learner: Learner
    reward: KnownReward
    actions: Region
    state: State  # Its shapes and types.
    dtype: DTypeLike

    def reset(self, key: jax.Array) -> State:
        return conform("state", self.sim.reset(key), self.state)

    def real_step(self, key: jax.Array, h: jax.Array, state: State, action: jax.Array) -> PyTree:
        return self.sim.step(jax.random.fold_in(key, h), h, state, action)

    def virtual_step(self, theta: Theta, h: jax.Array, state: State, action: jax.Array) -> PyTree:
        following = predict(Partial(self.learner.eta, theta), state, action)
        return jnp.asarray(self.reward(h, state, action, following), action.dtype), following

    def play(
        self, move: _Transition, policy: GaussianPolicy, start: State, draws: Float[Array, "H m"]
    ) -> tuple[Float[Array, " H"], Episode]:
        """Return the rewards and transitions of one episode. `draws` is standard Gaussian noise."""

        def step(carried: tuple[State, jax.Array], h: jax.Array) -> PyTree:
            state, live = carried
            live &= ~is_terminal(self.sim, h, jax.lax.stop_gradient(state))
            mean = conform("policy's action", policy.mean(policy.psi, h, state), draws[0])
            action = (mean + policy.noise * draws[h]).astype(draws.dtype)
            valid = all_finite(action)
            action = nearest_member(self.actions, action, draws.dtype)
            reward, following = move(h, state, action)
            following = choose(live, conform("next state", following, self.state), state)
            reward = jnp.where(live, jnp.where(valid, jnp.asarray(reward, draws.dtype), jnp.nan), 0)
            return (following, live), (reward, Episode(state, action, following, live))

        levels = jnp.arange(len(draws), dtype=jnp.int32)
        return jax.lax.scan(step, (start, jnp.bool_(True)), levels)[1]


def _episode_setting(
    sim: Simulator, learner: Learner, reward: KnownReward, dtype: DTypeLike
) -> _EpisodeSetting:
    """Return what the episodes share, or raise an error if `reward` does not give a scalar."""
    state, action = _state_and_action(sim, dtype)
    expect_shape("reward", "a scalar", result_of("reward", reward, LEVEL, state, action, state), ())
    actions = tighten(as_region("sim.actions", sim.actions), dtype)
    return _EpisodeSetting(sim, learner, reward, actions, state, dtype)


def _virtual_return(
    key: jax.Array, setting: _EpisodeSetting, belief: Belief, samples: int
) -> Callable[[GaussianPolicy], jax.Array]:
    """Return policy -> its mean return over `samples` draws of a model, a start and the noise.

    The draws are fixed, so that the ascent has one deterministic function to climb.
    """
    model_key, start_key, noise_key = jax.random.split(key, 3)
    weights, thetas = setting.learner.mixture(belief)
    # Evenly spaced draws give each model its share of the episodes, to within one.
    quantiles = (jnp.arange(samples, dtype=float) + jax.random.uniform(model_key)) / samples
    totals = jnp.cumsum(weights)
    thetas = take(thetas, jnp.searchsorted(totals, quantiles.astype(totals.dtype) * totals[-1]))
    starts = jax.vmap(setting.reset)(jax.random.split(start_key, samples))
    shape = -(-samples // 2), setting.sim.horizon, setting.actions.dim
    draws = jax.random.normal(noise_key, shape, setting.dtype)
    draws = jnp.stack([draws, -draws], axis=1).reshape(-1, *shape[1:])[:samples]

    def mean_return(policy: GaussianPolicy) -> jax.Array:
        def one(theta: Theta, start: State, draws: jax.Array) -> jax.Array:
            return setting.play(Partial(setting.virtual_step, theta), policy, start, draws)[0].sum()

        return jax.vmap(one)(thetas, starts, draws).mean()

    return mean_return


def _prediction_error(
    setting: _EpisodeSetting,
    belief: Belief,
    policy: GaussianPolicy,
    rewards: Float[Array, " H"],
    episode: Episode,
) -> Float[Array, ""]:
    """Return the mixture's RMS error on a real episode, relative to the effect of the noise.

    That ratio is the relative error of the slopes in the action, on which the ascent relies.
    It is the larger of the next states' and the rewards'.
    """
    weights, thetas = setting.learner.mixture(belief)

    def squares(theta: Theta, h: jax.Array, earned: jax.Array, step: Episode) -> jax.Array:
        move = Partial(setting.virtual_step, theta, h, step.states)
        mean = conform("policy's action", policy.mean(policy.psi, h, step.states), step.actions)
        noisy, noiseless = move(step.actions), move(setting.actions.project(mean))
        real = earned, step.next_states
        table = [
            [_distance(noisy[part], other[part]) for part in (0, 1)] for other in (real, noiseless)
        ]
        return jnp.where(step.live, jnp.array(table), 0)

    levels = jnp.arange(len(rewards), dtype=jnp.int32)
    totals = jax.vmap(
        lambda theta: jax.vmap(Partial(squares, theta))(levels, rewards, episode).sum(0)
    )
    errors, effects = jnp.tensordot(weights, totals(thetas), 1)
    return jnp.sqrt(jnp.where(errors == 0, 0, errors / effects).max())


def _distance(first: PyTree, second: PyTree) -> Float[Array, ""]:
    """Return the squared distance between two pytrees, less what round-off explains."""
    first, second = ravel_pytree(first)[0], ravel_pytree(second)[0]
    round_off = 4 * jnp.finfo(first.dtype).eps * jnp.abs(first)
    return jnp.sum(jnp.maximum(jnp.abs(first - second) - round_off, 0) ** 2)
