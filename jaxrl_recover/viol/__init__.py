"""ViOL: virtual ascent with an online model learner (Dong, Yang and Ma, 2021)."""

from jaxrl_recover.viol.bandit import AskTell, bandit
from jaxrl_recover.viol.feedback import Feedback
from jaxrl_recover.viol.learners import Learner
from jaxrl_recover.viol.learners.exponential import ExponentialWeights
from jaxrl_recover.viol.learners.gradient import OnlineGradient, neural_dynamics
from jaxrl_recover.viol.learners.network import L1Network
from jaxrl_recover.viol.learners.sparse import SparseLinear
from jaxrl_recover.viol.policy import GaussianPolicy, open_loop
from jaxrl_recover.viol.results import PolicyRun, Run
from jaxrl_recover.viol.rl import rl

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
