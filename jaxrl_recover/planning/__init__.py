"""Simulators, the backward loop over levels, and the policies that it returns."""
