"""`result.table`: states with their actions and values, as a data frame."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Real, Shaped

from jaxrl_recover.mdp.frames import data_frame, side_by_side
from jaxrl_recover.mdp.layout import Layout, numbers_in
from jaxrl_recover.mdp.reading import as_whole
from jaxrl_recover.mdp.rollouts import Steps
from jaxrl_recover.mdp.simulator import Signature, Simulator, State, as_level
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.tabular.policy import TablePolicy
from jaxrl_recover.storage.files import register

if TYPE_CHECKING:
    from pandas import DataFrame

# A result keeps at most this much of the episodes that measured it.
_MAX_EPISODES, _MAX_ENDLESS_STEPS, _MAX_BYTES = 100, 128, 2**20


class Visited(NamedTuple):
    """The states of some episodes, level by level.

    Attributes:
        numbers: The leaves of the states, except for random keys.
        running: Whether each episode had not yet ended.
    """

    numbers: list[Shaped[Array, "episodes levels ..."]]
    running: Bool[Array, "episodes levels"]

    @staticmethod
    def size(sim: Simulator, signature: Signature, episodes: int) -> tuple[int, int] | None:
        """Return how many levels and episodes to keep, or None if one episode is too large."""
        length = sim.horizon or _MAX_ENDLESS_STEPS
        count = min(episodes, _MAX_EPISODES, _MAX_BYTES // (length * signature.bytes))
        return (length, count) if count else None

    @classmethod
    def of(cls, steps: Steps) -> "Visited":
        """Keep the states from which the recorded steps were taken."""
        numbers = [np.asarray(leaf)[:, :-1] for leaf in numbers_in(steps.states)]
        return cls(jax.device_put(numbers), steps.running)

    @classmethod
    def among(cls, observations: Real[np.ndarray, "n entries"]) -> "Visited":
        """Keep the first rows of a log, as if they were one episode."""
        count = min(_MAX_EPISODES * _MAX_ENDLESS_STEPS, _MAX_BYTES // observations[0].nbytes)
        rows = observations[None, :count]
        return cls(*jax.device_put(([rows], np.ones(rows.shape[:2], bool))))


def list_states(policy: Any, visited: Visited | None, h: int, states: Any) -> "DataFrame":
    """Return a frame of the given states, or else the policy's own, with actions and values."""
    level, index = int(as_level(h, policy.horizon)), getattr(states, "index", None)
    actions: Any
    values: Any
    if states is None and isinstance(policy, TablePolicy):
        rows, actions, values = policy.listed(level)
        columns = observed_columns(policy, rows)
    else:
        states = _visited_states(policy, visited, level) if states is None else states
        reading, (states, shape) = policy.read(states)
        if len(shape) > 1:
            raise ValueError(f"states must be one or a batch with one axis, got the axes {shape}")
        states = jax.tree.map(lambda leaf: leaf if shape else leaf[None], states)
        actions, values = _actions_and_values(reading, level, states)
        if (layout := reading.reader.layout) is not None:
            columns = layout.by_column(states)
        else:
            rows = reading.reader.observations(np.int32(level), states)
            columns = observed_columns(policy, np.asarray(rows))
        index = index if shape and not callable(index) else None
    by_entry = Layout.of(actions, "action", batch_axes=1).by_column(actions)
    names = getattr(policy, "action_columns", None) or by_entry
    answers = dict(zip(names, by_entry.values(), strict=True))
    return data_frame(side_by_side({}, columns, answers | {"value": np.asarray(values)}), index)


def observed_names(policy: Any) -> tuple[str, ...]:
    """Return the name of each entry of the policy's observation."""
    return getattr(policy, "columns", None) or policy.reader.seen.columns


def observed_columns(
    policy: Any, rows: Shaped[np.ndarray, "n entries"]
) -> dict[str, Shaped[np.ndarray, " n"]]:
    """Return the columns of observations by name, with integers and booleans in their own types."""
    layout = policy.reader.seen
    columns = layout.by_column(list(map(as_whole, layout.split(rows), layout.leaves)))
    return dict(zip(observed_names(policy), columns.values(), strict=True))


def _actions_and_values(
    policy: Any, h: int, states: State
) -> tuple[Shaped[Array, "n ..."], Real[Array | np.ndarray, " n"]]:
    """Return the policy's action at each state, and its Q, which is NaN for a plain rule."""
    actions = policy(h, states)
    if isinstance(policy, RulePolicy) and policy.critic is None:
        return actions, np.full(len(actions), np.nan)
    return actions, policy.q(h, states, actions)


def _visited_states(policy: Any, visited: Visited | None, h: int) -> State:
    """Return the distinct states visited on level h, sorted. An endless problem has one level."""
    layout = policy.reader.layout
    if visited is None or (layout is None and not hasattr(policy, "columns")):
        raise ValueError(
            "this result cannot list the states that it visited: it is from a sweep or an older "
            "file, its states are very large, or it is an adapter's and was loaded without its "
            "simulator. Give table the states, such as those of rr.simulate."
        )
    running = np.asarray(visited.running)
    running = running & (np.arange(running.shape[1]) == h) if policy.horizon else running
    numbers = [np.asarray(leaf)[running] for leaf in visited.numbers]
    rows = np.hstack([leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in numbers])
    first = np.unique(rows, axis=0, return_index=True)[1]
    numbers = [leaf[first] for leaf in numbers]
    return numbers[0] if layout is None else layout.structure.unflatten(layout.with_keys(numbers))


register(Visited, "rr.Visited")
