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
from jaxtyping import Array, Bool, Int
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
    """Declare a field of a `pytree` class that is part of its structure, and not a leaf."""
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
    """Return a copy of a `pytree` instance with some fields changed, without rerunning checks."""
    copy = object.__new__(type(node))
    vars(copy).update(vars(node), **changes)
    return copy


def is_eager() -> bool:
    """Return whether the caller is outside every `jit`, `vmap` and `grad`."""
    return get_opaque_trace_state() == _EAGER


def compiled(
    *static_names: str, level: Literal[0, 1] | None = None
) -> Callable[[_Function], _Function]:
    """Return a decorator that is `jax.jit` with full-precision products.

    A GPU's default precision, TF32, could not give exact results.

    `level` is how hard an eager call is optimised for a CPU, if less than usual. Level 1 compiles
    in under half the time and runs about as fast. Level 0 compiles in an eighth, and its
    entrywise work is several times slower: it suits a stage that is mostly bookkeeping.
    """

    def decorate(function: _Function) -> _Function:
        @functools.cache
        def jitted() -> Callable[[bool], Callable[..., Any]]:
            """Return the jitted function by context. Clearing this cache drops its programs."""

            @functools.wraps(function)
            def precise(*args: Any, **kwargs: Any) -> Any:
                _PROGRAMS.add(jitted.cache_clear, (args, kwargs))
                with jax.default_matmul_precision("highest"):
                    return function(*args, **kwargs)

            # Only an outermost jit may have compiler options. They wait for a backend to be chosen.
            @functools.cache
            def with_options(outermost: bool) -> Callable[..., Any]:
                options = compiler_options(level) if outermost else None
                return jax.jit(precise, static_argnames=static_names, compiler_options=options)

            return with_options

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
    """A limit on the compiled programs that hold users' code, of which there may be no end.

    Once there are `most` such programs, the next new code drops them all. Code whose hash is among
    the `recent` drops none, so a loop over the same simulators or policies does not keep compiling.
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
    """Yield the users' functions in a tree, including those within a `Partial`'s arguments."""
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Partial)):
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
    unfinished: Callable[[_State], Bool[Array, ""] | bool],
    step: Callable[[_State], _State],
    state: _State,
) -> _State:
    """Run `lax.while_loop`, or when eager Python's `while`, so that only reached stages compile.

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
    """Return a context in which each `bounded_loop` that is traced has a gradient."""
    return _REVERSIBLE(True)


def is_reversible() -> bool:
    """Return whether the caller is within the context that `reversible` gives."""
    return _REVERSIBLE.value


def bounded_loop(
    unfinished: Callable[[_State], Bool[Array, ""]],
    step: Callable[[_State], _State],
    state: _State,
    most: int,
) -> _State:
    """Run a `lax.while_loop` that takes at most `most` steps.

    Within the context `reversible`, it is a scan of that length, and so has a gradient.
    """
    if not is_reversible():
        return jax.lax.while_loop(unfinished, step, state)

    def turn(state: _State, _: None) -> tuple[_State, None]:
        return jax.lax.cond(unfinished(state), step, lambda same: same, state), None

    return jax.lax.scan(jax.checkpoint(turn), state, length=most)[0]


def counted_loop(
    low: Int[Array, ""],
    high: Int[Array, ""],
    step: Callable[[Int[Array, ""], _State], _State],
    state: _State,
    most: int,
) -> _State:
    """Run a `lax.fori_loop` of at most `most` steps, which has a gradient within `reversible`."""
    return bounded_loop(
        lambda carry: carry[0] < high,
        lambda carry: (carry[0] + 1, step(*carry)),
        (low, state),
        most,
    )[1]


def branch(
    condition: Bool[Array, ""] | bool, if_true: Callable[[], _State], if_false: Callable[[], _State]
) -> _State:
    """Run `lax.cond`, or when eager Python's `if`, so that only the branch taken compiles."""
    if not is_eager():
        return jax.lax.cond(condition, if_true, if_false)
    return if_true() if read_flags(condition) else if_false()


