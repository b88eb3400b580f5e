"""A Q-function with a head for each finite action, as one that sees the action's number."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Array, Float, Int, Shaped

from jaxrl_recover._jax import replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.mdp.simulator import Simulator, State, find_signature
from jaxrl_recover.numerics.arrays import is_float
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.recovery.family import Family, Hooks

_OTHERWISE = "Leave outputs out, and let the features tell the actions apart."


def check_heads(sim: Simulator, families: Sequence[Family], probed: bool) -> None:
    """Raise `ValueError` unless each family has one output for each finite action.

    `probed` says whether the queries are random and set the simulator's state, as heads need.
    """
    if not isinstance(sim.actions, Finite):
        raise ValueError(f"a family with outputs needs Finite actions, one a head. {_OTHERWISE}")
    counts = {Hooks(family).outputs for family in families}
    if counts != {len(sim.actions.array)}:
        raise ValueError(
            f"each level's family must have outputs={len(sim.actions.array)}, one for each action, "
            f"or none may have any; got {', '.join(sorted(map(str, counts)))}"
        )
    if not probed:
        raise ValueError(
            'a family with outputs needs plan with design="random", which tries every action at '
            f"each state. {_OTHERWISE}"
        )


def with_action_numbers(sim: Simulator, dtype: np.dtype) -> Simulator:
    """Return the simulator with each action's number as one more feature.

    The other features are those of the first action, which all the heads share.
    """
    probe = sim.probe
    if probe is None and sim.locate is not None:
        probe = Partial(_locate_at_random, sim, np.zeros(np.shape(sim.radius), dtype))
    changes = {"features": Partial(_numbered, sim), "dim": sim.dim + 1, "affine": False}
    return replace(sim, locate=None, probe=probe, **changes)


def _numbered(
    sim: Simulator, h: Int[Array, ""], state: State, action: Shaped[Array, "*action"]
) -> Float[Array, " d"]:
    assert isinstance(sim.actions, Finite)
    shared = jnp.asarray(sim.features(h, state, sim.actions.array[0].astype(action.dtype)))
    shared = shared if is_float(shared) else shared.astype(float)
    return jnp.append(shared, sim.actions.nearest(action).astype(shared.dtype))


def _locate_at_random(sim: Simulator, like: Array, key: Array, h: Array) -> tuple[State, Array]:
    """Serve as the probe of a simulator that has only `locate`. `like` gives the float type."""
    return draw_query(key, sim, find_signature(sim, like.dtype), h, homogeneous=False)[:2]
