"""Each reference is checked against a published figure, and against playing its policy."""

from functools import partial

import numpy as np
import pytest

import jaxrl_recover as rr
from tests.support import KEY

CLARK_SCARF = {(1, 4): 6.899, (2, 19): 10.670, (3, 9): 10.037, (4, 39): 13.910}


@pytest.mark.parametrize(("lead", "backlog"), CLARK_SCARF)
def test_the_serial_chain_has_its_published_cost(lead, backlog):
    problem = rr.envs.serial_chain((lead, 3, 4, 2), backlog=backlog)
    assert -problem.optimal_return == pytest.approx(CLARK_SCARF[lead, backlog], abs=1e-3)


@pytest.mark.optimized
@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "episodes"),
    [
        (partial(rr.envs.serial_chain, (2, 1), holding=(1, 0.5)), 16),
        (partial(rr.envs.serial_chain, demand="poisson"), 16),
        (partial(rr.envs.cross_dock, 3, lead=2), 16),
        (partial(rr.envs.noisy_lqr, KEY, 6, 2, horizon=5), 4000),
        (rr.envs.savings, 2000),
        (rr.envs.hedging, 4000),
        (partial(rr.envs.battery, limits=False), 4000),
    ],
)
def test_the_optimal_policy_earns_the_optimal_return(build, episodes):
    problem = build()
    value = rr.evaluate(
        KEY, problem.relaxation or problem.simulator, problem.optimal_policy, episodes
    )
    assert abs(value.mean - problem.optimal_return) < 4 * value.stderr < 0.04 * abs(value.mean)


@pytest.mark.slow
def test_the_goal_is_scored_exactly_and_a_paired_score_has_no_error_at_the_optimum():
    goal, chain = rr.envs.savings_goal(), rr.envs.serial_chain((2, 1), holding=(1, 0.5))
    assert goal.value(goal.optimal_policy, KEY).mean == pytest.approx(-1.514, abs=1e-3)
    wealths = 55 * np.array([1.14**3, 1.14**2 * 1.12, 1.14 * 1.12**2, 1.12**3]) - 80
    bonds = np.minimum(wealths, 4 * wealths) @ [1, 3, 3, 1] / 8
    assert goal.value(lambda h, wealth: [0.0], KEY).mean == pytest.approx(bonds)
    value = chain.value(chain.optimal_policy, KEY, 2)
    assert (value.mean, value.stderr) == (chain.optimal_return, 0)


def test_bad_constants_are_named():
    with pytest.raises(ValueError, match="holding must fall"):
        rr.envs.serial_chain(holding=(1, 2, 3, 4))
    with pytest.raises(ValueError, match="stores must be"):
        rr.envs.cross_dock(0)
