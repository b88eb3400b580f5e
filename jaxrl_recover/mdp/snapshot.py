"""A simulator as it is when an entry point is called. Take it once: it traces every function."""

from collections.abc import Collection
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxrl_recover._jax import PyTree, replace, user_code
from jaxrl_recover.inputs import as_dtype
from jaxrl_recover.mdp.simulator import LEVEL, Shown, Signature, Simulator, find_signature
from jaxrl_recover.mdp.traced import Function, Lift, Trace, Traced, traced
from jaxrl_recover.storage.identity import fingerprint

_OF_A_STATE = "terminal", "observe", "allowed", "limits"


def snapshot(
    sim: Simulator, dtype: DTypeLike, kept: bool = False, swept: bool = False
) -> Simulator:
    """Return the simulator with its functions fixed as of now, and refuse outside randomness.

    Simulators with the same operations then share their compiled programs. So do those that differ
    in the constants of `step` and `reset`, unless the simulator is `kept` in a result, whose
    leaves must be those that the user gave. If it is `swept`, the arrays that any function reads
    may differ too.
    """
    if np.ndim(sim.radius):  # A batch of them.
        return jax.vmap(lambda one: snapshot(one, dtype, kept))(sim)
    signature = find_signature(sim, dtype)
    # In any other type, some stages call the functions in one type and some in another.
    uniform = np.dtype(dtype) == signature.dtype == as_dtype(None)
    lifted = ("step", "reset") if uniform and not kept else ()

    def fix(name: str, function: Any, arguments: PyTree) -> Function:
        if isinstance(function, Shown):
            return Shown(fix(name, function.observe, arguments))
        lift = Lift.NUMBERS if name in lifted else Lift.ARRAYS if swept else Lift.NOTHING
        return traced(name, function, *arguments, lift=lift)

    return replace(sim, **{name: fix(name, *call) for name, call in calls(sim, signature).items()})


def snapshot_rule(name: str, rule: Function, signature: Signature, kept: bool = False) -> Function:
    """Return a function of (h, state), such as a policy, fixed as it is now."""
    if is_solved_policy(rule):
        return rule
    return traced(name, rule, LEVEL, signature.state, lift=Lift.NOTHING if kept else Lift.NUMBERS)


def is_solved_policy(rule: Function) -> bool:
    """Return whether a solver made it. ViOL's policies are built around a user's function."""
    module = type(rule).__module__
    return module.startswith("jaxrl_recover.") and not module.startswith("jaxrl_recover.viol.")


def operations(sim: Simulator, dtype: DTypeLike, unused: Collection[str] = ()) -> list[str]:
    """Return a digest of each function's operations and constants, by which a file knows it."""
    return [
        f"{name} {Trace.of(function, (arguments, {})).digest()}"
        for name, (function, arguments) in calls(sim, find_signature(sim, dtype)).items()
        if name not in unused
    ]


def calls(sim: Simulator, signature: Signature) -> dict[str, tuple[Function, tuple[PyTree, ...]]]:
    """Return each function that the simulator has, with shape structs of its arguments."""
    key, at = jax.eval_shape(jax.random.key, 0), (LEVEL, signature.state)
    takes: dict[str, tuple[PyTree, ...]] = {
        "step": (key, *at, signature.action),
        "reset": (key,),
        "features": (*at, signature.action),
        "locate": (LEVEL, jax.ShapeDtypeStruct((sim.dim or 0,), signature.dtype)),
        "probe": (key, LEVEL),
        **dict.fromkeys(_OF_A_STATE, at),
    }
    return {
        name: (getattr(sim, name), takes[name]) for name in takes if getattr(sim, name) is not None
    }


def calls_host(sim: Simulator) -> bool:
    """Return whether any function of a snapshot calls out of JAX."""
    codes = (code for code in user_code(sim) if isinstance(code, Traced))
    return any(fingerprint(code.trace.jaxpr).calls_host for code in codes)
