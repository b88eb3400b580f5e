"""Models that were learned from a data frame, and so know their inputs by name."""

import abc
from typing import Any, Self

import jax
import numpy as np

from jaxrl_recover._jax import pytree, replace, static
from jaxrl_recover.inputs import Columns, as_real, match_columns
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.storage.files import register


class HasColumns(abc.ABC):
    """A model with a static field `columns`: the names of its inputs, or None."""

    columns: Columns | None

    @abc.abstractmethod
    def permuted(self, order: np.ndarray) -> Self:
        """Return the model that gives this one's values on `x[..., order]`. Names do not move."""

    def ordered_inputs(self, x: Any) -> Any:
        """Return `x` with its named entries in the model's order."""
        if not isinstance(x, Chunks):
            return match_columns("x", x, self.columns)
        if None not in (x.columns, self.columns) and x.columns != self.columns:
            raise ValueError(f"Chunks must have the columns {self.columns}, got {x.columns}")
        return x


@pytree
class Named(HasColumns):
    """A model of a user's own class, with the names of its inputs. It shows that model's fields."""

    model: Any
    columns: Columns | None = static()

    def __call__(self, x: Any) -> jax.Array:
        return self.model(as_real("x", self.ordered_inputs(x)))

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.model, name)

    def permuted(self, order: np.ndarray) -> Self:
        raise ValueError(f"the columns must be in this model's order, {self.columns}")


def with_columns(model: Any, columns: Columns | None) -> Any:
    """Return the model with these names for its inputs."""
    if columns is None:
        return model
    if isinstance(model, HasColumns):
        return replace(model, columns=columns)
    return Named(model, columns)


def columns_of(model: Any) -> Columns | None:
    return model.columns if isinstance(model, HasColumns) else None


def by_position(model: Any, columns: Columns | None) -> Any:
    """Return the model without names, for inputs in this order if those are its own names."""
    if (own := columns_of(model)) is None:
        return model
    if columns is not None and columns != own and sorted(columns) == sorted(set(own)):
        model = model.permuted(np.array([own.index(column) for column in columns]))
    return model.model if isinstance(model, Named) else replace(model, columns=None)


register(Named, "rr.Named")
