"""The actions that are tried at every state, and the best action given a score for each.

A finite set's are all of its rows. A continuous set's are a fixed design, whose scores are
interpolated by cubic radial functions with a quadratic trend. That is exact for a quadratic.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Shaped

from jaxrl_recover.actions import ActionSet, Ball, Box, Finite, Integers, Unbounded
from jaxrl_recover.numerics.arrays import choose, nonzero
from jaxrl_recover.solving.method import Unsuitable

MAX_ACTION_DIM, MAX_ACTIONS = 12, 4096
# Each sweep tries these steps along every axis in turn, at the next of these reaches.
_LINE = np.linspace(-1, 1, 9)
_REACHES = (1 / 4, 1 / 16, 1 / 64, 1 / 256)


class Choices(NamedTuple):
    """The K actions that are tried. For a continuous set, also how to interpolate their scores."""

    actions: ActionSet
    tried: Shaped[Array, "K ..."]
    points: Float[Array, "K dim"] | None = None  # The tried actions, scaled to [-1, 1].
    interpolation: Float[Array, "basis K"] | None = None  # From scores to the basis's coefficients.


class GreedyChoice(NamedTuple):
    """The best action at each of n states."""

    action: Shaped[Array, "n ..."]
    mix: Float[Array, "K n"]  # Any scores at that action are `sum(mix * scores, axis=0)`.


def make_choices(actions: ActionSet, dtype: np.dtype) -> Choices:
    """Return the actions to try, or raise `Unsuitable` if the set is too large."""
    if isinstance(actions, Unbounded):
        raise Unsuitable("it tries actions all over their set, so bound them with Box or Ball")
    if isinstance(actions, Finite | Integers):
        size = actions.size if isinstance(actions, Integers) else len(actions.array)
        if isinstance(actions, Integers) or size > MAX_ACTIONS:
            raise Unsuitable(
                f"it tries every action, and takes at most {MAX_ACTIONS:,}; got {size:,}. "
                "Use fewer, or rr.Pathwise on a Box or Integers."
            )
        return Choices(actions, actions.array)
    if actions.dim > MAX_ACTION_DIM:
        raise Unsuitable(f"it takes actions of up to {MAX_ACTION_DIM} entries, got {actions.dim}")
    with jax.ensure_compile_time_eval():
        points = np.asarray(_inside(actions, _design(actions.dim).T), float)
        basis = np.asarray(_basis(points.T, points), float)
    count, trend = points.shape[1], basis[points.shape[1] :]
    system = np.block([[basis.T], [trend, np.zeros((len(trend), len(trend)))]])
    points, interpolation = (it.astype(dtype) for it in (points, np.linalg.inv(system)[:, :count]))
    return Choices(
        actions, _to_actions(actions, points), *map(jnp.asarray, (points.T, interpolation))
    )


def greedy_choice(
    choices: Choices,
    scores: Float[Array, "K n"],
    allowed: Bool[Array, "..."] | bool = True,
    precise: bool = True,
) -> GreedyChoice:
    """Return the allowed action of the highest score at each state.

    A search that is not `precise` is enough for the score, which is flat around its peak.
    """
    index = jnp.argmax(jnp.where(allowed, scores, -jnp.inf), axis=0)
    if choices.points is None or choices.interpolation is None:
        mix = jax.nn.one_hot(index, len(scores), dtype=scores.dtype, axis=0)
        return GreedyChoice(choices.tried[index], mix)
    points, dim = choices.points, choices.points.shape[1]
    coefficients = choices.interpolation @ (scores - scores.max(axis=0))
    # Axes that interact need several sweeps at each reach.
    reaches = np.repeat((1.0,) * (dim > 1) + _REACHES[: None if precise else 2], min(dim, 3))
    moves = jnp.asarray(np.multiply.outer(reaches, np.eye(dim)).reshape(-1, dim), points.dtype)
    line = jnp.asarray(_LINE, points.dtype)

    def search(at: jax.Array, move: jax.Array) -> tuple[jax.Array, None]:
        def attempt(best: tuple[jax.Array, ...], step: jax.Array) -> tuple[Any, None]:
            trial = _inside(choices.actions, at + step * move[:, None])
            height = jnp.sum(coefficients * _basis(points, trial), axis=0)
            return choose(height > best[0], (height, trial), best), None

        return jax.lax.scan(attempt, (jnp.full_like(at[0], -jnp.inf), at), line)[0][1], None

    at = jax.lax.scan(search, points[index].T, moves)[0]
    return GreedyChoice(
        _to_actions(choices.actions, at), choices.interpolation.T @ _basis(points, at)
    )


def mix_at(choices: Choices, action: jax.Array) -> Float[Array, " K"]:
    """Return the weights that interpolate scores at an action. A finite set takes its nearest."""
    actions = choices.actions
    if isinstance(actions, Finite):
        return jax.nn.one_hot(actions.nearest(action), len(actions.array))
    assert choices.points is not None and choices.interpolation is not None
    (centre, reach), action = _frame(actions), jnp.asarray(action, choices.points.dtype)
    at = _inside(actions, ((action - centre) / nonzero(jnp.asarray(reach)))[:, None])
    return choices.interpolation.T @ _basis(choices.points, at)[:, 0]


def value_at(
    choices: Choices, mix: Float[Array, "K n"], labels: Float[Array, "K n"]
) -> Float[Array, " n"]:
    """Return the labels, interpolated at one action for each state."""
    top = labels.max(axis=0)
    excess = jnp.sum(mix * (labels - top), axis=0)
    if choices.points is None:
        return top + excess
    # Beside a jump the interpolant overshoots, which backups would compound. Several labels then
    # tie for the top, whereas a true peak rises less than the labels fall away from it.
    dim = choices.points.shape[1]
    return top + jnp.minimum(excess, dim * (top - _third_highest(labels)) / 2)


def _third_highest(labels: Float[Array, "K n"]) -> Float[Array, " n"]:
    rows = jnp.arange(len(labels))[:, None]
    for _ in range(2):
        labels = jnp.where(rows == jnp.argmax(labels, axis=0), -jnp.inf, labels)
    return labels.max(axis=0)


def _design(dim: int) -> Float[np.ndarray, "K dim"]:
    """Return the centre, points along each axis, and the corners of each pair of axes."""
    axes = np.eye(dim)
    along = (1, 0.75, 0.5, 0.25) if dim == 1 else (1, 0.5)
    signs = (1, -1) if dim <= 3 else (1,)
    half = [length * axis for axis in axes for length in along]
    half += [a + sign * b for a, b in itertools.combinations(axes, 2) for sign in signs]
    return np.vstack([np.zeros(dim), half, np.negative(half)])


def _basis(
    points: Float[Array | np.ndarray, "K dim"], at: Float[Array | np.ndarray, "dim n"]
) -> Float[Array, "basis n"]:
    """Return the K radial functions and the quadratic trend at n places."""
    squares = jnp.sum((points[:, :, None] - at) ** 2, axis=1)
    products = [a * b for a, b in itertools.combinations_with_replacement(at, 2)]
    return jnp.vstack([squares * jnp.sqrt(squares), jnp.ones_like(at[:1]), at, *products])


def _inside(actions: ActionSet, at: jax.Array | np.ndarray) -> jax.Array:
    if isinstance(actions, Ball):
        return at / jnp.maximum(1, jnp.linalg.norm(at, axis=0))
    return jnp.clip(at, -1, 1)


def _frame(actions: ActionSet) -> tuple[jax.Array | float, jax.Array | float]:
    if isinstance(actions, Box):
        return (actions.low + actions.high) / 2, (actions.high - actions.low) / 2
    assert isinstance(actions, Ball)
    return 0.0, actions.radius


def _to_actions(actions: ActionSet, at: jax.Array | np.ndarray) -> jax.Array:
    centre, reach = _frame(actions)
    return jax.vmap(actions.project)(centre + reach * jnp.asarray(at).T).astype(at.dtype)
