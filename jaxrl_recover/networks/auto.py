"""The tuned path: rounds of search, pruning and refinement, until the labels are matched."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import Network, scale_output
from jaxrl_recover.networks.orient import orient
from jaxrl_recover.networks.polish import polish, tidy
from jaxrl_recover.networks.prune import chance_gain, has_suspect, prune, refine_and_simplify
from jaxrl_recover.networks.relaxed import Relaxed, Task, empty_relaxed, normalized
from jaxrl_recover.networks.search import search
from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.numerics.local import Solution
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.recovery.family import Estimate

_MAX_ROUNDS = 12
# Noisy labels are never matched, so the search ends when this many rounds find nothing new.
_NOISY_PATIENCE = 2
# With this many samples a parameter, one such round is enough if every unit has been found.
_AMPLE = 1000
_MIN_STEPS, _MAX_STEPS = 20, 500


class _Progress(NamedTuple):
    start: Relaxed  # Where the next round begins.
    start_error: jax.Array
    best: Solution
    done: jax.Array
    idle: jax.Array  # Rounds since the best improved by more than chance.
    rounds: jax.Array


def fit_auto(
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    width: int,
    activation: Activation,
    bias: bool,
    noisy: bool,
    tolerance: jax.Array,
    search_rounds: int | None = None,
) -> Estimate:
    """A round builds on the last while that pays, and otherwise starts afresh for longer."""
    scale = rms(y)
    task = Task(x, y / nonzero(scale), whiten(x, affine=bias), activation)
    empty = empty_relaxed(task, width)
    unknown = jnp.full_like(scale, jnp.inf)
    # With the linear term, the search then has 2k rows, a size that matrix products like.
    search_width = max(2 * width, 8) - len(empty.linear)
    # The search needs longer as the samples near the number of parameters, and for many units.
    effort = max(1, (4 * width * x.shape[1] / len(y)) ** 2, width / 8)
    first_steps = min(round(_MIN_STEPS * effort), _MAX_STEPS)
    chance = 4 * ((task.whitening.size + 5) / len(y)) ** 0.5
    gain = chance_gain(task, width)
    worthwhile = min(gain, 1.25) if noisy else 1.25

    def score(solution: Solution) -> jax.Array:
        """The residual, with a charge for each unit, so that none is kept to fit noise."""
        units = jnp.any(solution.params.w != 0, axis=1).sum()
        return solution.norm * (gain if noisy else 1) ** units

    def one_round(state: _Progress) -> _Progress:
        steps = jnp.minimum(first_steps * (1 + state.rounds) ** 2, _MAX_STEPS)
        wide = search(jax.random.fold_in(key, state.rounds), task, state.start, search_width, steps)
        narrow = prune(task, wide, width)
        hurry = (state.rounds == 0) & (not noisy)
        relaxed = refine_and_simplify(task, narrow, tolerance / 4, hurry)
        network = orient(task, relaxed.params, jnp.maximum(10 * tolerance, chance * relaxed.norm))
        solution = polish(task, network)
        paid = (worthwhile * relaxed.norm < state.start_error) & (relaxed.norm > tolerance)
        start, start_error = choose(paid, (relaxed.params, relaxed.norm), (empty, unknown))
        matched = solution.norm <= tolerance
        best = choose(matched | (score(solution) < score(state.best)), solution, state.best)
        # After a hurried round, a unit that looked needed may have faded or joined another.
        done = matched & ~(
            (relaxed.steps == 0) & hurry & has_suspect(task, _units(task, best.params))
        )
        idle = jnp.where(worthwhile * solution.norm < state.best.norm, 0, state.idle + 1)
        return _Progress(start, start_error, best, done, idle, state.rounds + 1)

    def unfinished(state: _Progress) -> jax.Array:
        patient = state.idle < (_NOISY_PATIENCE if noisy else _MAX_ROUNDS)
        if noisy and len(y) >= _AMPLE * width * x.shape[1]:
            patient &= (state.idle == 0) | jnp.all(state.best.params.w == 0, axis=1).any()
        patient &= state.rounds < (search_rounds or _MAX_ROUNDS)
        return ~state.done & patient & (state.rounds < _MAX_ROUNDS) & jnp.isfinite(scale)

    nothing = Solution(_constant(task, empty), unknown, jnp.int32(0), jnp.bool_(False))
    final = jax.lax.while_loop(
        unfinished,
        one_round,
        _Progress(empty, unknown, nothing, jnp.bool_(False), jnp.int32(0), jnp.int32(0)),
    )
    network = tidy(task, final.best.params, tolerance)
    return Estimate(scale_output(network, scale), final.best.converged)


def _constant(task: Task, empty: Relaxed) -> Network:
    """The best network with no units."""
    w, b = task.whitening.to_raw(empty.rows)
    offset = task.y.mean() if task.has_bias else None
    return Network(jnp.ones(len(w), w.dtype), w, b, offset, task.activation)


def _units(task: Task, network: Network) -> Relaxed:
    """A network's rows and their sizes, which is all that it takes to compare them."""
    empty = empty_relaxed(task, len(network.v))
    rows = task.whitening.from_raw(network.w, network.b)
    return normalized(task, Relaxed(rows, empty.amplitudes + network.v, empty.linear))
