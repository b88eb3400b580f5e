"""Where a level is queried: at random probes, along whole episodes, or where `extract` chooses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_recover._jax import PyTree, bounded_loop, compiled, counted_loop
from jaxrl_recover.actions import Finite
from jaxrl_recover.extraction.oracle import Oracle, shortened
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    in_batches,
    live_rows,
    random_actions,
    spread_actions,
)
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, conform, find_signature
from jaxrl_recover.numerics.arrays import Tree, choose, nonzero, rms, take, zeros_like_result
from jaxrl_recover.planning.labels import (
    TRAIL_EPISODES,
    Labels,
    LevelSamples,
    Record,
    Witness,
    features_of,
    first_witness,
    label_by_backup,
    label_by_rollout,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.recovery.evidence import fresh_inputs
from jaxrl_recover.recovery.verdict import Domain

_LENGTH_GRID = 4096
# How often a terminal query is drawn again, if some are live and if none is.
_MAX_DRAWS, _MAX_VAIN_DRAWS = 100, 10
_MAX_TRIES = 10  # Online, how often an episode that ends too soon is begun again.
# Any number of chosen queries is a sum of these, so none is padding and few programs are compiled.
_BATCH_SIZES = (256, 16, 1)
# The probes, and as many steps, that show which features occur: the least, and for each feature.
_SURVEYED, _SURVEYED_A_FEATURE = 2048, 8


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
    every_action: bool,
) -> LevelSamples:
    """Level h's labelled queries. `degree` is the family's homogeneity, if it has one."""
    sim = policy.sim
    query_key, step_key = jax.random.split(key)
    if every_action:
        assert isinstance(sim.actions, Finite)
        state, action = np.divmod(np.arange(count), len(sim.actions.array))
        queries = take(_live_queries(query_key, sim, signature, h, state[-1] + 1, False), state)
        queries = queries._replace(action=sim.actions.array[action].astype(queries.action.dtype))
    else:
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
    return LevelSamples(x * queries.stretch[:, None], labels, witness)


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

    if sim.terminal is None:
        return draw(key)[0]

    def attempt(number: jax.Array, _: jax.Array) -> tuple[Query, jax.Array, jax.Array]:
        return *draw(jax.random.fold_in(key, number)), jnp.int32(0)

    queries, live, _ = _until_live(attempt, count, _MAX_DRAWS, _MAX_VAIN_DRAWS)
    return take(queries, live_rows(live))


def _until_live(
    attempt: Callable[[jax.Array, jax.Array], tuple[Tree, jax.Array, jax.Array]],
    count: int,
    most: int,
    most_in_vain: int,
) -> tuple[Tree, jax.Array, jax.Array]:
    """Each row from its first attempt that is live, which rows are, and the steps of all attempts.

    `attempt(number, wanted rows)` gives the same three for one attempt.
    """

    def retry(carry: PyTree) -> PyTree:
        (old, live, steps), done = carry
        new, alive, more = attempt(done, ~live)
        return (jax.vmap(choose)(live, old, new), live | alive, steps + more), done + 1

    def unfinished(carry: PyTree) -> jax.Array:
        (_, live, _), done = carry
        return ~live.all() & (done < jnp.where(live.any(), most, most_in_vain))

    nothing = zeros_like_result(attempt, jnp.int32(0), jnp.ones(count, bool))
    return bounded_loop(unfinished, retry, (nothing, jnp.int32(0)), most)[0]


def probe_domain(
    key: jax.Array, policy: GreedyPolicy, signature: Signature, h: jax.Array, x: jax.Array
) -> Domain:
    """Fresh inputs in which the columns that a finite action sets hold values that it can give."""
    sim = policy.sim
    gaussian_key, query_key, spread_key, other_key = jax.random.split(key, 4)
    gaussian = fresh_inputs(gaussian_key, x)
    count, no, yes = len(gaussian), jnp.bool_(False), jnp.bool_(True)
    if not isinstance(sim.actions, Finite):
        return Domain(gaussian, sampled=no, generic=yes)
    states = _live_queries(query_key, sim, signature, h, count, False).state
    first = features_of(policy, h, states, spread_actions(spread_key, sim, signature, count))
    second = features_of(policy, h, states, random_actions(other_key, sim, signature, count))
    inputs = jnp.where(jnp.any(first != second, axis=0), first, gaussian)
    return Domain(inputs, sampled=no, generic=yes)


@compiled("size", level=1)
def producible_domain(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, x: jax.Array, size: int
) -> tuple[Domain, jax.Array]:
    """`size` of the features that the simulator can produce on level h, and the steps it took.

    They are of random actions, at probed states and at those that the level before leads to. So
    a probe that leaves out a state does not hide it.
    """
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    count = max(_SURVEYED, _SURVEYED_A_FEATURE * sim.dim, size)
    query_key, reset_key, move_key, step_key, action_key, match_key = jax.random.split(key, 6)

    def probed(level: jax.Array) -> Episodes:
        states = _live_queries(query_key, sim, signature, level, count, False).state
        return begin(sim, signature, level, states, count)

    earlier = jnp.maximum(h - 1, 0)
    both = jax.lax.map(probed, jnp.stack([earlier, h]))  # In a loop, to compile the probe once.
    moves = spread_actions(move_key, sim, signature, count)
    arrived = jax.lax.cond(
        h == 0,
        lambda: begin_at_reset(reset_key, sim, signature, count),
        lambda: advance(step_key, sim, signature, earlier, take(both, 0), moves),
    )
    states, live = jax.tree.map(
        lambda *pair: _merge(jnp.stack(pair, axis=1)),
        (arrived.states, arrived.running),
        take((both.states, both.running), 1),
    )
    actions = random_actions(action_key, sim, signature, 2 * count)
    points = features_of(policy, h, take(states, live_rows(live)), actions)
    # Those least like the samples come first: a rare indicator must not be crowded out.
    new = ~are_among(match_key, points, x)
    stirred = jnp.any((points != x[0]) & jnp.all(x == x[0], axis=0), axis=1)
    order = jnp.argsort(-(new.astype(jnp.int32) + stirred.astype(jnp.int32)))
    options = len(sim.actions.array) if isinstance(sim.actions, Finite) else 1
    sampled = ~new.any() & (_SURVEYED_A_FEATURE * options <= count)
    return Domain(points[order[:size]], sampled, jnp.bool_(True)), arrived.steps


def are_among(key: jax.Array, points: jax.Array, x: jax.Array) -> jax.Array:
    """Whether each point is a row of `x`, up to round-off."""
    scale = nonzero(rms(x, axis=0))
    direction = jax.random.normal(key, scale.shape, x.dtype) / scale
    order = jnp.argsort(x @ direction)
    after = jnp.searchsorted((x @ direction)[order], points @ direction)
    neighbours = x[order[jnp.clip(after + jnp.array([[-1], [0]]), 0, len(x) - 1)]]
    close = jnp.abs(neighbours - points) <= 16 * jnp.finfo(x.dtype).eps * jnp.abs(points)
    return close.all(axis=-1).any(axis=0)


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
) -> LevelSamples:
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
    return LevelSamples(x, labels, first_witness(states, actions, x))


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

    def attempt(tries: jax.Array, wanted: jax.Array) -> tuple[State, jax.Array, jax.Array]:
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
        reached = counted_loop(jnp.int32(0), h, step, start, sim.horizon)
        return reached.states, reached.running, reached.steps

    if sim.terminal is None:
        states, running, steps = attempt(jnp.int32(0), jnp.ones(count, bool))
    else:
        in_vain = _MAX_TRIES if count == 1 else 1
        states, running, steps = _until_live(attempt, count, _MAX_TRIES, in_vain)
    return Episodes(states, jnp.zeros(count, signature.dtype), running, steps)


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


@compiled("kind", level=1)
def _answer(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, x: ArrayLike, record: Record, kind: str
) -> tuple[jax.Array, jax.Array, Record]:
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = _locate(policy, h, x)
    labels = _label_queries(key, policy, signature, h, states, actions, kind, record)
    return labels.values, labels.steps, labels.record


@compiled(level=0)
def _witness_at(policy: GreedyPolicy, h: jax.Array, x: ArrayLike) -> Witness:
    states, actions = _locate(policy, h, x)
    return first_witness(states, actions, features_of(policy, h, states, actions))


def _locate(policy: GreedyPolicy, h: jax.Array, x: ArrayLike) -> tuple[State, jax.Array]:
    signature, locate = find_signature(policy.sim, policy.dtype), policy.sim.locate
    assert locate is not None
    return jax.vmap(lambda point: _conformed(signature, *locate(h, point)))(x)
