"""Playing a finished plan from `reset`, and holding what happens against its Q-functions.

The plan's episodes may go where no query did, and an action that no query tried may pay there.
So the rehearsal has three acts: the policy's own episodes; a trial of other actions at the states
that those visit; and, under noise, many repeats of each level's most suspect trial. Fixed
sequences of actions then try to beat the plan outright.
"""

import enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import PyTree, compiled
from jaxrl_recover.actions import Finite, Unbounded
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.rollouts import (
    Episodes,
    advance,
    begin,
    begin_at_reset,
    in_batches,
    random_actions,
    returns_to_go,
)
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, find_signature, outline
from jaxrl_recover.numerics.arrays import choose, nonzero, rms, take
from jaxrl_recover.numerics.implicit import kinked_norm
from jaxrl_recover.planning.checks import claim_steps
from jaxrl_recover.planning.labels import Record, act_greedily, cast_range, features_of, take_step
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.rivals import rival_lead
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.origin import far_mean
from jaxrl_recover.recovery.verdict import default_tolerance, excused_error, promised_error

# Episodes in an act: the least, the least under noise, and how many for each finite action.
# Online there are fewer, since each level's trials need episodes of their own.
_EPISODES, _ONLINE_EPISODES = (128, 256, 32), (32, 128, 16)
# Finite actions are repeated up to the first of these totals, and listed up to the second.
_MOST_REPEATED, _MOST_LISTED = 1024, 4096
_FEW_EPISODES, _FEW_REPEATS = 30, 10
_SIGMAS = 5
# Towards the most that a fit's error can excuse: shares of the rewards' spread, and of the return.
_SHARE_OF_SPREAD, _SHARE_OF_RETURN = 0.5, 0.1
_LARGEST_RETURN = 30  # Beside that spread. Any more of it is only the rewards' origin.
_SUSPECT_MARGIN = 4  # A suspect has the largest of many errors, and two levels' fits add to it.
_OWN, _TRIALS, _REPEATS = range(3)


class Objection(enum.IntEnum):
    """What contradicts a level's fit. The numbers are saved."""

    NONE = 0
    OWN_ACTION = 1
    OTHER_ACTION = 2
    RETURN = 3  # Only on level 0: errors that each level can excuse add up to too much.
    RIVAL = 4  # Only on level 0: some sequence of actions earns more than the plan's best.


class Rehearsal(NamedTuple):
    value: Value
    predicted: jax.Array
    objections: jax.Array  # (H,)
    steps: jax.Array  # (H,), with those that tested the simulator's claims.
    record: Record  # With the policy's own episodes added.


class _Script(NamedTuple):
    """What the episodes do on each level in place of following the policy, (H, episodes, ...)."""

    forced: jax.Array  # (H,)
    actions: jax.Array
    # Where they do it, and the policy's value there. Online, that is wherever they have come to.
    visits: tuple[State, jax.Array, jax.Array] | None  # States, running, values.


class _Steps(NamedTuple):
    """Each episode's step on each level, and what the fits expected of it, (H, episodes)."""

    running: jax.Array
    rewards: jax.Array
    q: jax.Array
    stderr: jax.Array
    best: jax.Array  # The Q of the policy's action.
    mirrored: jax.Array  # The Q at that action's features under random signs.
    following: jax.Array  # The next state's estimated value, discounted.
    following_stderr: jax.Array

    @property
    def errors(self) -> jax.Array:
        return self.rewards + self.following - self.q


class _Yardsticks(NamedTuple):
    """The scales of each level's labels, (H,), and of the simulator's rewards, ()."""

    origin: jax.Array  # Their mean if that is far from zero, and else 0.
    size: jax.Array  # Their RMS about it.
    noise: jax.Array  # The deviation of one label.
    spread: jax.Array  # Of a whole episode's rewards. No fit has a say in it.


def rehearse(
    key: jax.Array,
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    record: Record,
    labels: str,
    returns: tuple[jax.Array, ...] | None,
) -> Rehearsal:
    """`fits` has a stack of H for each family. So has `returns`, an online plan's labels."""
    played = _simulate(key, policy, fits, record, returns)
    return _conclude(outline(policy.sim), *played, labels)


