"""Where a level is queried: at random probes, along whole episodes, or where `extract` chooses."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_recover._jax import compiled
from jaxrl_recover.extraction.oracle import Oracle, shortened
from jaxrl_recover.numerics.arrays import choose, take, zeros_like_result
from jaxrl_recover.planning.episodes import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    in_batches,
    live_rows,
    random_actions,
    spread_actions,
)
from jaxrl_recover.planning.labels import (
    TRAIL_EPISODES,
    Labels,
    Record,
    Samples,
    Witness,
    features_of,
    first_witness,
    label_by_backup,
    label_by_rollout,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.simulator import Signature, Simulator, State, conform, find_signature
from jaxrl_recover.recovery.identifiability import fresh_inputs
from jaxrl_recover.recovery.verdict import Domain

_LENGTH_GRID = 4096
# How often a terminal query is drawn again, if some are live and if none is.
_MAX_DRAWS, _MAX_VAIN_DRAWS = 100, 10
_MAX_TRIES = 10  # Online, how often an episode that ends too soon is begun again.
# Any number of chosen queries is a sum of these, so none is padding and few programs are compiled.
_BATCH_SIZES = (256, 16, 1)


class Query(NamedTuple):
    """A state and action to label. Its features times `stretch` are the sample's input."""

    state: State
    action: jax.Array
    stretch: jax.Array
    wanted: jax.Array | None  # The features that `locate` was asked for.


def sample_by_probes(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    count: int,
    degree: int | None,
    kind: str,
    record: Record,
) -> Samples:
    """Level h's labelled queries. `degree` is the family's homogeneity, if it has one."""
    sim = policy.sim
    query_key, step_key = jax.random.split(key)
    queries = _live_queries(query_key, sim, signature, h, count, degree is not None)
    labels = _label_queries(
        step_key, policy, signature, h, queries.state, queries.action, kind, record
    )
    growth = queries.stretch ** (degree or 0)
    labels = labels._replace(values=labels.values * growth)
    if (after := labels.successors) is not None:
        labels = labels._replace(successors=after._replace(weights=after.weights * growth))
    # The features that were reached, so that round-off in `locate` does not spoil the labels.
    x = features_of(policy, h, queries.state, queries.action)
    witness = first_witness(queries.state, queries.action, x)
    return Samples(x * queries.stretch[:, None], labels, witness)


def _label_queries(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    states: State,
    actions: jax.Array,
    kind: str,
    record: Record,
) -> Labels:
    start = begin(policy.sim, signature, h, states, len(actions))
    record = record._replace(sampled=record.sampled.at[h].set(start.running.any()))
    label = label_by_backup if kind == "backup" else label_by_rollout
    return label(key, policy, signature, h, start, actions, record)


def _conformed(signature: Signature, state: State, action: ArrayLike) -> tuple[State, jax.Array]:
    return conform("state", state, signature.state), conform("action", action, signature.action)


def _live_queries(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: jax.Array,
    count: int,
    homogeneous: bool,
) -> Query:
    """Terminal queries are drawn again, since the family need not hold their zeros."""

    def draw(key: jax.Array) -> tuple[Query, jax.Array]:
        keys = jax.random.split(key, count)
        queries = jax.vmap(lambda key: draw_query(key, sim, signature, h, homogeneous))(keys)
        return queries, begin(sim, signature, h, queries.state, count).running

    def redraw(state: tuple[Query, jax.Array, jax.Array]) -> tuple[Query, jax.Array, jax.Array]:
        old, live, draws = state
        new, alive = draw(jax.random.fold_in(key, draws))
        return jax.vmap(choose)(live, old, new), live | alive, draws + 1

    def unfinished(state: tuple[Query, jax.Array, jax.Array]) -> jax.Array:
        _, live, draws = state
        return ~live.all() & (draws < jnp.where(live.any(), _MAX_DRAWS, _MAX_VAIN_DRAWS))

    if sim.terminal is None:
        return draw(key)[0]
    nothing = *zeros_like_result(draw, key), jnp.int32(0)
    queries, live, _ = jax.lax.while_loop(unfinished, redraw, nothing)
    return take(queries, live_rows(live))


