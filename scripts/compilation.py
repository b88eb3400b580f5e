"""For runs that spend most of their time compiling many small programs."""

import gc
import json
import os
from pathlib import Path

import jax

from jaxrl_recover._device import quick_options

_MAPS = Path("/proc/self/maps")
_MANY_MAPS = 25_000  # Linux allows 65,530.


def compile_quickly(*, optimize: bool) -> None:
    """Trade the programs' speed for the compiler's. The first call must come before any array.

    Without `optimize`, they compile quicker again and run several times slower. Nothing changes
    if `XLA_FLAGS` is set, even to nothing.
    """
    options = quick_options(level=1) | {"xla_cpu_parallel_codegen_split_count": 1}
    flags = [f"--{name}={json.dumps(value)}" for name, value in options.items()]
    if os.environ.setdefault("XLA_FLAGS", " ".join(flags)).split() != flags:
        return
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not optimize)  # For child processes.
    jax.config.update("jax_disable_most_optimizations", not optimize)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    gc.set_threshold(100_000)  # Tracing makes many objects that live long.


def release_programs_if_many() -> None:
    """Each compiled program holds memory maps, and a process that has too many crashes."""
    if not _MAPS.exists() or _MAPS.read_bytes().count(b"\n") > _MANY_MAPS:
        jax.clear_caches()
        gc.collect()