def concurrently(
    function: Callable[[PyTree], _State], pieces: Iterable[PyTree], threads: int
) -> list[_State]:
    """Apply the function to each piece on a pool of threads, and return the results in order.

    This keeps a CPU's cores busy, which a single program of small steps does not.
    """
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(for_thread(function), pieces))


@contextlib.contextmanager
def meanwhile(function: Callable[[], object]) -> Iterator[None]:
    """Call it beside the block, only for what it compiles. Its result and errors are dropped."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(for_thread(function))
        yield


def one_blas_thread(limit: int | None = 1) -> contextlib.AbstractContextManager[object]:
    """Return a context that limits NumPy's BLAS threads, or with no `limit` only restores them.

    Those threads spin while they wait, which starves JAX's and slows small products.
    """
    return _blas().limit(limits=limit)


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def for_thread(function: Callable[..., _State]) -> Callable[..., _State]:
    """Wrap a function so that another thread runs it with the caller's float type and device."""
    x64, device = (getattr(jax.config, name) for name in ("jax_enable_x64", "jax_default_device"))

    def run(*arguments: PyTree) -> _State:
        with jax.enable_x64(x64), jax.default_device(device):
            return jax.block_until_ready(function(*arguments))

    return run


def as_pytree(function: _Function) -> _Function:
    """Return the function in a form that can be an argument of a jitted function.

    A plain function gets a new identity, since what it reads may have changed since it was last
    compiled. Callables that are pytrees already, such as a `Partial`, share compilations.
    """
    if jax.tree_util.all_leaves([function]):
        return cast(_Function, Partial(Anew(function)))
    return function


def is_traced(tree: Any) -> bool:
    """Return whether any leaf belongs to an enclosing `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


# JAX hands on only the text of a callback's exception, but a user's exception must surface as
# itself. So the latest are kept here, each under a tag that its text carries.
_HOST_ERRORS: dict[str, BaseException] = {}
_MAX_HOST_ERRORS = 16
_OUT_OF_MEMORY_NOTE = (
    "The device ran out of memory, and the message above gives the size of the request. "
    "Use float32, or fewer samples or episodes, or free other arrays."
)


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

    # On a CPU, `io_callback` and `pure_callback` copy large arguments on the pool of threads that
    # runs the program, and wait for ever if it has none to spare. `buffer_callback` does not copy.
    def fill(context: object, buffers: PyTree, *inputs: PyTree) -> None:
        outputs = function(*jax.tree.map(lambda leaf: np.asarray(leaf).copy(), inputs))
        for buffer, leaf in zip(jax.tree.leaves(buffers), jax.tree.leaves(outputs), strict=True):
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
            _HOST_ERRORS[tag := f"[host error {id(error):x}]"] = error
            for stale in list(_HOST_ERRORS)[:-_MAX_HOST_ERRORS]:
                _HOST_ERRORS.pop(stale, None)
            raise RuntimeError(f"{error!r} {tag}") from error

    return cast(_Function, guarded)


def raises_host_errors(function: _Function) -> _Function:
    """Wrap an entry point so that it waits for its result, and raises callbacks' own exceptions.

    It also adds a remedy to an error that says that the device is out of memory.
    """

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            result = function(*args, **kwargs)
            return result if is_traced(result) else jax.block_until_ready(result)
        except Exception as error:
            notes = getattr(error, "__notes__", ())
            if is_out_of_memory(error) and _OUT_OF_MEMORY_NOTE not in notes:
                error.add_note(_OUT_OF_MEMORY_NOTE)
            if not (tags := [tag for tag in list(_HOST_ERRORS) if tag in str(error)]):
                raise
        raise _HOST_ERRORS.pop(tags[0])

    return cast(_Function, guarded)
