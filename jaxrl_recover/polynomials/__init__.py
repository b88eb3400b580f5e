"""Polynomial families: models, solvers, and the exact maximisers of quadratics."""
