"""One level's samples: features of random queries, labelled with the value that follows them."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.planning.episodes import Episodes, advance, begin, map_states
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.probes import Query, draw_query
from jaxrl_recover.planning.signature import Signature


class ArgmaxRecord(NamedTuple):
    """For each level, whether every argmax taken there was exact, and was bounded."""

    exact: jax.Array
    bounded: jax.Array


class Labelled(NamedTuple):
    x: jax.Array
    y: jax.Array
    steps: jax.Array
    record: ArgmaxRecord


def act_greedily(
    policy: GreedyPolicy, h: jax.Array, episodes: Episodes, record: ArgmaxRecord
) -> tuple[jax.Array, ArgmaxRecord]:
    """The greedy action of each episode, and the record with these maxima added."""
    found = map_states(policy.sim, partial(policy.maximize, h), episodes)
    ended = ~episodes.running
    exact = record.exact.at[h].min(jnp.all(found.exact | ended) & found.exact.any())
    bounded = record.bounded.at[h].min(jnp.all(found.bounded | ended))
    return found.action, ArgmaxRecord(exact, bounded)


def label_by_rollout(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    count: int,
    degree: int | None,
    record: ArgmaxRecord,
) -> Labelled:
    """Lines 2 to 11 of Algorithm 1. `degree` is the family's homogeneity, if it has one."""
    sim = policy.sim
    query_key, step_key = jax.random.split(key)
    queries = jax.vmap(lambda key: draw_query(key, sim, signature, h, degree is not None))(
        jax.random.split(query_key, count)
    )
    if sim.terminal is not None:
        queries = _without_terminal(queries, begin(sim, signature, h, queries.state, count).running)
    episodes = begin(sim, signature, h, queries.state, count)
    episodes = advance(step_key, sim, signature, h, episodes, queries.action)

    def follow(
        level: jax.Array, carry: tuple[Episodes, ArgmaxRecord]
    ) -> tuple[Episodes, ArgmaxRecord]:
        actions, record = act_greedily(policy, level, *carry)
        return advance(step_key, sim, signature, level, carry[0], actions), record

    episodes, record = jax.lax.fori_loop(h + 1, jnp.int32(sim.horizon), follow, (episodes, record))
    # The features that were reached, so that round-off in `locate` does not spoil the labels.
    x = jax.vmap(partial(sim.features, h))(queries.state, queries.action).astype(signature.dtype)
    y = episodes.returns * queries.stretch ** (degree or 0)
    return Labelled(x * queries.stretch[:, None], y, episodes.steps, record)


def _without_terminal(queries: Query, live: jax.Array) -> Query:
    """Repeat live queries in place of terminal ones, whose zeros the family need not hold."""
    rows = jnp.arange(len(live))
    substitutes = jnp.argsort(~live)[rows % jnp.maximum(live.sum(), 1)]
    return take(queries, jnp.where(live | ~live.any(), rows, substitutes))
