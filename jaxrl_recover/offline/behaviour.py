"""Behaviour cloning: the chance with which the policy that made a log took each action."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.numerics.projection import Layers
from jaxrl_recover.solving.backward.values import Regressor, blank_regressor

_WIDTHS, _RATE = (32, 32), 0.01
_ROUNDS, _PATIENCE, _STEPS, _BATCH = 16, 3, 250, 128
_PIECES, _FOLDS, _MOST_TESTED = 50, 5, 2**13
_REMEMBERED, _BLOCK = 2**14, 256
_PRIORS = (0, 1, 4, 16)
_SAME = 1e-10  # The squared distance up to which two states are one.


class Behaviour(NamedTuple):
    """A classifier, corrected by its errors at the nearest of some logged states.

    The network generalises. The corrections copy what it cannot fit, such as a large table.
    """

    network: Regressor  # Its outputs are logits.
    states: jax.Array  # (S, inputs)
    residuals: jax.Array  # (S, K). The count of each action, less what the network expects.
    visits: jax.Array  # (S,)
    priors: jax.Array  # The visits that the network counts for: at a listed state, and elsewhere.

    def chances(self, x: jax.Array) -> jax.Array:
        """(inputs, n) -> (K, n)"""
        chances = jax.nn.softmax(self.network(x), axis=0)
        if len(self.states):
            nearest, same = _nearest(self.states, x)
            weights = self.visits[nearest] + jnp.where(same, self.priors[0], self.priors[1])
            chances = (chances + self.residuals[nearest].T / weights).clip(0, 1)
        return chances


class Clone(NamedTuple):
    """What a log shows of the policy that made it.

    Attributes:
        behaviour: None if it took all actions alike.
        unimprovable: Q cannot judge other actions than the likeliest, so that must be copied.
        blunders: The chance, in each step of a new episode, that the clone departs from a log that
            had one action for each discrete state. Among continuous states a clone errs where two
            actions meet, which does little harm.
    """

    behaviour: Behaviour | None
    unimprovable: bool = False
    blunders: float = 0.0


@compiled(level=1)
def _nearest(states: Any, x: Any) -> tuple[jax.Array, jax.Array]:
    """Return the number of the state nearest to each column of x, and whether it is the same."""

    def search(block: jax.Array) -> tuple[jax.Array, jax.Array]:
        distances = jnp.sum((block[..., None] - x) ** 2, axis=1)
        return distances.argmin(axis=0), distances.min(axis=0)

    size = min(_BLOCK, len(states))
    blocks = jnp.pad(states, ((0, -len(states) % size), (0, 0)), constant_values=jnp.inf)
    places, distances = jax.lax.map(search, blocks.reshape(-1, size, len(x)))
    best = distances.argmin(axis=0)
    return best * size + places[best, jnp.arange(len(best))], distances.min(axis=0) <= _SAME


def clone_behaviour(
    rng: np.random.Generator,
    key: jax.Array,
    seen: np.ndarray,
    x: np.ndarray,
    rows: np.ndarray,
    begins: np.ndarray,
) -> Clone:
    """Fit a clone, with held-out episodes to choose its settings and to judge it.

    Args:
        seen: (n, m), the observations.
        x: (inputs, n), their features.
        rows: (n,), the number of each action.
        begins: (n,), whether each row begins an episode.
    """
    options = int(rows.max()) + 1
    numbers = np.unique(seen, axis=0, return_inverse=True)[1].ravel()
    distinct, novel = numbers.max() + 1, np.unique(numbers * options + rows, return_index=True)[1]
    # Unless states are discrete, a row that recurs is a copy, and says nothing new.
    discrete = 4 * distinct <= len(rows) or (seen == seen.round()).all()
    every = np.arange(len(rows)) if discrete else np.sort(novel)
    tabular = len(novel) == distinct and len(every) - distinct >= max(10, len(every) / 20)
    fitted, tested = (every[it] for it in _split(rng, begins[every]))

    blank = blank_regressor(key, len(x), _WIDTHS, options, x.dtype, np.dtype(np.float32))
    network = _train(rng, blank._replace(scale=blank.scale + 1), x, rows, fitted, tested)
    taken, expected = np.eye(options)[:, rows], np.asarray(_chances(network, x))
    states, residuals, visits = _tally(x, numbers, taken - expected, fitted)
    nearest, same = map(np.asarray, _nearest(states, x[:, tested]))
    found, priors, truth = expected[:, tested], np.full(2, np.inf), taken[:, tested]
    for kind, among in enumerate((same, ~same)):
        shifts = [among * residuals[nearest].T / (visits[nearest] + it) for it in _PRIORS]
        best = np.argmin([np.sum((found + it - truth) ** 2) for it in shifts])
        if _predicts_better(found + shifts[best], found, truth):
            found, priors[kind] = found + shifts[best], _PRIORS[best]
    missed = found.argmax(axis=0) != rows[tested]
    # Where a network cannot tell states apart as the log did, Q would credit that to the actions.
    unaided = np.mean(expected[:, tested].argmax(axis=0) != rows[tested])
    aliased = np.isfinite(priors[0]) and missed.mean() < min(unaided - 0.05, 0.3)
    copied = tabular or aliased or _errs_only_at_borders(found, missed, len(every))
    if not (copied or _predicts_better(found, 1 / options, truth)):
        return Clone(None)

    network = _round(rng, network, x, rows, every, _RATE / 4)
    expected = np.asarray(_chances(network, x))
    if tabular:
        priors[:] = 0
    elif np.isinf(priors).all():
        every = every[:0]
    arrays = *_tally(x, numbers, taken - expected, every), priors
    behaviour = Behaviour(network, *(jnp.asarray(it, x.dtype) for it in arrays))
    return Clone(behaviour, bool(copied), float((tabular or aliased) * np.mean(missed & ~same)))


def _split(rng: np.random.Generator, begins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return rows to fit and to test on. Runs stay together, since neighbours in time are alike."""
    places = np.arange(len(begins))
    since = places - np.maximum.accumulate(places * begins)
    pieces = np.cumsum(since % -(-len(begins) // _PIECES) == 0) - 1
    held = rng.permutation(pieces[-1] + 1)[pieces] % _FOLDS == 1
    return places[~held], rng.permutation(places[held])[:_MOST_TESTED]


def _tally(
    x: np.ndarray, numbers: np.ndarray, errors: np.ndarray, among: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the most visited states of these rows, each one's summed errors, and its visits."""
    _, firsts, groups, visits = np.unique_all(numbers[among])
    residuals = np.zeros((len(firsts), len(errors)))
    np.add.at(residuals, groups, errors[:, among].T)
    # Ties are spread over the log by a hash, since `numbers` follow the first column.
    kept = np.lexsort([firsts * 0.618034 % 1, -visits])[:_REMEMBERED]
    return take((x[:, among[firsts]].T, residuals, visits), kept)


def _predicts_better(new: np.ndarray, old: np.ndarray | float, truth: np.ndarray) -> bool:
    """Whether the Brier score of some chances (K, n) is lower by three standard errors."""
    gains = np.sum((old - truth) ** 2 - (new - truth) ** 2, axis=0)
    return bool(gains.mean() > 3 * gains.std() / len(gains) ** 0.5)


def _errs_only_at_borders(chances: np.ndarray, missed: np.ndarray, count: int) -> bool:
    """Whether a clone's misses look like its own, and not like exploration in the log's rows.

    Exploration also shows where the clone is surest, or else is too common to be a border.
    """
    surest = np.argsort(-chances.max(axis=0))[: len(missed) // 2]
    few = missed.mean() < np.clip(100 * len(chances) / count, 0.05, 0.25)
    return bool(few and missed[surest].mean() <= missed.mean() / 4)


def _train(
    rng: np.random.Generator,
    network: Regressor,
    x: np.ndarray,
    rows: np.ndarray,
    fitted: np.ndarray,
    tested: np.ndarray,
) -> Regressor:
    """Return the network of the round with the least cross-entropy on the `tested` rows."""
    best, least, failures = network, np.log(len(network.offset)), 0
    for _ in range(_ROUNDS):
        network = _round(rng, network, x, rows, fitted, _RATE / 2**failures)
        chances = np.asarray(_chances(network, x))[rows[tested], tested]
        if (loss := -np.log(chances + 1e-4).mean()) < least:
            best, least = network, loss
        elif (failures := failures + 1) == _PATIENCE:
            break
    return best


def _round(
    rng: np.random.Generator,
    network: Regressor,
    x: np.ndarray,
    rows: np.ndarray,
    among: np.ndarray,
    rate: float,
) -> Regressor:
    batches = rng.choice(among, (_STEPS, _BATCH))
    return _descend(network, x.T[batches], rows[batches], rate)


@compiled(level=1)
def _descend(network: Regressor, x: Any, rows: Any, rate: float) -> Regressor:
    """Adam on the cross-entropy, with a rate that falls to 0, over batches (steps, n, inputs)."""
    adam = optax.adam(optax.linear_schedule(2 * jnp.float32(rate), 0, len(rows)))

    def loss(layers: Layers, x: jax.Array, rows: jax.Array) -> jax.Array:
        logits = network._replace(layers=layers)(x.T).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows).mean()

    def step(carry: tuple[Any, optax.OptState], batch: Any) -> tuple[Any, None]:
        updates, state = adam.update(jax.grad(loss)(carry[0], *batch), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    start = network.layers, adam.init(network.layers)
    return network._replace(layers=jax.lax.scan(step, start, (x, rows))[0][0])


@compiled(level=1)
def _chances(network: Regressor, x: Any) -> jax.Array:
    return jax.nn.softmax(network(x), axis=0)
