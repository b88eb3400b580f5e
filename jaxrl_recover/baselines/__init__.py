"""What the papers compare against."""

from jaxrl_recover.baselines.elimination import Elimination, arm_elimination

__all__ = ["Elimination", "arm_elimination"]
