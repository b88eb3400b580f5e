"""What the policies of `solve` share: how they read a state, and how users call them."""

import abc
import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import compiled, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import ActionSet, Box, Finite, Integers
from jaxrl_recover.inputs import Numbers, as_function, column_names
from jaxrl_recover.mdp.answers import answer
from jaxrl_recover.mdp.faults import Faults, is_broken, is_outside, is_past
from jaxrl_recover.mdp.layout import Layout, Outline, action_layout
from jaxrl_recover.mdp.limits import Limits, Within, clip, is_empty
from jaxrl_recover.mdp.reading import Batch, as_array, as_arrays, labels_of, read, read_numbers
from jaxrl_recover.mdp.simulator import (
    LEVEL,
    Allowed,
    BatchPolicy,
    Observe,
    Policy,
    Shown,
    Signature,
    Simulator,
    State,
    Terminal,
    as_level,
    conform,
    find_signature,
    result_of,
)
from jaxrl_recover.numerics.arrays import take
from jaxrl_recover.solving.formula import Formula
from jaxrl_recover.storage.files import CODECS, Codec, Fields


def observation(observe: Observe | None, h: jax.Array, state: State, dtype: np.dtype) -> jax.Array:
    """(m,). Random keys in a state say nothing about its value, and are left out."""
    seen = state if observe is None else observe(h, state)
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(seen)]
    numbers = [it for it in leaves if not jnp.issubdtype(it.dtype, jax.dtypes.prng_key)]
    return jnp.concatenate([it.ravel().astype(dtype) for it in numbers] or [jnp.zeros(1, dtype)])


def count_entries(sim: Simulator, signature: Signature) -> int:
    see = partial(observation, sim.observe, dtype=signature.dtype)
    return int(result_of("observe", see, LEVEL, signature.state).size)


