"""Where a level is queried: at random probes, along whole episodes, or where `extract` chooses."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxrl_recover._device import is_cpu
from jaxrl_recover._jax import PyTree, bounded_loop, compiled, counted_loop
from jaxrl_recover.actions import Finite
from jaxrl_recover.extraction.oracle import Oracle, clip_lengths
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    in_batches,
    largest_chunk,
    live_rows,
    random_actions,
    spread_actions,
)
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, conform, find_signature
from jaxrl_recover.numerics.arrays import Tree, choose, take, zeros_like_result
from jaxrl_recover.planning.labels import (
    KEPT_TRAJECTORIES,
    Labels,
    LevelFlags,
    LevelSamples,
    Witness,
    features_of,
    first_witness,
    label_by_backup,
    label_by_rollout,
    merge_records,
)
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.settings import SamplerTuning

_LENGTH_GRID = 4096  # The cells on which the distribution of a Gaussian's norm is inverted.


class Sampling(NamedTuple):
    """All that labelling takes from the settings. Families that agree in it share a program."""

    size: int
    homogeneity: int | None = None
    labels: str = "rollout"
    prefix: str | None = None
    every_action: bool = False  # Each probed state is queried with all of the finite actions.
    tuning: SamplerTuning = SamplerTuning()


class Query(NamedTuple):
    """A state and action to label. Its features times `stretch` are the sample's input."""

    state: State
    action: Shaped[Array, "..."]
    stretch: Float[Array, "*batch"]
    wanted: Float[Array, "*batch d"] | None  # The features that `locate` was asked for.


def sample_level(
    key: Array, policy: GreedyPolicy, h: Int[Array, ""], record: LevelFlags, sampling: Sampling
) -> LevelSamples:
    """Draw level h's random queries, and label them under the policy of the later levels."""
    sample = _sample_by_probes if sampling.prefix is None else _sample_by_episodes
    return sample(key, policy, find_signature(policy.sim, policy.dtype), h, record, sampling)


def _sample_by_probes(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: Int[Array, ""],
    record: LevelFlags,
    sampling: Sampling,
) -> LevelSamples:
    """Return level h's samples from a simulator whose state can be set."""
    sim, count, degree, tuning = policy.sim, sampling.size, sampling.homogeneity, sampling.tuning
    query_key, step_key = jax.random.split(key)
    if sampling.every_action:
        assert isinstance(sim.actions, Finite)
        state, action = np.divmod(np.arange(count), len(sim.actions.array))
        queries = take(live_queries(query_key, sim, signature, h, state[-1] + 1, tuning), state)
        queries = queries._replace(action=sim.actions.array[action].astype(queries.action.dtype))
    else:
        queries = live_queries(query_key, sim, signature, h, count, tuning, degree is not None)
    labels = _label_queries(
        step_key, policy, signature, h, queries.state, queries.action, record, sampling
    )
    growth = queries.stretch ** (degree or 0)
    labels = labels._replace(values=labels.values * growth)
    if (after := labels.successors) is not None:
        labels = labels._replace(successors=after._replace(weights=after.weights * growth))
    # These are the features that were reached, so round-off in `locate` does not spoil the labels.
    x = features_of(policy, h, queries.state, queries.action)
    witness = first_witness(queries.state, queries.action, x)
    return LevelSamples(x * queries.stretch[:, None], labels, witness)


def _label_queries(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: Int[Array, ""],
    states: State,
    actions: Shaped[Array, " n *action"],
    record: LevelFlags,
    sampling: Sampling,
) -> Labels:
    """Label the queries by backup or by rollout."""
    sim, count = policy.sim, len(actions)
    start = begin(sim, signature, h, states, count)
    record = record._replace(sampled=record.sampled.at[h].set(start.running.any()))
    if sampling.labels == "backup":
        return label_by_backup(key, policy, signature, h, start, actions, record)
    # Wide states go through all the levels a block at a time, and so stay in the cache. Narrow
    # ones, and those of finite actions, gain more from sharing the argmax of equal states.
    most = largest_chunk(sim)
    wide = most * signature.bytes >= sampling.tuning.block_bytes
    if count <= most or not wide or isinstance(sim.actions, Finite) or not is_cpu():
        return label_by_rollout(key, policy, signature, h, start, actions, record)

    def label_block(rows: Array) -> Labels:
        kept = jnp.minimum(rows, count - 1)
        states, returns, running, taken = take(
            (start.states, start.returns, start.running, actions), kept
        )
        block = Episodes(states, returns, running & (rows < count), start.steps)
        labels = label_by_rollout(key, policy, signature, h, block, taken, record, rows)
        return labels._replace(trajectories=None)

    blocks = jax.lax.map(label_block, _block_rows(count, most))
    steps = blocks.steps.sum(dtype=jnp.int32)
    return Labels(blocks.values.ravel()[:count], steps, merge_records(blocks.record))


