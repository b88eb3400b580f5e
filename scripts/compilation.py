"""For runs that spend most of their time compiling many small programs."""

import gc
import os
from pathlib import Path

import jax

_MAPS = Path("/proc/self/maps")
_MANY_MAPS = 25_000  # Linux allows 65,530.


def compile_quickly(*, optimize: bool) -> None:
    """Trade the programs' speed for the compiler's. The first call must come before any array.

    Without `optimize`, they compile quicker again and run several times slower. Nothing changes
    if `XLA_FLAGS` is set, even to nothing.
    """
    flags = ["--xla_backend_optimization_level=1", "--xla_llvm_disable_expensive_passes=true"]
    if jax.__version_info__ < (0, 11):  # An unknown flag ends the process.
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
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
