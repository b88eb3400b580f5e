"""What a `Family` may offer beside `dimension` and `init`. Each ability stands alone.

A family has one by having its members, and need not inherit from the Protocol.
"""

from collections.abc import Callable
from typing import Protocol

import jax
from jaxtyping import Array, Bool, Float

from jaxrl_recover.actions import ActionSet
from jaxrl_recover.extraction.oracle import Oracle
from jaxrl_recover.recovery.family import Estimate, Maximum, Model

__all__ = [
    "AddsConstant",
    "Adopts",
    "Compares",
    "Extracts",
    "FindsRedundancy",
    "Fits",
    "HasCore",
    "HasDegree",
    "HasOutputs",
    "HasStressPoints",
    "Homogeneous",
    "IllConditioned",
    "Linear",
    "Maximizes",
    "Preconditions",
    "ReadsChunks",
    "Staged",
    "SuggestsSamples",
]


class Fits(Protocol):
    """A solver of its own. Without one, `init` is refined from many starts."""

    def fit(
        self,
        key: jax.Array,
        x: Float[Array, "n d"],
        y: Float[Array, " n *outputs"],
        *,
        noisy: bool,
        method: str,
        tolerance: jax.Array,
    ) -> Estimate:
        """Return a model of the labels, for the library to judge.

        It may name any of these further parameters, with None as the default. `search_rounds` is
        the caller's limit on its restarts. `preconditioner` is the family's own for `x`, already
        built. `warm_start` is a plan's model of a neighbouring level, or one of zeros. `quick` says
        whether it may cut short a search on many noisy labels, since a full one follows a bad
        verdict. `start` and `optimizer` are the caller's, for a method other than "auto".
        """


class Extracts(Protocol):
    """A choice of queries for `extract`. Without one, they are random."""

    def extract(self, key: jax.Array, oracle: Oracle, attempt: int) -> Estimate:
        """Return a model of the oracle. Attempts go from 0 to 3, until one passes fresh queries."""


class Preconditions(Protocol):
    """Quicker linear solves. Without it, the Jacobian's columns are scaled to equal length."""

    def preconditioner(
        self, x: Float[Array, "n d"]
    ) -> Callable[[Model], Callable[[Model], Model]] | None:
        """Return `model -> (gradient -> step)`: about the inverse of J^T J / n, for `model(x)`."""


class Maximizes(Protocol):
    """An argmax for the planners. Without one, they ascend from many actions."""

    def maximize(
        self,
        model: Model,
        offset: Float[Array, " d"],
        slope: Float[Array, "d m"],
        actions: ActionSet,
    ) -> Maximum | None:
        """Return the best action for `model(offset + slope @ action)`, or None to ascend."""


class HasCore(Protocol):
    """Models that read few directions, which spares `maximize` the work on all d features."""

    def core(self, model: Model) -> tuple[Float[Array, "k d"], Model] | None:
        """Return a matrix with few rows, and a model with `inner(matrix @ x) == model(x)`."""


class AddsConstant(Protocol):
    """Models with a constant term. Labels far from zero are then centred."""

    def add_constant(self, model: Model, constant: jax.Array) -> Model:
        """Return the model plus the constant."""


class Adopts(Protocol):
    """A `start` of another shape, such as a narrower network."""

    def adopt(self, model: Model) -> Model:
        """Return the same function in the family's own shape."""


class Compares(Protocol):
    """Models with symmetries. Without it, `parameter_error` compares them leaf by leaf."""

    def parameter_error(self, model: Model, reference: Model) -> Float[Array, ""]:
        """Return the distance between two models, relative to the reference's norm."""


class SuggestsSamples(Protocol):
    """The labels that a planner asks for on each level. Without it, they are 6D + 200."""

    def default_samples(self, d: int, method: str = "auto") -> int:
        """Return the number of labels for inputs of length d.

        `method` is given only if it is not "auto".
        """


class HasStressPoints(Protocol):
    """Further inputs for the verdict, such as those beside a kink."""

    def stress_points(self, model: Model, x: Float[Array, "n d"]) -> Float[Array, "m d"]:
        """Return inputs like `x`, at which alone some change of parameters could show."""


class FindsRedundancy(Protocol):
    """Models in which a part, such as a spare unit, may escape the verdict's linear tests."""

    def has_redundancy(self, model: Model, x: Float[Array, "n d"]) -> Bool[Array, ""]:
        """Return whether some part does nothing on `x`, and so could be anywhere."""

    def is_ambiguous(
        self,
        key: jax.Array,
        model: Model,
        x: Float[Array, "n d"],
        fresh: Float[Array, "m d"],
        needed: Bool[Array, ""],
    ) -> Bool[Array, ""]:
        """Return whether a redundant part is likely to matter on `fresh` inputs.

        `needed` says whether there is such a part. If there is none, return False.
        """
        return needed


class Homogeneous(Protocol):
    """`model(t * x) == t**homogeneity * model(x)` for all t > 0."""

    @property
    def homogeneity(self) -> int | None: ...


class HasDegree(Protocol):
    """The models are sums of products of at most `top_degree` affine functions."""

    @property
    def top_degree(self) -> int | None: ...


class HasOutputs(Protocol):
    """The models map (..., d) to (..., outputs). The family then `Fits`, and is `Staged`."""

    @property
    def outputs(self) -> int | None: ...


class Linear(Protocol):
    """The predictions are linear in the parameters."""

    @property
    def linear(self) -> bool: ...


class IllConditioned(Protocol):
    """The preconditioner magnifies round-off, so that solves must be asked for less."""

    @property
    def ill_conditioned(self) -> bool: ...


class ReadsChunks(Protocol):
    """`x` may be `Chunks`, in the models and in every method of the family."""

    @property
    def reads_chunks(self) -> bool: ...


class Staged(Protocol):
    """`fit` and `preconditioner` call compiled stages of their own, and return pytrees.

    An eager fit is then driven from the host. Any other is compiled as one program. A subclass
    does not inherit this promise, since it may replace those methods.
    """

    @property
    def staged(self) -> bool: ...
