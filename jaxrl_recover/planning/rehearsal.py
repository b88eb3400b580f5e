"""Running a finished plan from `reset`: its episodes may go where no query did."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, rms, take
from jaxrl_recover.planning.episodes import Episodes, begin_at_reset, live_rows
from jaxrl_recover.planning.labels import Record, act_greedily, features_of, take_step
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.probes import draw_query
from jaxrl_recover.planning.signature import Signature, find_signature
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.judge import promised_error
from jaxrl_recover.tracing import compiled

_EPISODES, _NOISY_EPISODES, _FEW_NOISY_EPISODES = 16, 96, 30


class _Forecast(NamedTuple):
    """What a level's fit says about the episodes' greedy actions."""

    values: jax.Array
    stderr: jax.Array
    noise: jax.Array  # The deviation of one label.
    round_off: jax.Array


@compiled("labels")
def rehearse(
    key: jax.Array, policy: GreedyPolicy, fits: tuple[Fit, ...], record: Record, labels: str
) -> tuple[Record, jax.Array]:
    """The record with these episodes added, and the levels whose Q they contradict, (H,)."""
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    reset_key, step_key, forecast_key = jax.random.split(key, 3)

    def play(carry: tuple[Episodes, Record], h: jax.Array) -> Any:
        episodes, record = carry
        actions, record = act_greedily(policy, h, episodes, record)
        x = features_of(policy, h, episodes.states, actions)[live_rows(episodes.running)]
        where = forecast_key, policy, signature, h, x
        forecast = policy.for_level(h, lambda index: _forecast(*where, take(fits[index], h)))
        # A large early reward would round off the later ones. The product keeps a NaN.
        episodes = episodes._replace(returns=0 * episodes.returns)
        after, record = take_step(step_key, policy, signature, h, episodes, actions, record)
        return (after, record), (forecast, after.returns, episodes.running)

    count = _NOISY_EPISODES if sim.stochastic else _EPISODES
    start = begin_at_reset(reset_key, sim, signature, count)
    levels = jnp.arange(sim.horizon, dtype=jnp.int32)
    (_, record), (forecasts, rewards, running) = jax.lax.scan(play, (start, record), levels)
    if labels == "backup":
        values = forecasts.values
        values = values if sim.value_range is None else jnp.clip(values, *sim.value_range)
        fresh = rewards.at[:-1].add(jnp.where(running, values, 0)[1:].astype(rewards.dtype))
    else:
        fresh = jax.lax.cumsum(rewards, reverse=True)
    return record, jax.vmap(partial(_contradicts, policy))(forecasts, fresh, running)


def _forecast(
    key: jax.Array, policy: GreedyPolicy, signature: Signature, h: jax.Array, x: jax.Array, fit: Fit
) -> _Forecast:
    query_key, sign_key = jax.random.split(key)
    draw = partial(draw_query, sim=policy.sim, signature=signature, h=h, homogeneous=True)
    queries = jax.vmap(draw)(jax.random.split(query_key, len(x)))
    # Q may be near 0 where the policy goes, so its size is taken at queries and at mirror images.
    queried = features_of(policy, h, queries.state, queries.action)
    mirrored = x * jax.random.rademacher(sign_key, x.shape, x.dtype)
    values, at_queries, at_images = jax.vmap(fit.model)(jnp.stack([x, queried, mirrored]))
    size = rms(values) + rms(at_queries) + rms(at_images)
    noise = rms(at_queries) * fit.residual / jnp.sqrt(nonzero(jnp.maximum(1 - fit.residual**2, 0)))
    return _Forecast(values, rms(fit.stderr(x)), noise, promised_error(x.dtype) * size)


def _contradicts(
    policy: GreedyPolicy, forecast: _Forecast, labels: jax.Array, running: jax.Array
) -> jax.Array:
    errors = (labels - forecast.values)[live_rows(running)]
    if not policy.sim.stochastic:
        return running.any() & (rms(errors) > forecast.round_off)
    deviation = jnp.maximum(errors.std(), forecast.noise)
    # An argmax seeks out the fit's error, which it can raise by up to sqrt(d) standard errors.
    chance = 5 * jnp.hypot(deviation / jnp.sqrt(running.sum()), forecast.stderr)
    allowed = chance + policy.sim.dim**0.5 * forecast.stderr + forecast.round_off
    return (running.sum() >= _FEW_NOISY_EPISODES) & (jnp.abs(errors.mean()) > allowed)
