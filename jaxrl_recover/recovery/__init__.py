"""Identifying a member of a family from samples, and judging the result."""
