"""What the papers compare against."""

from jaxrl_recover.baselines.bandits import (
    Elimination,
    arm_elimination,
    model_ucb,
    zero_order_ascent,
)
from jaxrl_recover.baselines.regression import AdamNetwork, Lifted, RandomFeatures

__all__ = [
    "AdamNetwork",
    "Elimination",
    "Lifted",
    "RandomFeatures",
    "arm_elimination",
    "model_ucb",
    "zero_order_ascent",
]
