"""Problems with known answers, and adapters for outside simulators."""

from jaxrl_recover.envs.adapters.gym import GymState, from_gymnasium
from jaxrl_recover.envs.adapters.gymnax import GymnaxState, from_gymnax
from jaxrl_recover.envs.adapters.numpy_functions import from_numpy
from jaxrl_recover.envs.adapters.python_functions import from_python
from jaxrl_recover.envs.bandits import (
    Bandit,
    concave_bandit,
    flat_bandit,
    linear_bandit,
    lock_bandit,
    needle_bandit,
    saddle_bandit,
    sparse_bandit,
)
from jaxrl_recover.envs.budget import budget_mdp
from jaxrl_recover.envs.complete import bellman_complete_mdp, policy_complete_mdp
from jaxrl_recover.envs.consumption import savings
from jaxrl_recover.envs.depot import cross_dock
from jaxrl_recover.envs.energy import battery
from jaxrl_recover.envs.goal import savings_goal
from jaxrl_recover.envs.hedge import hedging
from jaxrl_recover.envs.hill import DynamicsProblem, hill_mdp
from jaxrl_recover.envs.inventory import lost_sales
from jaxrl_recover.envs.noisy_regulator import noisy_lqr
from jaxrl_recover.envs.options import OptionState, bermudan_put, max_call
from jaxrl_recover.envs.perishable import perishable_stock
from jaxrl_recover.envs.planted import gap_mdp, tanh_mdp, teacher
from jaxrl_recover.envs.polynomial import hard_mdp, online_mdp
from jaxrl_recover.envs.problem import Problem
from jaxrl_recover.envs.queues import criss_cross
from jaxrl_recover.envs.regulators import laplacian, lqr
from jaxrl_recover.envs.rental import car_rental
from jaxrl_recover.envs.replacement import bus_engine
from jaxrl_recover.envs.serial import serial_chain
from jaxrl_recover.envs.sourcing import dual_sourcing

__all__ = [
    "Bandit",
    "DynamicsProblem",
    "GymState",
    "GymnaxState",
    "OptionState",
    "Problem",
    "battery",
    "bellman_complete_mdp",
    "bermudan_put",
    "budget_mdp",
    "bus_engine",
    "car_rental",
    "concave_bandit",
    "criss_cross",
    "cross_dock",
    "dual_sourcing",
    "flat_bandit",
    "from_gymnasium",
    "from_gymnax",
    "from_numpy",
    "from_python",
    "gap_mdp",
    "hard_mdp",
    "hedging",
    "hill_mdp",
    "laplacian",
    "linear_bandit",
    "lock_bandit",
    "lost_sales",
    "lqr",
    "max_call",
    "needle_bandit",
    "noisy_lqr",
    "online_mdp",
    "perishable_stock",
    "policy_complete_mdp",
    "saddle_bandit",
    "savings",
    "savings_goal",
    "serial_chain",
    "sparse_bandit",
    "tanh_mdp",
    "teacher",
]
