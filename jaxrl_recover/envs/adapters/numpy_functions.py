"""`from_numpy`: a simulator made of NumPy functions of a batch."""

import abc
import math
import operator
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

import jax
import numpy as np
from jaxtyping import Bool

from jaxrl_recover._jax import PyTree
from jaxrl_recover.actions import ActionSet, Finite, cast_inwards, check_set
from jaxrl_recover.envs.adapters import callbacks
from jaxrl_recover.envs.adapters.callbacks import Function, as_batch, call_on_host, shaped
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_flag, as_pair, check_function
from jaxrl_recover.mdp.noise import HOST_DRAWS
from jaxrl_recover.mdp.outside_randomness import without_draws
from jaxrl_recover.mdp.simulator import Simulator, State, check_limited, conform
from jaxrl_recover.numerics.arrays import take

_DEFAULT_BUDGET = 40_000_000  # Steps, for `solve`.


def from_numpy(
    *,
    horizon: int | None = None,
    actions: ActionSet,
    step: Function,
    reset: Function,
    features: Function | None = None,
    observe: Function | None = None,
    locate: Function | None = None,
    radius: float = math.inf,
    probe: Function | None = None,
    terminal: Function | None = None,
    affine: bool = False,
    stochastic: bool = False,
    value_range: tuple[float, float] | None = None,
    dim: int | None = None,
    dtype: FloatType = None,
    allowed: Function | None = None,
    discount: float = 1.0,
    average: bool = False,
    limits: Function | None = None,
) -> Simulator:
    """Return a `Simulator` whose functions are plain NumPy, and take n states at a time.

    States are an array, or a tuple or dict of arrays, with the batch on the first axis. `h` is
    an int, and `rng` a `np.random.Generator` that must supply all randomness. A call may be
    repeated or skipped, so the functions must keep no state. They are tried once here.

    Args:
        step: (rng, h, states, actions) -> (rewards (n,), next states). It gets no terminal state.
        reset: (rng, n) -> states
        features: (h, states, actions) -> (n, d). `plan` and `plan_online` need it.
        observe: (h, states) -> (n, m), what the networks of `solve` see. None is the state.
        locate: (h, x (n, d)) -> (states, actions)
        probe: (rng, h, n) -> (states, actions)
        terminal: (h, states) -> (n,) of bool
        allowed: (h, states) -> (n, A) of bool
        limits: (h, states) -> (low, high), each a number or (n, m) for m entries of an action
        dim: d. None reads it from `features`.
        dtype: None is JAX's default, or float32 if the rewards, features or states are.

    The other arguments are those of `Simulator`.

    Examples:
        >>> sim = rr.envs.from_numpy(
        ...     horizon=3,
        ...     actions=rr.Finite([-1, 1]),
        ...     step=lambda rng, h, places, pushes: (-abs(places + pushes), places + pushes),
        ...     reset=lambda rng, n: np.full(n, 3.0),
        ... )
        >>> float(rr.evaluate(key, sim, lambda h, place: -1).mean)
        -3.0
    """
    optional = dict(locate=locate, probe=probe, terminal=terminal, observe=observe, allowed=allowed)
    optional["limits"] = limits
    given = {name: function for name, function in optional.items() if function is not None}
    named = dict(step=step, reset=reset, **given)
    if features is not None:
        named["features"] = features
    elif locate is not None or dim is not None:
        raise ValueError("locate and dim describe features, so features must be given too")
    for name, function in named.items():
        check_function(name, function)
    check_set("actions", actions)
    check_limited(actions, limits)
    trial = partial(_BatchFunctions, named, actions, as_flag("stochastic", stochastic), dtype)
    functions = without_draws(" or ".join(named), named, trial)
    # Actions come back rounded to the working type, and must still be members.
    actions = cast_inwards(actions, functions.reward.dtype)
    dim = functions.dim if dim is None else as_count("dim", dim)
    if dim != functions.dim:
        raise ValueError(f"features must return vectors of length {dim}, got {functions.dim}")
    parts = {name: getattr(functions, name) for name in given}
    if features is not None:
        working = functions.reward.dtype
        parts.update(
            dim=dim, features=callbacks.host_features(features, dim, actions, affine, working)
        )
    return Simulator(
        horizon=cast(int, horizon),
        discount=discount,
        average=average,
        actions=actions,
        step=functions.step,
        reset=functions.reset,
        radius=radius,
        affine=affine,
        stochastic=stochastic,
        value_range=value_range,
        default_budget=_DEFAULT_BUDGET,
        **parts,
    )


