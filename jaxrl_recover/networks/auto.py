"""The tuned path: rounds of search, pruning and refinement, until the labels are matched."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.networks.activations import Activation
from jaxrl_recover.networks.model import scale_output
from jaxrl_recover.networks.orient import orient
from jaxrl_recover.networks.polish import polish
from jaxrl_recover.networks.prune import prune, refine_and_simplify
from jaxrl_recover.networks.relaxed import Relaxed, Task, empty_relaxed
from jaxrl_recover.networks.search import search
from jaxrl_recover.numerics.arrays import choose, nonzero, rms
from jaxrl_recover.numerics.local import Solution
from jaxrl_recover.numerics.whitening import whiten
from jaxrl_recover.recovery.family import Estimate

_MAX_ROUNDS = 12
_MIN_STEPS, _MAX_STEPS = 20, 500


class _Progress(NamedTuple):
    start: Relaxed  # Where the next round begins.
    start_error: jax.Array
    best: Solution
    rounds: jax.Array


def fit_auto(
    key: jax.Array,
    x: jax.Array,
    y: jax.Array,
    width: int,
    activation: Activation,
    bias: bool,
    tolerance: jax.Array,
) -> Estimate:
    """A round builds on the last while that pays, and otherwise starts afresh for longer."""
    scale = rms(y)
    task = Task(x, y / nonzero(scale), whiten(x, affine=bias), activation)
    empty = empty_relaxed(task, width)
    unknown = jnp.full_like(scale, jnp.inf)
    # With the linear term, the search then has 2k rows, a size that matrix products like.
    search_width = max(2 * width, 8) - len(empty.linear)
    # The search needs longer as the samples near the number of parameters.
    first_steps = max(_MIN_STEPS, round(_MIN_STEPS * (4 * width * x.shape[1] / len(y)) ** 2))
    first_steps = min(first_steps, _MAX_STEPS)
    chance = 4 * ((task.whitening.size + 5) / len(y)) ** 0.5

    def one_round(state: _Progress) -> _Progress:
        steps = jnp.minimum(first_steps * (1 + state.rounds) ** 2, _MAX_STEPS)
        wide = search(jax.random.fold_in(key, state.rounds), task, state.start, search_width, steps)
        narrow = prune(task, wide, width)
        relaxed = refine_and_simplify(task, narrow, tolerance / 4, hurry=state.rounds == 0)
        network = orient(task, relaxed.params, jnp.maximum(10 * tolerance, chance * relaxed.norm))
        solution = polish(task, network)
        paid = (relaxed.norm < 0.8 * state.start_error) & (relaxed.norm > tolerance)
        start, start_error = choose(paid, (relaxed.params, relaxed.norm), (empty, unknown))
        best = choose(solution.norm < state.best.norm, solution, state.best)
        return _Progress(start, start_error, best, state.rounds + 1)

    def unfinished(state: _Progress) -> jax.Array:
        return (state.best.norm > tolerance) & (state.rounds < _MAX_ROUNDS) & jnp.isfinite(scale)

    nothing = Solution(orient(task, empty, unknown), unknown, jnp.int32(0), jnp.bool_(False))
    final = jax.lax.while_loop(
        unfinished, one_round, _Progress(empty, unknown, nothing, jnp.int32(0))
    )
    return Estimate(scale_output(final.best.params, scale), final.best.converged)
