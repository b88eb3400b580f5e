"""Files: saved results, checkpoints, and the identity of a run."""
