"""What `recover` and `plan` need from a family of functions."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from jaxrl_recover._jax import PyTree, compiled, is_eager
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.mdp.traced import Traced, traced
from jaxrl_recover.numerics.arrays import flatten_floats, nonzero
from jaxrl_recover.numerics.linearization import Preconditioner
from jaxrl_recover.recovery.columns import by_position, columns_of
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.modules import (
    PartitionedFamily,
    PartitionedModel,
    combined,
    partitioned,
)

Model: TypeAlias = PyTree
"""A pytree that maps inputs (..., d) to predictions (...). Its float leaves are its parameters."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Family(Hashable, Protocol):
    """A small, frozen, hashable description of a set of models.

    Two methods are enough: generic refinement and judging do the rest. A family may also have
    any of `rr.abilities`. Its models may be Equinox or Flax modules.

    Examples:
        >>> class Slopes:
        ...     def dimension(self, d):
        ...         return d
        ...     def init(self, key, x, y):
        ...         return jax.tree_util.Partial(jnp.vecdot, jnp.zeros(x.shape[1]))
        >>> x = jax.random.normal(key, (80, 4))
        >>> bool(rr.recover(key, Slopes(), x, x.sum(axis=1)).ok)
        True
    """

    def dimension(self, d: int) -> int:
        """Return the number of independent parameters, D, on inputs of length d."""
        ...

    def init(self, key: jax.Array, x: Float[Array, "n d"], y: Float[Array, " n *outputs"]) -> Model:
        """Return a model from which local refinement can start."""
        ...


class Estimate(NamedTuple):
    """A model that is yet to be judged. `converged` is None if it was not refined at all.

    Examples:
        >>> rr.Estimate(rr.Network([1], [[2]]), converged=None).model.w.shape
        (1, 1)
    """

    model: Model
    converged: Bool[Array, ""] | None
    history: History | None = None


class Maximum(NamedTuple):
    """The best action found, whether it is proved best, and whether a best one exists.

    Examples:
        >>> rr.Maximum(jnp.ones(2), exact=jnp.bool_(True), bounded=jnp.bool_(True)).action.shape
        (2,)
    """

    action: Float[Array, " m"]
    exact: Bool[Array, ""]
    bounded: Bool[Array, ""]


class Hooks:
    """A family's `abilities`, with a default for each that it lacks."""

    fit: Callable[..., Estimate] | None = None
    extract: Callable[..., Estimate] | None = None
    add_constant: Callable[[Model, jax.Array], Model] | None = None
    homogeneity: int | None = None
    top_degree: int | None = None
    outputs: int | None = None
    linear: bool = False
    ill_conditioned: bool = False
    reads_chunks: bool = False
    staged: bool = False

    def __init__(self, family: Family | None) -> None:
        self._family = family
        self.staged = vars(type(family)).get("staged") is True  # A subclass does not inherit it.

    if not TYPE_CHECKING:  # A checker would take any name for an ability.

        def __getattribute__(self, name: str) -> Any:
            default = object.__getattribute__(self, name)
            if name.startswith("_") or name == "staged":
                return default
            return getattr(self._family, name, default)

    def preconditioner(self, x: jax.Array) -> Preconditioner | None:
        return None

    def stress_points(self, model: Model, x: jax.Array) -> jax.Array:
        return x[:0]

    def has_redundancy(self, model: Model, x: jax.Array) -> jax.Array:
        return jnp.bool_(False)

    def is_ambiguous(
        self, key: jax.Array, model: Model, x: jax.Array, fresh: jax.Array, needed: jax.Array
    ) -> jax.Array:
        return needed

    def maximize(
        self, model: Model, offset: jax.Array, slope: jax.Array, actions: ActionSet
    ) -> Maximum | None:
        return None

    def core(self, model: Model) -> tuple[jax.Array, Model] | None:
        return None

    def adopt(self, model: Model) -> Model:
        return model

    def default_samples(self, d: int, method: str = "auto") -> int:
        return 6 * cast(Family, self._family).dimension(d) + 200

    def parameter_error(self, model: Model, reference: Model) -> jax.Array:
        if hasattr(model, "parameter_error"):
            return model.parameter_error(reference)
        pair = partitioned(model), partitioned(reference)
        if not all(
            flatten_floats(tree)[0].size for tree in pair
        ):  # Then integers are no structure.
            pair = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), pair)
        ours, theirs = (flatten_floats(tree)[0] for tree in pair)
        if ours.shape != theirs.shape:
            raise ValueError(f"model has {ours.size} parameters, but reference has {theirs.size}")
        return jnp.linalg.norm(ours - theirs) / nonzero(jnp.linalg.norm(theirs))


