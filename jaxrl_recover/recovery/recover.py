"""`recover`: a model from labelled samples. `select`: the smallest family that explains them."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Shaped

from jaxrl_recover._jax import PyTree, compiled, is_eager, is_traced, one_blas_thread, replace
from jaxrl_recover._warnings import warn
from jaxrl_recover.inputs import (
    as_count,
    as_flag,
    as_key,
    as_numbers,
    check_aligned,
    check_all_finite,
    check_choice,
    check_finite,
    check_memory,
    column_names,
    working_dtype,
)
from jaxrl_recover.numerics.arrays import cast_floats, leaf_shapes, same_shapes
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.numerics.implicit import differentiable, refuse_derivative, require
from jaxrl_recover.recovery.causes import why_underdetermined
from jaxrl_recover.recovery.columns import by_position, with_columns
from jaxrl_recover.recovery.derivatives import follow_fit
from jaxrl_recover.recovery.family import Family, Hooks, Model, check_family, snapshot_family
from jaxrl_recover.recovery.fit import Fit, describe_failure, published, with_cause
from jaxrl_recover.recovery.modules import combined, partitioned
from jaxrl_recover.recovery.search import Options, fit_outputs
from jaxrl_recover.recovery.verdict import check_tolerance, default_tolerance
from jaxrl_recover.recovery.weights import Multiplicities, as_weights, refill
from jaxrl_recover.status import RecoveryWarning, Status

METHODS = ("auto", "tensor", "paper", "moments")
_QUIET = (Status.EXACT, Status.NOISY, Status.UNREFINED)
_SMALL_FIT = 512  # Parameters.
_SELECTED = "select has no derivative. Differentiate recover, with the family that select chose."


def recover(
    key: jax.Array,
    family: Family,
    x: Shaped[ArrayLike, "n d"] | Any,
    y: Shaped[ArrayLike, "n ..."] | Any,
    *,
    noisy: bool = False,
    method: str = "auto",
    tolerance: float | None = None,
    robust: bool = False,
    heavy_tails: bool = False,
    start: Model = None,
    search_rounds: int | None = None,
    weights: Shaped[ArrayLike, "n ..."] | Any = None,
    optimizer: optax.GradientTransformation | None = None,
) -> Fit:
    """Find the member of `family` that maps the inputs `x` (n, d) to the labels `y`.

    It is pure, and runs under `jit` and `vmap`, where failure shows only in `fit.status`.
    Called eagerly, it also gives a `RecoveryWarning` when the fit is not `ok`.

    `jax.grad` and `jax.jvp` give the derivatives of `fit.model` and `fit.residual` with respect to
    `x`, `y` and `weights`, by the implicit function theorem. They allow for the noise's estimated
    size and for `robust`. Spare units stay at zero, and parameters that the function leaves open
    change as little as they can. At a fit that is not `ok`, a derivative raises `RecoveryError`,
    or under `jit` and `vmap` is NaN.

    Args:
        key: A JAX random key. The same key and data give the same fit.
        family: For example `TwoLayer(width)`.
        x: An array, nested lists, a data frame, or `Chunks` for more than memory holds.
            A model that was learned from a frame reads frames, series and dicts by name.
        y: Likewise, (n,) or (n, 1), or (n, m) for a family with m `outputs`. The work is in the
            coarser of the two float types.
        noisy: Whether the labels carry noise. Its size may vary with x. `fit.stderr(x)` is
            then the standard error of a prediction.
        method: "auto" serves every family. For networks, "tensor" is the paper's pipeline with
            its variance tamed, which "auto" tries before it searches. "paper" is Algorithm 7 if
            `noisy` and Algorithm 8 if not, and "moments" is an unrefined moment estimate.
        tolerance: The RMS error that counts as exact, as a share of the labels' deviation. The
            default is 1e-10 in float64 and 1e-5 in float32. Their round-off is added to it.
        robust: Whether to ignore gross outliers, which are otherwise reported as `OUTLIERS`.
            It implies `noisy`.
        heavy_tails: Whether such labels are part of the noise, so that the mean is wanted. It
            implies `noisy`.
        start: A model to refine first. The usual search follows only if that is not `ok`. A
            method that does not refine begins its power iteration from the model's rows.
        search_rounds: Give up after this many rounds of search, as a first pass of `sweep` does.
            The verdict is as strict as ever. It does not shorten a search on noisy labels.
        weights: One for each row, of which only the ratios matter. The squared errors are weighted
            by them, as suits a noise variance in inverse proportion. A row of weight 0 is left out,
            and may hold NaN. A method that does not refine gives the other rows equal weight.
        optimizer: An optax optimiser for the local step of "tensor" or "paper".

    Examples:
        >>> teacher, x = rr.envs.teacher(key, 4, 2), jax.random.normal(key, (80, 4))
        >>> fit = rr.recover(key, rr.TwoLayer(2), x, teacher(x))
        >>> bool(fit.ok), bool(rr.parameter_error(fit.model, teacher) < 1e-4)
        (True, True)

    References:
        Huang et al. (2021), Algorithms 7 and 8, and Theorem 4.2.
    """
    key, noisy, robust = as_key(key), as_flag("noisy", noisy), as_flag("robust", robust)
    if as_flag("heavy_tails", heavy_tails) and robust:
        raise ValueError("robust ignores outliers and heavy_tails counts them: give only one")
    check_family(family)
    check_choice("method", method, METHODS)
    if robust and not Options(method).refines:
        raise ValueError(f'robust needs method="auto" or "tensor", got method={method!r}')
    _check_optimizer(optimizer, method, noisy or robust or heavy_tails)
    if isinstance(x, Chunks) and not (Hooks(family).reads_chunks and method == "auto"):
        raise TypeError(
            'x may be Chunks only for TwoLayer with method="auto", one output and a homogeneous '
            f"activation, got {family}. Give an array of as many rows as memory holds."
        )
    columns, (x, y, weights) = column_names(x), as_samples(x, y, Hooks(family).outputs, weights)
    family = snapshot_family(family, x.shape, y.dtype)
    if start is not None:
        start = _as_start(key, family, partitioned(by_position(start, columns)), x, y)
    if tolerance is None:
        tolerance = default_tolerance(y.dtype)
    check_tolerance(tolerance)
    rounds = None if search_rounds is None else as_count("search_rounds", search_rounds)
    tails_chosen = robust or bool(heavy_tails)
    options = Options(
        method, noisy or tails_chosen, robust, rounds, noisy and not tails_chosen, optimizer
    )
    # With NumPy, since each loose JAX operation would be compiled.
    limit: Any = (jnp if is_traced(tolerance) else np).asarray(tolerance, y.dtype)
    with _blas_threads_for(family.dimension(x.shape[1])):
        fit = _differentiable_fit(key, family, x, y, limit, options, start, weights)
        status = None if is_traced(fit) else int(fit.status)  # This waits for the fit.
    if status is not None and status not in _QUIET:
        if status == Status.UNDERDETERMINED:
            rows = x if weights is None else refill(x, y, weights)[0][: int(fit.queries)]
            fit = with_cause(fit, why_underdetermined(family, rows, columns, noisy=options.noisy))
        warn(describe_failure(fit), RecoveryWarning)
    model = fit.model if is_traced(fit) else combined(fit.model)
    return replace(fit, model=with_columns(model, columns))


def select(
    key: jax.Array,
    families: Iterable[Family],
    x: Shaped[ArrayLike, "n d"] | Any,
    y: Shaped[ArrayLike, "n ..."] | Any,
    *,
    noisy: bool = False,
    robust: bool = False,
    heavy_tails: bool = False,
    tolerance: float | None = None,
    weights: Shaped[ArrayLike, "n ..."] | Any = None,
) -> tuple[Family, Fit]:
    """Return the family of lowest dimension whose fit is `ok`, and that fit.

    Families are tried from the smallest up, and each compiles once. If none is `ok`, the one
    with the lowest residual is returned, with a `RecoveryWarning`. The rest is as in `recover`.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> family, fit = rr.select(key, map(rr.Polynomial, (1, 2, 3)), x, x[:, 0] * x[:, 1])
        >>> family.degree
        2
    """
    if not isinstance(families, Iterable):
        raise TypeError(f"families must be a list of families, got {families!r}")
    candidates = list(families)
    if not candidates:
        raise ValueError("families must hold at least one family")
    for family in candidates:
        check_family(family)
    key, columns = as_key(key), column_names(x)
    x, y, weights = as_samples(x, y, Hooks(candidates[0]).outputs, weights)
    refuse_derivative((x, y, weights), _SELECTED)
    failures = []
    noise: dict[str, Any] = {"noisy": noisy, "robust": robust, "heavy_tails": heavy_tails}
    for family in sorted(candidates, key=lambda family: family.dimension(x.shape[1])):
        with warnings.catch_warnings(action="ignore", category=RecoveryWarning):
            fit = recover(key, family, x, y, tolerance=tolerance, weights=weights, **noise)
        if is_traced(fit):
            raise TypeError("select is driven from the host, so it cannot run under jit or vmap")
        fit = replace(fit, model=with_columns(fit.model, columns))
        if fit.ok:
            return family, fit
        failures.append((family, fit))
    family, fit = min(failures, key=lambda pair: float(pair[1].residual))
    message = f"No family explains the data. The closest is {family}: {describe_failure(fit)}"
    warn(message, RecoveryWarning)
    return family, fit


def _blas_threads_for(parameters: int) -> contextlib.AbstractContextManager[object]:
    """Keep BLAS to one thread for a small fit, in which its other threads would only spin.

    The limit holds for the whole process, so only the main thread sets it.
    """
    on_main = is_eager() and threading.current_thread() is threading.main_thread()
    return one_blas_thread() if on_main and parameters <= _SMALL_FIT else contextlib.nullcontext()


def _check_optimizer(optimizer: object, method: str, noisy: bool) -> None:
    if optimizer is None:
        return
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be one of optax, such as optax.adam(0.01), got {optimizer!r}"
        )
    if method != "tensor" and (method != "paper" or noisy):
        raise ValueError(
            'optimizer takes the local step of method="tensor", or of "paper" on exact labels, '
            f"got method={method!r}"
        )


def as_samples(
    x: Any, y: Any, outputs: int | None = None, weights: Any = None
) -> tuple[Float[Array, "n d"], Float[Array, " n *outputs"], Float[Array, " n"] | None]:
    """Check the inputs, the labels and any weights, and return them in one float type."""
    check_aligned(x=x, y=y)
    check_aligned(x=x, weights=weights)
    x, y = x if isinstance(x, Chunks) else as_numbers("x", x), as_numbers("y", y)
    if len(x.shape) != 2 or 0 in x.shape:
        raise ValueError(f"x must have shape (n, d), one sample a row, got {x.shape}")
    shape = (len(x),) if outputs is None else (len(x), outputs)
    if y.shape not in ([shape] if (outputs or 1) > 1 else [(len(x),), (len(x), 1)]):
        what = "one label" if outputs is None else f"{outputs} labels"
        several = y.ndim == 2 and len(y) == len(x)
        remedy = f". For that, give TwoLayer or Deep outputs={y.shape[-1]}" if several else ""
        raise ValueError(f"y must have shape {shape}, {what} a row of x, got {y.shape}{remedy}")
    dtype = working_dtype(x.dtype, y.dtype)
    if isinstance(x, np.ndarray):  # A view or a mapped file may be larger than memory.
        remedy = "Use fewer samples, or give them as rr.Chunks."
        check_memory(f"x of shape {x.shape}", x.size * (outputs or 1) * dtype.itemsize, remedy)
    if weights is not None:
        return _weighted_samples(x, y.reshape(shape), as_weights(weights, len(x)), dtype)
    check_all_finite(y=y, **({} if isinstance(x, Chunks) else {"x": x}))
    y = _on_device(y if y.shape == shape else y.reshape(shape), dtype)
    return replace(x, dtype=dtype) if isinstance(x, Chunks) else _on_device(x, dtype), y, None


def _weighted_samples(
    x: Any, y: Any, weights: Any, dtype: np.dtype
) -> tuple[jax.Array, jax.Array, jax.Array]:
    if isinstance(x, Chunks):
        raise TypeError("weights need x as an array. Leave rows out of the Chunks instead.")
    for name, rows in (("x", x), ("y", y)):
        if not is_traced((rows, weights)):
            check_finite(name, np.where(weights > 0, np.asarray(rows).T, 0).T)
    return _on_device(x, dtype), _on_device(y, dtype), _on_device(weights, dtype)


def _on_device(array: np.ndarray | jax.Array, dtype: np.dtype) -> jax.Array:
    """Return the array as `jnp.asarray` would, with nothing compiled in the usual cases."""
    if isinstance(array, np.ndarray):
        return (jax.device_put if is_eager() else jnp.asarray)(np.asarray(array, dtype))
    return array if array.dtype == dtype and not array.weak_type else jnp.asarray(array, dtype)


def _as_start(key: jax.Array, family: Family, start: Model, x: jax.Array, y: jax.Array) -> Model:
    """Check a given model, and return it in the shape and the float type of the family's own."""
    start = Hooks(family).adopt(start)
    expected = jax.eval_shape(partial(_with_auto_axes, family.init), key, x, y)
    if not same_shapes(start, expected):
        raise ValueError(
            f"start must be a model of {family} on inputs of length {x.shape[1]}, with shapes "
            f"{leaf_shapes(expected)}; got {leaf_shapes(start)}"
        )
    for leaf in jax.tree.leaves(start):
        check_finite("start", leaf)
    start = jax.tree.map(lambda leaf, like: jnp.asarray(leaf, like.dtype), start, expected)
    return cast_floats(start, y.dtype)


