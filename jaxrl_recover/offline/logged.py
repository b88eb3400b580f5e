"""`solve_logged`: fitted Q-iteration on transitions alone, among the actions that they support."""

import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import trange

from jaxrl_recover._jax import compiled, is_traced, pytree, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import (
    Numbers,
    as_count,
    as_dtype,
    as_flag,
    as_key,
    as_numbers,
    check_aligned,
)
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.simulator import State, as_discount, as_level, conform
from jaxrl_recover.numerics.arrays import nonzero, take
from jaxrl_recover.offline.coverage import Coverage, is_thin, locate, measure_coverage, supports
from jaxrl_recover.solving.backward import schema
from jaxrl_recover.solving.backward.features import MAX_INPUTS, Features, list_few, unscaled_view
from jaxrl_recover.solving.backward.sizes import MAX_WIDTH
from jaxrl_recover.solving.backward.values import Regressor, blank_regressor, fit_regressor
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.solving.result import LoggedResult
from jaxrl_recover.status import Status
from jaxrl_recover.storage.files import CODECS, Codec, Fields

MAX_ACTIONS, _FEWEST_ROWS = 64, 100
_HELD_OUT, _FOLDS = 0.2, 10
_WIDTH, _FEW_ACTIONS = 40, 8
_BATCH, _LARGEST_BATCH = 2**14, 2**18  # Rows in an early iteration, and in a late one.
_ITERATIONS, _LATE = (20, 400), 20
_PENALTY = 1e-5
_MOST_DAMPING = 0.3  # Steps fail by chance on changing labels, which must not freeze the fit.
_WARINESS, _HIGHEST_RATE = 0.3, 0.05  # The share of the log's rate of failure that is feared.
_LEAST_TRUST = 0.1  # With none, a region that is fitted badly would stay so.
_DOUBT = 0.1  # The error of Q, as a share of its labels'.


@pytree
class LoggedPolicy:
    """(h, observation) -> the supported action of the highest Q. It is the same for every h."""

    reader: Reader
    view: Features
    actions: Finite
    codes: jax.Array  # (K, c). What the network sees of each action.
    network: Regressor
    support: Coverage

    horizon = None

    def __call__(self, h: int | jax.Array, observation: State) -> jax.Array:
        return _act(self, as_level(h, None), observation)

    def q(self, h: int | jax.Array, observation: State, action: Numbers) -> jax.Array:
        """The estimated Q of the nearest logged action. It is a guess where `coverage` is 0."""
        return _q(self, as_level(h, None), observation, action)

    def coverage(self, observation: State) -> jax.Array:
        """(K,). The nearby transitions with each row of `actions.array`. Far from the log, 0."""
        return _coverage(self, observation)

    def all_q(self, x: jax.Array) -> jax.Array:
        """(inputs, n) -> (K, n)"""
        return jax.lax.map(lambda code: self.network(_beside(x, code[None]))[0], self.codes)

    def best_rows(self, x: jax.Array, supported: jax.Array) -> jax.Array:
        return jnp.argmax(jnp.where(supported, self.all_q(x), -jnp.inf), axis=0)

    def input(self, h: jax.Array, observation: State) -> jax.Array:
        reader, batch = self.reader.one(observation)
        return self.view(reader.observations(h, batch))


def _beside(x: jax.Array, codes: jax.Array) -> jax.Array:
    return jnp.vstack([x, jnp.broadcast_to(codes.T, (codes.shape[1], x.shape[1]))])


@compiled()
def _act(policy: LoggedPolicy, h: jax.Array, observation: State) -> jax.Array:
    x = policy.input(h, observation)
    return policy.actions.array[policy.best_rows(x, policy.support.supported(x))[0]]


@compiled()
def _q(policy: LoggedPolicy, h: jax.Array, observation: State, action: Numbers) -> jax.Array:
    row = policy.actions.nearest(conform("action", action, policy.actions.array[0]))
    return policy.all_q(policy.input(h, observation))[row, 0]


@compiled()
def _coverage(policy: LoggedPolicy, observation: State) -> jax.Array:
    return policy.support.nearby(policy.input(jnp.int32(0), observation))[:, 0]


