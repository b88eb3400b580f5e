"""`from_python`: a simulator made of plain Python functions of one state."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import jax
import numpy as np

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import ActionSet, Finite, cast_inwards, check_set
from jaxrl_recover.envs.adapters import callbacks
from jaxrl_recover.envs.adapters.callbacks import Function, as_array, shaped
from jaxrl_recover.envs.adapters.numpy_functions import HostFunctions, as_limits, within
from jaxrl_recover.envs.adapters.python_values import (
    cast_exactly,
    shortest_decimals,
    stack,
    unstack,
)
from jaxrl_recover.inputs import FloatType, as_dtype, as_pair, check_function
from jaxrl_recover.mdp.outside_randomness import without_draws
from jaxrl_recover.mdp.simulator import Simulator, State, nothing_allowed

_DEFAULT_BUDGET = 4_000_000  # Steps, for `solve`.
_TRIAL_EPISODES, _TRIAL_STEPS = 4, 25  # In which to find the types of a state.

Generators = Iterable[np.random.Generator]


def from_python(
    *,
    step: Function,
    reset: Function,
    actions: ActionSet,
    horizon: int | None = None,
    discount: float = 1.0,
    average: bool = False,
    terminal: Function | None = None,
    allowed: Function | None = None,
    observe: Function | None = None,
    stochastic: bool = True,
    dtype: FloatType = None,
    limits: Function | None = None,
) -> Simulator:
    """Return a `Simulator` whose functions are plain Python, and take one state at a time.

    A state is a number or an array, or tuples, named tuples, lists and dicts of them, and arrives
    in the form that `reset` gave it. A `Finite` action arrives as a number or a tuple, and any
    other as an array. `h` is an int, and `rng` a `np.random.Generator` that must supply all
    randomness. A call may be repeated or skipped, so the functions must keep no state.

    A few short episodes are run here. A part of the state that is an integer throughout them must
    stay one, or a later step raises `TypeError`.

    Args:
        step: (rng, h, state, action) -> (reward, next state). It gets no terminal state.
        reset: rng -> state
        terminal: (h, state) -> bool
        allowed: (h, state) -> a bool for each `Finite` action. It gets no terminal state.
        limits: (h, state) -> (low, high), each a number or one for each entry of an action
        observe: (h, state) -> m numbers, what the networks of `solve` see. None is the state.
        stochastic: False promises that `step` never uses `rng`, which saves steps.
        dtype: None is JAX's default, or float32 if the rewards or states are.

    The other arguments are those of `Simulator`.

    Examples:
        >>> def step(rng, h, place, push):
        ...     return -abs(place + push), place + push
        >>> pushes = rr.Finite([-1, 1])
        >>> sim = rr.envs.from_python(horizon=3, actions=pushes, step=step, reset=lambda rng: 3)
        >>> float(rr.evaluate(key, sim, lambda h, place: -1).mean)
        -3.0
    """
    optional = dict(terminal=terminal, allowed=allowed, observe=observe, limits=limits)
    given = {name: function for name, function in optional.items() if function is not None}
    named = dict(step=step, reset=reset, **given)
    for name, function in named.items():
        check_function(name, function)
    check_set("actions", actions)
    describe: Callable[..., Simulator] = partial(
        Simulator,
        horizon=cast(int, horizon),
        discount=discount,
        average=average,
        stochastic=stochastic,
        default_budget=_DEFAULT_BUDGET,
    )
    # The functions are run only once the other arguments have passed their checks.
    trial = partial(
        _RowFunctions, named, actions, describe(actions=actions, **named).horizon, dtype
    )
    functions = without_draws(" or ".join(named), named, trial)
    parts = {name: getattr(functions, name) for name in named}
    return describe(actions=cast_inwards(actions, functions.reward.dtype), **parts)


class _RowFunctions(HostFunctions):
    """A user's functions of one state, looped over the rows of a batch."""

    by_row = True

    def __init__(
        self, own: dict[str, Function], actions: ActionSet, horizon: int | None, dtype: FloatType
    ) -> None:
        self.own, self.actions, hooks = own, actions, own.keys() - {"step", "reset"}
        self.given = {name: getattr(self, f"_{name}_rows") for name in hooks}
        self.mask = shaped(actions.array.shape[:1] if isinstance(actions, Finite) else (), bool)
        rewards, states = self._try_episodes(horizon)
        dtype = as_dtype(dtype, *(leaf.dtype for leaf in jax.tree.leaves((rewards, states))))
        self.reward = shaped((), dtype)
        self.state = jax.tree.map(partial(callbacks.common_row, dtype), states)
        if "observe" in own:
            self.observation = shaped(self._observe_rows(0, states).shape[1:], dtype)

    def _try_episodes(self, horizon: int | None) -> tuple[np.ndarray, State]:
        """Return the rewards and states of short episodes of random allowed actions."""
        rng, rewards = np.random.default_rng(0), []
        starts = [self.own["reset"](rng) for _ in range(_TRIAL_EPISODES)]
        self.example = copy.deepcopy(starts[0])
        stack("reset", "a state", starts, self.example)
        if isinstance(self.actions, Finite):
            choices = np.asarray(self.actions.array)
        else:
            choices = callbacks.trial_rows(self.actions, _TRIAL_STEPS)
        seen, masked = list(starts), "allowed" in self.own
        # A float that enters a pipeline of integers moves one place a step.
        length = _TRIAL_STEPS + len(jax.tree.leaves(self.example))
        for state in starts:
            for level in range(min(horizon or length, length)):
                h, state = level if horizon else 0, copy.deepcopy(state)
                if self._flags(h, [state])[0]:
                    break
                among = np.flatnonzero(self._masks(h, [state])) if masked else range(len(choices))
                if not len(among):
                    raise nothing_allowed(f"at level {h}, in the state {state!r:.200}")
                chosen = choices[[rng.choice(among)]]
                if "limits" in self.own:
                    chosen = within(chosen, *self._limits(h, state))
                (action,) = self._plain_actions(chosen)
                (reward,), (state,) = self._steps([rng], h, [state], [action])
                stack("step", "a next state", [state], self.example)
                rewards.append(reward)
                seen.append(state)
        earned = stack("step", "a reward", rewards or [0.0], 0.0)
        return earned, stack("step", "a next state", seen, self.example)

    def _starts(self, seeds: np.ndarray) -> State:
        states = list(map(self.own["reset"], callbacks.row_generators(seeds)))
        return cast_exactly("reset", stack("reset", "a state", states, self.example), self.state)

    def _batches(self, seeds: np.ndarray, rows: np.ndarray) -> Iterable[tuple[Any, np.ndarray]]:
        return [(callbacks.row_generators(seeds[rows]), rows)]

    def _outcome(self, rng: Generators, h: int, states: State, chosen: np.ndarray) -> PyTree:
        rewards, following = self._steps(rng, h, self._plain(states), self._plain_actions(chosen))
        batch = stack("step", "a next state", following, self.example)
        return stack("step", "a reward", rewards, 0.0), cast_exactly("step", batch, self.state)

    def _terminal_rows(self, h: int, states: State) -> np.ndarray:
        return self._flags(h, list(self._plain(states)))

    def _allowed_rows(self, h: int, states: State) -> np.ndarray:
        plain = list(self._plain(states))
        masks, live = np.ones((len(plain), *self.mask.shape), bool), ~self._flags(h, plain)
        if live.any():
            masks[live] = self._masks(h, [plain[row] for row in np.flatnonzero(live)])
        return masks

    def _limits_rows(self, h: int, states: State) -> tuple[np.ndarray, ...]:
        return tuple(np.stack([self._limits(h, row) for row in self._plain(states)], axis=1))

    def _limits(self, h: int, state: Any) -> tuple[np.ndarray, ...]:
        return as_limits(self.own["limits"](h, state), (self.actions.dim,))

    def _observe_rows(self, h: int, states: State) -> np.ndarray:
        shown = [self.own["observe"](h, state) for state in self._plain(states)]
        vectors = as_array(shown)
        if vectors.dtype.kind not in "biuf":
            raise TypeError(
                f"observe must return the same count of numbers each time, got {shown[0]!r:.200}"
            )
        return vectors.reshape(len(shown), -1)

    def _steps(
        self, rngs: Generators, h: int, states: Iterable[Any], actions: Iterable[Any]
    ) -> tuple[list[Any], list[Any]]:
        step, rows = self.own["step"], zip(rngs, states, actions, strict=True)
        results = [step(rng, h, state, action) for rng, state, action in rows]
        for result in results:
            if type(result) is not tuple or len(result) != 2:
                as_pair("step", "(reward, next_state)", result)
        return [pair[0] for pair in results], [pair[1] for pair in results]

    def _flags(self, h: int, states: list[Any]) -> np.ndarray:
        if "terminal" not in self.own:
            return np.zeros(len(states), bool)
        return self._bools("terminal", "a bool", h, states, ())

    def _masks(self, h: int, states: list[Any]) -> np.ndarray:
        what = f"a bool for each of the {self.mask.size} actions"
        return self._bools("allowed", what, h, states, self.mask.shape)

    def _bools(
        self, name: str, what: str, h: int, states: list[Any], shape: tuple[int, ...]
    ) -> np.ndarray:
        """Call the function `name` in each state, and return its results as checked bools."""

        def fits(rows: np.ndarray) -> bool:
            return rows.dtype == bool and rows.shape[1:] == shape

        found = [self.own[name](h, state) for state in states]
        if not fits(rows := as_array(found)):
            wrong = next(value for value in found if not fits(as_array([value])))
            raise TypeError(f"{name} must return {what}, got {wrong!r:.200}")
        return rows

    def _plain(self, states: State) -> Iterable[Any]:
        """Return the rows of a batch, in the form that `reset` gives."""
        return unstack(states, self.example, self.reward.dtype)

    def _plain_actions(self, chosen: np.ndarray) -> Iterable[Any]:
        """Return each action as the user's `step` takes it: a number, a tuple or an array."""
        if not isinstance(self.actions, Finite) or chosen.ndim > 2:
            return list(chosen)
        if chosen.dtype.kind == "f":
            chosen = shortest_decimals(chosen, self.actions.array.dtype)
        return map(tuple, chosen.tolist()) if chosen.ndim == 2 else chosen.tolist()