def _differentiable_fit(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Model,
    weights: jax.Array | None,
) -> Fit:
    """Fit and judge the samples, with a rule for derivatives in them and in their weights."""

    def solve(samples: PyTree, key: jax.Array, tolerance: jax.Array, start: Model) -> Fit:
        x, y, weights = samples if samples[2] is None else refill(*samples)
        return _fit_on_any_mesh(key, family, x, y, tolerance, options, start, weights)

    def follow(fit: Fit, samples: PyTree, *_: PyTree) -> Fit:
        return _follow_on_any_mesh(fit, family, samples, options.robust)

    def vet(fit: Fit, *_: PyTree) -> jax.Array:
        return require(fit.ok, lambda: f"The fit is not ok. {describe_failure(fit)}")

    if options.method == "moments" or (options.method == "paper" and options.noisy):
        refusal = f"method={options.method!r} gives an unrefined estimate, which has no derivative."
        refuse_derivative((x, y, weights, start), f'{refusal} Use method="auto" or "tensor".')
    return published(differentiable(solve, follow, (x, y, weights), key, tolerance, start, vet=vet))


@compiled("family", "robust")
def _follow_on_any_mesh(fit: Fit, family: Family, samples: PyTree, robust: bool) -> Fit:
    return _with_auto_axes(lambda *it: follow_fit(family, *it, robust=robust), fit, *samples)


