"""The package's conventions for JAX: pytrees, compiled stages, loops, errors from callbacks."""

import contextlib
import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, TypeAlias, TypeVar, cast, dataclass_transform

import jax
import numpy as np
import platformdirs
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback
from jax.extend.core import get_opaque_trace_state
from jax.tree_util import GetAttrKey, Partial
from threadpoolctl import ThreadpoolController

from jaxrl_recover._device import compiler_options, is_out_of_memory
from jaxrl_recover._flags import read_flags

PyTree: TypeAlias = Any
"""Any nest of containers with arrays at its leaves."""

_Class = TypeVar("_Class", bound=type)
_Function = TypeVar("_Function", bound=Callable[..., Any])
_State = TypeVar("_State")

with jax.ensure_compile_time_eval():  # The package may be imported while a function is traced.
    _EAGER = get_opaque_trace_state()


def static(**options: Any) -> Any:
    """A field of a `pytree` class that is part of its structure, not a leaf."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
def pytree(cls: _Class) -> _Class:
    """Make `cls` a frozen dataclass and a pytree.

    `jax.tree_util.register_dataclass` would rerun `__post_init__` on batches, tangents and
    placeholders. Here it runs only when a user calls the class, so it can check their input.
    """
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False)(cls))
    fixed = [field.name for field in fields if field.metadata.get("static")]
    dynamic = [field.name for field in fields if field.name not in fixed]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        values = [getattr(node, name) for name in fixed + dynamic]
        return values[len(fixed) :], tuple(values[: len(fixed)])

    def with_keys(node: Any) -> tuple[list[tuple[GetAttrKey, Any]], tuple[Any, ...]]:
        children, settings = flatten(node)
        return list(zip(map(GetAttrKey, dynamic), children, strict=True)), settings

    def unflatten(settings: tuple[Any, ...], children: Any) -> Any:
        node: Any = object.__new__(cls)
        vars(node).update(zip(fixed + dynamic, (*settings, *children), strict=True))
        return node

    jax.tree_util.register_pytree_with_keys(cls, with_keys, unflatten, flatten)
    return cls


def replace(node: Any, **changes: Any) -> Any:
    """A copy of a `pytree` instance with some fields changed, and no checks rerun."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), **changes)
    return copy


def is_eager() -> bool:
    """Whether the caller is outside every `jit`, `vmap` and `grad`."""
    return get_opaque_trace_state() == _EAGER


def compiled(
    *static_names: str, level: Literal[0, 1] | None = None
) -> Callable[[_Function], _Function]:
    """`jax.jit` with full-precision products: a GPU's default, TF32, cannot be exact.

    `level` is how hard an eager call is optimised for a CPU, if less than usual. Level 1 compiles
    in under half the time and runs about as fast. Level 0 compiles in an eighth, and its
    entrywise work is several times slower: it suits a stage that is mostly bookkeeping.
    """

    def decorate(function: _Function) -> _Function:
        @functools.cache
        def jitted() -> Callable[[bool], Callable[..., Any]]:
            """JAX keeps the programs for as long as `precise` lives."""

            @functools.wraps(function)
            def precise(*args: Any, **kwargs: Any) -> Any:
                _PROGRAMS.add(jitted.cache_clear, (args, kwargs))
                with jax.default_matmul_precision("highest"):
                    return function(*args, **kwargs)

            # Only an outermost jit may have compiler options. They wait for a backend to be chosen.
            @functools.cache
            def placed(outermost: bool) -> Callable[..., Any]:
                options = compiler_options(level) if outermost else None
                return jax.jit(precise, static_argnames=static_names, compiler_options=options)

            return placed

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return jitted()(is_eager())(*args, **kwargs)

        return cast(_Function, call)

    return decorate


class UserCode:
    """A static argument of a stage that stands for a user's function."""


@dataclasses.dataclass(frozen=True, eq=False)
class Anew(UserCode):
    """A function under a new identity, so that no program compiled for it before is used."""

    function: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@dataclasses.dataclass
class _Programs:
    """Bounds the memory of programs that hold users' code, of which there may be no end.

    When there are over `most`, the next new code drops them all. Code among the `recent` drops
    none, so a loop over the same simulators or policies does not keep compiling.
    """

    most: int = 128
    recent: deque[int] = dataclasses.field(default_factory=lambda: deque(maxlen=128))
    releases: list[Callable[[], None]] = dataclasses.field(default_factory=list)

    def add(self, release: Callable[[], None], arguments: PyTree) -> None:
        """Count a program that is being traced. `release` drops all those of its stage."""
        if not (codes := set(map(hash, user_code(arguments)))):
            return
        if (new := codes.difference(self.recent)) and len(self.releases) >= self.most:
            releases, self.releases = self.releases, []
            for drop in releases:
                drop()
        self.recent.extend(new)
        self.releases.append(release)


_PROGRAMS = _Programs()


def user_code(tree: PyTree) -> Iterator[UserCode]:
    for node in jax.tree.leaves(tree, is_leaf=lambda it: isinstance(it, Partial)):
        if isinstance(node, Partial):
            yield from user_code((node.args, node.keywords))
            node = node.func
        if isinstance(node, UserCode):
            yield node


def keep_programs_on_disk(folder: str | None = None) -> None:
    """Turn on JAX's persistent cache. This is for commands: the library never calls it."""
    folder = folder or platformdirs.user_cache_dir("jaxrl_recover")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)  # Most stages are small.


def loop(
    unfinished: Callable[[_State], jax.Array | bool],
    step: Callable[[_State], _State],
    state: _State,
) -> _State:
    """`lax.while_loop`, but on the host when eager: a stage then compiles only if it is reached.

    Array work in `unfinished` and `step` belongs in `compiled` stages, since each loose operation
    would be compiled apart.
    """
    if not is_eager():
        return jax.lax.while_loop(unfinished, step, state)
    while read_flags(unfinished(state)):
        state = step(state)
    return state


