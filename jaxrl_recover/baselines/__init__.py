"""What the papers compare against."""

from jaxrl_recover.baselines.bandits import model_ucb, zero_order_ascent
from jaxrl_recover.baselines.elimination import Elimination, arm_elimination
from jaxrl_recover.baselines.networks import AdamNetwork, RandomFeatures
from jaxrl_recover.baselines.regression import Lifted

__all__ = [
    "AdamNetwork",
    "Elimination",
    "Lifted",
    "RandomFeatures",
    "arm_elimination",
    "model_ucb",
    "zero_order_ascent",
]
