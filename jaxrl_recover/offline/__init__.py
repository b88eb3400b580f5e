"""Learning from logged transitions, with no simulator."""
