"""The solvers beneath `rr.stages`, as jitted pure functions that vmap. They know no model."""

from jaxrl_recover.numerics.least_squares import Solution, least_squares
from jaxrl_recover.numerics.moments import Eigenpairs, hermite_moment, power_iteration
from jaxrl_recover.numerics.polyak import gradient_descent
from jaxrl_recover.numerics.tensor import Components, decompose_symmetric

__all__ = [
    "Components",
    "Eigenpairs",
    "Solution",
    "decompose_symmetric",
    "gradient_descent",
    "hermite_moment",
    "least_squares",
    "power_iteration",
]
