"""What the policies of `solve` share: how they read a state, and how users call them."""

import abc
import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer, Shaped

from jaxrl_recover._jax import compiled, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import ActionSet, Box, Finite, Integers
from jaxrl_recover.inputs import Numbers, as_function, check_aligned, column_names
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
from jaxrl_recover.numerics.arrays import is_key, take
from jaxrl_recover.solving.formula import Formula
from jaxrl_recover.storage.files import CODECS, Codec, Fields


def observation(
    observe: Observe | None, h: Int[Array, ""], state: State, dtype: np.dtype
) -> Float[Array, " entries"]:
    """Return what a policy sees of one state, as a vector. Random keys are left out."""
    seen = state if observe is None else observe(h, state)
    leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(seen)]
    numbers = [leaf for leaf in leaves if not is_key(leaf)]
    parts = [leaf.ravel().astype(dtype) for leaf in numbers]
    return jnp.concatenate(parts or [jnp.zeros(1, dtype)])


def count_entries(sim: Simulator, signature: Signature) -> int:
    """Return the length of the vector that a policy sees of a state."""
    observe = partial(observation, sim.observe, dtype=signature.dtype)
    return int(result_of("observe", observe, LEVEL, signature.state).size)


@pytree
class Reader:
    """What a policy takes from a state. It holds all of the user's code that a policy needs.

    Attributes:
        terminal: The simulator's function, or a `Formula` after loading with no simulator.
        layout: The layout of a state. With None, only the length of an observation is known.
        entries: The length of an observation.
        terminal_shapes: The shapes of the arrays in `terminal`, before any stacking of policies.
    """

    observe: Observe | None
    terminal: Terminal | None
    allowed: Allowed | None
    layout: Layout | None = static()
    entries: int = static()
    dtype: np.dtype = static()
    limits: Limits | None = None
    terminal_shapes: tuple[jax.ShapeDtypeStruct, ...] = static(default=())

    @classmethod
    def of(cls, sim: Simulator, signature: Signature) -> "Reader":
        """Return the reader for a policy of this simulator."""
        layout, entries = Layout.of(signature.state), count_entries(sim, signature)
        functions = sim.observe, sim.terminal, sim.allowed
        return cls(
            *functions, layout, entries, signature.dtype, sim.limits, _leaf_shapes(sim.terminal)
        )

    def observations(self, h: Int[Array, ""], states: State) -> Float[Array, "n entries"]:
        """Return the observation of each state in a batch."""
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

    def masks(self, h: Int[Array, ""], states: State) -> Bool[Array, "actions n"] | bool:
        """Return which actions each state allows, or True if every action always is allowed."""
        if (allowed := self.allowed) is None:
            return True
        return jax.vmap(lambda state: jnp.asarray(allowed(h, state), bool))(states).T

    def ended(self, h: Int[Array, ""], states: State) -> Bool[Array, " n"] | bool:
        """Return which states are terminal, or False if none is or if that cannot be known."""
        if (terminal := self.terminal) is None or not self.can_tell_end(states):
            return False
        return jax.vmap(lambda state: jnp.asarray(terminal(h, state), bool))(states)

    def can_tell_end(self, states: State) -> bool:
        """Return whether `terminal` can be applied to these states. A file may not have kept it."""
        return not isinstance(self.terminal, Formula) or self.terminal.reads(take(states, 0))

    @property
    def seen(self) -> Layout:
        """Return the layout of an observation, named as the state or as what `observe` gives."""
        layout = self.layout
        if layout and self.observe is not None:
            like = result_of("observe", self.observe, LEVEL, layout.like)
            layout = Layout.of(like, "observation")
        if layout and layout.size == self.entries:
            return layout
        return Layout.of(jax.ShapeDtypeStruct((self.entries,), self.dtype), "observation")

    def bare(self) -> "Reader":
        """Return a reader that takes observations for states, and so knows of no terminal one."""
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
            if (observed := self._as_observation(value)) is None:
                raise
            return self.bare(), observed
        is_row = isinstance(value, np.ndarray | jax.Array | list)
        if is_row and isinstance(self.layout.like, tuple) and self._as_observation(value):
            raise ValueError(
                f"state is ambiguous: a row of {self.entries} numbers could be a state, or what "
                "observe gives. Give states as a pytree or a data frame."
            )
        return self, states

    def _as_observation(self, value: Any) -> Batch | None:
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
        """Read the input of a policy whose file does not hold the layout of a state."""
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
        """Return a single state as a batch of one, in the layout's types."""
        leaves, structure = jax.tree.flatten(state)
        leaves = conform("state", leaves, list(self.layout.leaves)) if self.layout else leaves
        return jax.tree.unflatten(structure, [leaf[None] for leaf in leaves])


