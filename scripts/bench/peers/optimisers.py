"""General-purpose optimisers on the same least-squares problem, restarted until exact.

They stop just inside the weight error that counts as exact, and spend nothing on checking it.
"""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optax
import optimistix

import jaxrl_recover as rr

TARGET_RESIDUAL = 2e-5
MAX_STARTS = 30

Errors = Callable[[jax.Array], jax.Array]
# An optimiser's first state, and (params, state) -> (params, state, squared relative residual).
Stepper = tuple[Any, Callable[[jax.Array, Any], tuple[jax.Array, Any, jax.Array]]]


@dataclasses.dataclass(frozen=True)
class Peer:
    """An optimiser with its settings.

    Attributes:
        signs: How it gets v. "trained": as real numbers. "guessed": each start tries a number
            of positive units, the likeliest first. "told": from the teacher, which no learner
            could do.
        setting: L-BFGS: memory. Adam: learning rate. Levenberg-Marquardt: CG steps.
        window: A start is dropped when this many steps cut its loss by less than a tenth.
        start_scale: The length of a starting row.
        starts: The most that it makes.
        seconds: It begins no start after these.
    """

    optimiser: str
    signs: str
    setting: float
    window: int
    start_scale: float
    starts: int = MAX_STARTS
    seconds: float = math.inf

    def __call__(
        self, key: jax.Array, teacher_v: jax.Array, x: jax.Array, y: jax.Array
    ) -> rr.Network:
        width, deadline, found = len(teacher_v), time.perf_counter() + self.seconds, []
        for start, guess in enumerate(self._guesses(width, x.dtype)):
            signs = teacher_v if self.signs == "told" else guess
            v, w, loss = self._descend(_descend, jax.random.fold_in(key, start), signs, x, y)
            found.append((float(loss), v, w))
            if loss <= TARGET_RESIDUAL**2 or time.perf_counter() > deadline:
                break
        _, v, w = min(found, key=lambda it: (math.isnan(it[0]), it[0]))
        return rr.Network(jnp.nan_to_num(v), jnp.nan_to_num(w))

    def batched(
        self, keys: jax.Array, width: int, xs: jax.Array, ys: jax.Array, chunk: int
    ) -> rr.Network:
        """Return a stack of networks. Each start runs the unsolved problems in vmapped chunks."""
        v, w = (
            np.ones((len(xs), width), xs.dtype),
            np.zeros((len(xs), width, xs.shape[2]), xs.dtype),
        )
        left = np.arange(len(xs))
        for start, guess in enumerate(self._guesses(width, xs.dtype)):
            failed = []
            for rows in np.resize(left, (-(-len(left) // chunk), chunk)):
                v[rows], w[rows], losses = self._descend(
                    _in_batch, (keys, start, rows), guess, xs, ys
                )
                failed.append(rows[~(np.asarray(losses) <= TARGET_RESIDUAL**2)])
            if not len(left := np.unique(np.concatenate(failed))):
                break
        return jax.vmap(rr.Network)(np.nan_to_num(v), np.nan_to_num(w))

    def _guesses(self, width: int, dtype: Any) -> Iterator[jax.Array]:
        counts = sorted(range(width + 1), key=lambda count: abs(count - width / 2))
        for positive in itertools.islice(itertools.cycle(counts), self.starts):
            positive = positive if self.signs == "guessed" else counts[0]
            yield jnp.asarray([1] * positive + [-1] * (width - positive), dtype)

    def _descend(self, program: Callable[..., Any], *problem: Any) -> tuple[jax.Array, ...]:
        fixed = {"optimiser": self.optimiser, "setting": self.setting}
        trained = self.signs == "trained"
        return program(*problem, self.start_scale, self.window, **fixed, trained=trained)


def tune(optimiser: str, cost: Callable[[Peer], float]) -> Peer:
    """Coordinate search for the lowest cost, once for each honest way to get the signs."""
    _, settings, windows = OPTIMISERS[optimiser]
    options = {"setting": settings, "window": windows, "start_scale": (0.1, 0.01, 0.4, 1.0)}
    found = []
    for signs in ("guessed", "trained"):
        best = Peer(optimiser, signs, **{name: values[0] for name, values in options.items()})
        lowest = cost(best)
        for name, values in options.items():
            for value in values[1:]:
                trial = dataclasses.replace(best, **{name: value})
                if (spent := cost(trial)) < lowest:
                    best, lowest = trial, spent
        found.append((lowest, best))
    return min(found, key=lambda pair: pair[0])[1]


def _lbfgs(errors: Errors, start: jax.Array, memory: float) -> Stepper:
    def loss(params: jax.Array) -> jax.Array:
        return jnp.sum(errors(params) ** 2)

    solver = optax.lbfgs(memory_size=int(memory))

    def step(params: jax.Array, state: Any) -> tuple[jax.Array, Any, jax.Array]:
        value, grad = optax.value_and_grad_from_state(loss)(params, state=state)
        update, state = solver.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        return params + update, state, optax.tree.get(state, "value")

    return solver.init(start), step


def _adam(errors: Errors, start: jax.Array, rate: float) -> Stepper:
    solver = optax.adam(rate)

    def step(params: jax.Array, state: Any) -> tuple[jax.Array, Any, jax.Array]:
        value, grad = jax.value_and_grad(lambda params: jnp.sum(errors(params) ** 2))(params)
        update, state = solver.update(grad, state)
        return params + update, state, value

    return solver.init(start), step


def _levenberg_marquardt(errors: Errors, start: jax.Array, cg_steps: float) -> Stepper:
    def residual(params: jax.Array, _: None) -> tuple[jax.Array, None]:
        return errors(params), None

    inner = lineax.Normal(lineax.CG(rtol=0, atol=0, max_steps=int(cg_steps)))
    solver = optimistix.LevenbergMarquardt(rtol=0, atol=0, linear_solver=inner)
    state = solver.init(residual, start, None, {}, jax.eval_shape(errors, start), None, frozenset())
    first, structure = jax.tree.flatten(state)
    moving = [isinstance(leaf, jax.Array) for leaf in first]

    def step(params: jax.Array, carried: list[jax.Array]) -> tuple[jax.Array, Any, jax.Array]:
        # The state holds a jaxpr, which a loop cannot carry.
        values = iter(carried)
        leaves = [next(values) if moves else old for moves, old in zip(moving, first, strict=True)]
        state = structure.unflatten(leaves)
        params, state, _ = solver.step(residual, params, None, {}, state, frozenset())
        carried = list(itertools.compress(jax.tree.leaves(state), moving))
        return params, carried, jnp.sum(state.f_info.residual**2)

    return list(itertools.compress(first, moving)), step


# Each with the settings and the windows to tune over, the likeliest first.
OPTIMISERS = {
    "optax L-BFGS": (_lbfgs, (10, 3, 5, 20), (10, 5, 20)),
    "optax Adam": (_adam, (0.04, 0.02, 0.08), (40, 20, 80)),
    "optimistix Levenberg-Marquardt": (_levenberg_marquardt, (5, 3, 10), (6, 3, 12)),
}


@partial(jax.jit, static_argnames=("optimiser", "setting", "trained"))
@jax.default_matmul_precision("highest")
def _descend(
    key: jax.Array,
    v: jax.Array,
    x: jax.Array,
    y: jax.Array,
    start_scale: float,
    window: int,
    *,
    optimiser: str,
    setting: float,
    trained: bool,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    size = jnp.linalg.norm(y)
    w = start_scale * jax.random.normal(key, (len(v), x.shape[1]), x.dtype) / x.shape[1] ** 0.5
    start = jnp.column_stack([w, start_scale * v]) if trained else w

    def unpack(params: jax.Array) -> tuple[jax.Array, jax.Array]:
        return (params[:, -1], params[:, :-1]) if trained else (v, params)

    def errors(params: jax.Array) -> jax.Array:
        v, w = unpack(params)
        return (jax.nn.relu(x @ w.T) @ v - y) / size

    first, step = OPTIMISERS[optimiser][0](errors, start, setting)

    def advance(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        params, state, _, mark, idle = carry
        params, state, loss = step(params, state)
        gained = loss < 0.9 * mark
        return params, state, loss, jnp.where(gained, loss, mark), jnp.where(gained, 0, idle + 1)

    unknown = jnp.array(jnp.inf, x.dtype)
    params, _, loss, _, _ = jax.lax.while_loop(
        lambda carry: (carry[2] > TARGET_RESIDUAL**2) & (carry[4] < window),
        advance,
        (start, first, unknown, unknown, 0),
    )
    return *unpack(params), loss


@partial(jax.jit, static_argnames=("optimiser", "setting", "trained"))
def _in_batch(
    which: tuple, v: jax.Array, xs: jax.Array, ys: jax.Array, *rest: Any, **fixed: Any
) -> tuple[jax.Array, ...]:
    keys, start, rows = which

    def one(row: jax.Array) -> tuple[jax.Array, ...]:
        return _descend(jax.random.fold_in(keys[row], start), v, xs[row], ys[row], *rest, **fixed)

    return jax.vmap(one)(rows)