def play_own_episodes(
    key: jax.Array, policy: GreedyPolicy, record: Record, online: bool
) -> tuple[Value, jax.Array]:
    """Return the `value` and `predicted` that `rehearse` gives, by steps that have a gradient."""
    sim, signature = policy.sim, find_signature(policy.sim, policy.dtype)
    reset_key, step_key, _ = jax.random.split(jax.random.fold_in(jax.random.split(key, 5)[1], 0), 3)

    def level(episodes: Episodes, h: jax.Array) -> tuple[Episodes, jax.Array]:
        actions, _ = act_greedily(policy, h, episodes, record)
        expected = jax.vmap(partial(policy.predict, h))(episodes.states, actions).mean()
        return advance(step_key, sim, signature, h, episodes, actions, since=0), expected

    start = begin_at_reset(reset_key, sim, signature, count := _episode_count(sim, online))
    end, expected = jax.lax.scan(level, start, jnp.arange(sim.horizon, dtype=jnp.int32))
    round_off = default_tolerance(policy.dtype) * jnp.linalg.norm(end.returns)
    spread = kinked_norm(end.returns - end.returns.mean(), round_off)
    return Value(end.returns.mean(), spread / (count * (count - 1)) ** 0.5), expected[0]


def rehearsal_bytes(sim: Simulator, signature: Signature) -> int:
    """The least memory that it takes: each episode's state, and its steps in two acts."""
    numbers = 2 * len(_Steps._fields) * signature.dtype.itemsize
    return sim.horizon * _episode_count(sim, online=True) * (signature.bytes + numbers)


@compiled(level=1)
def _simulate(
    key: jax.Array,
    policy: GreedyPolicy,
    fits: tuple[Fit, ...],
    record: Record,
    returns: tuple[jax.Array, ...] | None,
) -> tuple[_Steps, _Yardsticks, jax.Array, jax.Array, Record]:
    signature, keys = find_signature(policy.sim, policy.dtype), jax.random.split(key, 5)
    online = returns is not None
    acts, starts, steps, record = _perform(keys[:2], policy, signature, fits, record, online)
    expected = jnp.where(acts.running[_OWN, 0], acts.q[_OWN, 0], 0)
    # A live simulator plays its episodes one at a time.
    count = len(expected) * (1 if policy.sim.sequential else 4)
    lead, rival_steps = rival_lead(keys[4], policy, signature, starts, expected, count)
    steps += rival_steps
    if returns is not None:
        return acts, _measure_online(policy, fits, returns), lead, steps, record
    yardsticks, queries = _measure_at_queries(keys[2:4], policy, signature, fits, acts)
    return acts, yardsticks, lead, steps + queries + claim_steps(policy.sim), record


@compiled("labels", level=0)
def _conclude(
    sim: Simulator,
    acts: _Steps,
    yardsticks: _Yardsticks,
    lead: jax.Array,
    steps: jax.Array,
    record: Record,
    labels: str,
) -> Rehearsal:
    own = take(acts, _OWN)
    value = Value.of(returns_to_go(sim.discount, own.rewards)[0])
    expected = jnp.where(own.running[0], own.q[0], 0)
    objections = _object(sim, acts, yardsticks, lead, labels)
    return Rehearsal(value, expected.mean(), objections, steps, record)


