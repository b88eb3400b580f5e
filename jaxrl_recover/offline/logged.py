"""`solve_logged`: fitted Q-iteration on transitions alone, among the actions that they support."""

import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import Numbers, as_count, as_dtype, as_flag, as_key, column_names
from jaxrl_recover.mdp.simulator import as_discount
from jaxrl_recover.numerics.arrays import host_generator, nonzero, take
from jaxrl_recover.offline.behaviour import clone_behaviour
from jaxrl_recover.offline.coverage import is_thin, locate, measure_coverage
from jaxrl_recover.offline.policy import LoggedPolicy, Pessimism, beside
from jaxrl_recover.offline.transitions import (
    LoggedStarts,
    Transitions,
    as_starts,
    episode_starts,
    list_actions,
    read_log,
)
from jaxrl_recover.offline.value import estimate_value, solve_chain
from jaxrl_recover.solving.backward.features import MAX_INPUTS, Features, list_few, unscaled_view
from jaxrl_recover.solving.backward.sizes import MAX_WIDTH
from jaxrl_recover.solving.backward.values import Regressor, blank_regressor, fit_regressor
from jaxrl_recover.solving.listing import Visited
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.solving.result import LoggedResult
from jaxrl_recover.status import Status

_HELD_OUT = 0.2
_WIDTH, _FEW_ACTIONS = 40, 8
_BATCH, _LARGEST_BATCH = 2**14, 2**18  # Rows in an early iteration, and in a late one.
_ITERATIONS, _LATE = (20, 400), 20
_PENALTY = 1e-5
_MOST_DAMPING = 0.3  # Steps fail by chance on changing labels, which must not freeze the fit.
_WARINESS, _HIGHEST_RATE = 0.3, 0.05  # The share of the log's rate of failure that is feared.
_LEAST_TRUST = 0.1  # With none, a region that is fitted badly would stay so.
_DOUBT = 0.1  # The error of Q, as a share of its labels'.
_RESOLUTION = 1e-4  # Differences below this share of Q are within the error of any fit.
_MOST_IMPORTANCE = 10
_TAIL = 0.02  # The weight of the rewards beyond the last iteration that may be left out.


