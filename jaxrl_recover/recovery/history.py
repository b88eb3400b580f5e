"""How a fit's residual fell, by stage and step."""

from collections.abc import Iterator
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float

from jaxrl_recover._jax import compiled, pytree, static
from jaxrl_recover.numerics.curve import STEPS, blank_curve, extend_curve
from jaxrl_recover.storage.files import register

STAGES = (
    "moments",
    "power iteration",
    "decomposition",
    "deflation",
    "search",
    "refinement",
    "reweighting",
)


@pytree
class History:
    """The relative residual after each step of each stage that led to a model.

    `history[stage]` gives that stage's steps and residuals, and iterating gives the stages that
    ran. The first three are those of the paper's pipeline: each has what is left of the labels
    once its part is regressed out. A step of "deflation" or "search" is a round, "refinement" is
    that of the best round, and a step of "reweighting" is a pass.

    Attributes:
        residuals: (stages, 128), with NaN where no step was taken. The first 64 steps have a slot
            each, and later ones share 8 slots for each doubling.
        stages: The name of each row.

    Examples:
        >>> x = jax.random.normal(key, (80, 4))
        >>> history = rr.recover(key, rr.Polynomial(2), x, x[:, 0] * x[:, 1]).history
        >>> steps, residuals = history["refinement"]
        >>> list(history), bool(residuals[0] > 0.5 and residuals[-1] < 1e-5)
        (['refinement'], True)
    """

    residuals: Float[Array, "*batch stages slots"]
    stages: tuple[str, ...] = static(default=STAGES)

    @classmethod
    def blank(cls, dtype: DTypeLike) -> "History":
        """Return a history in which no stage ran."""
        return cls(cast(jax.Array, np.stack([blank_curve(dtype)] * len(STAGES))))

    @compiled("stage", level=0)
    def with_stage(self, stage: str, curve: Float[Array, " slots"] | None) -> "History":
        """Return a copy with the `curve` of one more stage, if it has one."""
        if curve is None:
            return self
        return History(
            self.residuals.at[self.stages.index(stage)].set(curve.astype(self.residuals.dtype)),
            self.stages,
        )

    def with_step(self, stage: str, residual: ArrayLike) -> "History":
        """Return a copy with one more step of a stage that takes at most 64."""
        curve = self.curve(stage)
        steps = jnp.sum(~jnp.isnan(curve), dtype=jnp.int32)
        return self.with_stage(stage, extend_curve(curve, steps, residual))

    def curve(self, stage: str) -> Float[Array, " slots"]:
        """Return the slots of one stage."""
        return self.residuals[self.stages.index(stage)]

    def __getitem__(self, stage: str) -> tuple[np.ndarray, np.ndarray]:
        if self.residuals.ndim != 2:
            raise ValueError("this is a batch of histories: take one with jax.tree.map")
        if stage not in self.stages:
            raise KeyError(f"stage must be one of {self.stages}, got {stage!r}")
        residuals = np.asarray(self.residuals)[self.stages.index(stage)]
        return STEPS[~np.isnan(residuals)], residuals[~np.isnan(residuals)]

    def __iter__(self) -> Iterator[str]:
        return (stage for stage in self.stages if len(self[stage][0]))

    def __repr__(self) -> str:
        if isinstance(self.residuals, jax.core.Tracer) or np.ndim(self.residuals) != 2:
            return f"History(residuals of shape {np.shape(self.residuals)})"
        return f"History({', '.join(f'{stage}: {self[stage][1][-1]:.2g}' for stage in self)})"


register(History, "rr.History")
