"""The sign of each unit's row, after a fit that was free to add any linear function.

Flipping a ReLU-like unit changes the network by a linear function alone. So the right units to flip
are those whose changes add up to the fit's own linear part: a subset sum, which has more unknowns
than equations if there are more units than inputs.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import compiled
from jaxrl_recover.networks.student import Student, StudentData
from jaxrl_recover.numerics.arrays import bits, masked
from jaxrl_recover.numerics.projection import Layers

# Units whose signs are all tried, and further ones that are looked up in a sorted table.
_TRIED, _LOOKED_UP = 15, 20
_ALWAYS_TRIED = 12  # Dependent columns defeat rounding, however many equations there are.
# A unit that stands for a linear term has its kink this many deviations from the inputs' mean.
FAR_KINK = 10.0


@compiled(level=0)
def orient(data: StudentData, student: Student) -> Student:
    """Flip the units that leave no free term over. Empty slots take up what is left of a line."""
    student, mirror = student._replace(relaxed=jnp.bool_(False)), data.architecture.act.mirror
    ((rows,), output), (alive,), line = student.layers, student.alive, data.linear_features
    if mirror is None or not (line or mirror.offset):
        return student
    outgoing = masked(output[line:-1], alive[:, None])
    order = jnp.argsort(~alive)[: data.architecture.widths[0]]
    # What each unit adds to the free terms when it is turned, and what those must lose.
    changes = mirror.slope * rows[:, :line] if line else jnp.full_like(rows[:, :1], mirror.offset)
    changes = changes[:, :, None] * outgoing[:, None]
    free = output[:line] if line else output[-1:]
    chosen = best_subset(changes[order].reshape(len(order), -1).T, -free.ravel())
    flipped = jnp.zeros_like(alive).at[order].set(chosen) & alive
    rows = jnp.where(flipped[:, None], -rows, rows)
    if line and data.architecture.bias and data.architecture.act.kinked_part:
        left, sizes, _ = jnp.linalg.svd(
            free + jnp.tensordot(flipped.astype(free.dtype), changes, 1), full_matrices=False
        )
        chance = 4 * student.error * (free.size / data.y.size) ** 0.5
        wanted = jnp.minimum(
            jnp.sum(sizes > jnp.maximum(data.tolerance, chance)), len(order) - alive.sum()
        )
        vacancy = jnp.cumsum(~alive) - 1
        reach = jnp.maximum(FAR_KINK, 2 * jnp.abs(left.T @ data.x).max(axis=1))
        always_on = jnp.column_stack([left.T, reach])[vacancy.clip(max=len(sizes) - 1)]
        added = ~alive & (vacancy < wanted)
        rows, alive = jnp.where(added[:, None], always_on, rows), alive | added
    return student._replace(layers=Layers((rows,), output), alive=(alive,))


def best_subset(columns: Float[Array, "q k"], target: Float[Array, " q"]) -> Bool[Array, " k"]:
    """Return the subset of the columns whose sum is closest to the target.

    An exact subset is found if k - q is below 35. Beyond that, the shortest columns are left out.
    """
    width, dtype = columns.shape[1], columns.dtype
    order = jnp.argsort(-jnp.linalg.norm(columns, axis=0))
    upper = jnp.linalg.qr(jnp.column_stack([columns[:, order], target]), mode="r")
    # The last equation holds none of the first `solved` unknowns, which follow from the others.
    solved = min(min(columns.shape) - 1, max(width - _ALWAYS_TRIED, 0))
    tried = min(width - solved, _TRIED)
    looked_up = min(width - solved - tried, _LOOKED_UP)
    left, right = (bits(jnp.arange(2**count), count).astype(dtype) for count in (tried, looked_up))
    end, last = solved + tried + looked_up, upper[solved]
    wanted = last[-1] - left @ last[solved : solved + tried]
    sums = right @ last[solved + tried : end]
    ranks = jnp.argsort(sums)
    nearest = jnp.searchsorted((sums[ranks][1:] + sums[ranks][:-1]) / 2, wanted) if looked_up else 0
    free = jnp.hstack([left, jnp.broadcast_to(right[ranks[nearest]], (len(left), looked_up))])
    rest = upper[:, -1] - free @ upper[:, solved:end].T
    pivots = jnp.clip(jnp.round(rest @ jnp.linalg.pinv(upper[:, :solved]).T), 0, 1)
    best = jnp.argmin(jnp.linalg.norm(rest - pivots @ upper[:, :solved].T, axis=1))
    chosen = jnp.pad(jnp.concatenate([pivots[best], free[best]]), (0, width - end))
    return chosen[jnp.argsort(order)] > 0