@pytree
class Reader:
    """What a policy takes from a state. It holds all of the user's code that a policy needs."""

    observe: Observe | None
    terminal: Terminal | None  # After loading with no simulator, a `Formula`.
    allowed: Allowed | None
    layout: Layout | None = static()  # Of a state. With None, all that is known is `entries`.
    entries: int = static()  # Of an observation.
    dtype: np.dtype = static()
    limits: Limits | None = None
    # Those of the arrays in `terminal`, which gain an axis in a stack of policies.
    terminal_shapes: tuple[jax.ShapeDtypeStruct, ...] = static(default=())

    @classmethod
    def of(cls, sim: Simulator, signature: Signature) -> "Reader":
        layout, entries = Layout.of(signature.state), count_entries(sim, signature)
        functions = sim.observe, sim.terminal, sim.allowed
        return cls(*functions, layout, entries, signature.dtype, sim.limits, _shapes(sim.terminal))

    def observations(self, h: jax.Array, states: State) -> jax.Array:
        """(n, entries)"""
        if self.layout and jax.tree.structure(states) != self.layout.structure:
            states = read(self.layout, states).tree  # Another simulator may order them otherwise.
        seen = jax.vmap(partial(observation, self.observe, h, dtype=self.dtype))(states)
        if seen.shape[1] != self.entries:
            raise ValueError(
                f"the policy sees {self.entries} number(s) of a state, got {seen.shape[1]}. If an "
                "adapter made its simulator, pass the observation. Loaded with simulator=, it "
                "takes that simulator's states, one or a batch."
            )
        return seen

    def masks(self, h: jax.Array, states: State) -> jax.Array | bool:
        """(K, n)"""
        if (allowed := self.allowed) is None:
            return True
        return jax.vmap(lambda state: jnp.asarray(allowed(h, state), bool))(states).T

    def ended(self, h: jax.Array, states: State) -> jax.Array | bool:
        """(n,)"""
        if (terminal := self.terminal) is None or not self.can_tell_end(states):
            return False
        return jax.vmap(lambda state: jnp.asarray(terminal(h, state), bool))(states)

    def can_tell_end(self, states: State) -> bool:
        """Whether `ended` knows. A `terminal` that was not given to `load` may be missing."""
        return not isinstance(self.terminal, Formula) or self.terminal.reads(take(states, 0))

    @property
    def seen(self) -> Layout:
        """The layout of an observation, with the names of the state or of what `observe` gives."""
        found = self.layout
        if found and self.observe is not None:
            found = Layout.of(result_of("observe", self.observe, LEVEL, found.like), "observation")
        if found and found.size == self.entries:
            return found
        return Layout.of(jax.ShapeDtypeStruct((self.entries,), self.dtype), "observation")

    def bare(self) -> "Reader":
        """Return the reader of observations. Those do not show whether a state is terminal."""
        return replace(self, observe=None, terminal=None, layout=None)

    def read(self, value: Any) -> tuple["Reader", Batch]:
        """Return a user's states, or else bare observations, with the reader that suits them."""
        if isinstance(self.observe, Shown) and "done" not in labels_of(value):
            # Every adapter's state has that field. A row with as many numbers is no state.
            if self.allowed or self.limits:
                raise ValueError("allowed and limits need the whole state, not an observation")
            return self.bare(), read_numbers("observation", value, self.entries)
        if self.layout is None:
            return self, self._read_by_size(value)
        try:
            states = read(self.layout, value)
        except ValueError:
            if (seen := self._as_seen(value)) is None:
                raise
            return self.bare(), seen
        is_row = isinstance(value, np.ndarray | jax.Array | list)
        if is_row and isinstance(self.layout.like, tuple) and self._as_seen(value):
            raise ValueError(
                f"state is ambiguous: a row of {self.entries} numbers could be a state, or what "
                "observe gives. Give states as a pytree or a data frame."
            )
        return self, states

    def _as_seen(self, value: Any) -> Batch | None:
        """Return the value as what the user's own `observe` gives, if it can be that.

        A batch must say so by its columns, or states of the wrong shape would pass for one.
        """
        if self.observe is None or self.allowed or self.limits:
            return None
        if _has_observations(value):
            return read_numbers("observation", value, self.entries)
        with contextlib.suppress(TypeError, ValueError):
            if not labels_of(value) and (row := as_array("state", value)).size == self.entries:
                return Batch(row, ())
        return None

    def _read_by_size(self, value: Any) -> Batch:
        if column_names(value) is not None and not (_has_observations(value) and not self.observe):
            raise ValueError(
                "the policy's file has no names to match with a frame's columns. Give an array, "
                "or call load(path, simulator=...)."
            )
        if self.observe is None:
            with contextlib.suppress(ValueError):  # `observations` says what is wrong.
                return read_numbers("observation", value, self.entries)
        return Batch(as_arrays("state", value), ())

    def one(self, state: State) -> State:
        """Return one state that was `read` as a batch of one, in the layout's types."""
        leaves, structure = jax.tree.flatten(state)
        leaves = conform("state", leaves, list(self.layout.leaves)) if self.layout else leaves
        return jax.tree.unflatten(structure, [it[None] for it in leaves])


def _has_observations(value: Any) -> bool:
    """Whether it is a frame with the columns that `table` gives to an observation."""
    return not {"observation", "observation[0]"}.isdisjoint(column_names(value) or ())


def _shapes(function: Terminal | None) -> tuple[jax.ShapeDtypeStruct, ...]:
    leaves = jax.tree.leaves(function)
    return tuple(jax.ShapeDtypeStruct(jnp.shape(it), jnp.result_type(it)) for it in leaves)


