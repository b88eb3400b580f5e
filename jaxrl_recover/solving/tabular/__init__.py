"""`Tabular`: dynamic programming on the enumerated states."""