class HostFunctions(abc.ABC):
    """The `given` functions of a batch, as JAX functions of one state."""

    given: dict[str, Function]  # `terminal`, `allowed`, `limits` and `observe` are called here.
    actions: Any  # With `limits`, a Box or Integers.
    state: PyTree
    reward: jax.ShapeDtypeStruct
    mask: jax.ShapeDtypeStruct
    observation: jax.ShapeDtypeStruct
    stochastic = by_row = False  # As `call_on_host` takes them.

    @abc.abstractmethod
    def _starts(self, seeds: np.ndarray) -> State:
        """Return a start state for each seed."""

    @abc.abstractmethod
    def _batches(self, seeds: np.ndarray, rows: np.ndarray) -> Iterable[tuple[Any, np.ndarray]]:
        """Return `rows` in the batches that `step` is called on, each with its generator."""

    @abc.abstractmethod
    def _outcome(self, rng: Any, h: int, states: State, chosen: np.ndarray) -> PyTree:
        """Call `step` on one batch, and return its checked rewards and next states."""

    def reset(self, key: jax.Array) -> PyTree:
        def batch(h: int, seeds: np.ndarray) -> PyTree:
            return self._starts(seeds)

        return call_on_host(batch, self.state, 0, key=key, by_row=self.by_row)

    def step(self, key: jax.Array, h: jax.Array, state: State, action: jax.Array) -> PyTree:
        def batch(h: int, seeds: np.ndarray, states: State, chosen: np.ndarray) -> PyTree:
            live = np.flatnonzero(~self._ended(h, jax.tree.map(np.copy, states), len(seeds)))
            # An ended episode earns nothing and keeps its state.
            outcome = np.zeros(len(seeds)), states
            if len(live):
                for rng, rows in self._batches(seeds, live):
                    callbacks.put_rows(
                        outcome, rows, self._outcome(rng, h, *take((states, chosen), rows))
                    )
            return outcome

        state = conform("state", state, self.state)
        call = partial(call_on_host, key=key, stochastic=self.stochastic, by_row=self.by_row)
        return call(batch, (self.reward, self.state), h, state, action)

    def terminal(self, h: jax.Array, state: State) -> jax.Array:
        def batch(h: int, states: State) -> np.ndarray:
            return self._ended(h, states, len(jax.tree.leaves(states)[0]))

        return call_on_host(batch, shaped((), bool), h, state)

    def observe(self, h: jax.Array, state: State) -> jax.Array:
        def batch(h: int, states: State) -> np.ndarray:
            shown, count = self.given["observe"](h, states), len(jax.tree.leaves(states)[0])
            return as_batch("observe", "vectors", shown, count, self.observation)

        return call_on_host(batch, self.observation, h, conform("state", state, self.state))

    def allowed(self, h: jax.Array, state: State) -> jax.Array:
        def batch(h: int, states: State) -> np.ndarray:
            masks, count = self.given["allowed"](h, states), len(jax.tree.leaves(states)[0])
            return as_batch("allowed", "masks", masks, count, self.mask)

        return call_on_host(batch, self.mask, h, conform("state", state, self.state))

    def limits(self, h: jax.Array, state: State) -> PyTree:
        ends = (shaped((self.actions.dim,), self.reward.dtype),) * 2
        return call_on_host(self._limits_of, ends, h, conform("state", state, self.state))

    def _limits_of(self, h: int, states: State) -> tuple[np.ndarray, ...]:
        shape = len(jax.tree.leaves(states)[0]), self.actions.dim
        return as_limits(self.given["limits"](h, states), shape)

    def _ended(self, h: int, states: State, count: int) -> Bool[np.ndarray, " count"]:
        """Return whether each state is terminal."""
        if "terminal" not in self.given:
            return np.zeros(count, bool)
        flags = self.given["terminal"](h, states)
        return as_batch("terminal", "flags", flags, count, shaped((), bool))