class LearnedPolicy(BatchPolicy):
    """(h, state) -> the allowed action of the highest estimated Q. `h` may be traced.

    It takes one state, or a batch as an array, a pytree or a data frame, and so does `q`.
    A NaN state, a level outside the horizon, a live state with no action allowed, and for `q` an
    action outside the set raise `ValueError`. If traced, they give NaN, or for integer actions a
    value outside the set.

    A subclass is a pytree that answers for a batch of n states, and never calls `step`. Its
    batched methods run in inner loops, and check nothing.
    """

    reader: Reader

    @property
    @abc.abstractmethod
    def horizon(self) -> int | None:
        """The number of levels, or None if the policy is the same on all."""

    @property
    @abc.abstractmethod
    def action_set(self) -> ActionSet: ...

    @abc.abstractmethod
    def values(self, h: jax.Array, states: State) -> jax.Array:
        """Return the estimated value of each state, (n,)."""

    @abc.abstractmethod
    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> jax.Array:
        """Return the estimated Q of one action at each state, (n,)."""

    @raises_host_errors
    def __call__(self, h: int | jax.Array, state: State) -> jax.Array:
        policy, states = self.read(state)
        return answer(_act, policy, as_level(h, self.horizon), states, holder=self.reader)

    @raises_host_errors
    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        """The estimated Q of a state and an action, or of batches. It is -inf if not allowed."""
        (policy, states), level = self.read(state), as_level(h, self.horizon)
        actions = read(action_layout(self.action_set, self.reader.dtype), action)
        return answer(_q, policy, level, states, actions, holder=self.reader)

    def read(self, state: State) -> tuple["LearnedPolicy", Batch]:
        """Return a user's states or observations, with the policy that takes them."""
        reader, states = self.reader.read(state)
        return replace(self, reader=reader), states


@pytree
class RulePolicy(LearnedPolicy):
    """A policy that `solve` was given, or that a user's method made, with a learned Q if any."""

    reader: Reader
    rule: Policy
    choices: ActionSet
    critic: LearnedPolicy | None
    levels: int | None = static()

    @property
    def horizon(self) -> int | None:
        return self.levels

    @property
    def action_set(self) -> ActionSet:
        return self.choices

    def actions(self, h: jax.Array, states: State) -> jax.Array:
        def act(state: State) -> jax.Array:
            action = conform("policy's action", self.rule(h, state), _action_like(self))
            if self.reader.limits and isinstance(self.choices, Box | Integers):
                return clip(self.choices, self.reader.limits, h, state, action)
            return action

        return jax.vmap(act)(states)

    def values(self, h: jax.Array, states: State) -> jax.Array:
        if self.critic is None:
            return jnp.zeros(len(jax.tree.leaves(states)[0]), self.reader.dtype)
        return self.critic.values(h, states)

    def q_values(self, h: jax.Array, states: State, action: jax.Array) -> jax.Array:
        if self.critic is None:
            raise ValueError("this policy is a plain function, and no method has learned a Q")
        return self.critic.q_values(h, states, action)


def _action_like(policy: LearnedPolicy) -> jax.ShapeDtypeStruct:
    return action_layout(policy.action_set, policy.reader.dtype).like


def _faults(policy: LearnedPolicy, h: jax.Array, states: State) -> Faults:
    """Those of a level and a batch of one state."""
    reader = policy.reader
    stuck = ~jnp.any(reader.masks(h, states))
    if reader.limits and isinstance(policy.action_set, Box | Integers):
        stuck = is_empty(policy.action_set, reader.limits, h, take(states, 0))
    broken = is_broken(states, reader.observations(h, states))
    return Faults(is_past(h, policy.horizon), broken, stuck & ~jnp.any(reader.ended(h, states)))


@compiled(level=1)
def _act(policy: LearnedPolicy, h: jax.Array, state: State) -> tuple[jax.Array, Faults]:
    states = policy.reader.one(state)
    action, faults = policy.actions(h, states)[0], _faults(policy, h, states)
    return faults.mark(action, policy.action_set), faults