def _has_observations(value: Any) -> bool:
    """Return whether the value is a frame with the columns that `table` gives an observation."""
    return not {"observation", "observation[0]"}.isdisjoint(column_names(value) or ())


def _leaf_shapes(function: Terminal | None) -> tuple[jax.ShapeDtypeStruct, ...]:
    leaves = jax.tree.leaves(function)
    return tuple(jax.ShapeDtypeStruct(jnp.shape(leaf), jnp.result_type(leaf)) for leaf in leaves)


class LearnedPolicy(BatchPolicy):
    """A policy (h, state) -> action that takes the allowed action of the highest estimated Q.

    `h` may be traced. The policy takes one state, or a batch as an array, a pytree or a data
    frame, and so does `q`. A NaN state, a level outside the horizon, a live state with no action
    allowed, and for `q` an action outside the set raise `ValueError`. If traced, they give NaN, or
    for integer actions a value outside the set.

    A subclass is a pytree that answers for a batch of n states, and never calls `step`. Its
    batched methods run in inner loops, and check nothing.
    """

    reader: Reader

    @property
    @abc.abstractmethod
    def horizon(self) -> int | None:
        """Return the number of levels, or None if the policy is the same on all."""

    @property
    @abc.abstractmethod
    def action_set(self) -> ActionSet:
        """Return the set that the policy's actions come from."""

    @abc.abstractmethod
    def values(self, h: Int[Array, ""], states: State) -> Float[Array, " n"]:
        """Return the estimated value of each state in a batch."""

    @abc.abstractmethod
    def q_values(
        self, h: Int[Array, ""], states: State, action: Shaped[Array, "*action"]
    ) -> Float[Array, " n"]:
        """Return the estimated Q of one action at each state in a batch."""

    @raises_host_errors
    def __call__(self, h: int | Integer[Array, ""], state: State) -> Shaped[Array, "..."]:
        """Return the action on level `h` for one state, or for each state of a batch."""
        policy, states = self.read(state)
        return answer(_act, policy, as_level(h, self.horizon), states, holder=self.reader)

    @raises_host_errors
    def q(
        self, h: int | Integer[Array, ""], state: State, action: Numbers
    ) -> Float[Array, "*batch"]:
        """Return the estimated Q of a state and an action, or of batches of them.

        It is -inf for an action that is not allowed.
        """
        check_aligned(state=state, action=action)
        (policy, states), level = self.read(state), as_level(h, self.horizon)
        actions = read(action_layout(self.action_set, self.reader.dtype), action)
        return answer(_q, policy, level, states, actions, holder=self.reader)

    def read(self, state: State) -> tuple["LearnedPolicy", Batch]:
        """Return a user's states or observations, with the policy that takes them."""
        reader, states = self.reader.read(state)
        return replace(self, reader=reader), states


@pytree
class RulePolicy(LearnedPolicy):
    """A policy that `solve` was given, or that a user's method made.

    Attributes:
        rule: The function (h, state) -> action.
        choices: The action set.
        critic: A learned policy whose values and Q stand in for the rule's own, if there is one.
        levels: The horizon.
    """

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

    def actions(self, h: Int[Array, ""], states: State) -> Shaped[Array, "n ..."]:
        def act(state: State) -> Shaped[Array, "*action"]:
            action = conform("policy's action", self.rule(h, state), _action_like(self))
            if self.reader.limits and isinstance(self.choices, Box | Integers):
                return clip(self.choices, self.reader.limits, h, state, action)
            return action

        return jax.vmap(act)(states)

    def values(self, h: Int[Array, ""], states: State) -> Float[Array, " n"]:
        if self.critic is None:
            return jnp.zeros(len(jax.tree.leaves(states)[0]), self.reader.dtype)
        return self.critic.values(h, states)

    def q_values(
        self, h: Int[Array, ""], states: State, action: Shaped[Array, "*action"]
    ) -> Float[Array, " n"]:
        if self.critic is None:
            raise ValueError("this policy is a plain function, and no method has learned a Q")
        return self.critic.q_values(h, states, action)


