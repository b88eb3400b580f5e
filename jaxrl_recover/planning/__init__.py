"""Simulators, the backward loop over levels, and the policies that it returns."""

from jaxrl_recover.planning import saving  # noqa: F401 (it lets plans be saved)
