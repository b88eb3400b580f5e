"""Carrying an exception from a host callback, across compiled code, to the caller."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

from jaxrl_recover.tracing import is_traced

_Function = TypeVar("_Function", bound=Callable[..., Any])
# JAX turns a callback's exception into text. The note in that text finds the original here.
_RAISED: dict[str, BaseException] = {}
_KEPT = 16


class _CallbackFailed(RuntimeError):
    pass


def keep_errors(callback: _Function) -> _Function:
    """Wrap a host callback, so that `raises_host_errors` can raise its exceptions unchanged."""

    @functools.wraps(callback)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return callback(*args, **kwargs)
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
            if not tickets:
                raise
        raise _RAISED.pop(tickets[0])

    return cast(_Function, guarded)
