"""Bandit algorithms to compare with: model-based UCB, zero-order ascent, and arm elimination."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover import inputs
from jaxrl_recover._jax import compiled, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import Finite, Unbounded
from jaxrl_recover.inputs import FloatType, Numbers, Scalar
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin_at_reset
from jaxrl_recover.mdp.simulator import (
    Policy,
    Simulator,
    State,
    check_finite_and_unmasked,
    check_simulator,
    conform,
    find_signature,
)
from jaxrl_recover.mdp.snapshot import snapshot
from jaxrl_recover.mdp.traced import traced
from jaxrl_recover.numerics.arrays import all_finite, take
from jaxrl_recover.status import Status
from jaxrl_recover.viol import region
from jaxrl_recover.viol.feedback import reward_of
from jaxrl_recover.viol.learners import Eta, Theta
from jaxrl_recover.viol.learners.exponential import as_class
from jaxrl_recover.viol.policy import checked_action, row_of_level
from jaxrl_recover.viol.queries import (
    Reward,
    blank_run,
    has_rounds_left,
    is_running,
    record,
    run_queries,
)
from jaxrl_recover.viol.results import Run, warn_unless_ok

_BATCH = 128  # The models that are maximised at a time.


def model_ucb(
    key: jax.Array,
    reward: Reward,
    eta: Callable[[Theta, jax.Array], jax.Array],
    thetas: Theta,
    actions: region.Region,
    *,
    rounds: int,
    argmax: Callable[[Theta], jax.Array] | None = None,
    tolerance: Scalar = 1e-3,
    dtype: FloatType = None,
) -> Run:
    """Play the best action of the most optimistic model in the confidence set, each round.

    A round costs 1 query. Nothing is checked, so the status is `UNREFINED` at best.

    Args:
        key: A JAX random key.
        reward: action -> scalar, as for `rr.viol.bandit`.
        eta: (theta, action) -> scalar.
        thetas: The finite class, stacked on axis 0.
        actions: `Ball` or `Box`.
        rounds: How many actions to play.
        argmax: theta -> its best action. None climbs from several starts, which misses needles.
        tolerance: The confidence set holds the models whose summed squared error is within
            w^2 of the least, where w is this share of the largest optimum in the class.
        dtype: None is the coarsest float type in `eta`, `thetas` and `actions`.

    Examples:
        >>> thetas, ball = jnp.eye(4), rr.Ball(4)
        >>> run = rr.baselines.model_ucb(key, lambda a: a[2], jnp.dot, thetas, ball, rounds=5)
        >>> round(float(run.reward), 2)
        1.0

    References:
        Russo and Van Roy, "Eluder Dimension and the Sample Complexity of Optimistic Exploration"
        (2013).
    """
    inputs.check_function("reward", reward)
    region.as_region("actions", actions)
    if isinstance(actions, Unbounded):
        raise TypeError("actions must be Ball or Box: optimism needs each model's maximum")
    inputs.check_positive("tolerance", tolerance)
    eta, thetas = inputs.as_function("eta", eta), as_class(thetas)
    argmax = None if argmax is None else inputs.as_function("argmax", argmax)
    settings = (
        inputs.as_count("rounds", rounds),
        inputs.as_dtype(dtype, *inputs.dtypes_in(eta, thetas, actions)),
    )
    theta = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), thetas)
    eta = traced("eta", eta, theta, jax.ShapeDtypeStruct((actions.dim,), settings[1]))
    argmax = None if argmax is None else traced("argmax", argmax, theta)
    ucb = _ModelUcb(inputs.as_key(key), eta, thetas, actions, argmax, tolerance, *settings)
    return warn_unless_ok(run_queries(ucb, ucb.init(), reward).run)


class _UcbState(NamedTuple):
    points: Float[Array, "1 d"]
    active: Bool[Array, ""]
    run: Run
    optima: Float[Array, " models"]  # Each model's highest reward.
    losses: Float[Array, " models"]


@pytree
class _ModelUcb:
    key: jax.Array
    eta: Eta
    thetas: Theta
    actions: region.Region
    argmax: Callable[[Theta], jax.Array] | None
    tolerance: Scalar
    rounds: int = static()
    dtype: DTypeLike = static()
    starts: int = static(default=16)  # Of the ascent to a model's maximum.

    @compiled()
    def init(self) -> _UcbState:
        def optimum(theta: Theta) -> jax.Array:
            return reward_of(Partial(self.eta, theta), self._best_action(theta))

        optima = jax.lax.map(optimum, self.thetas, batch_size=_BATCH)
        run = blank_run(region.centre(self.actions, self.dtype), self.rounds, 1, Status.UNREFINED)
        return self._choose(run, jnp.nan_to_num(optima, nan=-jnp.inf), jnp.zeros_like(optima))

    def update(self, state: _UcbState, rewards: Float[Array, "1"]) -> _UcbState:
        def error(theta: Theta) -> jax.Array:
            return reward_of(Partial(self.eta, theta), state.points[0]) - rewards[0]

        squares = jnp.nan_to_num(jax.vmap(error)(self.thetas) ** 2, nan=jnp.inf)
        losses = state.losses + jnp.where(jnp.isfinite(rewards[0]), squares, 0)
        return self._choose(record(state.run, state.points[0], rewards), state.optima, losses)

    def _choose(
        self, run: Run, optima: Float[Array, " models"], losses: Float[Array, " models"]
    ) -> _UcbState:
        """Return the state that asks for the best action of the most optimistic plausible model."""
        width = self.tolerance * jnp.max(jnp.abs(optima), initial=0, where=jnp.isfinite(optima))
        plausible = losses <= losses.min() + width**2
        theta = take(self.thetas, jnp.argmax(jnp.where(plausible, optima, -jnp.inf)))
        points = self._best_action(theta)[None]
        return _UcbState(points, has_rounds_left(run), replace(run, theta=theta), optima, losses)

    def _best_action(self, theta: Theta) -> Float[Array, " d"]:
        inside = region.tighten(self.actions, self.dtype)
        middle = region.centre(inside, self.dtype)
        if self.argmax is None:
            model = Partial(reward_of, Partial(self.eta, theta))
            return region.ascend(self.key, model, inside, middle, self.starts)
        found = conform("the result of argmax", self.argmax(theta), middle)
        return region.nearest_member(inside, found, self.dtype)


def zero_order_ascent(
    key: jax.Array,
    reward: Reward,
    actions: region.Region,
    *,
    rounds: int,
    rate: Scalar = 0.5,
    patience: Scalar = jnp.inf,
    start: Shaped[ArrayLike, " d"] | Shaped[ArrayLike, ""] | Numbers | None = None,
    step: Scalar = 0.01,
    dtype: FloatType = None,
) -> Run:
    """Ascend the reward along finite differences in random directions.

    With a Gaussian u, the next action is the projection of a + rate_t / d * u * (reward(a + alpha
    u) - reward(a)) / alpha.

    A round costs 2 queries. Nothing is checked, so the status is `UNREFINED` at best.

    Args:
        key: A JAX random key.
        reward: action -> scalar, as for `rr.viol.bandit`.
        actions: `Ball`, `Box` or `Unbounded`.
        rounds: How many steps to take.
        rate: The first step size. Tune it: it has the units of 1 / reward.
        patience: rate_t = rate / (1 + t / (patience d)).
        start: The first action. None is the centre of the set.
        step: A probe's length, alpha sqrt(d), in radii of the ball or half-sides of the box.
        dtype: None is the coarsest float type in `actions` and `start`.

    Examples:
        >>> run = rr.baselines.zero_order_ascent(key, lambda a: a[2], rr.Ball(4), rounds=100)
        >>> bool(run.reward > 0.9)
        True

    References:
        Nesterov and Spokoiny, "Random Gradient-Free Minimization of Convex Functions" (2017).
    """
    inputs.check_function("reward", reward)
    region.as_region("actions", actions)
    start = region.as_start(start, actions)
    inputs.check_positive("rate", rate, finite=True)
    inputs.check_positive("patience", patience)
    region.check_step(step, actions)
    dtype = inputs.as_dtype(dtype, *inputs.dtypes_in(actions, start))
    ascent = _ZeroOrderAscent(
        actions, rate, patience, step, inputs.as_count("rounds", rounds), dtype
    )
    return warn_unless_ok(run_queries(ascent, ascent.init(inputs.as_key(key), start), reward).run)


class _ZeroOrderState(NamedTuple):
    points: Float[Array, "2 d"]  # The action and its probe.
    active: Bool[Array, ""]
    run: Run
    key: jax.Array


@pytree
class _ZeroOrderAscent:
    actions: region.Region
    rate: Scalar
    patience: Scalar
    step: Scalar
    rounds: int = static()
    dtype: DTypeLike = static()

    @compiled()
    def init(self, key: jax.Array, start: Float[Array, " d"] | None) -> _ZeroOrderState:
        action = region.nearest_member(region.tighten(self.actions, self.dtype), start, self.dtype)
        return self._ask(key, blank_run(action, self.rounds, 2, Status.UNREFINED), action)

    def update(self, state: _ZeroOrderState, rewards: Float[Array, "2"]) -> _ZeroOrderState:
        action, move = state.points[0], state.points[1] - state.points[0]
        run = record(state.run, action, rewards)
        first_rate, patience, step = jnp.array([self.rate, self.patience, self.step], self.dtype)
        rate = first_rate / (1 + state.run.rounds.astype(self.dtype) / (patience * len(action)))
        gain = rate * (rewards[1] - rewards[0]) / step**2
        next_action = region.tighten(self.actions, self.dtype).project(action + gain * move)
        diverged = is_running(run) & (
            region.has_diverged(self.actions, next_action) | ~all_finite(next_action)
        )
        run = replace(run, status=jnp.where(diverged, jnp.int32(Status.UNBOUNDED), run.status))
        return self._ask(state.key, run, jnp.where(is_running(run), next_action, action))

    def _ask(self, key: jax.Array, run: Run, action: jax.Array) -> _ZeroOrderState:
        key, probe_key = jax.random.split(key)
        alpha = jnp.asarray(self.step / len(action) ** 0.5, self.dtype)
        probe = region.probe(probe_key, region.tighten(self.actions, self.dtype), action, alpha)
        return _ZeroOrderState(jnp.stack([action, probe]), has_rounds_left(run), run, key)


@pytree
class Elimination:
    """What `arm_elimination` found.

    Attributes:
        policy: It plays the best arm seen on each level.
        episodes: How many were run.
        ok: Whether it earned `best_reward` on every level of one episode.

    Examples:
        >>> problem = rr.envs.hard_mdp(key, dim=4, degree=2)
        >>> found = rr.baselines.arm_elimination(key, problem.simulator)
        >>> float(rr.evaluate(key, problem.simulator, found.policy, episodes=1).mean)
        3.0
    """

    policy: Policy
    episodes: Int[Array, "*batch"]
    ok: Bool[Array, "*batch"]

    def __repr__(self) -> str:
        return f"Elimination(ok={self.ok}, episodes={self.episodes})"


class _EliminationState(NamedTuple):
    arms: Int[Array, " H"]  # The best so far on each level.
    rewards: Float[Array, " H"]  # What they earned.
    episodes: Int[Array, ""]
    ok: Bool[Array, ""]  # Of the last episode: an arm's reward may depend on the arms before it.


@raises_host_errors
def arm_elimination(
    key: jax.Array, sim: Simulator, *, best_reward: Scalar = 1.0, max_episodes: int | None = None
) -> Elimination:
    """Treat each level as a bandit, and try its arms in random order until one earns enough.

    Every episode tries a new arm on every level that is still open. Only `reset` and `step`
    are run. The policy is optimal if a reward depends on the level and the action alone. No
    online learner does better on the MDPs of Theorem 4.9.

    Args:
        key: A JAX random key.
        sim: Deterministic, with `Finite` actions.
        best_reward: The most that one step can earn. An arm that earns less is eliminated.
        max_episodes: None allows one for each arm, which always suffices.

    Examples:
        >>> problem = rr.envs.hard_mdp(key, dim=4, degree=2)
        >>> found = rr.baselines.arm_elimination(key, problem.simulator)
        >>> bool(found.ok), bool(found.episodes <= 6)
        (True, True)

    References:
        Huang et al. (2021), Theorem 4.9.
    """
    check_simulator(sim)
    check_finite_and_unmasked(sim, "arm_elimination")
    if not isinstance(sim.actions, Finite) or sim.stochastic:
        raise ValueError("sim must be deterministic and have Finite actions")
    best_reward = inputs.as_floats("best_reward", best_reward)
    if best_reward.ndim:
        raise ValueError(f"best_reward must be a single number, got shape {best_reward.shape}")
    limit = len(sim.actions.array)
    if max_episodes is not None:
        limit = min(limit, inputs.as_count("max_episodes", max_episodes))
    fixed = snapshot(sim, inputs.as_dtype(None))
    return _eliminate(inputs.as_key(key), fixed, sim.actions.array, best_reward, limit)


@compiled()
def _eliminate(
    key: jax.Array,
    sim: Simulator,
    actions: Shaped[Array, "arms ..."],
    best_reward: Float[Array, ""],
    limit: int,
) -> Elimination:
    """Run episodes until every level has earned `best_reward`, or `limit` of them have run."""
    order_key, run_key = jax.random.split(key)
    signature = find_signature(sim, inputs.as_dtype(None))
    levels = jnp.arange(sim.horizon, dtype=jnp.int32)
    arms = jnp.broadcast_to(jnp.arange(len(actions)), (sim.horizon, len(actions)))
    orders = jax.random.permutation(order_key, arms, axis=1, independent=True)
    best_reward = best_reward.astype(signature.dtype)
    round_off = 64 * float(jnp.finfo(signature.dtype).eps) * jnp.abs(best_reward)

    def is_open(search: _EliminationState) -> jax.Array:
        return search.rewards < best_reward - round_off

    def run_episode(search: _EliminationState) -> _EliminationState:
        reset_key, step_key = jax.random.split(jax.random.fold_in(run_key, search.episodes))
        tried = jnp.where(is_open(search), orders[:, search.episodes], search.arms)

        def play(episode: Episodes, h: jax.Array) -> tuple[Episodes, jax.Array]:
            episode = episode._replace(returns=jnp.zeros_like(episode.returns))
            episode = advance(step_key, sim, signature, h, episode, actions[tried[h], None])
            return episode, episode.returns[0]

        _, rewards = jax.lax.scan(play, begin_at_reset(reset_key, sim, signature, 1), levels)
        kept = jnp.where(rewards > search.rewards, tried, search.arms)
        ok = jnp.all(jnp.abs(rewards - best_reward) <= round_off)
        return _EliminationState(kept, jnp.fmax(rewards, search.rewards), search.episodes + 1, ok)

    nothing = jnp.full(sim.horizon, -jnp.inf, signature.dtype)
    start = _EliminationState(orders[:, 0], nothing, jnp.int32(0), jnp.bool_(False))
    search = jax.lax.while_loop(
        lambda search: is_open(search).any() & (search.episodes < limit), run_episode, start
    )
    policy = Partial(_arm_of_level, sim.actions, actions[search.arms])
    return Elimination(policy, search.episodes, search.ok)


def _arm_of_level(actions: Finite, arms: jax.Array, h: ArrayLike, state: State) -> jax.Array:
    return checked_action(Partial(row_of_level, arms), len(arms), h, state, actions)