_REVERSIBLE = jax.make_user_context(False)


def reversible() -> contextlib.AbstractContextManager[object]:
    """Within it, each `bounded_loop` that is traced has a gradient."""
    return _REVERSIBLE(True)


def is_reversible() -> bool:
    return _REVERSIBLE.value


def bounded_loop(
    unfinished: Callable[[_State], jax.Array],
    step: Callable[[_State], _State],
    state: _State,
    most: int,
) -> _State:
    """`lax.while_loop`, for at most so many steps. If `reversible`, it is a scan of that length."""
    if not is_reversible():
        return jax.lax.while_loop(unfinished, step, state)

    def turn(state: _State, _: None) -> tuple[_State, None]:
        return jax.lax.cond(unfinished(state), step, lambda it: it, state), None

    return jax.lax.scan(jax.checkpoint(turn), state, length=most)[0]


def counted_loop(
    low: jax.Array,
    high: jax.Array,
    step: Callable[[jax.Array, _State], _State],
    state: _State,
    most: int,
) -> _State:
    """`lax.fori_loop`, as a `bounded_loop`."""
    return bounded_loop(
        lambda it: it[0] < high, lambda it: (it[0] + 1, step(*it)), (low, state), most
    )[1]


def branch(
    condition: jax.Array | bool, if_true: Callable[[], _State], if_false: Callable[[], _State]
) -> _State:
    """`lax.cond`, but on the host when eager, as `loop` is."""
    if not is_eager():
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if read_flags(condition) else if_false()


def concurrently(
    function: Callable[[PyTree], _State], pieces: Iterable[PyTree], threads: int
) -> list[_State]:
    """`function` on each piece. Within a program of small steps, a CPU's cores help little."""
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(for_thread(function), pieces))


@contextlib.contextmanager
def meanwhile(function: Callable[[], object]) -> Iterator[None]:
    """Call it beside the block, only for what it compiles. Its result and errors are dropped."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(for_thread(function))
        yield


def one_blas_thread(limit: int | None = 1) -> contextlib.AbstractContextManager[object]:
    """NumPy's BLAS threads spin while they wait, which starves JAX's and slows small products.

    With no `limit`, it only restores their number at the end.
    """
    return _blas().limit(limits=limit)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def for_thread(function: Callable[..., _State]) -> Callable[..., _State]:
    """With the caller's settings, of which each thread has its own."""
    x64, device = (getattr(jax.config, it) for it in ("jax_enable_x64", "jax_default_device"))

    def run(*arguments: PyTree) -> _State:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(function(*arguments))

    return run


def as_pytree(function: _Function) -> _Function:
    """A callable that can be an argument of a jitted function.

    A plain function gets a new identity, since what it reads may have changed since it was last
    compiled. Callables that are pytrees already, such as a `Partial`, share compilations.
    """
    if jax.tree_util.all_leaves([function]):
        return cast(_Function, Partial(Anew(function)))
    return function


def is_traced(tree: Any) -> bool:
    """Whether any leaf belongs to an enclosing `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


# JAX turns a callback's exception into text. The note in that text finds the original here.
_RAISED: dict[str, BaseException] = {}
_KEPT = 16
_SMALLER = (
    "The device ran out of memory, and the message above gives the size of the request. "
    "Use float32, or fewer samples or episodes, or free other arrays."
)


class _CallbackFailed(RuntimeError):
    pass


def callback(
    function: Callable[..., PyTree], result: PyTree, *arguments: PyTree, vmap_method: str | None
) -> PyTree:
    """Call a function of NumPy arrays from compiled code. What it returns is shaped like `result`.

    With no `vmap_method` it has effects, so the compiler neither drops nor repeats it.
    """
    effects = vmap_method is None
    if jax.default_backend() != "cpu":
        pure = functools.partial(jax.pure_callback, vmap_method=vmap_method)
        return (io_callback if effects else pure)(_keep_errors(function), result, *arguments)

    # Those two copy large arguments on the pool of threads that runs the program. If it has no
    # thread to spare, as on one core, they wait for ever. This one lends the program's buffers.
    def fill(context: object, buffers: PyTree, *given: PyTree) -> None:
        found = function(*jax.tree.map(lambda it: np.asarray(it).copy(), given))
        for buffer, leaf in zip(jax.tree.leaves(buffers), jax.tree.leaves(found), strict=True):
            np.asarray(buffer)[...] = leaf

    return buffer_callback(
        _keep_errors(fill), result, has_side_effect=effects, vmap_method=vmap_method or "sequential"
    )(*arguments)


def _keep_errors(function: _Function) -> _Function:
    """Wrap a host callback, so that `raises_host_errors` can raise its exceptions unchanged."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            ticket = f"[host error {id(error):x}]"
            _RAISED[ticket] = error
            for stale in list(_RAISED)[:-_KEPT]:
                _RAISED.pop(stale, None)
            raise _CallbackFailed(f"{error!r} {ticket}") from error

    return cast(_Function, guarded)


def raises_host_errors(function: _Function) -> _Function:
    """Wait for an eager call's result, and raise a callback's exception as it was raised."""

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
            return result if is_traced(result) else jax.block_until_ready(result)
        except Exception as error:
            tickets = [ticket for ticket in list(_RAISED) if ticket in str(error)]
            if is_out_of_memory(error) and _SMALLER not in getattr(error, "__notes__", ()):
                error.add_note(_SMALLER)
            if not tickets:
                raise
        raise _RAISED.pop(tickets[0])

    return cast(_Function, guarded)
