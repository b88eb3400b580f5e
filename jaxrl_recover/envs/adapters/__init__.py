"""Simulators that were not written in JAX, called from compiled code."""