class _BatchFunctions(HostFunctions):
    """A user's NumPy functions, whose shapes and types are found on a trial batch."""

    def __init__(
        self, given: dict[str, Function], actions: ActionSet, stochastic: bool, dtype: FloatType
    ) -> None:
        self.given, self.actions, self.stochastic = given, actions, stochastic
        rng, count = np.random.default_rng(0), callbacks.TRIAL_BATCH
        chosen = callbacks.trial_rows(actions, count)
        states = as_batch("reset", "states", given["reset"](rng, count), count)
        # A start of integers may be followed by floats, so only its shapes are binding.
        self.state = jax.tree.map(lambda leaf: shaped(leaf.shape[1:], float), states)
        self.reward, self.action = shaped((), float), shaped(chosen.shape[1:], chosen.dtype)
        self.mask = shaped(actions.array.shape[:1] if isinstance(actions, Finite) else (), bool)
        x = np.zeros((count, 0))
        if "features" in given:
            found = given["features"](0, *jax.tree.map(np.copy, (states, chosen)))
            x = callbacks.trial_vectors("features", "d", found, count)
        while True:  # A float that enters a pipeline of integers moves one place a step.
            rewards, following = self._try_step(rng, states, chosen)
            wider = jax.tree.map(_widened, states, following)
            if all(map(operator.is_, *map(jax.tree.leaves, (wider, states)))):
                break
            states = wider
        seen = [states, following]
        if "locate" in given:
            seen.append(self._query("locate", count, 0, x.astype(float))[0])
        if "probe" in given:
            seen.append(self._query("probe", count, rng, 0, count)[0])
        dtype = as_dtype(dtype, *(leaf.dtype for leaf in jax.tree.leaves((x, rewards, seen))))
        common = partial(callbacks.common_row, dtype)
        self.dim, self.reward = x.shape[1], shaped((), dtype)
        self.state, self.action = jax.tree.map(common, *seen), common(chosen)
        if "observe" in given:
            shown = callbacks.trial_vectors("observe", "m", given["observe"](0, following), count)
            self.observation = shaped(shown.shape[1:], dtype)

    def _try_step(self, rng: np.random.Generator, states: State, chosen: np.ndarray) -> PyTree:
        """Return the rewards and next states of a trial batch, as an episode could step it.

        A row that is terminal, or has no allowed action, is replaced by one that can be stepped.
        """
        count = len(chosen)
        live = ~self._ended(0, jax.tree.map(np.copy, states), count)
        if "allowed" in self.given and isinstance(self.actions, Finite):
            masks = self.given["allowed"](0, jax.tree.map(np.copy, states))
            masks = as_batch("allowed", "masks", masks, count, self.mask)
            live &= masks.any(axis=1)
            rows = np.argmax(np.where(masks, rng.random(masks.shape), -1), axis=1)
            chosen = np.asarray(self.actions.array)[rows].astype(chosen.dtype)
        if not live.any():
            return np.zeros(count), states
        states, chosen = take((states, chosen), np.resize(np.flatnonzero(live), count))
        if "limits" in self.given:
            chosen = within(chosen, *self._limits_of(0, jax.tree.map(np.copy, states)))
        return self._outcome(rng, 0, states, chosen)

    def locate(self, h: jax.Array, x: jax.Array) -> PyTree:
        def batch(h: int, x: np.ndarray) -> PyTree:
            return self._query("locate", len(x), h, x)

        return call_on_host(batch, (self.state, self.action), h, x)

    def probe(self, key: jax.Array, h: jax.Array) -> PyTree:
        def batch(h: int, seeds: np.ndarray) -> PyTree:
            first, places = callbacks.distinct_seeds(seeds)
            rng, count = callbacks.generator(seeds), len(first)
            return take(self._query("probe", count, rng, h, count), places)

        return call_on_host(batch, (self.state, self.action), h, key=key)

    def _starts(self, seeds: np.ndarray) -> State:
        first, places = callbacks.distinct_seeds(seeds)
        states = self.given["reset"](callbacks.generator(seeds), len(first))
        return take(as_batch("reset", "states", states, len(first), self.state), places)

    def _batches(self, seeds: np.ndarray, rows: np.ndarray) -> Iterable[tuple[Any, np.ndarray]]:
        if self.stochastic:
            yield from callbacks.seeded_batches(seeds, rows)
            return
        with HOST_DRAWS.watch(callbacks.generator(seeds)) as rng:
            yield rng, rows

    def _outcome(self, rng: Any, h: int, states: State, chosen: np.ndarray) -> PyTree:
        result = self.given["step"](rng, h, states, chosen)
        rewards, following = as_pair("step", "(rewards, next states)", result)
        rewards = as_batch("step", "rewards", rewards, len(chosen), self.reward)
        return rewards, as_batch("step", "next states", following, len(chosen), self.state)

    def _query(self, name: str, count: int, *arguments: object) -> PyTree:
        """Call `locate` or `probe`, and return its checked states and actions."""
        states, chosen = as_pair(name, "(states, actions)", self.given[name](*arguments))
        states = as_batch(name, "states", states, count, self.state)
        return states, as_batch(name, "actions", chosen, count, self.action)


def as_limits(found: object, shape: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Return what `limits` gave as two arrays, whose last axis is an action's entries."""
    ends = [np.asarray(end, float) for end in as_pair("limits", "(low, high)", found)]
    ends = [end[..., None] if shape == (*end.shape, 1) else end for end in ends]
    if any(end.shape not in ((), shape[-1:], shape, (*shape[:-1], 1)) for end in ends):
        raise ValueError(
            f"limits must return a low and a high that are numbers or of shape {shape}, "
            f"got {ends[0].shape} and {ends[1].shape}"
        )
    return tuple(np.broadcast_to(end, shape) for end in ends)


def within(chosen: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Clip trial actions. `solve` and `evaluate` report limits that are empty or NaN."""
    if chosen.dtype.kind == "i":
        low, high = np.ceil(low), np.floor(high)
    return np.fmax(np.fmin(chosen, high), low).astype(chosen.dtype)


def _widened(leaf: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return `leaf` itself, unless it lacks the kind of number that `later` holds."""
    return leaf if np.can_cast(later.dtype, leaf.dtype, "same_kind") else leaf.astype(later.dtype)