def solve_logged(
    key: jax.Array,
    observations: Numbers,
    actions: Numbers,
    rewards: Numbers,
    next_observations: Numbers,
    terminals: Numbers,
    *,
    discount: float,
    starts: Numbers | None = None,
    width: int | None = None,
    progress: bool = False,
) -> LoggedResult:
    """Learn a stationary policy from logged transitions, with no simulator.

    The policy takes only actions that the log has tried nearby, and prefers the log's usual one
    unless another is better beyond the error of Q. So an expert's log is copied. Whatever would
    be earned after leaving the logged states counts as the lowest possible return. The result is
    never `ok`, since a log cannot show what other actions would earn.

    Args:
        key: A JAX random key.
        observations: (n, m) or (n,). Each of the five may be an array, a list or a data frame.
            A frame's columns are found by name in `next_observations`, in `starts` and by the
            policy.
        actions: (n,) or (n, p), with at most 64 different ones.
        rewards: (n,)
        next_observations: Shaped like `observations`.
        terminals: (n,) of bool. True if nothing more could be earned. A time limit is not that.
        discount: In (0, 1]. With 1, episodes must end.
        starts: The observations from which the value is wanted. None is those with which the
            log's episodes begin, or all of them if its rows are not in order.
        width: The network's hidden units, in two layers. None is up to 40.
        progress: Show a bar over the iterations.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> places, pushes = rng.uniform(-3, 3, 2000), rng.integers(-1, 2, 2000)
        >>> after, ended = np.clip(places + pushes, -3, 3), np.zeros(2000, bool)
        >>> log = places, pushes, -abs(after), after, ended
        >>> result = rr.solve_logged(key, *log, discount=0.5, width=12)
        >>> int(result.policy(0, 2.0))
        -1

    References:
        Ernst, Geurts and Wehenkel, "Tree-Based Batch Mode Reinforcement Learning" (2005).
        Laroche, Trichelair and Tachet des Combes, "Safe Policy Improvement with Baseline
        Bootstrapping" (2019).
    """
    key, discount, progress = as_key(key), as_discount(discount), as_flag("progress", progress)
    seen, taken, earned, after, ended = read_log(
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=next_observations,
        terminals=terminals,
    )
    if discount == 1 and not ended.any():
        raise ValueError("discount must be below 1, since no logged episode ends")
    width = as_count("width", min(_WIDTH, len(seen) // 50 + 4) if width is None else width)
    if width > MAX_WIDTH:
        raise ValueError(f"width must be at most {MAX_WIDTH}, got {width:,}")
    begins, columns = episode_starts(seen, after), column_names(observations)
    first = seen[begins] if starts is None else as_starts(starts, seen.shape[1], columns)
    rng, dtype = host_generator(key), as_dtype(None)
    order, held = rng.permutation(len(seen)), int(_HELD_OUT * len(seen))
    first = first[rng.permutation(len(first))[:_BATCH]]
    view, (listed, rows) = _view_of(seen.astype(dtype)), list_actions(taken)
    x, following, first_x = (_inputs(view, it.astype(dtype)) for it in (seen, after, first))
    support = measure_coverage(rng, x, rows, order[held:], len(listed))
    (cells, _), (following_cells, following_far), (first_cells, first_far) = (
        locate(support, it) for it in (x, following, first_x)
    )
    clone = clone_behaviour(rng, key, seen, x, rows, begins)
    leaving = np.where(following_far | _is_beyond(seen, after), 1, clone.blunders)
    rewards, weights = earned.astype(dtype), np.where(ended, 0, discount).astype(dtype)
    log = Transitions(x, rows, cells, rewards, weights, following, following_cells, leaving)
    fitted, some = (take(log, (..., it)) for it in (order[held:], order[:_LARGEST_BATCH]))
    origins = LoggedStarts(first_x, first_cells, first_far)

    codes, zeros = jnp.asarray(_codes(listed), dtype), jnp.zeros_like(support.reach)
    sizes = len(x) + codes.shape[1], (-(-width // 2),) * 2, 1
    lasting = _ITERATIONS[1] if discount == 1 else 1 / (1 - discount)
    low, high = lasting * float(earned.min(initial=0)), lasting * float(earned.max(initial=0))
    blank = LoggedPolicy(
        reader=Reader(None, None, None, None, seen.shape[1], dtype),
        view=view,
        actions=Finite(cast(jax.Array, listed)),
        codes=codes,
        network=blank_regressor(key, *sizes, dtype, np.dtype(np.float32)),
        support=support,
        behaviour=clone.behaviour,
        pessimism=Pessimism(zeros, zeros, jnp.array([low, high], dtype), jnp.bool_(False)),
        columns=columns,
        action_columns=column_names(actions),
    )
    policy, trust = _iterate(
        rng, _copying(blank) if clone.unimprovable else blank, fitted, discount, progress
    )
    chain = solve_chain(policy, some, origins, low)
    if clone.behaviour is not None and not clone.unimprovable:
        # Q may be wrong by more than its error, so the log's own rows must confirm the gain.
        gain = chain.mean - solve_chain(_copying(policy), some, origins, low).mean
        if gain <= 2 * chain.stderr:
            policy, trust = _iterate(rng, _copying(blank), fitted, discount, progress)
            chain = solve_chain(policy, some, origins, low)

    possible = (low, high) if discount < 1 else (-np.inf, np.inf)
    tested = take(some, (..., slice(held)))
    value, predicted = estimate_value(policy, tested, trust, origins, chain, possible)
    policy = _with_pessimism(policy, unsupported=jnp.asarray(chain.unsupported, dtype))
    numbers = value, predicted, np.zeros(0), np.quantile(seen, [0.002, 0.5, 0.998], axis=0)
    value, predicted, empty, region = jax.tree.map(lambda it: jnp.asarray(it, dtype), numbers)
    return LoggedResult(
        value=value,
        bound=None,
        gap=None,
        no_bound="a log cannot show what other actions would have earned",
        looks=empty.reshape(0, 3),
        steps=0,
        status=jnp.int32(Status.APPROXIMATE),
        policy=policy,
        predicted=predicted,
        pass_values=empty,
        region=region,
        method="solve_logged",
        visited=Visited.among(seen[order].astype(dtype)),
        thin=jnp.asarray(is_thin(np.asarray(support.counts).T)[cells]),
    )


def _with_pessimism(policy: LoggedPolicy, **changes: jax.Array) -> LoggedPolicy:
    return replace(policy, pessimism=cast(Pessimism, policy.pessimism)._replace(**changes))


def _copying(policy: LoggedPolicy) -> LoggedPolicy:
    return _with_pessimism(policy, copies=jnp.bool_(True))


def _is_beyond(seen: np.ndarray, after: np.ndarray) -> np.ndarray:
    """(n,). Whether a next observation is outside the range from which the log has gone on."""
    low, high = seen.min(axis=0), seen.max(axis=0)
    slack = 1e-3 * (high - low) + 1e-6 * np.abs(high)
    return ((after < low - slack) | (after > high + slack)).any(axis=1)


def _view_of(seen: np.ndarray) -> Features:
    varying = tuple(np.flatnonzero(np.ptp(seen, axis=0)).tolist()) or (0,)
    if len(varying) > MAX_INPUTS:
        raise ValueError(
            f"observations may have up to {MAX_INPUTS} columns that vary, got {len(varying):,}"
        )
    table = list_few(seen[:, varying])
    return unscaled_view(varying, seen, listed=varying, table=table).scaled_for(seen)


def _inputs(view: Features, seen: np.ndarray) -> np.ndarray:
    return np.asarray(jax.jit(Features.__call__)(view, seen))


def _codes(listed: np.ndarray) -> np.ndarray:
    """A few actions may be mere names. Many must be quantities, or the log would be too thin."""
    numbers = listed.reshape(len(listed), -1).astype(float)
    numbers = (numbers - numbers.mean(axis=0)) / (numbers.std(axis=0) + (np.ptp(numbers, 0) == 0))
    named = 2 < len(listed) <= _FEW_ACTIONS
    return np.hstack([numbers, np.eye(len(listed))]) if named else numbers


class _Batch(NamedTuple):
    """Transitions, with what the log's behaviour says of them."""

    log: Transitions
    importance: Any  # A weight that evens out the choice of actions, so Q is fitted to rare ones.
    rarity: Any  # (K, n). Of each action at the next state.


@compiled(level=1)
def _weigh(policy: LoggedPolicy, log: Transitions) -> tuple[jax.Array, jax.Array]:
    """Return the `importance` and the `rarity` of a `_Batch`."""
    importance = jnp.ones_like(log.rewards)
    if policy.behaviour is not None:
        chances = policy.behaviour.chances(log.x)
        shares = len(chances) * chances[log.rows, jnp.arange(len(log.rows))]
        evened = importance / shares.clip(min=1 / _MOST_IMPORTANCE)
        importance = jnp.where(cast(Pessimism, policy.pessimism).copies, importance, evened)
    return importance, policy.rarity(log.following, log.following_cells)


def _iterate(
    rng: np.random.Generator,
    policy: LoggedPolicy,
    log: Transitions,
    discount: float,
    progress: bool,
) -> tuple[LoggedPolicy, jax.Array]:
    """Return the fitted policy, and the weight of each cell's transitions."""
    count = int(np.clip(math.ceil(5 / max(1 - discount, 1e-9)), *_ITERATIONS))
    blank, errors = policy.network, jnp.zeros_like(policy.support.reach)
    every = _Batch(log, *jax.device_get(_weigh(policy, log)))
    for done in trange(count + _LATE, desc="Fitting Q", disable=not progress):
        size = min(_BATCH if done < count else _LARGEST_BATCH, len(log.rows))
        batch = take(every, (..., rng.choice(len(log.rows), size, replace=False)))
        found = _improve(replace(policy, behaviour=None), blank, batch, errors)
        network, stderr, errors, rise = jax.block_until_ready(found)
        policy = _with_pessimism(replace(policy, network=network), stderr=stderr)
    if log.weights.all() and discount ** (count + _LATE) > _TAIL:
        # Where nothing ends, each further backup would raise all of Q alike.
        offset = network.offset + rise * discount / (1 - discount)
        policy = replace(policy, network=network._replace(offset=offset))
    return policy, _trust(errors)


def _trust(errors: jax.Array) -> jax.Array:
    """Labels are far noisier in some regions. A weight of the state alone brings no bias."""
    usual = nonzero(jnp.quantile(errors, 0.25))
    return jnp.sqrt(usual / jnp.maximum(errors, usual)).clip(min=_LEAST_TRUST)


@compiled()
def _improve(
    policy: LoggedPolicy, blank: Regressor, batch: _Batch, errors: jax.Array
) -> tuple[Regressor, jax.Array, jax.Array, jax.Array]:
    """Back up once. Return the network, its `Pessimism.stderr`, `errors`, and the mean rise of Q.

    `errors` is the running mean square of each cell's errors.
    """
    log, pessimism = batch.log, cast(Pessimism, policy.pessimism)
    scores = pessimism.scores(policy.all_q(log.following), batch.rarity, log.following_cells)
    doubt = _DOUBT * jnp.sqrt(errors[log.following_cells])
    odds = jnp.exp((scores - scores.max(axis=0)) / nonzero(doubt))
    later = jnp.clip(
        jnp.sum(odds * scores, axis=0, where=odds > 0) / odds.sum(axis=0), *pessimism.bounds
    )
    y = log.rewards + log.weights * (later + _hazard(log, later) * (later.min() - later))
    x, weights = beside(log.x, policy.codes[log.rows]), _trust(errors)[log.cells] * batch.importance
    rise = jnp.average(y - policy.network(x)[0], weights=weights)
    unit = nonzero(jnp.abs(y - y.mean()).mean())
    start = policy.network._replace(damping=policy.network.damping.clip(max=_MOST_DAMPING))
    network = fit_regressor(start, blank, x, y[None] / unit, weights / weights.sum(), _PENALTY, 1)
    network = network._replace(offset=unit * network.offset, scale=unit * network.scale)
    squares, counts = (
        jnp.zeros_like(errors).at[log.cells].add(it) for it in ((network(x)[0] - y) ** 2, 1)
    )
    errors = jnp.where(counts > 0, 0.7 * errors + 0.3 * squares / nonzero(counts), errors)
    # A fit of p weights to n labels is off by about sqrt(p / n) of their error.
    fitted = sum(it.size for it in jax.tree.leaves(network.layers))
    stderr = 0.5 * jnp.sqrt(errors * fitted / len(y)) + _RESOLUTION * nonzero(jnp.abs(y).mean())
    return network, stderr, errors, rise


def _hazard(log: Transitions, later: jax.Array) -> jax.Array:
    """The chance of failure that is assumed at each next state. It grows away from the centre.

    Where episodes end in failure, Q is flat between cliffs, and a policy would drift off the log.
    """
    ended, labels = log.weights == 0, log.rewards + log.weights * later
    loss = labels.mean(where=~ended) - labels.mean(where=ended)
    severity = jnp.nan_to_num(loss / nonzero(later.mean() - later.min())).clip(0, 1) ** 2
    rate = _WARINESS * ended.mean().clip(max=_HIGHEST_RATE) * severity
    return (rate * jnp.mean(log.following**2, axis=0)).clip(max=1)
