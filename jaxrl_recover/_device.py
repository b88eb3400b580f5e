"""What the device allows: its memory, the work that it takes at once, and its compiler's options.

Batch sizes elsewhere are stated for a CPU, where the cache bounds them, and go through `at_once`.
"""

import contextlib
import functools
import math
import os
import sys
from pathlib import Path
from typing import Any, TypeAlias

import jax

Device: TypeAlias = Any  # `jax.Device` is no type to a checker.
CompilerOptions: TypeAlias = dict[str, bool | int]

_BYTES_PER_BATCH = 2**30  # An accelerator takes one of a CPU's batches for this much of its memory.
_MAX_THREADS = 8


def default_device() -> Device:
    """Return the device on which JAX places new arrays."""
    chosen = jax.config.values["jax_default_device"]
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def is_cpu(device: Device | None = None) -> bool:
    """Return whether the device, or else the default one, is a CPU."""
    return (device or default_device()).platform == "cpu"


def memory_limit(device: Device | None = None) -> int:
    """Return a device's memory in bytes. For a CPU it is the host's, or a cap on this process."""
    if limit := ((device or default_device()).memory_stats() or {}).get("bytes_limit"):
        return limit
    limits = [sys.maxsize]
    with contextlib.suppress(ImportError, OSError, ValueError):  # A system may lack any of these.
        import resource

        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        limits += [resource.getrlimit(cap)[0] for cap in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)


def free_bytes(device: Device) -> int:
    """Return the device's memory less what it reports to be in use."""
    return memory_limit(device) - (device.memory_stats() or {}).get("bytes_in_use", 0)


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether the error says that a device could not allocate an array."""
    # `error_code` would not do: a program whose input failed to be allocated reports INTERNAL.
    return isinstance(error, jax.errors.JaxRuntimeError) and any(
        words in str(error) for words in ("RESOURCE_EXHAUSTED", "Out of memory")
    )


def at_once(on_cpu: int) -> int:
    """Return the size of a batch on the default device, given its size on a CPU.

    The size follows the total memory and not what is free, so that calls share their programs.
    """
    return on_cpu if is_cpu() else on_cpu * power_of_two(memory_limit() / _BYTES_PER_BATCH)


def power_of_two(most: float) -> int:
    """Return the largest power of two that does not exceed `most`, or else 1."""
    return 2 ** math.floor(math.log2(max(most, 1)))


def host_threads(device: Device | None = None) -> int:
    """Return how many programs of small steps to run at once.

    Each keeps one core of a CPU busy. For an accelerator, one is prepared while another runs.
    """
    return min(os.cpu_count() or 1, _MAX_THREADS) if is_cpu(device) else 2


def quick_options(level: int | None) -> CompilerOptions:
    """Return XLA's options for compiling quickly for a CPU, at a `level` of optimisation if any."""
    # By default a program is compiled in 32 parts, and each costs time and memory maps.
    options: CompilerOptions = {"xla_cpu_parallel_codegen_split_count": os.cpu_count() or 1}
    if jax.__version_info__ < (0, 11):  # Later versions have no other emitters.
        options["xla_cpu_use_fusion_emitters"] = False
    if level is not None:
        options["xla_backend_optimization_level"] = level
        options["xla_llvm_disable_expensive_passes"] = True
    return options


def compiler_options(level: int | None) -> CompilerOptions:
    """Return the compiler's options for an eager call, except those that XLA_FLAGS sets."""
    if jax.default_backend() != "cpu" or not _takes_quick_options():
        return {}
    # A jit's options would override the user's flags, and XLA cannot be asked which were given.
    given = {flag.lstrip("-").partition("=")[0] for flag in os.environ.get("XLA_FLAGS", "").split()}
    return {name: value for name, value in quick_options(level).items() if name not in given}


@functools.cache
def _takes_quick_options() -> bool:
    """Return whether this XLA knows the options. One that it has dropped would be an error."""
    try:
        jax.jit(lambda: (), compiler_options=quick_options(0)).lower().compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True
