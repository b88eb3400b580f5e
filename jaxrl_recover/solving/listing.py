"""`result.table`: states with their actions and values, as a data frame."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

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

_EPISODES, _ENDLESS_STEPS, _BYTES = 100, 128, 2**20  # The most that a result keeps.


class Visited(NamedTuple):
    """The states of k episodes on T levels."""

    numbers: list[jax.Array]  # The leaves that are not random keys, each (k, T, ...).
    running: jax.Array  # (k, T)

    @staticmethod
    def size(sim: Simulator, signature: Signature, episodes: int) -> tuple[int, int] | None:
        """Return T and k, or None if one episode would be too large to keep."""
        length = sim.horizon or _ENDLESS_STEPS
        count = min(episodes, _EPISODES, _BYTES // (length * signature.bytes))
        return (length, count) if count else None

    @classmethod
    def of(cls, steps: Steps) -> "Visited":
        numbers = [np.asarray(it)[:, :-1] for it in numbers_in(steps.states)]
        return cls(jax.device_put(numbers), steps.running)

    @classmethod
    def among(cls, observations: np.ndarray) -> "Visited":
        """Keep the first rows of a log, (n, m), as one episode."""
        rows = observations[
            None, : min(_EPISODES * _ENDLESS_STEPS, _BYTES // observations[0].nbytes)
        ]
        return cls(*jax.device_put(([rows], np.ones(rows.shape[:2], bool))))


def list_states(policy: Any, visited: Visited | None, h: int, states: Any) -> "DataFrame":
    level, index = int(as_level(h, policy.horizon)), getattr(states, "index", None)
    actions: Any
    if states is None and isinstance(policy, TablePolicy):
        rows, actions, values = policy.listed(level)
        columns = observed_columns(policy, rows)
    else:
        states = _visited_states(policy, visited, level) if states is None else states
        reading, (states, shape) = policy.read(states)
        if len(shape) > 1:
            raise ValueError(f"states must be one or a batch with one axis, got the axes {shape}")
        states = jax.tree.map(lambda it: it if shape else it[None], states)
        actions, values = _answers(reading, level, states)
        if (layout := reading.reader.layout) is not None:
            columns = layout.by_column(states)
        else:
            rows = reading.reader.observations(np.int32(level), states)
            columns = observed_columns(policy, np.asarray(rows))
        index = index if shape and not callable(index) else None
    others = Layout.of(actions, "action", batch_axes=1).by_column(actions)
    others = dict(
        zip(getattr(policy, "action_columns", None) or others, others.values(), strict=True)
    )
    return data_frame(side_by_side({}, columns, others | {"value": np.asarray(values)}), index)


def observed_names(policy: Any) -> tuple[str, ...]:
    """Return the name of each entry of the policy's observation."""
    return getattr(policy, "columns", None) or policy.reader.seen.columns


def observed_columns(policy: Any, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return observations (n, m) by name, with integers and booleans in their own types."""
    layout = policy.reader.seen
    columns = layout.by_column(list(map(as_whole, layout.split(rows), layout.leaves)))
    return dict(zip(observed_names(policy), columns.values(), strict=True))


def _answers(policy: Any, h: int, states: State) -> tuple[jax.Array, Any]:
    actions = policy(h, states)
    if isinstance(policy, RulePolicy) and policy.critic is None:
        return actions, np.full(len(actions), np.nan)
    return actions, policy.q(h, states, actions)


def _visited_states(policy: Any, visited: Visited | None, h: int) -> State:
    """Return the distinct ones on level h, sorted. An endless problem's levels are all one."""
    layout = policy.reader.layout
    if visited is None or (layout is None and not hasattr(policy, "columns")):
        raise ValueError(
            "this result cannot list the states that it visited: it is from a sweep or an older "
            "file, its states are very large, or it is an adapter's and was loaded without its "
            "simulator. Give table the states, such as those of rr.simulate."
        )
    running = np.asarray(visited.running)
    running = running & (np.arange(running.shape[1]) == h) if policy.horizon else running
    numbers = [np.asarray(it)[running] for it in visited.numbers]
    rows = np.hstack([it.reshape(len(it), np.prod(it.shape[1:], dtype=int)) for it in numbers])
    first = np.unique(rows, axis=0, return_index=True)[1]
    numbers = [it[first] for it in numbers]
    return numbers[0] if layout is None else layout.structure.unflatten(layout.with_keys(numbers))


register(Visited, "rr.Visited")
