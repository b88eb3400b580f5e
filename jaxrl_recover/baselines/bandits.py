"""What ViOL is compared against: model-based UCB, and model-free zero-order ascent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial

from jaxrl_recover._jax import compiled, pytree, replace, static
from jaxrl_recover.actions import Unbounded
from jaxrl_recover.inputs import as_count, as_key, check_finite, check_function, check_positive
from jaxrl_recover.numerics.arrays import all_finite, take
from jaxrl_recover.planning.simulator import conform
from jaxrl_recover.status import Status
from jaxrl_recover.viol import region
from jaxrl_recover.viol.feedback import reward_of
from jaxrl_recover.viol.learners.protocol import Theta
from jaxrl_recover.viol.queries import answer
from jaxrl_recover.viol.region import Reward, ascend
from jaxrl_recover.viol.results import (
    Run,
    blank_run,
    has_rounds_left,
    is_sound,
    record,
    warn_unless_ok,
)
from jaxrl_recover.viol.settings import as_class, as_function, check_step, float_type

_STARTS, _BATCH = 16, 128


def model_ucb(
    key: jax.Array,
    reward: Reward,
    eta: Callable[[Theta, jax.Array], jax.Array],
    thetas: Theta,
    actions: region.Region,
    *,
    rounds: int,
    argmax: Callable[[Theta], jax.Array] | None = None,
    tolerance: Any = 1e-3,
    dtype: Any = None,
) -> Run:
    """(a_t, theta_t) = argmax eta(theta, a), over the actions and the confidence set.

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
    """
    check_function("reward", reward)
    region.check_region("actions", actions)
    if isinstance(actions, Unbounded):
        raise TypeError("actions must be Ball or Box: optimism needs each model's maximum")
    check_positive("tolerance", tolerance)
    eta, thetas = as_function("eta", eta), as_class(thetas)
    argmax = None if argmax is None else as_function("argmax", argmax)
    settings = as_count("rounds", rounds), float_type(dtype, eta, thetas, actions)
    ucb = _Optimist(as_key(key), eta, thetas, actions, argmax, tolerance, *settings)
    run: Run = answer(ucb, ucb.begin(), reward).run
    warn_unless_ok(run)
    return run


class _Guess(NamedTuple):
    points: jax.Array
    asking: jax.Array
    run: Run
    optima: jax.Array  # Each model's highest reward.
    losses: jax.Array


@pytree
class _Optimist:
    key: jax.Array
    eta: Any
    thetas: Theta
    actions: region.Region
    argmax: Any
    tolerance: Any
    rounds: int = static()
    dtype: Any = static()

    @compiled()
    def begin(self) -> _Guess:
        def optimum(theta: Theta) -> jax.Array:
            return reward_of(Partial(self.eta, theta), self._best_action(theta))

        optima = jax.lax.map(optimum, self.thetas, batch_size=_BATCH)
        run = blank_run(region.centre(self.actions, self.dtype), self.rounds, 1, Status.UNREFINED)
        return self._guess(run, jnp.nan_to_num(optima, nan=-jnp.inf), jnp.zeros_like(optima))

    def hear(self, state: _Guess, rewards: jax.Array) -> _Guess:
        def error(theta: Theta) -> jax.Array:
            return reward_of(Partial(self.eta, theta), state.points[0]) - rewards[0]

        squares = jnp.nan_to_num(jax.vmap(error)(self.thetas) ** 2, nan=jnp.inf)
        losses = state.losses + jnp.where(jnp.isfinite(rewards[0]), squares, 0)
        return self._guess(record(state.run, state.points[0], rewards), state.optima, losses)

    def _guess(self, run: Run, optima: jax.Array, losses: jax.Array) -> _Guess:
        width = self.tolerance * jnp.max(jnp.abs(optima), initial=0, where=jnp.isfinite(optima))
        plausible = losses <= losses.min() + width**2
        theta = take(self.thetas, jnp.argmax(jnp.where(plausible, optima, -jnp.inf)))
        points = self._best_action(theta)[None]
        return _Guess(points, has_rounds_left(run), replace(run, theta=theta), optima, losses)

    def _best_action(self, theta: Theta) -> jax.Array:
        inside = region.tighten(self.actions, self.dtype)
        middle = region.centre(inside, self.dtype)
        if self.argmax is None:
            model = Partial(reward_of, Partial(self.eta, theta))
            return ascend(self.key, model, inside, middle, _STARTS)
        found = conform("the result of argmax", self.argmax(theta), middle)
        return region.first_action(inside, found, self.dtype)


def zero_order_ascent(
    key: jax.Array,
    reward: Reward,
    actions: region.Region,
    *,
    rounds: int,
    rate: Any = 0.5,
    patience: Any = jnp.inf,
    start: Any = None,
    step: Any = 0.01,
    dtype: Any = None,
) -> Run:
    """a <- project(a + rate_t / d * u * (reward(a + alpha u) - reward(a)) / alpha), u Gaussian.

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
    """
    check_function("reward", reward)
    region.check_region("actions", actions)
    start = region.as_start(start, actions)
    check_positive("rate", rate)
    check_finite("rate", rate)
    check_positive("patience", patience)
    check_step(step, actions)
    dtype = float_type(dtype, actions, start)
    ascent = _Ascent(actions, rate, patience, step, as_count("rounds", rounds), dtype)
    run: Run = answer(ascent, ascent.begin(as_key(key), start), reward).run
    warn_unless_ok(run)
    return run


class _Step(NamedTuple):
    points: jax.Array
    asking: jax.Array
    run: Run
    key: jax.Array


@pytree
class _Ascent:
    actions: region.Region
    rate: Any
    patience: Any
    step: Any
    rounds: int = static()
    dtype: Any = static()

    @compiled()
    def begin(self, key: jax.Array, start: jax.Array | None) -> _Step:
        action = region.first_action(region.tighten(self.actions, self.dtype), start, self.dtype)
        return self._ask(key, blank_run(action, self.rounds, 2, Status.UNREFINED), action)

    def hear(self, state: _Step, rewards: jax.Array) -> _Step:
        action, move = state.points[0], state.points[1] - state.points[0]
        run = record(state.run, action, rewards)
        rate = self.rate / (1 + state.run.rounds.astype(self.dtype) / (self.patience * len(action)))
        onward = (
            action + (rate * (rewards[1] - rewards[0]) / self.step**2).astype(self.dtype) * move
        )
        onward = region.tighten(self.actions, self.dtype).project(onward)
        lost = is_sound(run) & (region.escaped(self.actions, onward) | ~all_finite(onward))
        run = replace(run, status=jnp.where(lost, jnp.int32(Status.UNBOUNDED), run.status))
        return self._ask(state.key, run, jnp.where(is_sound(run), onward, action))

    def _ask(self, key: jax.Array, run: Run, action: jax.Array) -> _Step:
        key, probe_key = jax.random.split(key)
        alpha = jnp.asarray(self.step / len(action) ** 0.5, self.dtype)
        probe = region.probe(probe_key, region.tighten(self.actions, self.dtype), action, alpha)
        return _Step(jnp.stack([action, probe]), has_rounds_left(run), run, key)
