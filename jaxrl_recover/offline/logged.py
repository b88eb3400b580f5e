"""`solve_logged`: fitted Q-iteration on transitions alone, among the actions that they support."""

import dataclasses
import math
from functools import partial
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped
from tqdm import trange

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import Columns, Numbers, as_count, as_dtype, as_flag, as_key, column_names
from jaxrl_recover.mdp.simulator import as_discount
from jaxrl_recover.numerics.arrays import host_generator, nonzero, take
from jaxrl_recover.offline.behaviour import CloneSettings, clone_behaviour
from jaxrl_recover.offline.coverage import CoverageSettings, is_thin, locate, measure_coverage
from jaxrl_recover.offline.policy import LoggedPolicy, Pessimism, join_inputs
from jaxrl_recover.offline.transitions import (
    Log,
    LoggedStarts,
    Transitions,
    as_starts,
    episode_starts,
    list_actions,
    read_log,
)
from jaxrl_recover.offline.value import estimate_value, solve_chain
from jaxrl_recover.solving.backward.features import (
    MAX_INPUTS,
    Features,
    list_few,
    unscaled_features,
)
from jaxrl_recover.solving.backward.sizes import MAX_WIDTH
from jaxrl_recover.solving.backward.values import Regressor, blank_regressor, fit_regressor
from jaxrl_recover.solving.listing import Visited
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.solving.result import LoggedResult
from jaxrl_recover.status import Status

_FEW_ACTIONS = 8  # Up to this many may be mere names.
_RESOLUTION = 1e-4  # Differences below this share of Q are within the error of any fit.


