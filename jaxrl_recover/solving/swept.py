"""`solve` as one operation of a traced function, which `sweep` runs on the host for each problem.

The simulator's functions are traced once, so all problems share their compiled programs. What a
run decides for itself is filled up to one shape, so that the results stack.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr

from jaxrl_recover._jax import Anew, PyTree, on_host, replace
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.simulator import Shown, Signature, Simulator
from jaxrl_recover.mdp.snapshot import calls
from jaxrl_recover.mdp.traced import Lift, traced
from jaxrl_recover.numerics.projection import Layers
from jaxrl_recover.solving.backward.choices import make_choices
from jaxrl_recover.solving.backward.features import blank_full_view, full_view
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.values import Regressor, blank_level
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.solving.result import SolveResult

_SPANS, _HISTORY = 2, 24  # The latest looks and passes that are kept.


def solve_in_trace(
    solve: Callable[..., SolveResult],
    key: jax.Array,
    sim: Simulator,
    signature: Signature,
    **options: Any,
) -> SolveResult:
    """What `solve(key, sim, **options)` will give, for a `Backward` with a `width`."""
    precision = np.dtype(np.float32) if options["dtype"] is None else signature.dtype
    if key.dtype != jax.eval_shape(jax.random.key, 0).dtype:
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32))
    sim, jaxprs = _closed(sim, signature)
    reader, choices = Reader.of(sim, signature), make_choices(sim.actions, signature.dtype)

    def blank() -> PyTree:
        view, heads = blank_full_view(reader.entries, reader.dtype), _SPANS * len(choices.tried)
        sizes = len(view.centre), heads, options["method"].width, reader.dtype, precision
        levels = jax.vmap(lambda _: blank_level(np.random.default_rng(0), *sizes))(
            jnp.arange(sim.horizon or 1)
        )
        zeros = partial(jnp.zeros, dtype=reader.dtype)
        fields: PyTree = dict.fromkeys(("value", "bound", "gap"), Value(zeros(()), zeros(())))
        fields |= {"looks": zeros((_HISTORY, 3)), "pass_values": zeros(_HISTORY)}
        fields |= {"steps": jnp.zeros(()), "status": jnp.int32(0), "predicted": zeros(())}
        fields |= {"doubt_flags": jnp.int32(0), "smallest_chance": zeros(())}
        return fields | {"region": zeros((3, reader.entries))}, view, levels, zeros(_SPANS)

    def run(key: jax.Array, sim: Simulator) -> PyTree:
        return _filled_up(solve(key, sim, **options))

    settings = {**options, **{it: getattr(sim, it) for it in ("horizon", "discount", "stochastic")}}
    known_by = *jaxprs, repr(settings)
    fields, view, levels, blend = on_host(run, jax.eval_shape(blank), known_by, key, sim)
    policy = NetworkPolicy(reader, view, choices, levels, blend, sim.discount, sim.horizon is None)
    return SolveResult(**fields, no_bound=None, policy=policy)


def _closed(sim: Simulator, signature: Signature) -> tuple[Simulator, list[Jaxpr]]:
    """With all that its functions read as leaves."""
    sim, jaxprs = replace(sim, features=None, locate=None), []

    def close(name: str, function: Callable[..., PyTree], arguments: PyTree) -> PyTree:
        if isinstance(function, Shown):
            return Shown(close(name, function.observe, arguments))
        closed: Any = traced(name, Anew(function), *arguments, lift=Lift.ARRAYS)
        jaxprs.append(closed.func.trace.jaxpr)
        return closed

    functions = {name: close(name, *it) for name, it in calls(sim, signature).items()}
    return replace(sim, **functions), jaxprs


def _filled_up(result: SolveResult) -> PyTree:
    policy = result.policy
    view, places = full_view(policy.view, policy.reader.entries)

    def widened(network: Regressor, heads: int) -> Regressor:
        """With no weight on the further inputs, and with further heads of zero."""
        ((first, *later), output), offset = jax.device_get(network[:2])

        def spread(weights: np.ndarray, axis: int) -> np.ndarray:
            own, rest = np.split(np.moveaxis(weights, axis, 0), [len(places)])
            every = np.zeros((len(view.centre), *own.shape[1:]), own.dtype)
            every[places] = own
            return np.moveaxis(np.concatenate([every, rest]), 0, axis)

        layers = Layers((spread(first, 2), *later), _padded(spread(output, 1), heads))  # type: ignore[arg-type]
        return network._replace(layers=layers, offset=_padded(offset, heads))

    scores = widened(policy.levels.scores, _SPANS * len(policy.choices.tried))
    levels = policy.levels._replace(value=widened(policy.levels.value, 1), scores=scores)
    plain = "value", "status", "predicted", "region", "doubt_flags", "smallest_chance"
    fields = {it: getattr(result, it) for it in plain}
    fields |= {it: getattr(result, it) or Value(np.nan, np.nan) for it in ("bound", "gap")}  # type: ignore[arg-type]
    fields |= {it: _latest(np.asarray(getattr(result, it))) for it in ("looks", "pass_values")}
    return fields | {"steps": float(result.steps)}, view, levels, _padded(policy.blend, _SPANS)


def _padded(array: np.ndarray, length: int) -> Any:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])


def _latest(history: np.ndarray) -> np.ndarray:
    """The last entry is repeated to fill up."""
    if not len(history):
        return np.full((_HISTORY, *history.shape[1:]), np.nan)
    return history[-_HISTORY:].take(np.arange(_HISTORY), axis=0, mode="clip")