def _perform(
    keys: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    fits: tuple[Fit, ...],
    record: Record,
    online: bool,
) -> tuple[_Steps, State, jax.Array, Record]:
    """Return the acts, stacked, the states that the policy set out from, and the steps taken.

    One loop runs them all, so the argmax compiles once. A simulator that can be probed makes the
    trials of all levels in one run, from the states that the policy visited. Online, each level's
    take a run of whole episodes.
    """
    sim, levels = policy.sim, jnp.arange(policy.sim.horizon, dtype=jnp.int32)
    count, acts = _episode_count(sim, online), 3 if sim.stochastic else 2
    runs_an_act = sim.horizon if online else 1
    action_key, run_key = keys
    others, sources = _other_actions(action_key, sim, signature, count)

    def write_script(number: jax.Array, act: jax.Array, seen: _Steps, states: State) -> _Script:
        forced = (act != _OWN) & (levels % runs_an_act == (number - 1) % runs_an_act)
        trials = jnp.broadcast_to(jnp.arange(count), (sim.horizon, count))
        if sim.stochastic:
            suspects = _suspects(sim, take(seen, _TRIALS))
            trials = jnp.where(act == _REPEATS, suspects[:, None], trials)
        actions = others[levels[:, None], trials]
        if online:
            return _Script(forced, actions, None)
        rows = jax.vmap(_among_live)(seen.running[_OWN], sources[trials])
        visits = take((states, seen.running[_OWN], seen.best[_OWN]), (levels[:, None], rows))
        return _Script(forced, actions, visits)

    def run(number: jax.Array, carry: tuple[_Steps, State, jax.Array, Record]) -> PyTree:
        seen, states, steps, kept = carry
        act = (number + runs_an_act - 1) // runs_an_act
        script = write_script(number, act, seen, states)
        play = partial(_play, policy=policy, signature=signature, fits=fits, script=script)
        found, visited, noted = in_batches(
            jax.random.fold_in(run_key, number), sim, count, partial(play, record=record)
        )
        found, visited = jax.tree.map(_join_batches, (found, visited))
        noted = jax.tree.map(lambda flags: flags.all(axis=0), noted)
        written = (script.forced | (act == _OWN))[:, None] & (jnp.arange(acts) == act)[
            :, None, None
        ]
        states, kept = choose(act == _OWN, (visited, noted), (states, kept))
        steps += found.running.sum(axis=1, dtype=jnp.int32)
        return choose(written, found, seen), states, steps, kept

    numbers = jnp.zeros((acts, sim.horizon, count), signature.dtype)
    blank = _Steps(numbers != 0, *[numbers] * (len(_Steps._fields) - 1))
    kept_levels = 1 if online else sim.horizon
    states = jax.tree.map(
        lambda it: jnp.zeros((kept_levels, count, *it.shape), it.dtype), signature.state
    )
    # Trials can only refute a fit that is ok.
    needed = policy.by_level([stack.ok for stack in fits]).any()
    runs = jnp.where(needed, 1 + (acts - 1) * runs_an_act, 1).astype(jnp.int32)
    start = blank, states, jnp.zeros(sim.horizon, jnp.int32), record
    seen, states, steps, record = jax.lax.fori_loop(jnp.int32(0), runs, run, start)
    return seen, take(states, 0), steps, record


def _play(
    key: jax.Array,
    numbers: jax.Array,
    policy: GreedyPolicy,
    signature: Signature,
    fits: tuple[Fit, ...],
    script: _Script,
    record: Record,
) -> tuple[_Steps, State, Record]:
    """The episodes with these `numbers`: their steps and states, if online only the first."""
    sim = policy.sim
    reset_key, step_key, sign_key = jax.random.split(key, 3)
    signs = jax.random.rademacher(sign_key, (len(numbers), sim.dim), signature.dtype)

    def level(carry: tuple[Episodes, Record], scene: tuple[jax.Array, _Script]) -> PyTree:
        (arrived, record), (h, (forced, others, visits)) = carry, scene
        greedy, record = act_greedily(policy, h, arrived, record)
        states, running = arrived.states, arrived.running
        if visits is not None:
            states, running = choose(forced, take(visits[:2], numbers), (states, running))
        actions = jnp.where(forced, others[numbers].astype(greedy.dtype), greedy)
        pairs = jax.tree.map(
            lambda *both: jnp.concatenate(both), (arrived.states, greedy), (states, actions)
        )
        x = features_of(policy, h, *pairs).reshape(2, len(numbers), sim.dim)
        (value, q, mirrored), (value_stderr, stderr) = policy.for_level(
            h, lambda index: _forecast(take(fits[index], h), x, signs)
        )
        best = value if visits is None else jnp.where(forced, visits[2][numbers], value)
        # A large early reward would round off the later ones. The product keeps a NaN.
        episodes = Episodes(
            states, jnp.where(forced, 0, 0 * arrived.returns), running, arrived.steps
        )
        after, record = take_step(step_key, policy, signature, h, episodes, actions, record)
        ahead = (jnp.where(arrived.running, it, 0) for it in (value, value_stderr))
        steps = _Steps(running, after.returns, q, stderr, best, mirrored, *ahead)
        return (after, record), (steps, None if visits is None else states)

    start = begin_at_reset(reset_key, sim, signature, len(numbers))
    scenes = jnp.arange(sim.horizon, dtype=jnp.int32), script
    (_, record), (steps, states) = jax.lax.scan(level, (start, record), scenes)
    if script.visits is None:
        states = take(start.states, None)
    # Each level has valued the states that the one before it led to.
    following, stderr = (
        sim.discount * _next_level(it) for it in (steps.following, steps.following_stderr)
    )
    return steps._replace(following=following, following_stderr=stderr), states, record


