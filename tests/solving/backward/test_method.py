import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.solving.backward.backup import Backup
from jaxrl_recover.solving.backward.regression import PassSettings
from jaxrl_recover.solving.backward.states import StateSampler
from jaxrl_recover.solving.method import Score
from tests.counting import host_reads
from tests.solving.backward.support import simulator
from tests.support import KEY

SMALL = rr.Backward(width=8, samples=256, passes=1)
AT_ZERO = Partial(lambda key: 0)


def finish(method, sim, state):
    """Yield each state. Every pass's first policy counts as the best."""
    while not state.done:
        state = method.step(KEY, sim, state)
        if state.ready:
            scores = (*state.scores, Score(0.0, 1.0, 1.0, 0.1))
            state = state._replace(best=method.policies(sim, state)[0], scores=scores)
        yield state


def policy_of(method, sim):
    return list(finish(method, sim, method.init(KEY, sim, None)))[-1].best


def line(reward, **options):
    def step(key, h, x, move):
        return reward(h, x, move), jnp.clip(x + move / 4, -2, 2)

    return simulator(step, lambda key: jax.random.uniform(key, minval=-2, maxval=2), **options)


@pytest.fixture(scope="module")
def homing():
    return line(lambda h, x, move: -jnp.abs(x), horizon=16)


@pytest.mark.slow
def test_a_resumed_run_is_identical_and_policies_come_at_any_time(homing):
    method = dataclasses.replace(SMALL, passes=2, budget=50_000)
    first = method.init(KEY, homing, lambda h, x: 0.0)
    assert method.policies(homing, first) == []
    *states, last = finish(method, homing, first)
    assert 0 < states[0].work.present.fitted < 16 and last.steps <= 50_000
    assert method.policies(homing, states[0])[0](0, 0.0) in (-1, 0, 1)
    for saved in states:
        fresh = jax.tree.structure(method.init(KEY, homing, lambda h, x: 0.0).work)
        work = jax.tree.unflatten(fresh, jax.tree.leaves(saved.work))
        *_, resumed = finish(method, homing, saved._replace(work=work))
        assert resumed.steps == last.steps
        jax.tree.map(np.testing.assert_array_equal, resumed.best.levels, last.best.levels)


def test_the_host_reads_once_for_all_the_levels_of_a_step(homing):
    method = dataclasses.replace(SMALL, passes=2, budget=50_000)
    first = method.step(KEY, homing, method.init(KEY, homing, lambda h, x: 0.0))
    passes, present = first.work
    with host_reads() as reads:
        later = passes.advance(present, PassSettings(slip=0.3), 1.0)
    assert later.fitted - present.fitted > 8 and len(reads) <= 2, reads


@pytest.mark.slow
def test_a_label_that_is_not_finite_names_its_level_and_action():
    # No random episode goes right on all of the first 15 levels, and a policy that is given does.
    sim = simulator(
        lambda key, h, x, a: (jnp.where((x > 14) & (a == 0), jnp.nan, a), x + a), horizon=16
    )
    method = dataclasses.replace(SMALL, states=StateSampler(exploration=0, persistence=False))
    with pytest.raises(ValueError, match=r"near level \d+, for the action 0"):
        list(finish(method, sim, method.init(KEY, sim, lambda h, x: 1.0)))


@pytest.mark.slow
def test_a_cautious_pass_reports_what_its_policy_earns(homing):
    method = rr.Backward(width=32, samples=1024, passes=2)
    policy = next(
        it.best for it in finish(method, homing, method.init(KEY, homing, None)) if it.best
    )
    earned = float(rr.evaluate(KEY, homing, policy).mean)
    assert policy.values(0, jnp.linspace(-2, 2, 99)).mean() == pytest.approx(earned, rel=0.05)


@pytest.mark.slow
def test_a_reward_on_one_level_is_not_lost_under_a_budget():
    sim = line(lambda h, x, move: 9.0 * (h == 9) * (x > 1.9) * move - 0.1 * move**2, horizon=16)
    policy = policy_of(dataclasses.replace(SMALL, budget=20_000), sim)
    assert policy(9, 2.0) == policy(8, 1.7) == 1 and policy(13, 2.0) == 0


@pytest.mark.slow
def test_a_reward_on_one_of_many_levels_is_not_averaged_away():
    sim = line(lambda h, x, move: 0.3 * (h == 40) * move - 0.1 * move**2, horizon=100)
    policy = policy_of(dataclasses.replace(SMALL, budget=100_000), sim)
    assert [policy(h, 0.0) for h in (39, 40, 41)] == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(("delay", "levels"), [(3, 16), (25, 41)])
def test_an_endless_problem_is_planned_past_a_late_prize(delay, levels):
    def step(prize, delay, key, h, age, wait):
        return prize * (age == delay), age + 1

    sim = simulator(Partial(step, 0.7**-delay, delay), AT_ZERO, [0, 1], None, discount=0.7)
    assert SMALL.init(KEY, sim, None).work.passes.horizon == levels


@pytest.mark.slow
@pytest.mark.parametrize("noisy", [False, True])
def test_every_step_of_a_host_is_counted_at_the_least_budget(noisy):
    taken = []

    def step(rng, h, x, move):
        taken.append(len(x))
        return -np.abs(x), x + move + noisy * rng.normal(size=len(x))

    options = {"reset": lambda rng, n: np.zeros(n), "stochastic": noisy}
    sim = rr.envs.from_numpy(horizon=8, actions=rr.Finite([-1.0, 1.0]), step=step, **options)
    with pytest.raises(rr.Unsuitable) as refusal:
        rr.Backward(budget=1).init(KEY, sim, None)
    taken.clear()
    method = rr.Backward(budget=refusal.value.least_budget)
    *_, state = finish(method, sim, method.init(KEY, sim, None))
    assert sum(taken) == state.steps <= method.budget


@pytest.mark.slow
def test_an_endless_value_includes_its_tail():
    def step(key, h, owned, buy):
        return 1.0 * owned - 750.0 * buy * (1 - owned), jnp.maximum(owned, buy)

    policy = policy_of(SMALL, simulator(step, lambda key: 0, [0, 1], None, discount=0.999))
    assert policy(0, 0) == 1 and policy.q(0, 1, 0) == pytest.approx(1000, rel=0.01)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": None, "average": True}, "average"),
        ({"actions": rr.Unbounded(1)}, "Box or Ball"),
        ({"actions": rr.Finite(range(5000))}, "at most 4,096"),
        ({"horizon": 10**7}, "horizon times the numbers"),
    ],
)
def test_other_problems_are_refused_by_name(changes, message):
    sim = dataclasses.replace(simulator(lambda key, h, x, a: (x, x)), **changes)
    with pytest.raises(rr.Unsuitable, match=message):
        SMALL.init(KEY, sim, None)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (rr.Backward, {"width": 129}, "width must be at most 128"),
        (rr.Backward, {"samples": 0}, "samples must be at least 1"),
        (rr.Backward, {"slip": 2}, "slip must be a number from 0 to 1"),
        (Backup, {"draws": 1}, "draws must be at least 2"),
    ],
)
def test_bad_settings_are_refused(kind, settings, message):
    with pytest.raises(ValueError, match=message):
        kind(**settings)
