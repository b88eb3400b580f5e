"""Pictures of fits, solves and paths. Each takes and returns Axes. They need the `plot` extra."""

from jaxrl_recover.plot.paths import fan
from jaxrl_recover.plot.policies import action, policy, value
from jaxrl_recover.plot.runs import history, progress

__all__ = ["action", "fan", "history", "policy", "progress", "value"]
