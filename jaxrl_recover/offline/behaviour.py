"""Behaviour cloning: the chance with which the policy that made a log took each action."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled
from jaxrl_recover.numerics.adam import adam
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.numerics.projection import Layers
from jaxrl_recover.solving.backward.values import Regressor, blank_regressor

_BLOCK = 256  # Remembered states whose distances are held at once.
_SAME = 1e-10  # The squared distance up to which two states are one.


@dataclasses.dataclass(frozen=True)
class CloneSettings:
    """How the logging policy is cloned.

    Attributes:
        widths: The classifier's hidden layers.
        rate: Adam's mean learning rate in the first round.
        rounds: The most rounds of training.
        patience: Training stops after this many rounds that do not help on held-out rows.
        steps: The updates in a round.
        batch_size: The rows in an update.
        pieces: Long episodes are cut so that the log has at least this many runs of rows.
        folds: One run in this many is held out.
        most_tested: The most held-out rows.
        remembered: The most states at which the classifier's errors are kept.
        priors: The numbers of visits that are tried as the classifier's weight beside the counts.
    """

    widths: tuple[int, int] = (32, 32)
    rate: float = 0.01
    rounds: int = 16
    patience: int = 3
    steps: int = 250
    batch_size: int = 128
    pieces: int = 50
    folds: int = 5
    most_tested: int = 2**13
    remembered: int = 2**14
    priors: tuple[int, ...] = (0, 1, 4, 16)


class Behaviour(NamedTuple):
    """A classifier, corrected by its errors at the nearest of some logged states.

    The network generalises. The corrections copy what it cannot fit, such as a large table.
    """

    network: Regressor  # Its outputs are logits.
    states: Float[Array, "S inputs"]
    residuals: Float[Array, "S K"]  # The count of each action, less what the network expects.
    visits: Float[Array, " S"]
    priors: Float[Array, "2"]  # The network's weight in visits: at a listed state, and elsewhere.

    def chances(self, x: Float[Array, "inputs n"]) -> Float[Array, "K n"]:
        """Return the chance that the logging policy takes each action in each state."""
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
        must_copy: Q cannot judge other actions than the likeliest, so that must be copied.
        error_rate: The chance, at each step of a new episode, that the clone leaves a log that
            had one action for each discrete state. Among continuous states a clone errs where two
            actions meet, which does little harm.
    """

    behaviour: Behaviour | None
    must_copy: bool = False
    error_rate: float = 0.0


@compiled(level=1)
def _nearest(
    states: Float[Array, "S inputs"] | Float[np.ndarray, "S inputs"],
    x: Float[Array, "inputs n"] | Float[np.ndarray, "inputs n"],
) -> tuple[Int[Array, " n"], Bool[Array, " n"]]:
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
    observations: Float[np.ndarray, "n m"],
    x: Float[np.ndarray, "inputs n"],
    action_index: Int[np.ndarray, " n"],
    begins: Bool[np.ndarray, " n"],
    settings: CloneSettings,
) -> Clone:
    """Fit a clone, with held-out episodes to choose its settings and to judge it.

    Args:
        x: The features of the observations.
        begins: Whether each row begins an episode.
    """
    action_count = int(action_index.max()) + 1
    state_index = np.unique(observations, axis=0, return_inverse=True)[1].ravel()
    distinct = state_index.max() + 1
    first_of_pair = np.unique(state_index * action_count + action_index, return_index=True)[1]
    # Unless states are discrete, a row that recurs is a copy, and says nothing new.
    discrete = 4 * distinct <= len(action_index) or (observations == observations.round()).all()
    every = np.arange(len(action_index)) if discrete else np.sort(first_of_pair)
    tabular = len(first_of_pair) == distinct and len(every) - distinct >= max(10, len(every) / 20)
    fitted, tested = (every[part] for part in _split(rng, begins[every], settings))

    blank = blank_regressor(
        key, len(x), settings.widths, action_count, x.dtype, np.dtype(np.float32)
    )
    network = blank._replace(scale=blank.scale + 1)
    network = _train(rng, network, x, action_index, fitted, tested, settings)
    taken, expected = np.eye(action_count)[:, action_index], np.asarray(_chances(network, x))
    by_state = partial(_sum_by_state, x, state_index, limit=settings.remembered)
    states, residuals, visits = by_state(taken - expected, fitted)
    nearest, same = map(np.asarray, _nearest(states, x[:, tested]))
    found, priors, truth = expected[:, tested], np.full(2, np.inf), taken[:, tested]
    for kind, among in enumerate((same, ~same)):
        summed = among * residuals[nearest].T
        shifts = [summed / (visits[nearest] + prior) for prior in settings.priors]
        best = np.argmin([np.sum((found + shift - truth) ** 2) for shift in shifts])
        if _predicts_better(found + shifts[best], found, truth):
            found, priors[kind] = found + shifts[best], settings.priors[best]
    missed = found.argmax(axis=0) != action_index[tested]
    # Where a network cannot tell states apart as the log did, Q would credit that to the actions.
    network_misses = np.mean(expected[:, tested].argmax(axis=0) != action_index[tested])
    aliased = np.isfinite(priors[0]) and missed.mean() < min(network_misses - 0.05, 0.3)
    copied = tabular or aliased or _errs_only_at_borders(found, missed, len(every))
    if not (copied or _predicts_better(found, 1 / action_count, truth)):
        return Clone(None)

    network = _train_round(rng, network, x, action_index, every, settings.rate / 4, settings)
    expected = np.asarray(_chances(network, x))
    if tabular:
        priors[:] = 0
    elif np.isinf(priors).all():
        every = every[:0]
    arrays = *by_state(taken - expected, every), priors
    behaviour = Behaviour(network, *(jnp.asarray(array, x.dtype) for array in arrays))
    return Clone(behaviour, bool(copied), float((tabular or aliased) * np.mean(missed & ~same)))


