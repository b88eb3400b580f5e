"""For runs that spend most of their time compiling many small programs."""

import os

import jax


def compile_quickly() -> None:
    """Compile up to three times as fast, and run about half as fast. Call it before any array.

    It changes nothing if `XLA_FLAGS` is set, even to nothing.
    """
    flags = ["--xla_backend_optimization_level=0"]
    if jax.__version_info__ < (0, 11):  # An unknown flag ends the process.
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ.setdefault("XLA_FLAGS", " ".join(flags))
