"""Outside environments as simulators: NumPy functions, Gymnasium and gymnax."""
