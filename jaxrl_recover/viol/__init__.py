"""ViOL: virtual ascent with an online model learner (Dong, Yang and Ma, 2021)."""

from jaxrl_recover.viol.bandits import AskTell, bandit
from jaxrl_recover.viol.dynamics import neural_dynamics
from jaxrl_recover.viol.episodes import rl
from jaxrl_recover.viol.exponential import ExponentialWeights
from jaxrl_recover.viol.feedback import Feedback
from jaxrl_recover.viol.gradient import OnlineGradient
from jaxrl_recover.viol.learner import Learner
from jaxrl_recover.viol.network import L1Network
from jaxrl_recover.viol.policy import GaussianPolicy, open_loop
from jaxrl_recover.viol.policy_run import PolicyRun
from jaxrl_recover.viol.run import Run
from jaxrl_recover.viol.sparse import SparseLinear

__all__ = [
    "AskTell",
    "ExponentialWeights",
    "Feedback",
    "GaussianPolicy",
    "L1Network",
    "Learner",
    "OnlineGradient",
    "PolicyRun",
    "Run",
    "SparseLinear",
    "bandit",
    "neural_dynamics",
    "open_loop",
    "rl",
]
