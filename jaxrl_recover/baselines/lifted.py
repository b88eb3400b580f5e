"""The baseline of Table 1 in Huang et al.: a linear model in all d^p monomials."""

import dataclasses
from typing import Any

import jax

from jaxrl_recover.baselines.regression import ridge_regression
from jaxrl_recover.inputs import check_choice
from jaxrl_recover.numerics.arrays import nonzero, rms
from jaxrl_recover.polynomials.dense import Polynomial
from jaxrl_recover.polynomials.monomials import monomials
from jaxrl_recover.recovery.family import Estimate
from jaxrl_recover.storage import register
from jaxrl_recover.tracing import replace


@dataclasses.dataclass(frozen=True)
class Lifted(Polynomial):
    """`Polynomial`, fitted by ridge regression and not judged: its status is `UNREFINED`.

    It is exact for a polynomial of its degree, from a few more labels than it has coefficients.
    For a network it is the paper's polynomial stand-in, and takes any number of labels.
    """

    def fit(self, key: jax.Array, x: jax.Array, y: jax.Array, *, method: str, **_: Any) -> Estimate:
        check_choice(f"method for {self}", method, ("auto",))
        model, scale = self.init(key, x, y), nonzero(rms(x, axis=0))

        def lift(x: jax.Array) -> jax.Array:
            return monomials(x, self.degree, self.homogeneous)

        coefficients = ridge_regression(lambda rows: lift(rows / scale), x, y) / lift(scale)
        return Estimate(replace(model, coefficients=coefficients), converged=None)


register(Lifted, "rr.baselines.Lifted")
