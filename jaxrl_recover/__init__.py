"""Reinforcement learning by recovering the Q-function's parameters.

import jaxrl_recover as rr

result = rr.solve(key, simulator)  # a good policy for any simulator
fit = rr.recover(key, rr.TwoLayer(width), x, y)   # a network from samples
plan = rr.plan(key, simulator, rr.TwoLayer(width))  # the optimal policy, if Q is a network
"""

from jaxrl_recover import abilities, baselines, convert, envs, numerics, plot, stages, viol
from jaxrl_recover.actions import Ball, Box, Finite, Integers, Unbounded
from jaxrl_recover.bounds.certify import certify
from jaxrl_recover.extraction.extract import extract
from jaxrl_recover.mdp.compare import Comparison, compare
from jaxrl_recover.mdp.evaluate import Value, evaluate
from jaxrl_recover.mdp.simulate import Paths, simulate
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.networks.activations import leaky_relu, monomial
from jaxrl_recover.networks.deep import Deep
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.networks.model import DeepNetwork, Network
from jaxrl_recover.numerics.chunks import Chunks
from jaxrl_recover.offline.logged import solve_logged
from jaxrl_recover.planning.objections import Objection
from jaxrl_recover.planning.plan import plan, plan_online
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.polynomials.dense import DensePolynomial, Polynomial
from jaxrl_recover.polynomials.low_rank import LowRank
from jaxrl_recover.polynomials.models import PowerSum, RidgePolynomial
from jaxrl_recover.polynomials.ridge import Ridge
from jaxrl_recover.recovery.decompose import Decomposition, decompose
from jaxrl_recover.recovery.family import Estimate, Family, Maximum, parameter_error
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.history import History
from jaxrl_recover.recovery.recover import recover, select
from jaxrl_recover.solving.backward.method import Backward
from jaxrl_recover.solving.method import Method, MethodState, Unsuitable
from jaxrl_recover.solving.pathwise.method import Pathwise
from jaxrl_recover.solving.result import Certificate, LoggedResult, SolveResult
from jaxrl_recover.solving.solve import solve
from jaxrl_recover.solving.tabular.method import Tabular
from jaxrl_recover.status import RecoveryError, RecoveryWarning, Status
from jaxrl_recover.storage.files import load, register, save
from jaxrl_recover.sweeping.sweep import sweep

__version__ = "0.3.0"

__all__ = [
    "Backward",
    "Ball",
    "Box",
    "Certificate",
    "Chunks",
    "Comparison",
    "Decomposition",
    "Deep",
    "DeepNetwork",
    "DensePolynomial",
    "Estimate",
    "Family",
    "Finite",
    "Fit",
    "History",
    "Integers",
    "LoggedResult",
    "LowRank",
    "Maximum",
    "Method",
    "MethodState",
    "Network",
    "Objection",
    "Paths",
    "Pathwise",
    "Plan",
    "Polynomial",
    "PowerSum",
    "RecoveryError",
    "RecoveryWarning",
    "Ridge",
    "RidgePolynomial",
    "Simulator",
    "SolveResult",
    "Status",
    "Tabular",
    "TwoLayer",
    "Unbounded",
    "Unsuitable",
    "Value",
    "abilities",
    "baselines",
    "certify",
    "compare",
    "convert",
    "decompose",
    "envs",
    "evaluate",
    "extract",
    "leaky_relu",
    "load",
    "monomial",
    "numerics",
    "parameter_error",
    "plan",
    "plan_online",
    "plot",
    "recover",
    "register",
    "save",
    "select",
    "simulate",
    "solve",
    "solve_logged",
    "stages",
    "sweep",
    "viol",
]