def _split(
    rng: np.random.Generator, begins: Bool[np.ndarray, " n"], settings: CloneSettings
) -> tuple[Int[np.ndarray, " fitted"], Int[np.ndarray, " tested"]]:
    """Return rows to fit and to test on. Runs stay together, since neighbours in time are alike."""
    places = np.arange(len(begins))
    since = places - np.maximum.accumulate(places * begins)
    pieces = np.cumsum(since % -(-len(begins) // settings.pieces) == 0) - 1
    held = rng.permutation(pieces[-1] + 1)[pieces] % settings.folds == 1
    return places[~held], rng.permutation(places[held])[: settings.most_tested]


def _sum_by_state(
    x: Float[np.ndarray, "inputs n"],
    state_index: Int[np.ndarray, " n"],
    errors: Float[np.ndarray, "K n"],
    among: Int[np.ndarray, " rows"],
    limit: int,
) -> tuple[Float[np.ndarray, "S inputs"], Float[np.ndarray, "S K"], Int[np.ndarray, " S"]]:
    """Return the most visited states of these rows, each one's summed errors, and its visits."""
    _, firsts, groups, visits = np.unique_all(state_index[among])
    residuals = np.zeros((len(firsts), len(errors)))
    np.add.at(residuals, groups, errors[:, among].T)
    # Ties are spread over the log by a hash, since `state_index` follows the first column.
    kept = np.lexsort([firsts * 0.618034 % 1, -visits])[:limit]
    return take((x[:, among[firsts]].T, residuals, visits), kept)


def _predicts_better(
    new: Float[np.ndarray, "K n"],
    old: Float[np.ndarray, "K n"] | float,
    truth: Float[np.ndarray, "K n"],
) -> bool:
    """Return whether the new chances have a lower Brier score, by three standard errors."""
    gains = np.sum((old - truth) ** 2 - (new - truth) ** 2, axis=0)
    return bool(gains.mean() > 3 * gains.std() / len(gains) ** 0.5)


def _errs_only_at_borders(
    chances: Float[np.ndarray, "K n"], missed: Bool[np.ndarray, " n"], count: int
) -> bool:
    """Return whether a clone's misses look like its own, and not like the log's exploration.

    Exploration also shows where the clone is surest, or else is too common to be a border.
    """
    surest = np.argsort(-chances.max(axis=0))[: len(missed) // 2]
    few = missed.mean() < np.clip(100 * len(chances) / count, 0.05, 0.25)
    return bool(few and missed[surest].mean() <= missed.mean() / 4)


def _train(
    rng: np.random.Generator,
    network: Regressor,
    x: Float[np.ndarray, "inputs n"],
    action_index: Int[np.ndarray, " n"],
    fitted: Int[np.ndarray, " fitted"],
    tested: Int[np.ndarray, " tested"],
    settings: CloneSettings,
) -> Regressor:
    """Return the network of the round with the least cross-entropy on the `tested` rows."""
    best, least, failures = network, np.log(len(network.offset)), 0
    for _ in range(settings.rounds):
        network = _train_round(
            rng, network, x, action_index, fitted, settings.rate / 2**failures, settings
        )
        chances = np.asarray(_chances(network, x))[action_index[tested], tested]
        if (loss := -np.log(chances + 1e-4).mean()) < least:
            best, least = network, loss
        elif (failures := failures + 1) == settings.patience:
            break
    return best


def _train_round(
    rng: np.random.Generator,
    network: Regressor,
    x: Float[np.ndarray, "inputs n"],
    action_index: Int[np.ndarray, " n"],
    among: Int[np.ndarray, " rows"],
    rate: float,
    settings: CloneSettings,
) -> Regressor:
    """Return the network after one round of Adam on random batches of the rows in `among`."""
    batches = rng.choice(among, (settings.steps, settings.batch_size))
    return _descend(network, x.T[batches], action_index[batches], rate)


@compiled(level=1)
def _descend(
    network: Regressor,
    x: Float[np.ndarray, "steps batch inputs"],
    action_index: Int[np.ndarray, "steps batch"],
    rate: float,
) -> Regressor:
    """Take one step of Adam on the cross-entropy of each batch, at a rate that falls to 0."""
    optimizer = adam(optax.linear_schedule(2 * jnp.float32(rate), 0, len(action_index)))

    def loss(layers: Layers, x: jax.Array, action_index: jax.Array) -> jax.Array:
        logits = network._replace(layers=layers)(x.T).T
        return optax.softmax_cross_entropy_with_integer_labels(logits, action_index).mean()

    def step(carry: tuple[Any, optax.OptState], batch: Any) -> tuple[Any, None]:
        updates, state = optimizer.update(jax.grad(loss)(carry[0], *batch), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    start = network.layers, optimizer.init(network.layers)
    return network._replace(layers=jax.lax.scan(step, start, (x, action_index))[0][0])


@compiled(level=1)
def _chances(network: Regressor, x: Float[Array, "inputs n"] | Any) -> Float[Array, "K n"]:
    return jax.nn.softmax(network(x), axis=0)