class _Log(NamedTuple):
    """Transitions, along each array's last axis."""

    x: Any
    rows: Any  # Of the actions.
    cells: Any  # The nearest anchor to x.
    rewards: Any
    weights: Any  # Of the next state: the discount, or 0 if it is terminal.
    following: Any
    following_cells: Any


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

    The policy takes only actions that the log has tried nearby. The result is never `ok`, since
    a log cannot show what the policy earns where it would go.

    Args:
        key: A JAX random key.
        observations: (n, m) or (n,). Each of the five may be an array, a list or a data frame.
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
    """
    key, discount, progress = as_key(key), as_discount(discount), as_flag("progress", progress)
    seen, taken, earned, after, ended = _read(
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
    first = _first_rows(seen, after) if starts is None else _as_starts(starts, seen.shape[1])
    rng = np.random.default_rng(np.asarray(jax.random.bits(key, (2,), jnp.uint32)))
    order, held = rng.permutation(len(seen)), int(_HELD_OUT * len(seen))
    dtype = as_dtype(None)
    view, (listed, rows) = _view_of(seen.astype(dtype)), _list_actions(taken)
    x, following, first_x = (_inputs(view, it.astype(dtype)) for it in (seen, after, first))
    support = measure_coverage(rng, x[:, order[held:]], rows[order[held:]], len(listed))
    cells, following_cells, first_cells = (
        locate(np.asarray(support.anchors), it)[0] for it in (x, following, first_x)
    )
    weights = np.where(ended, 0, discount)
    log = _Log(
        x, rows, cells, earned.astype(dtype), weights.astype(dtype), following, following_cells
    )

    codes = jnp.asarray(_codes(listed), dtype)
    sizes = len(x) + codes.shape[1], (-(-width // 2),) * 2, 1
    blank = blank_regressor(key, *sizes, dtype, np.dtype(np.float32))
    reader = Reader(None, None, None, None, seen.shape[1], dtype)
    policy = LoggedPolicy(reader, view, Finite(cast(jax.Array, listed)), codes, blank, support)
    policy, trust = _iterate(rng, policy, take(log, (..., order[held:])), discount, progress)

    tested = take(log, (..., order[: min(held, _LARGEST_BATCH)]))
    some = rng.permutation(len(first))[:_BATCH]
    value, predicted = _value_on(policy, tested, trust, first_x[:, some], first_cells[some])
    if discount < 1:
        possible = np.array([earned.min(initial=0), earned.max(initial=0)]) / (1 - discount)
        value = replace(value, mean=np.clip(value.mean, *possible))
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
        thin=jnp.asarray(is_thin(np.asarray(support.counts).T)[cells]),
    )


def _read(**columns: Any) -> tuple[np.ndarray, ...]:
    """Observations as (n, m) floats, the actions as they are, and the others as (n,)."""
    if is_traced(list(columns.values())):
        raise TypeError("solve_logged is driven from the host, so it cannot run under jit or vmap")
    arrays = {name: np.atleast_1d(as_numbers(name, it)) for name, it in columns.items()}
    if len(set(map(len, arrays.values()))) > 1:
        lengths = ", ".join(f"{name} {len(it):,}" for name, it in arrays.items())
        raise ValueError(f"the log's parts must have the same number of rows, got {lengths}")
    if (count := len(arrays["rewards"])) < _FEWEST_ROWS:
        raise ValueError(f"the log must have at least {_FEWEST_ROWS} rows, got {count}")
    for name, array in arrays.items():
        if name != "observations":
            check_aligned(observations=columns["observations"], **{name: columns[name]})
        if (bad := np.flatnonzero(~np.isfinite(array).reshape(count, -1).all(axis=1))).size:
            raise ValueError(
                f"{name} holds NaN or infinity in {len(bad):,} row(s), first in row {bad[0]}"
            )
    seen, taken, earned, after, ended = (it.reshape(count, -1) for it in arrays.values())
    if seen.shape != after.shape:
        raise ValueError(f"next_observations must have shape {seen.shape}, got {after.shape}")
    names = [
        list(getattr(columns[it], "columns", ())) for it in ("observations", "next_observations")
    ]
    if names[0] != names[1] and set(names[0]) == set(names[1]):
        raise ValueError(f"next_observations must have its columns in the order {names[0]}")
    if earned.shape[1] != 1 or ended.shape[1] != 1:
        raise ValueError("rewards and terminals must each hold one number a row")
    if (bad := np.flatnonzero(~np.isin(ended, (0, 1)))).size:
        raise ValueError(f"terminals must be true or false, got {ended[bad[0], 0]} in row {bad[0]}")
    taken = taken[:, 0] if taken.shape[1] == 1 else taken
    return seen.astype(float), taken, earned[:, 0], after.astype(float), ended[:, 0] == 1


def _first_rows(seen: np.ndarray, after: np.ndarray) -> np.ndarray:
    begins = np.append(True, (seen[1:] != after[:-1]).any(axis=1))
    return seen[begins] if begins.mean() < 0.6 else seen


def _as_starts(starts: Numbers, entries: int) -> np.ndarray:
    array = np.asarray(as_numbers("starts", starts), float)
    fits = array.shape[-1:] == (entries,) or entries == 1
    if not (fits and array.size and np.isfinite(array).all()):
        raise ValueError(f"starts must be finite rows of {entries} number(s), got {array.shape}")
    return array.reshape(-1, entries)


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


def _list_actions(taken: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    listed, rows = np.unique(taken, axis=0, return_inverse=True)
    if len(listed) > MAX_ACTIONS:
        raise ValueError(
            f"actions may take up to {MAX_ACTIONS} different values, got {len(listed):,}. "
            "Round continuous ones to a grid."
        )
    return listed, rows.ravel().astype(np.int32)


def _codes(listed: np.ndarray) -> np.ndarray:
    """A few actions may be mere names. Many must be quantities, or the log would be too thin."""
    numbers = listed.reshape(len(listed), -1).astype(float)
    numbers = (numbers - numbers.mean(axis=0)) / (numbers.std(axis=0) + (np.ptp(numbers, 0) == 0))
    named = 2 < len(listed) <= _FEW_ACTIONS
    return np.hstack([numbers, np.eye(len(listed))]) if named else numbers


def _iterate(
    rng: np.random.Generator, policy: LoggedPolicy, log: _Log, discount: float, progress: bool
) -> tuple[LoggedPolicy, jax.Array]:
    """The policy, and the weight of each cell's transitions."""
    count = int(np.clip(math.ceil(5 / max(1 - discount, 1e-9)), *_ITERATIONS))
    lasting = min(1 / max(1 - discount, 1e-9), count)
    bounds = lasting * np.array([log.rewards.min(initial=0), log.rewards.max(initial=0)])
    blank, errors = policy.network, jnp.zeros(len(policy.support.anchors), log.x.dtype)
    for done in trange(count + _LATE, desc="Fitting Q", disable=not progress):
        size = min(_BATCH if done < count else _LARGEST_BATCH, len(log.rows))
        batch = take(log, (..., rng.choice(len(log.rows), size, replace=False)))
        network, errors = _improve(policy, blank, batch, errors, bounds.astype(log.x.dtype))
        policy = replace(policy, network=jax.block_until_ready(network))
    return policy, _trust(errors)