def _action_like(policy: LearnedPolicy) -> jax.ShapeDtypeStruct:
    return action_layout(policy.action_set, policy.reader.dtype).like


def _faults(policy: LearnedPolicy, h: Int[Array, ""], states: State) -> Faults:
    """Return what is wrong with a level and a batch of one state, if anything."""
    reader = policy.reader
    no_action = ~jnp.any(reader.masks(h, states))
    if reader.limits and isinstance(policy.action_set, Box | Integers):
        no_action = is_empty(policy.action_set, reader.limits, h, take(states, 0))
    broken = is_broken(states, reader.observations(h, states))
    return Faults(is_past(h, policy.horizon), broken, no_action & ~jnp.any(reader.ended(h, states)))


@compiled(level=1)
def _act(
    policy: LearnedPolicy, h: Int[Array, ""], state: State
) -> tuple[Shaped[Array, "*action"], Faults]:
    """Return the action at one state, and the faults of the input."""
    states = policy.reader.one(state)
    action, faults = policy.actions(h, states)[0], _faults(policy, h, states)
    return faults.mark(action, policy.action_set), faults


@compiled(level=1)
def _q(
    policy: LearnedPolicy, h: Int[Array, ""], state: State, action: Numbers
) -> tuple[Float[Array, ""], Faults]:
    """Return the estimated Q of one state and one action, and the faults of the input."""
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
    """Return what a file holds of a reader, with the names of the functions that it leaves out."""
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
    """Rebuild a saved reader, with the functions of the simulator that `load` was `given`."""
    functions: Fields = {
        name: getattr(given, name, None) for name in ("observe", "terminal", "allowed", "limits")
    }
    if not fields.get("observes", True):
        functions["observe"] = None
    if missing := [name for name in fields["needs"] if functions[name] is None]:
        raise ValueError(
            f"the file holds a policy whose simulator had its own {' and '.join(missing)}, which "
            f"is code and was not saved. Call load(path, {'=..., '.join(fields['needs'])}=...)."
        )
    functions = {name: code and as_function(name, code) for name, code in functions.items()}
    if fields.get("integers") is not None:
        functions |= {"allowed": Within(fields["integers"], functions["limits"]), "limits": None}
    if functions["terminal"] is None and fields.get("terminal") is not None:
        functions["terminal"] = Formula(*fields["terminal"])
    dtype, shapes = (
        jax.dtypes.canonicalize_dtype(fields["dtype"]),
        _leaf_shapes(functions["terminal"]),
    )
    reader = Reader(
        **functions, layout=None, entries=fields["entries"], dtype=dtype, terminal_shapes=shapes
    )
    if fields.get("observes") and "observe" not in fields["needs"] and reader.observe is None:
        return reader  # It was an adapter's, and takes only observations.
    return replace(reader, layout=_loaded_layout(reader, fields.get("layout"), given))


def _loaded_layout(reader: Reader, outline: Outline, given: object) -> Layout | None:
    """Return the given simulator's layout, which has the user's classes, or else the saved one."""
    saved = None if outline is None else Layout.from_outline(outline)
    if isinstance(given, Simulator):
        # A stack of simulators cannot be traced as one, and may fail in any way. The file must
        # still open, and its own layout then serves.
        with contextlib.suppress(Exception):
            signature = find_signature(given, reader.dtype)
            own = Layout.of(signature.state)
            entries = count_entries(replace(given, observe=reader.observe), signature)
            if entries == reader.entries and own.columns == (saved or own).columns:
                return own
    return saved


CODECS["rr.Reader"] = Codec(Reader, _to_fields, _from_fields)
CODECS["rr.Integers"] = Codec(
    Integers,
    lambda ends: {"low": ends.low, "high": ends.high},
    lambda fields, _: Integers(**fields),
)