def probe_domain(
    key: jax.Array, policy: GreedyPolicy, signature: Signature, h: jax.Array, x: jax.Array
) -> Domain:
    """Fresh inputs in which the columns that a finite action sets hold values that it can give."""
    sim = policy.sim
    gaussian_key, query_key, spread_key, other_key = jax.random.split(key, 4)
    gaussian = fresh_inputs(gaussian_key, x)
    count = len(gaussian)
    states = _live_queries(query_key, sim, signature, h, count, False).state
    first = features_of(policy, h, states, spread_actions(spread_key, sim, signature, count))
    second = features_of(policy, h, states, random_actions(other_key, sim, signature, count))
    inputs = jnp.where(jnp.any(first != second, axis=0), first, gaussian)
    return Domain(inputs, sampled=jnp.bool_(False), generic=jnp.bool_(True))


def draw_query(
    key: jax.Array, sim: Simulator, signature: Signature, h: jax.Array, homogeneous: bool
) -> Query:
    """One query. Dropping or zeroing those beyond `sim.radius` would bias the moments.

    For a homogeneous family, a point too far out is queried nearer in, and its label scaled
    back up. For any other, queries follow the Gaussian restricted to the ball.
    """
    stretch, wanted = jnp.ones((), signature.dtype), None
    if sim.probe is not None:
        state, action = sim.probe(key, h)
    elif sim.locate is not None:
        radius = jnp.asarray(sim.radius, signature.dtype) * (1 - 8 * jnp.finfo(signature.dtype).eps)
        point_key, depth_key = jax.random.split(key)
        x = jax.random.normal(point_key, (sim.dim,), signature.dtype)
        if homogeneous:
            # Queries all on one sphere could not show that Q is not homogeneous after all.
            radius = radius * (1 - 0.7 * jax.random.uniform(depth_key, (), signature.dtype) ** 3)
        else:
            length = jnp.linalg.norm(x)
            shorter = _restricted_length(depth_key, sim.dim, radius)
            x = x * jnp.where(length > radius, shorter / length, 1)
        excess = jnp.maximum(1, jnp.linalg.norm(x) / radius)
        stretch, wanted = excess if homogeneous else stretch, x / excess
        state, action = sim.locate(h, wanted)
    else:
        raise ValueError("sim needs locate or probe, so that plan can choose where to query it")
    return Query(*_conformed(signature, state, action), stretch, wanted)


def _restricted_length(key: jax.Array, dim: int, radius: jax.Array) -> jax.Array:
    """A Gaussian's norm, given that it is at most `radius`. Rejection could stall."""
    top = jnp.minimum(radius, dim**0.5 + 9)
    bottom = jnp.minimum(top, dim**0.5) * math.exp(-max(30 / dim, 8 / dim**0.5))
    edges = jnp.linspace(bottom, top, _LENGTH_GRID + 1, dtype=radius.dtype)
    centres = (edges[1:] + edges[:-1]) / 2
    masses = jax.nn.softmax((dim - 1) * jnp.log(centres / top) - centres**2 / 2)
    below = jnp.cumulative_sum(masses, include_initial=True)
    return jnp.interp(jax.random.uniform(key, (), radius.dtype), below, edges)


def sample_by_episodes(
    key: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: jax.Array,
    count: int,
    explore: bool,
    record: Record,
) -> Samples:
    """Level h's samples in Algorithm 5."""
    sim = policy.sim
    prefix_key, action_key, episode_key = jax.random.split(key, 3)
    fixed = None if explore else random_actions(prefix_key, sim, signature, sim.horizon)
    actions = spread_actions(action_key, sim, signature, count)

    def run(key: jax.Array, numbers: jax.Array) -> tuple[Episodes, Labels]:
        reach_key, label_key = jax.random.split(key)
        start = _reach(reach_key, sim, signature, h, len(numbers), fixed)
        labels = label_by_rollout(label_key, policy, signature, h, start, actions[numbers], record)
        return start, labels

    starts, batches = in_batches(episode_key, sim, count, run)
    states, live, values = jax.tree.map(_merge, (starts.states, starts.running, batches.values))
    states, actions, values = take((states, actions, values), live_rows(live))
    trail = jax.tree.map(
        lambda leaf: _merge(leaf.swapaxes(1, 2))[:TRAIL_EPISODES].swapaxes(0, 1), batches.trail
    )
    record = jax.tree.map(lambda flags: flags.all(axis=0), batches.record)
    record = record._replace(sampled=record.sampled.at[h].set(live.any()))
    labels = Labels(values, batches.steps.sum(dtype=jnp.int32), record, trail)
    x = features_of(policy, h, states, actions)
    return Samples(x, labels, first_witness(states, actions, x))