def _trust(errors: jax.Array) -> jax.Array:
    """Labels are far noisier in some regions. A weight of the state alone brings no bias."""
    usual = nonzero(jnp.quantile(errors, 0.25))
    return jnp.sqrt(usual / jnp.maximum(errors, usual)).clip(min=_LEAST_TRUST)


@compiled()
def _improve(
    policy: LoggedPolicy, blank: Regressor, log: _Log, errors: jax.Array, bounds: jax.Array
) -> tuple[Regressor, jax.Array]:
    """One backup, and the running mean square of each cell's errors."""
    q, supported = policy.all_q(log.following), _supported(policy, log.following_cells)
    best = jnp.max(q, axis=0, where=supported, initial=-jnp.inf)
    doubt = _DOUBT * jnp.sqrt(errors[log.following_cells])
    odds = jnp.where(supported, jnp.exp((q - best) / nonzero(doubt)), 0)
    later = jnp.sum(odds * q, axis=0) / odds.sum(axis=0)
    later = jnp.clip(later, *bounds)
    y = log.rewards + log.weights * (later + _hazard(log, later) * (later.min() - later))
    x, weights = _beside(log.x, policy.codes[log.rows]), _trust(errors)[log.cells]
    unit = nonzero(jnp.abs(y - y.mean()).mean())
    start = policy.network._replace(damping=policy.network.damping.clip(max=_MOST_DAMPING))
    network = fit_regressor(start, blank, x, y[None] / unit, weights / weights.sum(), _PENALTY, 1)
    network = network._replace(offset=unit * network.offset, scale=unit * network.scale)
    squares, counts = (
        jnp.zeros_like(errors).at[log.cells].add(it) for it in ((network(x)[0] - y) ** 2, 1)
    )
    return network, jnp.where(counts > 0, 0.7 * errors + 0.3 * squares / nonzero(counts), errors)


