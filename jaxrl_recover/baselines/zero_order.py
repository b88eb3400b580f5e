"""Zero-order ascent: model-free, and so in need of order d queries."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.inputs import as_count, as_key, check_finite, check_function, check_positive
from jaxrl_recover.numerics.arrays import all_finite
from jaxrl_recover.status import Status
from jaxrl_recover.tracing import compiled, pytree, replace, static
from jaxrl_recover.viol import region
from jaxrl_recover.viol.queries import answer
from jaxrl_recover.viol.run import Run, blank_run, has_rounds_left, is_sound, record, warn_unless_ok
from jaxrl_recover.viol.settings import check_step, float_type
from jaxrl_recover.viol.virtual import Reward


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