def _block_rows(count: int, most: int) -> Int[Array, "blocks size"]:
    """Return row numbers in equal blocks of at most `most`. The last few may pass `count`."""
    blocks = math.ceil(count / most)
    return jnp.arange(blocks * math.ceil(count / blocks), dtype=jnp.int32).reshape(blocks, -1)


def join_batches(batches: Shaped[Array, "batches size *rest"]) -> Shaped[Array, " n *rest"]:
    """Merge the first two axes."""
    return batches.reshape(batches.shape[0] * batches.shape[1], *batches.shape[2:])


def _conformed(signature: Signature, state: State, action: ArrayLike) -> tuple[State, Array]:
    return conform("state", state, signature.state), conform("action", action, signature.action)


def live_queries(
    key: Array,
    sim: Simulator,
    signature: Signature,
    h: Int[Array, ""],
    count: int,
    tuning: SamplerTuning,
    homogeneous: bool = False,
) -> Query:
    """Draw queries, and redraw those that are terminal, since the family need not hold zeros."""
    draw_each = jax.vmap(lambda key: draw_query(key, sim, signature, h, homogeneous))
    # Random bits take several passes, which are four times quicker within the cache.
    most = max(tuning.block_bytes // signature.bytes, 1) if is_cpu() else count

    def draw(key: Array) -> tuple[Query, Array]:
        keys = jax.random.split(key, count)
        if count <= most:
            queries = draw_each(keys)
        else:
            blocks = jax.lax.map(draw_each, keys[_block_rows(count, most) % count])
            queries = jax.tree.map(lambda leaf: join_batches(leaf)[:count], blocks)
        return queries, begin(sim, signature, h, queries.state, count).running

    if sim.terminal is None:
        return draw(key)[0]

    def attempt(number: Array, _: Array) -> tuple[Query, Array, Array]:
        return *draw(jax.random.fold_in(key, number)), jnp.int32(0)

    queries, live, _ = _until_live(attempt, count, tuning.max_draws, tuning.max_draws_if_none_live)
    return take(queries, live_rows(live))


def _until_live(
    attempt: Callable[[Array, Array], tuple[Tree, Array, Array]],
    count: int,
    most: int,
    most_if_none_live: int,
) -> tuple[Tree, Bool[Array, " n"], Int[Array, ""]]:
    """Return each row's first live attempt, which rows have one, and the steps of all attempts.

    `attempt(number, wanted rows)` returns the rows, the flags and the steps of one attempt.
    """

    def retry(carry: PyTree) -> PyTree:
        (old, live, steps), done = carry
        new, alive, more = attempt(done, ~live)
        return (jax.vmap(choose)(live, old, new), live | alive, steps + more), done + 1

    def unfinished(carry: PyTree) -> Array:
        (_, live, _), done = carry
        return ~live.all() & (done < jnp.where(live.any(), most, most_if_none_live))

    nothing = zeros_like_result(attempt, jnp.int32(0), jnp.ones(count, bool))
    return bounded_loop(unfinished, retry, (nothing, jnp.int32(0)), most)[0]


def draw_query(
    key: Array, sim: Simulator, signature: Signature, h: Int[Array, ""], homogeneous: bool
) -> Query:
    """Draw one query from the simulator's `probe`, or at Gaussian features by its `locate`.

    Dropping or zeroing the points beyond `sim.radius` would bias the moments. For a homogeneous
    family, such a point is queried nearer in, and its label is scaled back up. For any other,
    queries follow the Gaussian restricted to the ball.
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


def _restricted_length(key: Array, dim: int, radius: Float[Array, ""]) -> Float[Array, ""]:
    """Draw a Gaussian's norm, given that it is at most `radius`. Rejection sampling could stall."""
    top = jnp.minimum(radius, dim**0.5 + 9)
    bottom = jnp.minimum(top, dim**0.5) * math.exp(-max(30 / dim, 8 / dim**0.5))
    edges = jnp.linspace(bottom, top, _LENGTH_GRID + 1, dtype=radius.dtype)
    centres = (edges[1:] + edges[:-1]) / 2
    masses = jax.nn.softmax((dim - 1) * jnp.log(centres / top) - centres**2 / 2)
    below = jnp.cumulative_sum(masses, include_initial=True)
    return jnp.interp(jax.random.uniform(key, (), radius.dtype), below, edges)


def _sample_by_episodes(
    key: Array,
    policy: GreedyPolicy,
    signature: Signature,
    h: Int[Array, ""],
    record: LevelFlags,
    sampling: Sampling,
) -> LevelSamples:
    """Return level h's samples from whole episodes (Algorithm 5)."""
    sim, count, explore = policy.sim, sampling.size, sampling.prefix == "random"
    prefix_key, action_key, episode_key = jax.random.split(key, 3)
    fixed = None if explore else random_actions(prefix_key, sim, signature, sim.horizon)
    actions = spread_actions(action_key, sim, signature, count)

    def run(key: Array, numbers: Array) -> tuple[Episodes, Labels]:
        prefix_key, label_key = jax.random.split(key)
        start = _play_prefix(prefix_key, sim, signature, h, len(numbers), fixed, sampling.tuning)
        labels = label_by_rollout(label_key, policy, signature, h, start, actions[numbers], record)
        return start, labels

    starts, batches = in_batches(episode_key, sim, count, run)
    states, live, values = jax.tree.map(
        join_batches, (starts.states, starts.running, batches.values)
    )
    states, actions, values = take((states, actions, values), live_rows(live))
    trajectories = jax.tree.map(
        lambda leaf: join_batches(leaf.swapaxes(1, 2))[:KEPT_TRAJECTORIES].swapaxes(0, 1),
        batches.trajectories,
    )
    record = merge_records(batches.record)
    record = record._replace(sampled=record.sampled.at[h].set(live.any()))
    labels = Labels(values, batches.steps.sum(dtype=jnp.int32), record, trajectories)
    x = features_of(policy, h, states, actions)
    return LevelSamples(x, labels, first_witness(states, actions, x))


def _play_prefix(
    key: Array,
    sim: Simulator,
    signature: Signature,
    h: Int[Array, ""],
    count: int,
    fixed: Shaped[Array, " horizon *action"] | None,
    tuning: SamplerTuning,
) -> Episodes:
    """Return episodes at level h, reached by the `fixed` actions or else by random ones.

    An episode that ends before level h is begun again, a few times at most.
    """

    def attempt(number: Array, wanted: Array) -> tuple[State, Array, Array]:
        reset_key, action_key, step_key = jax.random.split(jax.random.fold_in(key, number), 3)

        def step(level: Array, episodes: Episodes) -> Episodes:
            if fixed is None:
                level_key = jax.random.fold_in(action_key, level)
                actions = random_actions(level_key, sim, signature, count)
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
        most = tuning.max_restarts
        states, running, steps = _until_live(attempt, count, most, most if count == 1 else 1)
    return Episodes(states, jnp.zeros(count, signature.dtype), running, steps)


class ChosenQueries:
    """Level h as an oracle, with the steps and the record of all that it has been asked."""

    def __init__(
        self, key: Array, policy: GreedyPolicy, h: Array, record: LevelFlags, sampling: Sampling
    ) -> None:
        keys = jax.random.split(jax.random.fold_in(key, h), 3)
        self._key, self.fit_key, self.check_key = keys
        # The limit is left out of the compiled stages, so that all limits share them.
        self._h, self._sampling = h, Sampling(0, labels=sampling.labels, tuning=sampling.tuning)
        self.policy, self.record, self.steps = policy, record, 0
        dim, radius = policy.sim.dim, float(policy.sim.radius)
        self.oracle = Oracle(self._answer, dim, policy.dtype, 1.0, radius, sampling.size)

    def witness(self) -> Witness:
        """Return a query of typical length, in a fixed direction."""
        direction = np.sin(np.arange(1.0, self.policy.sim.dim + 1))[None]
        x = clip_lengths(direction, self.oracle.typical_length()).astype(self.policy.dtype)
        return _witness_at(self.policy, self._h, x)

    def _answer(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        values, where = [], (self._key, self.policy, self._h)
        while len(x):
            size = next(size for size in self._sampling.tuning.chosen_batches if size <= len(x))
            batch, steps, self.record = _answer(*where, x[:size], self.record, self._sampling)
            x, self.steps = x[size:], self.steps + int(steps)
            values.append(np.asarray(batch))
        return np.concatenate(values)


@compiled("sampling", level=1)
def _answer(
    key: Array,
    policy: GreedyPolicy,
    h: Int[Array, ""],
    x: Float[ArrayLike, "n d"],
    record: LevelFlags,
    sampling: Sampling,
) -> tuple[Float[Array, " n"], Int[Array, ""], LevelFlags]:
    """Return the labels at the features `x`, the steps that they took, and the updated record."""
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = _locate(policy, h, x)
    labels = _label_queries(key, policy, signature, h, states, actions, record, sampling)
    return labels.values, labels.steps, labels.record


@compiled(level=0)
def _witness_at(policy: GreedyPolicy, h: Int[Array, ""], x: Float[ArrayLike, "1 d"]) -> Witness:
    states, actions = _locate(policy, h, x)
    return first_witness(states, actions, features_of(policy, h, states, actions))


def _locate(
    policy: GreedyPolicy, h: Int[Array, ""], x: Float[ArrayLike, "n d"]
) -> tuple[State, Shaped[Array, " n *action"]]:
    signature, locate = find_signature(policy.sim, policy.dtype), policy.sim.locate
    assert locate is not None
    return jax.vmap(lambda point: _conformed(signature, *locate(h, point)))(x)
