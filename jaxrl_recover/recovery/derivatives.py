"""How a fit moves with its samples and their weights.

A fit solves J^T W r = 0, where the weights W may themselves depend on the residuals r: through
the noise's estimated variances, and through the robust loss. All of that is differentiated.
"""

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.numerics.arrays import Gauged, flatten_floats, nonzero, rms
from jaxrl_recover.numerics.implicit import root, undefined
from jaxrl_recover.numerics.linearization import solve_at_fit
from jaxrl_recover.recovery.family import Family, Hooks, Model
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.heads import Headed, Heads, stack, unheaded
from jaxrl_recover.recovery.noise import Sketch, settled_weights
from jaxrl_recover.recovery.refine import prepare, round_off
from jaxrl_recover.recovery.residual_tests import Strata
from jaxrl_recover.recovery.verdict import default_tolerance
from jaxrl_recover.recovery.weights import kept_first


@pytree
class _WeightedRows:
    """The samples, with those of positive weight first.

    Attributes:
        precisions: The given weights, of mean 1 over `sources`.
        sources: The row that stood in each place when the model was fitted.
        unit: The labels' RMS, in which residuals are measured.
        exact: The residual that counts as round-off.
    """

    x: Float[Array, "n d"]
    y: Float[Array, " n"]
    precisions: Float[Array, " n"]
    sources: Int[Array, " n"]
    unit: Float[Array, ""]
    exact: Float[Array, ""]
    strata: Strata | None
    robust: bool = static()

    def weights(self, predictions: Float[Array, " n"]) -> Float[Array, " n"]:
        """Return each row's weight in the fit. They add up to 1."""
        weights, residuals = self.precisions, (self.y - predictions) / self.unit
        if self.strata is not None:
            weights = settled_weights(
                self.strata, residuals, weights, self.sources, self.exact**2, self.robust
            )
        return weights / weights.sum()


def follow_fit(
    family: Family,
    fit: Fit,
    x: Float[Array, "n d"],
    y: Float[Array, " n *outputs"],
    weights: Float[Array, " n"] | None = None,
    *,
    robust: bool = False,
) -> Fit:
    """Return the fit as a function of the samples and the weights that it was fitted to."""
    sources = jnp.arange(len(y))
    if weights is not None:
        x, y, weights, sources = _in_fitted_order(x, y, weights)
    if (outputs := Hooks(family).outputs) is not None:
        family, fit, (x, y) = Heads(family), replace(fit, model=Headed(fit.model)), stack(x, y)
        sources = (outputs * sources[:, None] + jnp.arange(outputs)).ravel()
    precisions = jnp.ones_like(y) if weights is None else jnp.repeat(weights, outputs or 1)
    precisions /= precisions[sources].mean()
    fixed_x, fixed_y = jax.lax.stop_gradient((x if weights is None else x[sources], y[sources]))
    unit = nonzero(rms(fixed_y))
    exact = default_tolerance(y.dtype) * jnp.std(fixed_y / unit) + 2 * round_off(y.dtype)
    strata = fit.uncertainty.strata if isinstance(fit.uncertainty, Sketch) else None
    rows = _WeightedRows(x, y, precisions, sources, unit, exact, strata, robust)

    vector, rebuild = flatten_floats(fit.model)
    scaled = Partial(_scaled_predictions, x, jnp.sqrt(rows.weights(fit.model(x))))
    preconditioner = prepare(family, fixed_x, fixed_y).preconditioner
    solver = Partial(solve_at_fit, scaled, fit.model, preconditioner)
    vector = root(Partial(_normal_equations, rows, fit.model), vector, solver)
    model: Model = rebuild(vector)
    if isinstance(fit.model, Gauged):
        model = model.in_gauge_of(fit.model)

    errors, labels = (precisions @ (values / unit) ** 2 / len(y) for values in (model(x) - y, y))
    residual = jnp.sqrt(jnp.where(errors > exact**2, errors / nonzero(labels), 1))
    uncertainty, history = undefined((fit.uncertainty, fit.history), vector)
    moved = replace(fit, model=model, residual=residual, uncertainty=uncertainty, history=history)
    return moved if outputs is None else unheaded(moved)


def _in_fitted_order(x: jax.Array, y: jax.Array, weights: jax.Array) -> tuple[jax.Array, ...]:
    """Return the rows with those of weight 0 last, and the rows that the fit saw in each place.

    A weight of 0 has a derivative too, unless its row is not finite.
    """
    order, kept = kept_first(weights)
    sources = jnp.arange(len(y)) % kept
    finite = jnp.isfinite(jnp.column_stack([x, y])).all(axis=1)[order]
    rows = jnp.where(finite, order, order[sources])
    return x[rows], y[rows], jnp.where(finite, weights[order], 0), sources


def _scaled_predictions(x: jax.Array, roots: jax.Array, model: Model) -> jax.Array:
    return roots * model(x)


def _normal_equations(
    rows: _WeightedRows, like: Model, vector: Float[Array, " D"]
) -> Float[Array, " D"]:
    """Return J^T W r at these flattened parameters, which is zero at a fit."""
    rebuild = flatten_floats(like)[1]
    predictions, pull_back = jax.vjp(lambda point: rebuild(point)(rows.x), vector)
    return pull_back(rows.weights(predictions) * (predictions - rows.y))[0]
