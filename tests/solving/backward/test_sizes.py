import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxrl_recover as rr
from jaxrl_recover.solving.backward.backup import Backup
from jaxrl_recover.solving.backward.sizes import (
    Effort,
    ProblemSize,
    batch_size,
    economies,
    sizes_for,
)


@settings(max_examples=200)
@given(st.integers(8, 2000), st.integers(1, 300), st.floats(0, 6), st.booleans(), st.booleans())
def test_any_budget_from_the_stated_least_is_enough(horizon, actions, exponent, noisy, shared):
    problem = ProblemSize(horizon, actions, 2)
    budget = int(problem.least_budget * 10**exponent)
    batch = batch_size(problem, None, budget)
    *_, least = economies(Effort(4096, 50 if noisy else 1, 5, not noisy), False)
    sizes = sizes_for(least, batch, 0.5, shared and not noisy, True)
    rollouts = (9 + sizes.batches) * batch * horizon
    assert rollouts + Backup().steps(problem, sizes, horizon // 8) <= budget
    assert min(sizes.draws) >= 1 + noisy


def test_too_small_a_budget_is_refused_with_the_least():
    problem = ProblemSize(10, 2, 1)
    with pytest.raises(rr.Unsuitable, match="budget must be at least") as refusal:
        batch_size(problem, None, problem.least_budget - 1)
    assert refusal.value.least_budget == problem.least_budget


def test_samples_that_the_user_fixed_are_never_cut():
    assert {it.samples for it in economies(Effort(999, 50, 5, False), True)} == {999}
