"""A user's elementwise function as it is now, and whether it can be an activation."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxrl_recover._jax import UserCode
from jaxrl_recover.mdp.traced import Traced, traced

Function = Callable[[jax.Array], jax.Array]

NEAR = np.linspace(-12, 12, 193) * (1 + 2**-9)
"""Where a standard Gaussian has any weight. They are symmetric about 0, which is among them."""
PROBES = np.concatenate([NEAR, [1, 2, -1], np.outer([1, -1], np.geomspace(1e-6, 1e6, 26)).ravel()])
"""Where two functions are compared."""
_TAIL = 1e-12  # The share of the mean square that the outermost of the near points may hold.
_CELLS = np.sinh(np.linspace(-8, 8.1, 4096))  # Their edges, which miss every round number.
_ORDERS, _HALVINGS = 4, 40
_LEAST_JUMP = 1e-5  # Beside the derivative's own size.
_MOST_KINKS = 8


class Elementwise(UserCode):
    """The operations and constants that a function has on one number, applied to every entry.

    It equals any other with the same ones, so no program outlives a constant that changes.
    """

    def __init__(self, function: Function) -> None:
        self.function, self._codes = function, {4: _trace(function, np.float32)}
        with jax.enable_x64(True):
            self._codes[8] = _trace(function, np.float64)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Elementwise) and self._codes == other._codes

    def __hash__(self) -> int:
        return hash(self._codes[8])

    def __call__(self, z: jax.Array) -> jax.Array:
        size = max(z.dtype.itemsize, 4)
        values = jax.vmap(self._codes[size])(z.reshape(-1, 1).astype(f"float{8 * size}"))
        return values.reshape(z.shape).astype(z.dtype)

    @property
    def digest(self) -> str:
        """A hash of the operations and constants, which is the same in any process."""
        return self._codes[8].trace.digest()


def _trace(function: Function, dtype: type) -> Traced:
    code = traced("activation", lambda z: function(z), jax.ShapeDtypeStruct((1,), dtype)).func
    if not isinstance(code, Traced):
        raise TypeError(
            "activation must not read a value that is traced by an enclosing jit, vmap or grad"
        )
    return code


def check_shapes(function: Function) -> None:
    """Refuse a function that does not map an array to one of real numbers of the same shape."""
    for shape in ((2, 3), (1,)):
        try:
            result = jax.eval_shape(lambda z: function(z), jax.ShapeDtypeStruct(shape, np.float32))
        except Exception as error:
            raise ValueError(
                "activation must be an elementwise function of one array, written with jax.numpy, "
                f"but on shape {shape} it raised {type(error).__name__}: {error}"
            ) from error
        if getattr(result, "shape", None) != shape or jnp.issubdtype(
            result.dtype, np.complexfloating
        ):
            raise ValueError(
                f"activation must be elementwise and real, but maps {shape} to {result}"
            )


def probe(function: Callable[[jax.Array], object]) -> np.ndarray:
    """Return the function's values at `PROBES`, in float64, whatever is being traced."""
    with jax.enable_x64(True), jax.core.eval_context():
        return np.asarray(jax.jit(lambda z: function(z))(PROBES), float)


@functools.lru_cache(maxsize=256)
def checked_values(code: Elementwise) -> np.ndarray:
    """Return a function's values at `PROBES`, or refuse one that cannot be an activation."""

    def evaluate(z: jax.Array) -> list[jax.Array]:
        whole = jnp.asarray(code.function(z.reshape(8, -1)), z.dtype).ravel()
        return [code(z), slopes(code, z), whole]

    values, rates, whole = probe(evaluate)
    if not np.allclose(values, whole, rtol=1e-5, atol=1e-12, equal_nan=True):
        raise ValueError(
            "activation must be elementwise, but its value at an entry depends on the other entries"
        )
    near, rates = values[: len(NEAR)], rates[: len(NEAR)][NEAR != 0]
    with np.errstate(all="ignore"):
        mass = near**2 * np.exp(-(NEAR**2) / 2)
    if not np.isfinite(near).all():
        cause = f"it is {near[~np.isfinite(near)][0]} at {NEAR[~np.isfinite(near)][0]:.3g}"
    elif not mass[[0, -1]].sum() <= _TAIL * mass.sum() < np.inf:
        cause = "it grows too fast to have a variance on Gaussian inputs"
    elif not (np.isfinite(rates).all() and rates.any()):
        cause = "its derivative is zero everywhere or is not finite, so that no fit can be refined"
    elif np.abs(np.diff(near, 2)).max() <= 1e-12 * np.abs(near).max():
        cause = "it is linear. For that, use Polynomial(1)"
    else:
        return values
    raise ValueError(f"activation has no usable Hermite moments: {cause}")


@functools.lru_cache(maxsize=256)
def find_kinks(code: Elementwise) -> tuple[float, ...]:
    """Return the points nearest 0 at which a function or one of its first derivatives jumps.

    As a cell is halved towards its larger change, only a jump keeps its size.
    """

    def derivatives(z: jax.Array) -> jax.Array:
        """Return as row j the derivative of order j at row j of z."""
        rows = []
        function: Function = code
        for row in z:
            rows.append(function(row))
            function = functools.partial(slopes, function)
        return jnp.stack(rows)

    def halve(_: int, cells: jax.Array) -> jax.Array:
        (low, at_low), (high, at_high) = cells
        middle = jnp.stack([centre := (low + high) / 2, derivatives(centre)])
        left = abs(middle[1] - at_low) > abs(at_high - middle[1])
        return jnp.where(left, jnp.stack([cells[0], middle]), jnp.stack([middle, cells[1]]))

    def shrunk(_: jax.Array) -> jax.Array:
        edges = jnp.tile(_CELLS, (_ORDERS, 1))
        edges = jnp.stack([edges, derivatives(edges)])
        return jax.lax.fori_loop(0, _HALVINGS, halve, jnp.stack([edges[..., :-1], edges[..., 1:]]))

    (places, below), (_, above) = probe(shrunk)
    with np.errstate(all="ignore"):
        typical = np.abs(np.nan_to_num(below[:, abs(_CELLS[1:]) < 3])).mean(axis=1, keepdims=True)
        jumps = abs(above - below) > _LEAST_JUMP * (abs(above) + abs(below) + typical)
    distinct = np.unique(places[jumps].round(10) + 0.0).tolist()
    return tuple(sorted(distinct, key=abs)[:_MOST_KINKS])


def slopes(function: Function, z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Return the derivative of an entrywise function at each entry."""
    return jax.jvp(function, (z,), (jnp.ones_like(z),))[1]
