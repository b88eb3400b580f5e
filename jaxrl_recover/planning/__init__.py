"""Backward induction on a simulator, with one recovery a level."""
