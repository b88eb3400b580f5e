"""A user's function as it is now: the operations that tracing finds, and their constants.

JAX keeps a compiled program for each function object. So it would miss a change in a variable that
the function reads, and compile again for each equal closure. A `Traced` is known by its operations.
"""

import contextlib
import enum
import functools
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params
from jax.tree_util import Partial, PyTreeDef

from jaxrl_recover._jax import Anew, PyTree, UserCode, is_traced
from jaxrl_recover.inputs import common_dtype
from jaxrl_recover.mdp.outside_randomness import Generators, outside_randomness, takes_entropy
from jaxrl_recover.mdp.reads import reads_have_changed
from jaxrl_recover.mdp.trace_errors import explained
from jaxrl_recover.numerics.arrays import is_float, is_key
from jaxrl_recover.storage.identity import digest_arrays, fingerprint

Function = Callable[..., PyTree]

_JITTED: Any = type(jax.jit(abs))
_JAX_FOLDER = jax.__path__[0] + os.sep
# JAX remembers the trace of a helper that is jitted, or is a branch or a loop's body. It does so
# for each value of this context, and for ever, so the value changes only when it must.
_VERSION, _VERSIONS = jax.make_user_context(), [0]


class Lift(enum.IntEnum):
    """The constants that become leaves, so that other values of them need no recompilation."""

    NOTHING = 0
    ARRAYS = 1
    NUMBERS = 2  # As well as arrays.


class Trace(NamedTuple):
    """The operations of one call of a function, and the constants that they read."""

    jaxpr: Jaxpr  # Its inputs are the constants, and then the arguments' leaves.
    constants: list[Any]
    takes: PyTreeDef
    gives: PyTreeDef

    @classmethod
    def of(cls, function: Function, arguments: PyTree, lift: Lift = Lift.NOTHING) -> "Trace":
        """Trace `function(*positional, **named)`, where `arguments` is the pair of those."""
        with jax.default_matmul_precision("highest"), _VERSION(_VERSIONS[0]):
            call = jax.make_jaxpr(lambda given: function(*given[0], **given[1]), return_shape=True)
            closed, result = call(arguments)
        jaxpr, inputs = closed.jaxpr, list(closed.jaxpr.constvars)
        # The user may change a NumPy array in place later.
        constants = [
            value if isinstance(value, jax.Array) else np.array(value) for value in closed.consts
        ]

        def lifted(atom: Var | Literal) -> Var:
            if isinstance(atom, Var):
                return atom
            constants.append(_as_constant(atom))
            inputs.append(Var(atom.aval))
            return inputs[-1]

        if lift == Lift.NUMBERS:
            equations = [
                equation if feeds else equation.replace(invars=list(map(lifted, equation.invars)))
                for equation, feeds in zip(jaxpr.eqns, _feed_loops(jaxpr), strict=True)
            ]
            jaxpr = jaxpr.replace(eqns=equations, outvars=list(map(lifted, jaxpr.outvars)))
        jaxpr = jaxpr.replace(constvars=[], invars=[*inputs, *jaxpr.invars])
        return cls(jaxpr, constants, *map(jax.tree.structure, (arguments, result)))

    def digest(self) -> str:
        """Return a digest of the operations and the known constants, the same in any process."""
        known = [value for value in self.constants if not is_traced(value)]
        return fingerprint(self.jaxpr).digest + digest_arrays(known)

    def derivative_digest(self) -> str | None:
        """Return a digest of the user's own rules for derivatives, or None if there are none."""

        def pull_back(*inputs: jax.Array) -> PyTree:
            outputs, back = jax.vjp(
                lambda *values: jax.core.eval_jaxpr(self.jaxpr, [], *values), *inputs
            )
            return back(
                [
                    output if is_float(output) else np.zeros(np.shape(output), jax.float0)
                    for output in outputs
                ]
            )

        found = fingerprint(self.jaxpr)
        if found.has_rules and not found.calls_host:
            with contextlib.suppress(Exception):  # What has no derivative needs none.
                return Trace.of(pull_back, (self.types(), {})).digest()
        return None

    def types(self) -> list[jax.ShapeDtypeStruct]:
        avals: list[Any] = [variable.aval for variable in self.jaxpr.invars]
        return [
            jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type) for aval in avals
        ]


class Traced(UserCode):
    """A traced function, equal to any other with the same operations and built-in constants.

    Constants that were lifted to leaves come as its first argument.
    """

    def __init__(
        self, trace: Trace, function: Function | None, lift: Lift, known_by: object
    ) -> None:
        self.trace, self._function, self._lift = trace, function, lift
        self._digest, self._x64 = trace.digest(), jax.config.read("jax_enable_x64")
        code = fingerprint(trace.jaxpr).digest if lift else self._digest
        self._key: object = code, trace.takes, trace.gives, known_by
        self._hash = hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Traced) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __call__(self, *positional: PyTree, **named: PyTree) -> PyTree:
        trace, constants = self.trace, self.trace.constants
        if self._lift:
            constants, positional = positional[0], positional[1:]
        leaves, structure = jax.tree.flatten((positional, named))
        types = trace.types()[len(constants) :]
        fitting = structure == trace.takes and all(map(_fits, leaves, types))
        if not fitting and self._function is not None and self._is_unchanged(types):
            if self._lift:  # This call builds the constants in, so its program serves no other.
                self._key = object()
            return self._function(*positional, **named)
        inputs = *constants, *trace.takes.flatten_up_to((positional, named))
        found = jax.core.eval_jaxpr(trace.jaxpr, [], *map(_as_type, inputs, trace.types()))
        return trace.gives.unflatten(map(jnp.asarray, found))

    def _is_unchanged(self, types: list[jax.ShapeDtypeStruct]) -> bool:
        """Return whether the function can stand in for its trace, at arguments of other types."""
        assert self._function is not None
        with jax.enable_x64(self._x64):
            again = Trace.of(self._function, self.trace.takes.unflatten(types), self._lift)
        return again.digest() == self._digest


