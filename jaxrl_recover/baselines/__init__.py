"""What the papers compare against."""

from jaxrl_recover.baselines.elimination import Elimination, arm_elimination
from jaxrl_recover.baselines.lifted import Lifted
from jaxrl_recover.baselines.networks import AdamNetwork, RandomFeatures
from jaxrl_recover.baselines.ucb import model_ucb
from jaxrl_recover.baselines.zero_order import zero_order_ascent

__all__ = [
    "AdamNetwork",
    "Elimination",
    "Lifted",
    "RandomFeatures",
    "arm_elimination",
    "model_ucb",
    "zero_order_ascent",
]
