"""What `recover` and `plan` need from a family of functions."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxrl_recover._jax import PyTree, compiled, is_eager
from jaxrl_recover.actions import ActionSet
from jaxrl_recover.mdp.traced import Traced, traced
from jaxrl_recover.numerics.arrays import flatten_floats, nonzero
from jaxrl_recover.numerics.least_squares import Preconditioner
from jaxrl_recover.recovery.columns import by_position, columns_of

Model: TypeAlias = PyTree
"""A pytree that maps inputs (..., d) to predictions (...). Its float leaves are its parameters."""

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Family(Hashable, Protocol):
    """A small, frozen, hashable description of a set of models.

    Two methods are enough: generic refinement and judging do the rest. A family may also have
    any member of `Hooks`, in this module, which gives each one's signature and default.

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
        """The number of independent parameters, D, on inputs of length d."""
        ...

    def init(self, key: jax.Array, x: jax.Array, y: jax.Array) -> Model:
        """A model from which local refinement can start."""
        ...


class Estimate(NamedTuple):
    """A model that is yet to be judged. `converged` is None if it was not refined at all.

    Examples:
        >>> rr.Estimate(rr.Network([1], [[2]]), converged=None).model.w.shape
        (1, 1)
    """

    model: Model
    converged: jax.Array | None


class Maximum(NamedTuple):
    """The best action found, whether it is proved best, and whether a best one exists.

    Examples:
        >>> rr.Maximum(jnp.ones(2), exact=jnp.bool_(True), bounded=jnp.bool_(True)).action.shape
        (2,)
    """

    action: jax.Array
    exact: jax.Array
    bounded: jax.Array


class Hooks:
    """Every optional member of a family: `Hooks(family)` has its own, or else these defaults."""

    fit: Callable[..., Estimate] | None = None
    """`fit(key, x, y, *, noisy, method, tolerance)`. None refines `init` from many starts.

    If it has a parameter `search_rounds`, it is given the caller's limit on its restarts. If it
    has one named `preconditioner`, it may be given the family's own for `x`, already built. As
    `hint`, a plan gives it a model of a neighbouring level, or one of zeros. As `hurry`, it is told
    whether it may cut a search on many noisy labels short, since a full one follows a bad verdict.
    """

    extract: Callable[..., Estimate] | None = None
    """`extract(key, oracle, attempt)` chooses its queries of an `Oracle`. None asks random ones.

    It is called with attempt = 0, 1, 2, 3 until a converged model passes fresh queries.
    """

    add_constant: Callable[[Model, jax.Array], Model] | None = None
    """`add_constant(model, c)` gives the model plus c. Labels far from zero are then centred."""

    homogeneity: int | None = None
    """p if `model(t * x) == t**p * model(x)` for all t > 0."""

    top_degree: int | None = None
    """p if the models are sums of products of at most p affine functions."""

    outputs: int | None = None
    """m if the models map (..., d) to (..., m). The family then needs `fit`, and is `staged`."""

    linear: bool = False
    """Whether the predictions are linear in the parameters."""

    ill_conditioned: bool = False
    """Whether the preconditioner magnifies round-off, so that solves must be asked for less."""

    reads_chunks: bool = False
    """Whether `x` may be `Chunks`, in the models and in every hook."""

    staged: bool = False
    """Whether `fit` and `preconditioner` call compiled stages of their own, and return pytrees.

    An eager fit is then driven from the host. Any other is compiled as one program. A subclass
    does not inherit this promise, since it may replace those methods.
    """

    def __init__(self, family: Family | None) -> None:
        self._family = family
        own = {name: getattr(family, name) for name in _HOOKS if hasattr(family, name)}
        vars(self).update(own, staged=vars(type(family)).get("staged") is True)

    def preconditioner(self, x: jax.Array) -> Preconditioner | None:
        """`model -> (gradient -> step)`: about the inverse of J^T J / n, for J that of `model(x)`.

        None scales J's columns to equal length.
        """
        return None

    def stress_points(self, model: Model, x: jax.Array) -> jax.Array:
        """Inputs like `x`, (m, d), where a change of parameters could show and nowhere else."""
        return x[:0]

    def has_slack(self, model: Model, x: jax.Array) -> jax.Array:
        """Whether some part of the model does nothing on `x`, and so could be anywhere."""
        return jnp.bool_(False)

    def has_room(
        self, key: jax.Array, model: Model, x: jax.Array, fresh: jax.Array, needed: jax.Array
    ) -> jax.Array:
        """Whether that part is likely to matter on `fresh`. It is False unless `needed`."""
        return needed

    def maximize(
        self, model: Model, offset: jax.Array, slope: jax.Array, actions: ActionSet
    ) -> Maximum | None:
        """The best action for `model(offset + slope @ action)`. None leaves it to ascent."""
        return None

    def core(self, model: Model) -> tuple[jax.Array, Model] | None:
        """A matrix with few rows, and a model of this family with `inner(matrix @ x) == model(x)`.

        `maximize` is then given that model, which spares it the work on all d features.
        """
        return None

    def adopt(self, model: Model) -> Model:
        """A warm start, such as a narrower network, in the family's own shape."""
        return model

    def default_samples(self, d: int, method: str = "auto") -> int:
        """The labels to ask for on inputs of length d. `method` is given only if not "auto"."""
        return 6 * cast(Family, self._family).dimension(d) + 200

    def parameter_error(self, model: Model, reference: Model) -> jax.Array:
        """The relative distance of two models: the model's own method, or else leaf by leaf."""
        if hasattr(model, "parameter_error"):
            return model.parameter_error(reference)
        pair = model, reference
        if not all(flatten_floats(it)[0].size for it in pair):  # Then integers are no structure.
            pair = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), pair)
        ours, theirs = (flatten_floats(it)[0] for it in pair)
        if ours.shape != theirs.shape:
            raise ValueError(f"model has {ours.size} parameters, but reference has {theirs.size}")
        return jnp.linalg.norm(ours - theirs) / nonzero(jnp.linalg.norm(theirs))


