"""What the policies of `solve` share: how they read a state, and how users call them."""

import abc
import contextlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef

from jaxrl_recover._jax import compiled, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import ActionSet, Box, Finite, Integers
from jaxrl_recover.inputs import Numbers, as_function
from jaxrl_recover.mdp.faults import Faults, exact_action, is_broken, is_outside, is_past
from jaxrl_recover.mdp.limits import Limits, Within, clip, is_empty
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
    # A state's shapes and structure. None if they were not saved.
    layout: tuple[tuple[jax.ShapeDtypeStruct, ...], PyTreeDef] | None = static()
    entries: int = static()  # Of an observation.
    dtype: np.dtype = static()
    limits: Limits | None = None
    # Those of the arrays in `terminal`, which gain an axis in a stack of policies.
    terminal_shapes: tuple[jax.ShapeDtypeStruct, ...] = static(default=())

    @classmethod
    def of(cls, sim: Simulator, signature: Signature) -> "Reader":
        leaves, structure = jax.tree.flatten(signature.state)
        layout, entries = (tuple(leaves), structure), count_entries(sim, signature)
        functions = sim.observe, sim.terminal, sim.allowed
        return cls(*functions, layout, entries, signature.dtype, sim.limits, _shapes(sim.terminal))

    def observations(self, h: jax.Array, states: State) -> jax.Array:
        """(n, entries)"""
        seen = jax.vmap(partial(observation, self.observe, h, dtype=self.dtype))(states)
        if seen.shape[1] != self.entries:
            raise ValueError(
                f"the policy sees {self.entries} number(s) of a state, got {seen.shape[1]}. If an "
                "adapter made its simulator, pass the observation, or load it with simulator=."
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

    def one(self, state: State) -> tuple["Reader", State]:
        """A user's state, or bare observation, as a batch of one with the reader that suits it."""
        bare = (
            self.observe is not None and not (self.allowed or self.limits) and self._is_seen(state)
        )
        if self.layout is None:
            bare &= isinstance(self.observe, Shown)
            state = jax.tree.map(jnp.asarray, state, is_leaf=lambda it: isinstance(it, list))
        else:
            try:
                like = jax.tree.unflatten(self.layout[1], self.layout[0])
                state, bare = conform("state", state, like), False
            except ValueError:
                if not bare:
                    raise
        if bare:
            return replace(self, observe=None, terminal=None), jnp.asarray(state)[None]
        return self, jax.tree.map(lambda leaf: leaf[None], state)

    def _is_seen(self, state: State) -> bool:
        with contextlib.suppress(TypeError, ValueError):
            return jnp.asarray(state).size == self.entries
        return False


def _shapes(function: Terminal | None) -> tuple[jax.ShapeDtypeStruct, ...]:
    leaves = jax.tree.leaves(function)
    return tuple(jax.ShapeDtypeStruct(jnp.shape(it), jnp.result_type(it)) for it in leaves)


class LearnedPolicy(BatchPolicy):
    """(h, state) -> the allowed action of the highest estimated Q. `h` may be traced.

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
        action, faults = _act(self, as_level(h, self.horizon), state)
        faults.check(h, state, holder=self.reader)
        return action

    @raises_host_errors
    def q(self, h: int | jax.Array, state: State, action: Numbers) -> jax.Array:
        """The estimated Q at one level, state and action. It is -inf if that is not allowed."""
        level, action = as_level(h, self.horizon), exact_action(self.action_set, action)
        value, faults = _q(self, level, state, action)
        faults.check(h, state, action, self.reader)
        return value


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
    return jax.eval_shape(lambda: policy.action_set.sample(jax.random.key(0), policy.reader.dtype))


def _faults(policy: LearnedPolicy, reader: Reader, h: jax.Array, states: State) -> Faults:
    """Those of a level and a batch of one state."""
    stuck = ~jnp.any(reader.masks(h, states))
    if reader.limits and isinstance(policy.action_set, Box | Integers):
        stuck = is_empty(policy.action_set, reader.limits, h, take(states, 0))
    broken = is_broken(states, reader.observations(h, states))
    return Faults(is_past(h, policy.horizon), broken, stuck & ~jnp.any(reader.ended(h, states)))


@compiled(level=1)
def _act(policy: LearnedPolicy, h: jax.Array, state: State) -> tuple[jax.Array, Faults]:
    reader, states = policy.reader.one(state)
    action = replace(policy, reader=reader).actions(h, states)[0]
    faults = _faults(policy, reader, h, states)
    return faults.mark(action, policy.action_set), faults


@compiled(level=1)
def _q(
    policy: LearnedPolicy, h: jax.Array, state: State, action: Numbers
) -> tuple[jax.Array, Faults]:
    (reader, states), actions = policy.reader.one(state), policy.action_set
    if not reader.can_tell_end(states):
        raise ValueError(
            "q is 0 at a terminal state, but the file's policy cannot tell whether this is one. "
            "Call load(path, simulator=...)."
        )
    chosen = conform("action", action, _action_like(policy))
    faults = _faults(policy, reader, h, states)
    faults = faults._replace(action=is_outside(actions, jnp.asarray(action)))
    value = replace(policy, reader=reader).q_values(h, states, chosen)[0]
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
        state = reader.layout and jax.tree.unflatten(reader.layout[1], reader.layout[0])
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
    return Reader(
        **functions, layout=None, entries=fields["entries"], dtype=dtype, terminal_shapes=shapes
    )


CODECS["rr.Reader"] = Codec(Reader, _to_fields, _from_fields)
CODECS["rr.Integers"] = Codec(
    Integers, lambda it: {"low": it.low, "high": it.high}, lambda fields, _: Integers(**fields)
)