@dataclasses.dataclass(frozen=True)
class FittedQSettings:
    """How `solve_logged` fits Q.

    Attributes:
        held_out: The share of the rows that is kept for estimating the value.
        width: The most hidden units that are chosen by default.
        batch_size: The rows in an early iteration.
        late_batch_size: The rows in a late one.
        iterations: The fewest and the most early iterations. The discount decides between them.
        late_iterations: How many follow those.
        penalty: The weight decay of each fit.
        most_damping: Steps fail by chance on changing labels, which must not freeze the fit.
        hazard_share: The share of the log's rate of failure that is assumed away from its centre.
        highest_failure_rate: A higher rate counts as this.
        least_cell_weight: With none, a region that is fitted badly would stay so.
        temperature: Of the soft maximum in a backup, as a share of the labels' error.
        most_importance: The largest weight of a rare action's row.
        tail: The weight of the rewards beyond the last iteration that may be left out.
        coverage: How the log's coverage is measured.
        clone: How the logging policy is cloned.
    """

    held_out: float = 0.2
    width: int = 40
    batch_size: int = 2**14
    late_batch_size: int = 2**18
    iterations: tuple[int, int] = (20, 400)
    late_iterations: int = 20
    penalty: float = 1e-5
    most_damping: float = 0.3
    hazard_share: float = 0.3
    highest_failure_rate: float = 0.05
    least_cell_weight: float = 0.1
    temperature: float = 0.1
    most_importance: float = 10
    tail: float = 0.02
    coverage: CoverageSettings = dataclasses.field(default_factory=CoverageSettings)
    clone: CloneSettings = dataclasses.field(default_factory=CloneSettings)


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
    log = read_log(
        observations=observations,
        actions=actions,
        rewards=rewards,
        next_observations=next_observations,
        terminals=terminals,
    )
    if discount == 1 and not log.terminals.any():
        raise ValueError("discount must be below 1, since no logged episode ends")
    settings, (count, entries) = FittedQSettings(), log.observations.shape
    width = as_count("width", min(settings.width, count // 50 + 4) if width is None else width)
    if width > MAX_WIDTH:
        raise ValueError(f"width must be at most {MAX_WIDTH}, got {width:,}")
    names = column_names(observations), column_names(actions)
    first = None if starts is None else as_starts(starts, entries, names[0])
    return learn_from_log(key, log, discount, first, width, settings, names, progress)


def learn_from_log(
    key: jax.Array,
    log: Log,
    discount: float,
    starts: Float[np.ndarray, "starts m"] | None,
    width: int,
    settings: FittedQSettings,
    names: tuple[Columns | None, Columns | None] = (None, None),
    progress: bool = False,
) -> LoggedResult:
    """Run `solve_logged` on checked arguments. `names` are the observation's and the action's."""
    seen, after, begins = log.observations, log.next_observations, episode_starts(log)
    rng, dtype = host_generator(key), as_dtype(None)
    order, held = rng.permutation(len(seen)), int(settings.held_out * len(seen))
    first = seen[begins] if starts is None else starts
    first = first[rng.permutation(len(first))[: settings.batch_size]]
    features, (listed, taken) = _features_for(seen.astype(dtype)), list_actions(log.actions)
    x, following, first_x = (_inputs(features, rows.astype(dtype)) for rows in (seen, after, first))
    support = measure_coverage(rng, x, taken, order[held:], len(listed), settings.coverage)
    clone = clone_behaviour(rng, key, seen, x, taken, begins, settings.clone)
    cells, (following_cells, following_far) = locate(support, x)[0], locate(support, following)
    transitions = Transitions(
        x=x,
        action_index=taken,
        cells=cells,
        rewards=log.rewards.astype(dtype),
        discounts=np.where(log.terminals, 0, discount).astype(dtype),
        following=following,
        following_cells=following_cells,
        exit_chance=np.where(following_far | _is_beyond(seen, after), 1, clone.error_rate),
    )
    fitted = take(transitions, (..., order[held:]))
    sample = take(transitions, (..., order[: settings.late_batch_size]))
    origins = LoggedStarts(first_x, *locate(support, first_x))

    codes, zeros = jnp.asarray(_codes(listed), dtype), jnp.zeros_like(support.reach)
    sizes = len(x) + codes.shape[1], (-(-width // 2),) * 2, 1
    duration = settings.iterations[1] if discount == 1 else 1 / (1 - discount)
    low = duration * float(log.rewards.min(initial=0))
    high = duration * float(log.rewards.max(initial=0))
    blank = LoggedPolicy(
        reader=Reader(None, None, None, None, seen.shape[1], dtype),
        features=features,
        actions=Finite(cast(jax.Array, listed)),
        codes=codes,
        network=blank_regressor(key, *sizes, dtype, np.dtype(np.float32)),
        support=support,
        behaviour=clone.behaviour,
        pessimism=Pessimism(zeros, zeros, jnp.array([low, high], dtype), jnp.bool_(False)),
        columns=names[0],
        action_columns=names[1],
    )
    fit = partial(_fitted_q_iteration, rng, fitted, discount, settings, progress)
    policy, cell_weights = fit(_copying(blank) if clone.must_copy else blank)
    chain = solve_chain(policy, sample, origins, low)
    if clone.behaviour is not None and not clone.must_copy:
        # Q may be wrong by more than its error, so the log's own rows must confirm the gain.
        gain = chain.mean - solve_chain(_copying(policy), sample, origins, low).mean
        if gain <= 2 * chain.stderr:
            policy, cell_weights = fit(_copying(blank))
            chain = solve_chain(policy, sample, origins, low)

    possible = (low, high) if discount < 1 else (-np.inf, np.inf)
    tested = take(sample, (..., slice(held)))
    value, predicted = estimate_value(policy, tested, cell_weights, origins, chain, possible)
    policy = _with_pessimism(policy, unsupported=jnp.asarray(chain.unsupported, dtype))
    numbers = value, predicted, np.zeros(0), np.quantile(seen, [0.002, 0.5, 0.998], axis=0)
    value, predicted, empty, region = jax.tree.map(partial(jnp.asarray, dtype=dtype), numbers)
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
    """Return the policy that counts no action as better than the log's usual one."""
    return _with_pessimism(policy, copies=jnp.bool_(True))


def _is_beyond(
    seen: Float[np.ndarray, "n m"], after: Float[np.ndarray, "n m"]
) -> Bool[np.ndarray, " n"]:
    """Return whether each next observation is outside the range of those that were acted in."""
    low, high = seen.min(axis=0), seen.max(axis=0)
    margin = 1e-3 * (high - low) + 1e-6 * np.abs(high)
    return ((after < low - margin) | (after > high + margin)).any(axis=1)


def _features_for(seen: Float[np.ndarray, "n m"]) -> Features:
    """Return the scaled features of the entries that vary among these observations."""
    varying = tuple(np.flatnonzero(np.ptp(seen, axis=0)).tolist()) or (0,)
    if len(varying) > MAX_INPUTS:
        raise ValueError(
            f"observations may have up to {MAX_INPUTS} columns that vary, got {len(varying):,}"
        )
    table = list_few(seen[:, varying])
    return unscaled_features(varying, seen, listed=varying, table=table).scaled_for(seen)


def _inputs(features: Features, seen: Float[np.ndarray, "n m"]) -> Float[np.ndarray, "inputs n"]:
    return np.asarray(jax.jit(Features.__call__)(features, seen))


def _codes(listed: Shaped[np.ndarray, "K ..."]) -> Float[np.ndarray, "K c"]:
    """Return what the network sees of each action: its numbers, and for a few an indicator.

    A few actions may be mere names. Many must be quantities, or the log would be too thin.
    """
    numbers = listed.reshape(len(listed), -1).astype(float)
    numbers = (numbers - numbers.mean(axis=0)) / (numbers.std(axis=0) + (np.ptp(numbers, 0) == 0))
    named = 2 < len(listed) <= _FEW_ACTIONS
    return np.hstack([numbers, np.eye(len(listed))]) if named else numbers


class _Minibatch(NamedTuple):
    """Transitions, with what the log's behaviour says of them."""

    log: Transitions
    importance: Float[Array, " n"]  # It evens out the actions, so Q is fitted to rare ones.
    rarity: Float[Array, "K n"]  # Of each action at the next state.


@compiled("most_importance", level=1)
def _behaviour_weights(
    policy: LoggedPolicy, log: Transitions, most_importance: float
) -> tuple[Float[Array, " n"], Float[Array, "K n"]]:
    """Return each row's importance weight, and the rarity of each action at its next state."""
    importance = jnp.ones_like(log.rewards)
    if policy.behaviour is not None:
        chances = policy.behaviour.chances(log.x)
        shares = len(chances) * chances[log.action_index, jnp.arange(len(log.rewards))]
        evened = importance / shares.clip(min=1 / most_importance)
        importance = jnp.where(cast(Pessimism, policy.pessimism).copies, importance, evened)
    return importance, policy.rarity(log.following, log.following_cells)


def _fitted_q_iteration(
    rng: np.random.Generator,
    log: Transitions,
    discount: float,
    settings: FittedQSettings,
    progress: bool,
    policy: LoggedPolicy,
) -> tuple[LoggedPolicy, Float[Array, " cells"]]:
    """Return the fitted policy, and the weight of each cell's transitions."""
    count = int(np.clip(math.ceil(5 / max(1 - discount, 1e-9)), *settings.iterations))
    blank, errors = policy.network, jnp.zeros_like(policy.support.reach)
    every = _Minibatch(
        log, *jax.device_get(_behaviour_weights(policy, log, settings.most_importance))
    )
    for done in trange(count + settings.late_iterations, desc="Fitting Q", disable=not progress):
        size = settings.batch_size if done < count else settings.late_batch_size
        size = min(size, len(log.rewards))
        batch = take(every, (..., rng.choice(len(log.rewards), size, replace=False)))
        found = _backup(replace(policy, behaviour=None), blank, batch, errors, settings)
        network, stderr, errors, rise = jax.block_until_ready(found)
        policy = _with_pessimism(replace(policy, network=network), stderr=stderr)
    if log.discounts.all() and discount ** (count + settings.late_iterations) > settings.tail:
        # Where nothing ends, each further backup would raise all of Q alike.
        offset = network.offset + rise * discount / (1 - discount)
        policy = replace(policy, network=network._replace(offset=offset))
    return policy, _cell_weights(errors, settings)


def _cell_weights(
    errors: Float[Array, " cells"], settings: FittedQSettings
) -> Float[Array, " cells"]:
    """Return a weight for each cell, which is lower where the labels are noisier.

    A weight that depends on the state alone brings no bias.
    """
    usual = nonzero(jnp.quantile(errors, 0.25))
    return jnp.sqrt(usual / jnp.maximum(errors, usual)).clip(min=settings.least_cell_weight)


@compiled("settings")
def _backup(
    policy: LoggedPolicy,
    blank: Regressor,
    batch: _Minibatch,
    errors: Float[Array, " cells"],
    settings: FittedQSettings,
) -> tuple[Regressor, Float[Array, " cells"], Float[Array, " cells"], Float[Array, ""]]:
    """Back up once. Return the network, its `Pessimism.stderr`, `errors`, and the mean rise of Q.

    `errors` is the running mean square of each cell's errors.
    """
    log, pessimism = batch.log, cast(Pessimism, policy.pessimism)
    scores = pessimism.scores(policy.all_q(log.following), batch.rarity, log.following_cells)
    temperature = settings.temperature * jnp.sqrt(errors[log.following_cells])
    odds = jnp.exp((scores - scores.max(axis=0)) / nonzero(temperature))
    later = jnp.clip(
        jnp.sum(odds * scores, axis=0, where=odds > 0) / odds.sum(axis=0), *pessimism.bounds
    )
    later += _hazard(log, later, settings) * (later.min() - later)
    y = log.rewards + log.discounts * later
    x = join_inputs(log.x, policy.codes[log.action_index])
    weights = _cell_weights(errors, settings)[log.cells] * batch.importance
    rise = jnp.average(y - policy.network(x)[0], weights=weights)
    unit = nonzero(jnp.abs(y - y.mean()).mean())
    start = policy.network._replace(damping=policy.network.damping.clip(max=settings.most_damping))
    shares = weights / weights.sum()
    network = fit_regressor(start, blank, x, y[None] / unit, shares, settings.penalty, 1)
    network = network._replace(offset=unit * network.offset, scale=unit * network.scale)
    squares, counts = (
        jnp.zeros_like(errors).at[log.cells].add(term) for term in ((network(x)[0] - y) ** 2, 1)
    )
    errors = jnp.where(counts > 0, 0.7 * errors + 0.3 * squares / nonzero(counts), errors)
    # A fit of p weights to n labels is off by about sqrt(p / n) of their error.
    fitted = sum(leaf.size for leaf in jax.tree.leaves(network.layers))
    stderr = 0.5 * jnp.sqrt(errors * fitted / len(y)) + _RESOLUTION * nonzero(jnp.abs(y).mean())
    return network, stderr, errors, rise


def _hazard(
    log: Transitions, later: Float[Array, " n"], settings: FittedQSettings
) -> Float[Array, " n"]:
    """Return the chance of failure assumed at each next state. It grows away from the centre.

    Where episodes end in failure, Q is flat between cliffs, and a policy would drift off the log.
    """
    ended, labels = log.discounts == 0, log.rewards + log.discounts * later
    loss = labels.mean(where=~ended) - labels.mean(where=ended)
    severity = jnp.nan_to_num(loss / nonzero(later.mean() - later.min())).clip(0, 1) ** 2
    failures = ended.mean(dtype=later.dtype).clip(max=settings.highest_failure_rate)
    rate = settings.hazard_share * failures * severity
    return (rate * jnp.mean(log.following**2, axis=0)).clip(max=1)