_HOOKS = [name for name in vars(Hooks) if not name.startswith("_")]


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


def parameter_error(model: Model, reference: Model, *, family: Family | None = None) -> jax.Array:
    """The distance between two models' parameters, relative to the norm of the reference's.

    The built-in models know their symmetries, such as the order of a network's units. For
    other models, `family.parameter_error` is used if given, and else the leaves are compared.

    Examples:
        >>> ours, swapped = rr.Network([1, -1], [[1], [-2]]), rr.Network([-1, 1], [[-2], [1]])
        >>> round(float(rr.parameter_error(ours, swapped)), 5)
        0.0
    """
    model, reference = by_position(model, None), by_position(reference, columns_of(model))
    if type(model) is not type(reference):
        raise TypeError(
            "model and reference must be models of one type, got "
            f"{type(model).__name__} and {type(reference).__name__}"
        )
    return Hooks(family).parameter_error(model, reference)


def check_family(family: object) -> None:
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


def refresh(family: Family, shape: tuple[int, ...], dtype: DTypeLike) -> None:
    """Trace a user's `init` and its model, for inputs of that shape, and refuse outside randomness.

    Programs are kept by the family or by the model's type alone, here and in any helper that the
    user has jitted. So if either trace has changed, no compiled program can be trusted.
    """
    if str(getattr(family.init, "__module__", "")).startswith("jaxrl_recover."):
        return
    outputs = Hooks(family).outputs
    shapes = shape, (shape[0], outputs) if outputs else shape[:1], (2, shape[1])
    x, y, rows = (jax.ShapeDtypeStruct(it, dtype) for it in shapes)
    key = jax.eval_shape(jax.random.key, 0)
    try:
        model = jax.eval_shape(lambda *it: family.init(*it), key, x, y)
        jax.eval_shape(lambda model, rows: model(rows), model, rows)
    except Exception:  # The fit says what is wrong, unless a hook spares it these calls.
        return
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


@functools.lru_cache(maxsize=4096)
def _last_digest(place: Hashable, x64: bool) -> list[str | None]:
    return []
