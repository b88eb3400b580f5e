"""A decision problem and its episodes, shared by `plan` and `solve`."""