def in_stages(*static_names: str) -> Callable[[_Function], _Function]:
    """Run `function(key, family, ...)` on the host if it can be, and else compile it whole."""

    def decorate(function: _Function) -> _Function:
        whole = compiled("family", *static_names, level=1)(function)

        @functools.wraps(function)
        def call(key: jax.Array, family: Family, *args: Any, **kwargs: Any) -> Any:
            on_host = is_eager() and Hooks(family).staged
            return (function if on_host else whole)(key, family, *args, **kwargs)

        return cast(_Function, call)

    return decorate


def parameter_error(
    model: Model, reference: Model, *, family: Family | None = None
) -> Float[Array, ""]:
    """Return the distance between two models' parameters, relative to the reference's norm.

    The built-in models know their symmetries, such as the order of a network's units. For
    other models, `family.parameter_error` is used if given, and else the leaves are compared.

    Examples:
        >>> ours, swapped = rr.Network([1, -1], [[1], [-2]]), rr.Network([-1, 1], [[-2], [1]])
        >>> round(float(rr.parameter_error(ours, swapped)), 5)
        0.0
    """
    model, reference = by_position(model, None), by_position(reference, columns_of(model))
    model, reference = combined(model), combined(reference)
    if type(model) is not type(reference):
        raise TypeError(
            "model and reference must be models of one type, got "
            f"{type(model).__name__} and {type(reference).__name__}"
        )
    return Hooks(family).parameter_error(model, reference)


def check_family(family: object) -> None:
    """Raise `TypeError` unless this is a hashable instance with the methods of a `Family`."""
    if isinstance(family, type):
        raise TypeError(f"family must be an instance, such as {family.__name__}(...), not a class")
    for method in ("dimension", "init"):
        if not callable(getattr(family, method, None)):
            raise TypeError(
                f"family must have a `{method}` method, as TwoLayer has; got {family!r}"
            )
    try:
        hash(family)
    except TypeError:
        raise TypeError(
            f"family must be hashable (a frozen dataclass is); got {family!r}"
        ) from None


def snapshot_family(family: Family, shape: tuple[int, ...], dtype: DTypeLike) -> Family:
    """Trace a user's `init` and its model, for inputs of that shape, and refuse outside randomness.

    Programs are kept by the family or by the model's type alone, here and in any helper that the
    user has jitted. So if either trace has changed, no compiled program can be trusted.
    Return the family, with its models `partitioned` if they need to be.
    """
    if functions := getattr(family, "_functions", None):  # A network reads its activation again.
        family = dataclasses.replace(cast(Any, family), **functions)
    if str(getattr(family.init, "__module__", "")).startswith("jaxrl_recover."):
        return family
    outputs = Hooks(family).outputs
    shapes = shape, (shape[0], outputs) if outputs else shape[:1], (2, shape[1])
    x, y, rows = (jax.ShapeDtypeStruct(size, dtype) for size in shapes)
    key = jax.eval_shape(jax.random.key, 0)
    try:
        model = jax.eval_shape(lambda *it: partitioned(family.init(*it)), key, x, y)
        jax.eval_shape(lambda model, rows: model(rows), model, rows)
    except Exception:  # The fit says what is wrong, unless a hook spares it these calls.
        return family
    if isinstance(model, PartitionedModel):
        family = cast(Family, PartitionedFamily(family))
    leaves, structure = jax.tree.flatten(model)
    codes = {
        (type(family), family, x): traced("family.init", family.init, key, x, y),
        (structure, *leaves, rows): traced("family's model", type(model).__call__, model, rows),
    }
    for place, code in codes.items():
        digest = code.func.trace.digest() if isinstance(code.func, Traced) else None
        last = _last_digest(place, jax.config.read("jax_enable_x64"))
        if last and last != [digest]:
            jax.clear_caches()
        last[:] = [digest]
    return family


@functools.lru_cache(maxsize=4096)
def _last_digest(place: Hashable, x64: bool) -> list[str | None]:
    return []