def _fit_on_any_mesh(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Model,
    weights: Multiplicities | None,
) -> Fit:
    """Fit and judge the samples, whether or not they lie on a mesh with explicit axes."""
    fit = fit_outputs if _explicit_mesh((x, y, start)) is None else _fit_on_explicit_mesh
    return fit(key, family, x, y, tolerance, options, start, weights)


def _with_auto_axes(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Call the function in traced code, with every device holding the whole result.

    On explicit axes, each sum over rows would have to say where its result goes, even in a user's
    family.
    """
    if (mesh := _explicit_mesh(arguments)) is None:
        return function(*arguments)
    whole = jax.NamedSharding(mesh, jax.P())
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=whole)(*arguments)


@compiled("family", "options")
def _fit_on_explicit_mesh(
    key: jax.Array,
    family: Family,
    x: jax.Array,
    y: jax.Array,
    tolerance: jax.Array,
    options: Options,
    start: Model,
    weights: Multiplicities | None,
) -> Fit:
    def fit(key: jax.Array, x: jax.Array, y: jax.Array, tolerance: jax.Array, *rest: PyTree) -> Fit:
        return fit_outputs(key, family, x, y, tolerance, options, *rest)

    return _with_auto_axes(fit, key, x, y, tolerance, start, weights)


def _explicit_mesh(tree: PyTree) -> jax.sharding.AbstractMesh | None:
    """Return the mesh with explicit axes on which the arrays lie, or None."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, jax.Array)]
    # The mesh that `jax.set_mesh` chose comes first, since arrays in it may still bear another.
    if not (chosen := jax.sharding.get_abstract_mesh()).empty:
        return chosen if chosen.explicit_axes else None
    meshes = (jax.typeof(array).sharding.mesh for array in arrays)
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
