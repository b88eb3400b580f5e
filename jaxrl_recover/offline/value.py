"""What a log can say of a policy's value."""

from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import compiled
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.offline.policy import LoggedPolicy, join_inputs
from jaxrl_recover.offline.transitions import LoggedStarts, Transitions

_FOLDS = 10
_OFF_POLICY = 1e-3  # The weight of another action's row, for cells that have none of the policy's.


class ChainValue(NamedTuple):
    """A policy's value in the Markov chain whose states are the cells of its coverage.

    The moves are the rows that take the policy's action. The chain only averages logged rewards,
    so it cannot extrapolate. Leaving the log earns the lowest possible return.

    Attributes:
        mean: The value of the starts.
        stderr: Its sampling error.
        unsupported: What the network's Q expects to gain after leaving the log.
        exact: Whether nearly all rows are at an anchor, so that the cells blur nothing.
    """

    mean: float
    stderr: float
    unsupported: Float[np.ndarray, " cells"]
    exact: bool


def solve_chain(
    policy: LoggedPolicy, log: Transitions, starts: LoggedStarts, lowest: float
) -> ChainValue:
    """Return the policy's value in the chain of cells. `lowest` is the lowest possible return."""
    chosen, later = map(np.asarray, _choices(policy, log))
    anchors = np.asarray(policy.support.anchors)
    shares = np.where(chosen == log.action_index, 1, _OFF_POLICY)
    count, lost = len(anchors), log.discounts * log.exit_chance
    shares /= np.bincount(log.cells, shares, count)[log.cells]
    # The excess keeps the system regular where undiscounted episodes go round in circles.
    system, going = (1 + 1e-9) * np.eye(count), log.discounts - lost
    np.subtract.at(system, (log.cells, log.following_cells), shares * going)
    by_row = log.rewards + lost * lowest, lost * (later - lowest).clip(min=0)
    earned = np.column_stack([np.bincount(log.cells, shares * part, count) for part in by_row])
    values, unsupported = np.linalg.solve(system, earned).T
    first = np.where(starts.far, lowest, values[starts.cells])
    visits = np.linalg.solve(system.T, np.bincount(starts.cells, ~starts.far, count) / len(first))
    errors = by_row[0] + going * values[log.following_cells] - values[log.cells]
    # A cell's own mean hides a share of its rows' variance, and all of it if there is one row.
    weights = visits[log.cells] * shares
    pooled = np.average(errors**2, weights=weights * (1 - shares) + 1e-30)
    variance = np.sum(weights**2 * (errors**2 + shares * pooled)) + first.var() / len(first)
    exact = np.mean((anchors[log.cells] == log.x.T).all(axis=1)) > 0.9
    return ChainValue(first.mean(), variance**0.5, unsupported, bool(exact))


@compiled(level=1)
def _choices(policy: LoggedPolicy, log: Transitions) -> tuple[Int[Array, " n"], Float[Array, " n"]]:
    """Return the number of the policy's action at each state, and the next state's value."""
    return policy.scores(log.x).argmax(axis=0), policy.scores(log.following).max(axis=0)


def estimate_value(
    policy: LoggedPolicy,
    held_out: Transitions,
    cell_weights: Float[Array, " cells"],
    starts: LoggedStarts,
    chain: ChainValue,
    possible: tuple[float, float],
) -> tuple[Value, float]:
    """Return the value of the starts, and what the policy's Q expects of them.

    Args:
        held_out: The transitions that Q was not fitted on.
        cell_weights: The weight of each cell's transitions.
        possible: The range of a return, which is unbounded if there is no discount.
    """
    assert policy.pessimism is not None
    lowest = float(policy.pessimism.bounds[0])

    def supported(estimate: float) -> float:
        kept = np.clip(estimate, *possible) - chain.unsupported[starts.cells]
        return max(np.where(starts.far, lowest, kept).mean(), possible[0])

    near = starts.x if starts.far.all() else starts.x[:, ~starts.far]
    found, stderr, expected = _fixed_point(policy, held_out, cell_weights, near)
    # The folds share the features' bias, which shows only as a disagreement with the fitted Q.
    mean, stderr = supported(found), max(stderr, abs(found - expected) / 2)
    if policy.pessimism.copies:  # Nearly every row is the policy's own.
        mean, stderr, found = chain.mean, chain.stderr, expected
    elif chain.exact or policy.behaviour is not None:  # Uneven logs make features extrapolate.
        mean = min(mean, chain.mean)
    stderr = np.hypot(stderr, (np.clip(found, *possible) - mean) / 2)
    return Value(cast(jax.Array, mean), stderr), supported(expected)


def _fixed_point(
    policy: LoggedPolicy,
    log: Transitions,
    cell_weights: Float[Array, " cells"],
    starts: Float[np.ndarray, "inputs starts"],
) -> tuple[float, float, float]:
    """Return the policy's value on `log`, its jackknife error, and what its Q expected.

    It is least-squares temporal differences on the network's features, as a correction to its Q.
    """
    parts = _bellman_parts(policy, log, jnp.asarray(starts))
    (here, q), (there, later), (first, expected) = jax.tree.map(
        lambda leaf: np.asarray(leaf, float), parts
    )
    weighted = here * np.asarray(cell_weights)[log.cells]
    change, errors = here - log.discounts * there, log.rewards + log.discounts * later - q
    folds = np.array_split(np.arange(len(errors)), _FOLDS)
    systems = np.stack([weighted[:, at] @ np.vstack([change[:, at], errors[at]]).T for at in folds])

    def value(system: np.ndarray) -> float:
        correction = np.linalg.lstsq(system[:, :-1], system[:, -1], rcond=1e-5)[0]
        return float(expected.mean() + first.mean(axis=1) @ correction)

    left_out = np.array([value(systems.sum(axis=0) - system) for system in systems])
    return value(systems.sum(axis=0)), left_out.std() * (_FOLDS - 1) ** 0.5, expected.mean()


@compiled(level=1)
def _bellman_parts(
    policy: LoggedPolicy, log: Transitions, starts: Float[Array, "inputs starts"]
) -> list[tuple[jax.Array, jax.Array]]:
    """Return the network's features and Q at three sets of pairs of a state and an action.

    They are the logged pairs, and the policy's own at the next states and at the starts.
    """
    greedy = [(x, policy.scores(x).argmax(axis=0)) for x in (log.following, starts)]
    inputs = [
        join_inputs(x, policy.codes[rows]) for x, rows in [(log.x, log.action_index), *greedy]
    ]
    return [(policy.network.features(x), policy.network(x)[0]) for x in inputs]
