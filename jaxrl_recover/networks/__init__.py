"""Two-layer networks: the model, three ways to recover one, and its exact maximiser."""
