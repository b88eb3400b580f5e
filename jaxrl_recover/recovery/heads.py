"""Models with several outputs, seen as models of one: the head's number is a last input.

So the verdict, the noise and the planners, which all work on single labels, serve them unchanged.
Samples are always stacked in one order, with every head at each input in turn.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jaxtyping import Array, Float

from jaxrl_recover._jax import as_pytree, compiled, pytree, replace
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.recovery.family import Estimate, Family, Hooks, Model
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.storage.files import register


@pytree
class Headed:
    """A model of d + 1 inputs, which gives the output of `whole` that the last input names."""

    whole: Model

    def __call__(self, x: jax.Array) -> jax.Array:
        outputs = self.whole(x[..., :-1])
        count = outputs.shape[-1]
        # Any number names a head, since the verdict tries Gaussian inputs.
        chosen = jnp.round(x[..., -1:]) % count == jnp.arange(count, dtype=x.dtype)
        return jnp.sum(jnp.where(chosen, outputs, 0), axis=-1)


@compiled(level=0)
def stack(
    x: Float[Array, "n d"], y: Float[Array, "n m"]
) -> tuple[Float[Array, "n*m d+1"], Float[Array, " n*m"]]:
    """Return one row for each label, with the number of its output as a last input."""
    numbers = jnp.tile(jnp.arange(y.shape[1], dtype=x.dtype), len(x))
    return jnp.column_stack([jnp.repeat(x, y.shape[1], axis=0), numbers]), y.ravel()


@dataclasses.dataclass(frozen=True)
class Heads:
    """The family of `Headed` models, for a family that has `outputs` and its own `fit`."""

    family: Family

    staged: ClassVar[bool] = True

    @property
    def count(self) -> int:
        return Hooks(self.family).outputs or 1

    @property
    def ill_conditioned(self) -> bool:
        return Hooks(self.family).ill_conditioned

    @property
    def add_constant(self) -> Callable[[Headed, jax.Array], Headed] | None:
        add = Hooks(self.family).add_constant
        return None if add is None else lambda model, c: Headed(add(model.whole, c))

    def __repr__(self) -> str:
        return repr(self.family)

    def dimension(self, d: int) -> int:
        return self.family.dimension(d - 1)

    def default_samples(self, d: int, method: str = "auto") -> int:
        return self.count * Hooks(self.family).default_samples(d - 1)

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Headed:
        return Headed(self.family.init(key, *_unstack(x, y, self.count)))

    def fit(
        self,
        key: jax.Array,
        x: jax.Array,
        y: jax.Array,
        *,
        search_rounds: int | None = None,
        **options: Any,
    ) -> Estimate:
        fit = Hooks(self.family).fit
        assert fit is not None
        found = fit(key, *_unstack(x, y, self.count), search_rounds=search_rounds, **options)
        return found._replace(model=Headed(found.model))

    def preconditioner(self, x: jax.Array) -> Preconditioner | None:
        inner = Hooks(self.family).preconditioner(_inputs(x))
        return None if inner is None else Partial(_through_heads, as_pytree(inner))

    def stress_points(self, model: Headed, x: jax.Array) -> jax.Array:
        points = Hooks(self.family).stress_points(model.whole, x[:, :-1])
        return stack(points, jnp.zeros((len(points), self.count), x.dtype))[0]

    def has_redundancy(self, model: Headed, x: jax.Array) -> jax.Array:
        return Hooks(self.family).has_redundancy(model.whole, x[:: self.count, :-1])

    def is_ambiguous(
        self, key: jax.Array, model: Headed, x: jax.Array, fresh: jax.Array, needed: jax.Array
    ) -> jax.Array:
        inputs = x[:: self.count, :-1]
        return Hooks(self.family).is_ambiguous(key, model.whole, inputs, fresh[:, :-1], needed)


@compiled("count", level=0)
def _unstack(
    x: Float[Array, "rows inputs"], y: Float[Array, " rows"], count: int
) -> tuple[Float[Array, "n inputs-1"], Float[Array, "n count"]]:
    """Return the inputs and the table of labels from which `stack` made these rows."""
    whole = len(y) // count * count
    return x[:whole:count, :-1], y[:whole].reshape(-1, count)


@compiled(level=0)
def _inputs(x: jax.Array) -> jax.Array:
    return x[:, :-1]


def unheaded(fit: Fit) -> Fit:
    """Return the fit with its model of several outputs, as users know it."""
    return replace(fit, model=fit.model.whole) if isinstance(fit.model, Headed) else fit


def _through_heads(inner: Preconditioner, model: Headed) -> Callable[[Headed], Headed]:
    apply = inner(model.whole)
    return lambda gradient: replace(gradient, whole=apply(gradient.whole))


register(Headed, "rr.Headed")
register(Heads, "rr.Heads")