def _hazard(log: _Log, later: jax.Array) -> jax.Array:
    """The chance of failure that is assumed at each next state. It grows away from the centre.

    Where episodes end in failure, Q is flat between cliffs, and a policy would drift off the log.
    """
    ended, labels = log.weights == 0, log.rewards + log.weights * later
    loss = labels.mean(where=~ended) - labels.mean(where=ended)
    severity = jnp.nan_to_num(loss / nonzero(later.mean() - later.min())).clip(0, 1) ** 2
    rate = _WARINESS * ended.mean().clip(max=_HIGHEST_RATE) * severity
    return (rate * jnp.mean(log.following**2, axis=0)).clip(max=1)


def _supported(policy: LoggedPolicy, cells: jax.Array) -> jax.Array:
    return supports(policy.support.counts[cells].T)


def _value_on(
    policy: LoggedPolicy, log: _Log, trust: jax.Array, starts: np.ndarray, cells: np.ndarray
) -> tuple[Value, np.ndarray]:
    """The policy's own fixed point on held-out transitions, with a jackknife error.

    It is least-squares temporal differences on the network's features, as a correction to its Q.
    Also returns what that Q expected.
    """
    parts = _bellman_parts(policy, log, jnp.asarray(starts), jnp.asarray(cells))
    (here, q), (there, later), (first, expected) = jax.tree.map(
        lambda it: np.asarray(it, float), parts
    )
    weighted = here * np.asarray(trust)[log.cells]
    change, errors = here - log.weights * there, log.rewards + log.weights * later - q
    folds = np.array_split(np.arange(len(errors)), _FOLDS)
    systems = np.stack([weighted[:, it] @ np.vstack([change[:, it], errors[it]]).T for it in folds])

    def value(system: np.ndarray) -> float:
        correction = np.linalg.lstsq(system[:, :-1], system[:, -1], rcond=1e-5)[0]
        return float(expected.mean() + first.mean(axis=1) @ correction)

    left_out = np.array([value(systems.sum(axis=0) - it) for it in systems])
    found = value(systems.sum(axis=0))
    # The folds share the features' bias, which shows only as a quarrel with the fitted Q.
    stderr = max(left_out.std() * (_FOLDS - 1) ** 0.5, abs(found - expected.mean()) / 2)
    return Value(cast(jax.Array, found), stderr), expected.mean()


@compiled(level=1)
def _bellman_parts(
    policy: LoggedPolicy, log: _Log, starts: jax.Array, cells: jax.Array
) -> list[tuple[jax.Array, jax.Array]]:
    """Features and Q: of the logged actions, and of the policy's at the next and first states."""
    greedy = [(log.following, log.following_cells), (starts, cells)]
    pairs = [
        (log.x, log.rows),
        *((x, policy.best_rows(x, _supported(policy, at))) for x, at in greedy),
    ]
    inputs = [_beside(x, policy.codes[rows]) for x, rows in pairs]
    return [(policy.network.features(x), policy.network(x)[0]) for x in inputs]


def _to_fields(policy: LoggedPolicy) -> Fields:
    """The names belong to the file format, and docs/saving.md lists them."""
    return {
        "reader": policy.reader,
        "features": schema.features_to_fields(policy.view),
        "actions": policy.actions,
        "codes": policy.codes,
        "network": schema.network_to_fields(policy.network),
        "anchors": policy.support.anchors,
        "reach": policy.support.reach,
        "counts": policy.support.counts,
    }


def _from_fields(fields: Fields, _: object) -> LoggedPolicy:
    return LoggedPolicy(
        reader=fields["reader"],
        view=schema.features_from_fields(fields["features"]),
        actions=fields["actions"],
        codes=fields["codes"],
        network=schema.network_from_fields(fields["network"]),
        support=Coverage(fields["anchors"], fields["reach"], fields["counts"]),
    )


CODECS["rr.LoggedPolicy"] = Codec(LoggedPolicy, _to_fields, _from_fields)