def _forecast(fit: Fit, x: jax.Array, signs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Q at x[0], x[1] and the mirror images of x[0], and its standard errors at the first two."""
    values = jax.vmap(fit.model)(jnp.concatenate([x, signs * x[:1]])).astype(x.dtype)
    if fit.uncertainty is None:
        return values, jnp.zeros_like(values[:2])
    return values, fit.stderr(x.reshape(-1, x.shape[-1])).reshape(2, -1).astype(x.dtype)


def _episode_count(sim: Simulator, online: bool) -> int:
    least, noisy, repeats = _ONLINE_EPISODES if online else _EPISODES
    if not isinstance(sim.actions, Finite):
        # Random actions cover a set less evenly than a list does.
        return noisy if sim.stochastic or not online else least
    options = len(sim.actions.array)
    listed = options * max(1, min(repeats, _MOST_REPEATED // options))
    return max(noisy if sim.stochastic else least, min(listed, _MOST_LISTED))


def _other_actions(
    key: jax.Array, sim: Simulator, signature: Signature, count: int
) -> tuple[jax.Array, jax.Array]:
    """Each level's trial actions, (H, count, ...), and the episode at whose state each is tried."""
    actions, trials = sim.actions, jnp.arange(count)
    if isinstance(actions, Finite) and (options := len(actions.array)) <= count:
        listed = actions.array[trials % options]
        return jnp.broadcast_to(listed, (sim.horizon, *listed.shape)), trials // options
    drawn = random_actions(key, sim, signature, sim.horizon * count)
    if not isinstance(actions, Finite | Unbounded):
        # The best action is often on the boundary, where no random one falls.
        outside = jax.vmap(actions.project)(drawn + 100 * (drawn - drawn.mean(axis=0)))
        drawn = drawn.at[::4].set(outside[::4].astype(drawn.dtype))
    return drawn.reshape(sim.horizon, count, *drawn.shape[1:]), trials


def _among_live(live: jax.Array, ranks: jax.Array) -> jax.Array:
    """The rows of the live episodes with these ranks, counted round and round."""
    rows = jnp.searchsorted(jnp.cumsum(live), ranks % nonzero(live.sum()), side="right")
    return jnp.minimum(rows, len(live) - 1)


def _join_batches(leaf: jax.Array) -> jax.Array:
    """(batches, H, episodes, ...) -> (H, all episodes, ...)"""
    batches, horizon, episodes, *rest = leaf.shape
    return leaf.swapaxes(0, 1).reshape(horizon, batches * episodes, *rest)


def _next_level(values: jax.Array) -> jax.Array:
    return jnp.concatenate([values[1:], jnp.zeros_like(values[:1])])


def _measure_at_queries(
    keys: jax.Array, policy: GreedyPolicy, signature: Signature, fits: tuple[Fit, ...], acts: _Steps
) -> tuple[_Yardsticks, jax.Array]:
    """Q may be near 0 where the policy goes, so it is sized at queries and mirror images too."""
    sim, count = policy.sim, _EPISODES[policy.sim.stochastic]
    query_key, step_key = keys

    def measure(h: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        draw = partial(draw_query, sim=sim, signature=signature, h=h, homogeneous=True)
        states, actions, *_ = jax.vmap(draw)(jax.random.split(query_key, count))
        x = features_of(policy, h, states, actions)
        values = policy.for_level(h, lambda index: policy.model(index, h)(x).astype(x.dtype))
        start = begin(sim, signature, h, states, count)
        after = advance(step_key, sim, signature, h, start, actions)
        return values, after.returns, after.steps

    values, rewards, steps = jax.lax.map(measure, jnp.arange(sim.horizon, dtype=jnp.int32))
    residual = policy.by_level([stack.residual for stack in fits])
    noise = rms(values, axis=1) * residual / jnp.sqrt(nonzero(jnp.maximum(1 - residual**2, 0)))
    origin = far_mean(values.T)
    size = rms(values - origin[:, None], axis=1)
    size += _rms_where(acts.mirrored[_OWN] - origin[:, None], acts.running[_OWN])
    spread = rms(rewards - rewards.mean(axis=1, keepdims=True)) * sim.horizon**0.5
    return _Yardsticks(origin, size, noise, jnp.nan_to_num(spread)), steps


def _measure_online(
    policy: GreedyPolicy, fits: tuple[Fit, ...], returns: tuple[jax.Array, ...]
) -> _Yardsticks:
    origin = policy.by_level([far_mean(y.T) for y in returns])
    size = policy.by_level([rms(y - far_mean(y.T)[:, None], axis=1) for y in returns])
    spread = policy.by_level([y.std(axis=1) for y in returns]).max()
    residual = policy.by_level([stack.residual for stack in fits])
    return _Yardsticks(origin, size, jnp.hypot(origin, size) * residual, jnp.nan_to_num(spread))


def _object(
    sim: Simulator, acts: _Steps, yardsticks: _Yardsticks, lead: jax.Array, labels: str
) -> jax.Array:
    """Each level's `Objection`.

    A fit is excused its round-off and its standard error, but only up to a limit that the
    simulator's own rewards set: a fit that has diverged has a standard error to match.
    """
    own, trials = take(acts, _OWN), take(acts, _TRIALS)
    returns = returns_to_go(sim.discount, own.rewards)
    typical, deviation = _moments(returns, own.running)
    origin, summed = yardsticks.origin, jnp.arange(sim.horizon, 0, -1)
    size = yardsticks.size + _rms_where(own.q - origin[:, None], own.running)
    round_off = excused_error(size, origin, summed)
    spread = jnp.maximum(_SHARE_OF_SPREAD * yardsticks.spread, deviation[0])
    limit = spread + _SHARE_OF_RETURN * jnp.minimum(
        jnp.abs(typical).max(), _LARGEST_RETURN * spread
    )
    limit += default_tolerance(size.dtype) * size.max()
    limit += excused_error(0 * size, typical, summed).max()

    backed_up = own.following
    if sim.value_range is not None:
        low, high = (sim.discount * it for it in cast_range(sim, backed_up.dtype))
        backed_up = jnp.where(_next_level(own.running), jnp.clip(backed_up, low, high), 0)
    fresh = own.rewards + backed_up.astype(size.dtype) if labels == "backup" else returns

    def with_whole(by_level: jax.Array, whole: jax.Array) -> jax.Array:
        """The whole plan is tested as one more level, with all the levels' excuses."""
        return jnp.concatenate([by_level, whole[None]])

    errors = with_whole(fresh - own.q, returns[0] - own.q[0])
    live, excused = with_whole(own.running, own.running[0]), with_whole(round_off, round_off.sum())
    if sim.stochastic:
        stderr = _rms_where(own.stderr, own.running)
        noise = with_whole(yardsticks.noise, jnp.linalg.norm(yardsticks.noise))
        doubt = _Doubt(noise, with_whole(stderr, stderr.sum()), excused)
        wrong = _is_biased(sim, errors, live, doubt, with_whole(deviation, deviation[0]), limit)
        wrong &= live.sum(axis=1) >= _FEW_EPISODES
        other = _repeats_confirm(sim, trials, take(acts, _REPEATS), yardsticks, round_off, limit)
        rival_excuse = jnp.fmin(spread + _SIGMAS * stderr.sum(), limit)
    else:
        wrong = ~(_rms_where(errors, live) <= jnp.minimum(excused, limit))
        ahead = trials.following - sim.discount * _next_level(origin)[:, None]
        sizes = jnp.abs(trials.q - origin[:, None]) + jnp.where(
            trials.following != 0, jnp.abs(ahead), 0
        )
        slack, rival_excuse = promised_error(size.dtype) * sizes, jnp.zeros_like(limit)
        slack += jnp.minimum(round_off + _next_level(round_off), limit)[:, None]
        other = jnp.any(_is_telling(sim, trials) & ~(jnp.abs(trials.errors) <= slack), axis=1)
    # A rival names no level, so it speaks only if no other test does.
    beaten = (lead > round_off.sum() + rival_excuse) & ~other.any() & ~wrong.any()
    whole = jnp.where(wrong[-1], int(Objection.RETURN), jnp.where(beaten, int(Objection.RIVAL), 0))
    found = jnp.where(
        other, int(Objection.OTHER_ACTION), jnp.where(jnp.arange(sim.horizon) == 0, whole, 0)
    )
    return jnp.where(wrong[:-1], int(Objection.OWN_ACTION), found).astype(jnp.int32)


class _Doubt(NamedTuple):
    """What a noisy fit says of its own accuracy."""

    noise: jax.Array
    stderr: jax.Array
    round_off: jax.Array


def _is_biased(
    sim: Simulator,
    errors: jax.Array,
    live: jax.Array,
    doubt: _Doubt,
    deviation: jax.Array,
    limit: jax.Array,
) -> jax.Array:
    """Whether each row's mean is beyond chance. `deviation` is that of the simulator's returns."""
    (mean, scatter), root = _moments(errors, live), jnp.sqrt(nonzero(live.sum(axis=1)))
    chance = _SIGMAS * jnp.hypot(jnp.maximum(scatter, doubt.noise) / root, doubt.stderr)
    # An argmax seeks out the fit's error, which it can raise by up to sqrt(d) standard errors.
    excused = chance + sim.dim**0.5 * doubt.stderr + doubt.round_off
    return ~(jnp.abs(mean) <= jnp.fmin(excused, _SIGMAS * deviation / root + limit))


def _is_telling(sim: Simulator, trials: _Steps) -> jax.Array:
    """The trials that can count against a fit.

    A continuous set often reaches far beyond the queries, by design. So its actions count only
    where they do better than the policy's.
    """
    if isinstance(sim.actions, Finite):
        return trials.running
    return trials.running & (trials.rewards + trials.following > trials.best)


def _suspects(sim: Simulator, trials: _Steps) -> jax.Array:
    """Each level's trial with the largest error that the fits' standard errors do not explain."""
    unexplained = jnp.abs(trials.errors) - trials.stderr - trials.following_stderr
    return jnp.argmax(jnp.where(_is_telling(sim, trials), unexplained, -jnp.inf), axis=1)


def _repeats_confirm(
    sim: Simulator,
    trials: _Steps,
    repeats: _Steps,
    yardsticks: _Yardsticks,
    round_off: jax.Array,
    limit: jax.Array,
) -> jax.Array:
    """Whether each level's suspect errs again. Repeats tell a prize from a lucky draw."""
    suspect = take(trials, (jnp.arange(sim.horizon), _suspects(sim, trials), None))
    # Online, only some episodes come to the same state again, which an equal Q shows.
    same = repeats.running & jnp.isclose(repeats.q, suspect.q, atol=0)
    live = jnp.where(same.sum(axis=1, keepdims=True) >= _FEW_REPEATS, same, repeats.running)
    outcomes = repeats.rewards + repeats.following
    error, deviation = _moments(repeats.errors, live)
    lead = _moments(outcomes - repeats.best, live)[0]
    stderr = _rms_where(repeats.stderr + repeats.following_stderr, live)
    doubt = _Doubt(yardsticks.noise, stderr, round_off + _next_level(round_off))
    # An action that is far behind the policy's need not be known as finely.
    limit = _SUSPECT_MARGIN * limit + _SHARE_OF_RETURN * jnp.maximum(-lead, 0)
    biased = _is_biased(sim, repeats.errors, live, doubt, deviation, limit)
    # Repeats that miss a rare reward are biased too, but away from the draw that found it.
    reproduced = ~(error / suspect.errors[:, 0] < 0.25)
    telling = isinstance(sim.actions, Finite) | (lead > 0)
    return biased & reproduced & telling & (live.sum(axis=1) >= _FEW_REPEATS)


def _rms_where(values: jax.Array, live: jax.Array) -> jax.Array:
    """Over each row's live entries, and 0 if there are none."""
    share = nonzero(live.mean(axis=1, dtype=values.dtype))
    return rms(jnp.where(live, values, 0), axis=1) / jnp.sqrt(share)


def _moments(values: jax.Array, live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and the deviation of each row's live entries."""
    mean = jnp.where(live, values, 0).sum(axis=1) / nonzero(live.sum(axis=1, dtype=values.dtype))
    return mean, _rms_where(values - mean[:, None], live)
