"""`simulate`: the states, actions and rewards of a policy's episodes."""

from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Array, Bool, Float, PRNGKeyArray, Shaped

from jaxrl_recover._jax import is_traced, pytree, raises_host_errors
from jaxrl_recover.inputs import as_count
from jaxrl_recover.mdp.evaluate import (
    Value,
    check_and_play,
    episode_length,
    format_value,
    value_of,
    whole_returns,
)
from jaxrl_recover.mdp.frames import data_frame, side_by_side
from jaxrl_recover.mdp.layout import Layout
from jaxrl_recover.mdp.simulator import Policy, Simulator, State, check_simulator
from jaxrl_recover.storage.files import register

if TYPE_CHECKING:
    from pandas import DataFrame


@pytree
class Paths:
    """The first T steps of n episodes. Under `vmap`, every array has the batch axis in front.

    Attributes:
        states: Each leaf is (n, T + 1, ...): the start, and the state after each step. An episode
            that has ended keeps its last state.
        actions: Those that `step` got, so they are within any `limits`.
        rewards: They are not discounted.
        running: It is false from a terminal state on, where actions and rewards are 0.
        returns: Each whole episode's return as `evaluate` counts it, however few steps
            are kept. With `average`, that is the long-run reward a step.

    Examples:
        >>> def step(key, h, state, move):
        ...     return -abs(state["place"]), {"place": state["place"] + move}
        >>> moves, start = rr.Finite([-1, 1]), lambda key: {"place": 2}
        >>> sim = rr.Simulator(horizon=2, actions=moves, step=step, reset=start)
        >>> rr.simulate(key, sim, lambda h, state: -1, episodes=1).frame()
           episode  h  place  action  reward
        0        0  0      2      -1    -2.0
        1        0  1      1      -1    -1.0
    """

    states: State
    actions: Shaped[Array, "n T *action"]
    rewards: Float[Array, "n T"]
    running: Bool[Array, "n T"]
    returns: Float[Array, " n"]

    @property
    def value(self) -> Value:
        """Return the mean return and its standard error, as `evaluate` gives them."""
        return value_of(self.returns)

    def frame(self) -> "DataFrame":
        """Return a row for each step taken: episode, h, the state's entries, action and reward.

        It needs pandas. The states that the episodes end in are `states[:, -1]`, and have no row.
        """
        states, others = self.columns()
        episode, h = taken = np.nonzero(np.asarray(self.running))
        columns = (
            {name: column[taken] for name, column in part.items()} for part in (states, others)
        )
        return data_frame(side_by_side({"episode": episode, "h": h}, *columns))

    def columns(self) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """Return the state's entries by name, (n, T + 1), and the action's and reward, (n, T)."""
        if is_traced(self) or self.running.ndim != 2:
            raise ValueError(
                "these paths are traced, or a batch from vmap. Outside jit and vmap, take one "
                "set with jax.tree.map(lambda leaf: leaf[0], paths)."
            )
        states = Layout.of(self.states, batch_axes=2).by_column(self.states)
        actions = Layout.of(self.actions, "action", batch_axes=2).by_column(self.actions)
        return states, actions | {"reward": np.asarray(self.rewards)}

    def __repr__(self) -> str:
        if is_traced(self) or getattr(self.running, "ndim", 0) != 2:
            return "Paths"
        (count, length), value = self.running.shape, format_value(self.value)
        return f"Paths({count:,} episodes of up to {length:,} steps, return {value})"


@raises_host_errors
def simulate(
    key: PRNGKeyArray,
    sim: Simulator,
    policy: Policy | Any,
    episodes: int = 100,
    *,
    steps: int | None = None,
) -> Paths:
    """Run a policy as `evaluate` does, and keep each state, action and reward.

    With the same key and number of episodes, every policy meets the same starts and noise. It
    runs under `jit`, `vmap` and `grad`. Where `evaluate` raises, so does this, and where that
    gives NaN, the returns are NaN. Paths that would not fit in memory are refused at once.

    Args:
        key: A JAX random key.
        sim: Any simulator that `evaluate` takes.
        policy: (h, state) -> action, or a result that has a `policy`.
        episodes: How many.
        steps: Keep only so many first steps. None is the horizon. For an endless problem it is
            the steps until a millionth of the weight is left, or with `average` 10,000.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> paths = rr.simulate(key, problem.simulator, lambda h, state: -state / 2, episodes=5)
        >>> paths.states.shape, paths.states[0, :, 0].tolist()
        ((5, 3, 1), [1.0, 0.5, 0.25])
    """
    check_simulator(sim)
    length = episode_length(sim)
    steps = length if steps is None else as_count("steps", steps)
    if steps > length and (sim.horizon or sim.average):
        raise ValueError(f"steps must be at most {length:,}, an episode's length; got {steps:,}")
    played = check_and_play(key, sim, policy, episodes, steps)
    assert played.recorded is not None
    return Paths(*played.recorded, whole_returns(played))


register(Paths, "rr.Paths")