def traced(
    name: str,
    function: Function,
    *arguments: PyTree,
    lift: Lift = Lift.NOTHING,
    differentiated: bool = True,
) -> Partial:
    """Return the user's function `name` as it is now, given shape structs of its arguments.

    Its leaves stay as they are, and only a function that has none has its constants lifted. One
    that draws from anything but its key raises `ValueError`.
    """
    call, given, named = _split(function)
    if isinstance(call, Traced):
        return Partial(call, *given, **named)
    lift = Lift.NOTHING if given or named else lift
    plain: Any = call.function if isinstance(call, Anew) else call
    plain = plain.__wrapped__ if type(plain) is _JITTED else plain  # JAX remembers its trace.
    trace = functools.partial(Trace.of, plain, ((*given, *arguments), named), lift)
    generators = Generators((plain, given, named))

    def afresh() -> Trace:
        _VERSIONS[0] += 1
        return trace()

    with explained(name):
        first = trace()
        if (places := set(_helpers(first.jaxpr))) and reads_have_changed((plain, given), places):
            first = afresh()
        second = trace()
    unseeded = generators.may_be_made and takes_entropy(trace)
    if unseeded or first.digest() != second.digest() or generators.are_used_by(afresh):
        _VERSIONS[0] += 1  # So that the next call draws again, and is refused too.
        raise outside_randomness(name)
    # A callback that each trace makes anew is known by the function that makes it.
    opaque = fingerprint(first.jaxpr).opaque
    callbacks = opaque if opaque == fingerprint(second.jaxpr).opaque else call
    known_by = callbacks, first.derivative_digest() if differentiated else None
    enclosed = is_traced(first.constants)  # It reads values of an enclosing `jit` or `vmap`.
    if lift:
        # In one call with a value that is being differentiated, all would seem to be.
        constants = [
            value if is_traced(value) else jax.device_put(value) for value in first.constants
        ]
        first = first._replace(constants=[]) if enclosed else first
        return Partial(Traced(first, None if enclosed else plain, lift, known_by), constants)
    code = Anew(plain) if enclosed else Traced(first, plain, lift, known_by)
    return Partial(code, *given, **named)


def _split(function: Any) -> tuple[Any, tuple[PyTree, ...], dict[str, PyTree]]:
    """Return the code, and the arrays that it is given by position and by name."""
    if not all(map(_is_array, jax.tree.leaves(function))):
        return function, (), {}
    if isinstance(function, Partial):
        return function.func, function.args, function.keywords
    return operator.call, (function,), {}


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float | complex)


def _helpers(jaxpr: Jaxpr) -> Iterator[tuple[object, object]]:
    """Yield the file and the line of each function, not JAX's own, that has a trace within it."""
    for equation in jaxpr.eqns:
        for inner in jaxprs_in_params(equation.params):
            if not (file := inner.debug_info.func_filename or "").startswith(_JAX_FOLDER):
                yield file, inner.debug_info.func_lineno
                yield from _helpers(inner)


def _feed_loops(jaxpr: Jaxpr) -> list[bool]:
    """Return whether each equation holds a `while` loop or leads to one.

    Their numbers stay built in. A Poisson draw has two loops, and is three times as fast once the
    compiler has dropped the one that its rate does not need.
    """
    needed: set[Var] = set()
    flags = []
    for equation in reversed(jaxpr.eqns):
        flags.append(has_loop(equation) or not needed.isdisjoint(equation.outvars))
        needed.update(atom for atom in equation.invars if flags[-1] and isinstance(atom, Var))
    return flags[::-1]


def has_loop(equation: JaxprEqn) -> bool:
    """Return whether an operation is a `while` loop, or holds one."""
    inner = (body for jaxpr in jaxprs_in_params(equation.params) for body in jaxpr.eqns)
    return equation.primitive.name == "while" or any(map(has_loop, inner))


def _as_constant(literal: Any) -> Any:
    """Return a literal's value. A Python number stays one, so that it adapts to what it meets."""
    if isinstance(literal.val, jax.Array):
        return literal.val
    value = np.array(literal.val, literal.aval.dtype)
    plain = literal.aval.weak_type and not value.ndim
    return value.item() if plain and jnp.result_type(value.item()) == value.dtype else value


def _fits(leaf: Any, like: jax.ShapeDtypeStruct) -> bool:
    """Return whether a leaf has that type, or is a Python or whole number that the type holds."""
    found = jax.typeof(leaf)
    if found.shape != like.shape or found.dtype == like.dtype:
        return found.shape == like.shape
    if is_key(found) or is_key(like):
        return False
    adapts = found.weak_type or not jnp.issubdtype(found.dtype, jnp.inexact)
    return adapts and common_dtype(leaf, jax.ShapeDtypeStruct((), like.dtype)) == like.dtype


def _as_type(leaf: Any, like: jax.ShapeDtypeStruct) -> jax.Array:
    return leaf if getattr(leaf, "dtype", "") == like.dtype else jnp.asarray(leaf, like.dtype)