def _merge(batches: jax.Array) -> jax.Array:
    return batches.reshape(batches.shape[0] * batches.shape[1], *batches.shape[2:])


def _reach(
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    h: jax.Array,
    count: int,
    fixed: jax.Array | None,
) -> Episodes:
    """Episodes at level h. One that ends before it is begun again, a few times at most."""

    def attempt(tries: jax.Array | int, wanted: jax.Array) -> Episodes:
        reset_key, action_key, step_key = jax.random.split(jax.random.fold_in(key, tries), 3)

        def step(level: jax.Array, episodes: Episodes) -> Episodes:
            if fixed is None:
                actions = random_actions(
                    jax.random.fold_in(action_key, level), sim, signature, count
                )
            else:
                actions = jnp.broadcast_to(fixed[level], (count, *fixed.shape[1:]))
            return advance(step_key, sim, signature, level, episodes, actions)

        start = begin_at_reset(reset_key, sim, signature, count)
        start = start._replace(running=start.running & wanted)
        reached = jax.lax.fori_loop(jnp.int32(0), h, step, start)
        return reached._replace(returns=start.returns)

    def retry(state: tuple[Episodes, jax.Array]) -> tuple[Episodes, jax.Array]:
        old, tries = state
        new = attempt(tries, ~old.running)
        states = jax.vmap(choose)(old.running, old.states, new.states)
        steps = old.steps + new.steps
        return Episodes(states, old.returns, old.running | new.running, steps), tries + 1

    def worth_retrying(state: tuple[Episodes, jax.Array]) -> jax.Array:
        running, tries = state[0].running, state[1]
        return ~running.all() & (running.any() | (count == 1)) & (tries < _MAX_TRIES)

    first = attempt(0, jnp.bool_(True))
    if sim.terminal is None:
        return first
    return jax.lax.while_loop(worth_retrying, retry, (first, jnp.int32(1)))[0]


class ChosenQueries:
    """Level h as an oracle, with the steps and the record of all that it has been asked."""

    def __init__(
        self,
        key: jax.Array,
        policy: GreedyPolicy,
        h: jax.Array,
        record: Record,
        kind: str,
        most: int,
    ) -> None:
        self._key, self.fit_key, self.doubt_key = jax.random.split(jax.random.fold_in(key, h), 3)
        self._h, self._kind = h, kind
        self.policy, self.record, self.steps = policy, record, 0
        sim = policy.sim
        self.oracle = Oracle(self._answer, sim.dim, policy.dtype, 1.0, float(sim.radius), most)

    def witness(self) -> Witness:
        direction = np.sin(np.arange(1.0, self.policy.sim.dim + 1))[None]
        x = shortened(direction, self.oracle.typical_length()).astype(self.policy.dtype)
        return _witness_at(self.policy, self._h, x)

    def _answer(self, x: np.ndarray) -> np.ndarray:
        values = []
        while len(x):
            size = next(size for size in _BATCH_SIZES if size <= len(x))
            where = self._key, self.policy, self._h
            batch, used, self.record = _answer(*where, x[:size], self.record, self._kind)
            x, self.steps = x[size:], self.steps + int(used)
            values.append(np.asarray(batch))
        return np.concatenate(values)


@compiled("kind")
def _answer(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, x: ArrayLike, record: Record, kind: str
) -> tuple[jax.Array, jax.Array, Record]:
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = _locate(policy, h, x)
    labels = _label_queries(key, policy, signature, h, states, actions, kind, record)
    return labels.values, labels.steps, labels.record


@compiled()
def _witness_at(policy: GreedyPolicy, h: jax.Array, x: ArrayLike) -> Witness:
    states, actions = _locate(policy, h, x)
    return first_witness(states, actions, features_of(policy, h, states, actions))


def _locate(policy: GreedyPolicy, h: jax.Array, x: ArrayLike) -> tuple[State, jax.Array]:
    signature, locate = find_signature(policy.sim, policy.dtype), policy.sim.locate
    assert locate is not None
    return jax.vmap(lambda point: _conformed(signature, *locate(h, point)))(x)
