"""A fixed-shape simplex method for concave piecewise-linear functions on a cube."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxrl_recover.numerics.arrays import nonzero, sign


class _Vertex(NamedTuple):
    tableau: jax.Array  # (k, variables): the constraints, solved for the basic variables.
    gains: jax.Array  # (variables,): reduced costs.
    values: jax.Array  # (variables,)
    basis: jax.Array  # (k,): the basic variable of each row.
    steps: jax.Array


def maximize_concave(
    linear: jax.Array, penalties: jax.Array, offsets: jax.Array, slopes: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Maximise linear.a - sum_i penalties[i] relu(offsets[i] + slopes[i].a) over [-1, 1]^m.

    As a linear program, row i is split as above_i - below_i, both at least 0, and above_i is
    charged its penalty (at least 0). Returns the maximiser, and whether it was proved optimal.
    """
    rows, dim = slopes.shape
    dtype = slopes.dtype
    resolution = jnp.finfo(dtype).eps
    reach = jnp.abs(slopes).sum(axis=1)
    penalties = penalties * reach
    # Rows scaled to reach 1 have no kink in the cube beyond an offset of 1. Free rows get none.
    offsets = jnp.where(penalties > 0, jnp.clip(offsets / nonzero(reach), -2, 2), 2)
    slopes = slopes / nonzero(reach)[:, None]

    corner = sign(linear - (penalties * (offsets > 0).astype(dtype)) @ slopes)
    levels = offsets + slopes @ corner
    identity, zeros = jnp.eye(rows, dtype=dtype), jnp.zeros(rows, dtype)
    tableau = -sign(levels)[:, None] * jnp.hstack([slopes, -identity, identity])
    costs = jnp.concatenate([linear, -penalties, zeros])
    costs = costs / nonzero(jnp.max(jnp.abs(costs)))
    basis = dim + jnp.arange(rows) + jnp.where(levels < 0, rows, 0)
    values = jnp.concatenate([corner, jnp.maximum(levels, 0), jnp.maximum(-levels, 0)])
    lower = jnp.concatenate([jnp.full(dim, -1, dtype), zeros, zeros])
    upper = jnp.concatenate([jnp.ones(dim, dtype), zeros + jnp.inf, zeros + jnp.inf])
    variables = jnp.arange(len(costs))

    def improvement(vertex: _Vertex) -> jax.Array:
        free = jnp.where(vertex.gains > 0, vertex.values < upper, vertex.values > lower)
        gains = jnp.abs(vertex.gains)
        return jnp.where(free & (gains > 8 * resolution), gains, 0)

    def pivot(vertex: _Vertex) -> _Vertex:
        # Dantzig's rule is quick, and Bland's, which takes over late, cannot cycle.
        careful = vertex.steps > 2 * len(costs)
        gains = improvement(vertex)
        entering = jnp.where(careful, jnp.argmax(gains > 0), jnp.argmax(gains))
        heading = sign(vertex.gains[entering])
        column = vertex.tableau[:, entering]
        rates = -heading * column
        bounds = jnp.where(rates > 0, upper[vertex.basis], lower[vertex.basis])
        room = jnp.maximum((bounds - vertex.values[vertex.basis]) / nonzero(rates), 0)
        room = jnp.where(jnp.abs(rates) > 64 * resolution * jnp.max(jnp.abs(rates)), room, jnp.inf)
        preference = jnp.where(careful, -vertex.basis.astype(dtype), jnp.abs(rates))
        row = jnp.argmax(jnp.where(room <= room.min(), preference, -jnp.inf))
        span = upper[entering] - lower[entering]
        swaps = room[row] < span
        distance = jnp.minimum(room[row], span)
        # The objective is bounded, so a gain along an endless edge is round-off.
        endless = jnp.isinf(distance)
        distance = jnp.where(endless, 0, distance)

        enters = variables == entering
        moves = rates @ (vertex.basis[:, None] == variables).astype(dtype)
        values = vertex.values + distance * jnp.where(enters, heading, moves)
        values = jnp.where(swaps & (variables == vertex.basis[row]), bounds[row], values)
        pivot_row = vertex.tableau[row] / nonzero(column[row])
        leaves = jnp.arange(rows) == row
        tableau = jnp.where(
            leaves[:, None], pivot_row, vertex.tableau - jnp.outer(column, pivot_row)
        )
        reduced = jnp.where(swaps, vertex.gains - vertex.gains[entering] * pivot_row, vertex.gains)
        return _Vertex(
            tableau=jnp.where(swaps, tableau, vertex.tableau),
            gains=jnp.where(enters & (swaps | endless), 0, reduced),
            values=values,
            basis=jnp.where(swaps & leaves, entering, vertex.basis),
            steps=vertex.steps + 1,
        )

    final = jax.lax.while_loop(
        lambda vertex: (improvement(vertex).max() > 0) & (vertex.steps < 50 * len(costs)),
        pivot,
        _Vertex(tableau, costs - costs[basis] @ tableau, values, basis, jnp.int32(0)),
    )
    return jnp.clip(final.values[:dim], -1, 1), improvement(final).max() == 0
