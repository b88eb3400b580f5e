"""Counts that decide how well a call suits an accelerator, and that are the same on any machine."""

import contextlib
import traceback
from unittest import mock

import jax
import numpy as np
from jax._src.array import ArrayImpl


def _caller():
    frames = [it for it in traceback.extract_stack() if "jaxrl_recover/" in it.filename]
    return " > ".join(it.name for it in frames[-3:])


@contextlib.contextmanager
def host_reads():
    """Lists where the host waits for device arrays. Those that are fetched together count once."""
    places, seen, busy = [], {}, []

    def counted(function):
        def call(tree, *arguments, **named):
            given = [it for it in jax.tree.leaves(tree) if isinstance(it, ArrayImpl)]
            new = {id(it): it for it in given if id(it) not in seen}
            places.extend([_caller()] * bool(new and not busy))
            seen.update(new)
            busy.append(function)
            try:
                return function(tree, *arguments, **named)
            finally:
                busy.pop()

        return call

    with contextlib.ExitStack() as stack:
        patch = stack.enter_context
        patch(mock.patch.object(ArrayImpl, "_value", property(counted(ArrayImpl._value.fget))))
        # On a CPU, NumPy takes an array's buffer without asking for its value.
        readers = (np, "asarray"), (np, "array"), (jax, "device_get"), (jax, "block_until_ready")
        for module, name in readers:
            patch(mock.patch.object(module, name, counted(getattr(module, name))))
        yield places


@contextlib.contextmanager
def loop_steps():
    """Lists each step of a `while_loop` that is traced within it, so give the call a new shape."""
    places, while_loop = [], jax.lax.while_loop

    def counted(unfinished, step, state):
        place = _caller()

        def noting(state):
            jax.debug.callback(lambda: places.append(place))
            return step(state)

        return while_loop(unfinished, noting, state)

    with mock.patch.object(jax.lax, "while_loop", counted):
        yield places
        jax.effects_barrier()