@compiled(level=1)
def _q(
    policy: LearnedPolicy, h: jax.Array, state: State, action: Numbers
) -> tuple[jax.Array, Faults]:
    reader, states, actions = policy.reader, policy.reader.one(state), policy.action_set
    if not reader.can_tell_end(states):
        raise ValueError(
            "q is 0 at a terminal state, but the file's policy cannot tell whether this is one. "
            "Call load(path, simulator=...)."
        )
    chosen = conform("action", action, _action_like(policy))
    faults = _faults(policy, h, states)._replace(action=is_outside(actions, jnp.asarray(action)))
    value = policy.q_values(h, states, chosen)[0]
    if reader.allowed is not None and isinstance(actions, Finite):
        value = jnp.where(
            jnp.ravel(reader.masks(h, states))[actions.nearest(chosen)], value, -jnp.inf
        )
    if reader.limits and isinstance(actions, Box | Integers):
        nearest = clip(actions, reader.limits, h, take(states, 0), chosen)
        value = jnp.where(jnp.allclose(chosen, nearest, atol=1e-6), value, -jnp.inf)
    return faults.mark(jnp.where(jnp.any(reader.ended(h, states)), 0, value)), faults


def _saved_terminal(reader: Reader) -> tuple[Any, ...] | None:
    """Return the fields of a `Formula`, unless the loaded policy will see only observations."""
    formula = reader.terminal
    if formula is None or isinstance(reader.observe, Shown):
        return None
    if not isinstance(formula, Formula):
        state = reader.layout and reader.layout.like
        formula = Formula.of(formula, reader.terminal_shapes, state) if reader.layout else Formula()
    return formula.arrays, formula.shapes, formula.steps


def _to_fields(reader: Reader) -> Fields:
    """Code is not saved, so the file names what must be given again."""
    integers = reader.allowed.actions if isinstance(reader.allowed, Within) else None
    if isinstance(reader.allowed, Within):
        reader = replace(reader, allowed=None, limits=reader.allowed.limits)
    needs = [
        name
        for name in ("observe", "allowed", "limits")
        if not isinstance(getattr(reader, name), Shown | None)
    ]
    return {
        "needs": needs,
        "entries": reader.entries,
        "dtype": reader.dtype.name,
        "observes": reader.observe is not None,
        "integers": integers,
        "terminal": _saved_terminal(reader),
        "layout": reader.layout and reader.layout.outline(),
    }


def _from_fields(fields: Fields, given: Any) -> Reader:
    functions: Fields = {
        it: getattr(given, it, None) for it in ("observe", "terminal", "allowed", "limits")
    }
    if not fields.get("observes", True):
        functions["observe"] = None
    if missing := [name for name in fields["needs"] if functions[name] is None]:
        raise ValueError(
            f"the file holds a policy whose simulator had its own {' and '.join(missing)}, which "
            f"is code and was not saved. Call load(path, {'=..., '.join(fields['needs'])}=...)."
        )
    functions = {name: it and as_function(name, it) for name, it in functions.items()}
    if fields.get("integers") is not None:
        functions |= {"allowed": Within(fields["integers"], functions["limits"]), "limits": None}
    if functions["terminal"] is None and fields.get("terminal") is not None:
        functions["terminal"] = Formula(*fields["terminal"])
    dtype, shapes = jax.dtypes.canonicalize_dtype(fields["dtype"]), _shapes(functions["terminal"])
    reader = Reader(
        **functions, layout=None, entries=fields["entries"], dtype=dtype, terminal_shapes=shapes
    )
    if fields.get("observes") and "observe" not in fields["needs"] and reader.observe is None:
        return reader  # It was an adapter's, and takes only observations.
    return replace(reader, layout=_loaded_layout(reader, fields.get("layout"), given))


def _loaded_layout(reader: Reader, outline: Outline, given: object) -> Layout | None:
    """Return the simulator's if it fits, since that has the user's own classes."""
    saved = None if outline is None else Layout.from_outline(outline)
    if isinstance(given, Simulator):
        with contextlib.suppress(Exception):  # A stack of simulators may have no one state.
            signature = find_signature(given, reader.dtype)
            own = Layout.of(signature.state)
            entries = count_entries(replace(given, observe=reader.observe), signature)
            if entries == reader.entries and own.columns == (saved or own).columns:
                return own
    return saved


CODECS["rr.Reader"] = Codec(Reader, _to_fields, _from_fields)
CODECS["rr.Integers"] = Codec(
    Integers, lambda it: {"low": it.low, "high": it.high}, lambda fields, _: Integers(**fields)
)
