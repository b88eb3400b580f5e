"""`Pathwise` through `solve`, against Riccati and closed forms."""

import dataclasses
import warnings

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from jaxrl_recover.mdp.snapshot import snapshot
from jaxrl_recover.solving.doubts import Doubt
from jaxrl_recover.solving.pathwise.settings import Sizing
from tests.support import KEY, compilations

HORIZON, DIM, NOISE = 4, 4, 0.3
QUICK = rr.Pathwise(width=8, batch=48, cycles=2)


def steer(fee, drift, key, h, state, push):
    x = state["x"]
    cost = x @ x + push @ push + fee * jnp.sum(push > 0, dtype=push.dtype)
    later = drift * x + push + NOISE * jax.random.normal(key, (DIM,))
    return -cost, {"x": later, "count": state["count"] + 1}


def start(key):
    return {"x": jax.random.normal(key, (DIM,)), "count": 0}


def regulator(fee=0.0, drift=1.0):
    """Its box is a hundred times too wide. With a fee, a push has a fixed cost."""
    actions = rr.Box(-300 * jnp.ones(DIM), 300)
    step = Partial(steer, jnp.asarray(fee, float), jnp.asarray(drift, float))
    return rr.Simulator(horizon=HORIZON, actions=actions, step=step, reset=start)


def riccati(h):
    """Return the curvature and the constant of the cost from level h on."""
    curvature = constant = 0.0
    for _ in range(HORIZON - h):
        constant += DIM * NOISE**2 * curvature
        curvature = 1 + curvature / (1 + curvature)
    return curvature, constant


def best_push(h, state):
    later = jnp.array([riccati(level + 1)[0] for level in range(HORIZON)])[h]
    return -later / (1 + later) * state["x"]


def loss(sim, policy):
    ours, best = (rr.evaluate(KEY, sim, it, 4000).mean for it in (policy, best_push))
    return float(ours / best - 1)


@pytest.fixture(scope="module")
def solved(tmp_path_factory):
    path = tmp_path_factory.mktemp("run") / "checkpoint"
    return rr.solve(KEY, regulator(), method=QUICK, checkpoint=path), path


@pytest.mark.key
def test_a_regulator_matches_riccati_and_is_truly_reported(solved):
    result, (curvature, constant) = solved[0], riccati(0)
    optimum = -DIM * curvature - constant
    assert (result.method, result.doubts) == ("Pathwise", ())
    assert loss(regulator(), result.policy) < 0.003
    assert abs(result.value.mean - optimum) < 4 * result.value.stderr + 0.003 * abs(optimum)
    assert result.predicted == pytest.approx(optimum, rel=0.05)


@pytest.mark.slow
def test_q_is_near_riccatis_and_peaks_at_the_policys_action(solved):
    result, (curvature, constant) = solved[0], riccati(2)
    x, pushes = jnp.array([1.0, -0.5, 0.3, 0.8]), 0.5 * jax.random.normal(KEY, (32, DIM))
    state = {"x": x, "count": 1}
    found = jax.vmap(lambda push: result.q(1, state, push))(pushes)
    later = curvature * (jnp.sum((x + pushes) ** 2, 1) + DIM * NOISE**2) + constant
    np.testing.assert_allclose(found, -x @ x - jnp.sum(pushes**2, 1) - later, rtol=0.25)
    assert result.q(1, state, result.policy(1, state)) > found.max()


@pytest.mark.slow
def test_it_saves_exports_and_plots(solved, tmp_path):
    result, state = solved[0], {"x": jnp.arange(4.0), "count": jnp.asarray(2)}
    rr.save(tmp_path / "result", result)
    loaded, action = rr.load(tmp_path / "result"), result.policy(2, state)
    np.testing.assert_allclose(loaded.q(2, state, 0 * action), result.q(2, state, 0 * action))
    exported = jax.export.export(jax.jit(loaded.policy))(jnp.int32(2), state)
    np.testing.assert_allclose(exported.call(jnp.int32(2), state), action, rtol=1e-9)
    assert rr.plot.policy(result, x=1, y=2).has_data() and rr.plot.value(result).has_data()


@pytest.mark.slow
def test_its_table_has_riccatis_pushes_also_after_loading(solved, tmp_path):
    rr.save(tmp_path / "result", solved[0])
    found, gain = rr.load(tmp_path / "result").table(1), 1 - 1 / (1 + riccati(2)[0])
    assert len(found) == 100 and set(found["count"]) == {1}
    x, pushes = (found.filter(like=it).to_numpy() for it in ("x[", "action["))
    assert np.abs(pushes + gain * x).mean() < 0.05
    np.testing.assert_allclose(solved[0].q(1, found, found), found.value)


@pytest.mark.slow
def test_a_run_that_ran_out_of_time_is_in_doubt_and_resumes_to_the_same_result(solved, tmp_path):
    options = {"method": QUICK, "checkpoint": tmp_path / "checkpoint"}
    with pytest.warns(rr.RecoveryWarning, match="still improving"):
        rr.solve(KEY, regulator(), seconds=1e-3, **options)
    resumed = rr.solve(KEY, regulator(), **options)
    chex.assert_trees_all_equal(resumed.policy.actor, solved[0].policy.actor)


@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.slow
def test_a_budget_is_kept_or_refused():
    assert rr.solve(KEY, regulator(), method=QUICK, budget=500_000).steps <= 500_000
    with pytest.raises(ValueError, match=r"budget must be at least about [\d,]+ steps"):
        rr.solve(KEY, regulator(), method=QUICK, budget=2000)


@pytest.mark.slow
def test_a_rule_or_a_result_given_as_start_is_where_training_begins(solved):
    sim, states = regulator(), jax.vmap(start)(jax.random.split(KEY, 64))
    narrow = dataclasses.replace(sim, actions=rr.Box(-3 * jnp.ones(DIM), 3))
    narrow, sim = (snapshot(it, float) for it in (narrow, sim))  # As `solve` does.

    def distance(method):
        policy = method.policies(narrow, method.init(KEY, narrow, best_push))[0]
        return jnp.abs(policy(0, states) - best_push(0, states)).mean()

    assert (
        distance(QUICK)
        < 0.15
        < 0.4
        < distance(dataclasses.replace(QUICK, sizing=Sizing(imitation=0)))
    )
    resumed = QUICK.policies(sim, QUICK.init(KEY, sim, solved[0].policy))[0]
    chex.assert_trees_all_equal(resumed.actor, solved[0].policy.actor)


@pytest.mark.slow
def test_step_is_pure_under_jit_and_vmap():
    sim, keys = snapshot(regulator(), float), jax.random.split(KEY, 2)
    state = QUICK.init(KEY, sim, None)
    stacked = jax.jit(jax.vmap(lambda key: QUICK.step(key, sim, state)))(keys)
    alone = QUICK.step(keys[1], sim, state)
    assert stacked.steps.tolist() == [alone.steps] * 2
    first, second = stacked.work.actor_state.actor.outputs.scale
    np.testing.assert_allclose(second, alone.work.actor_state.actor.outputs.scale, rtol=0.3)
    assert np.all(first != second)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The result is in doubt")
def test_a_sweep_trains_all_its_problems_in_one_program():
    def solve(key, drift):
        return rr.solve(key, regulator(drift=drift), method=dataclasses.replace(QUICK, cycles=1))

    drifts, state = np.array([0.5, 1.0, -1.0]), {"x": jnp.ones(DIM), "count": HORIZON - 2}
    with compilations() as names:
        results = rr.sweep(KEY, solve, drifts, chunk=3)
    assert names.count("_vmapped") == 1
    # By Riccati's recursion, the last push that matters takes away half of the next state.
    pushes = jax.vmap(lambda result: result.policy(HORIZON - 2, state).mean())(results)
    np.testing.assert_allclose(pushes, -drifts / 2, atol=0.06)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_fixed_cost_is_noticed_and_differences_avoid_it():
    """The gradient knows nothing of the fee, which makes a push up hardly ever pay."""
    sim = dataclasses.replace(regulator(3.0), actions=rr.Box(-3 * jnp.ones(DIM), 3))
    with pytest.warns(rr.RecoveryWarning, match="The return jumps"):
        result = rr.solve(KEY, sim, method=rr.Pathwise())
    only_down = rr.evaluate(KEY, sim, lambda h, it: jnp.minimum(best_push(h, it), 0), 4000)
    assert result.doubt_flags & Doubt.JUMPS
    assert rr.evaluate(KEY, sim, result.policy, 4000).mean > 1.02 * only_down.mean


@pytest.mark.slow
def test_a_rare_loss_is_insured_against():
    """Full cover costs 1, and without it the mean loss is 5."""

    def step(key, h, state, cover):
        struck = jax.random.bernoulli(key, 1e-4, (DIM,))
        return jnp.sum(10 - cover - 5e4 * struck * (1 - cover)), state

    sim = rr.Simulator(horizon=3, actions=rr.Box(jnp.zeros(DIM), 1), step=step, reset=lambda _: 0.0)
    with warnings.catch_warnings(action="ignore"):  # The best policy is a constant.
        result = rr.solve(KEY, sim)
    assert min(result.policy(h, 0.0).min() for h in range(3)) > 0.98


@pytest.mark.slow
def test_a_host_simulator_is_solved_by_differences():
    sim = rr.envs.from_numpy(
        horizon=2,
        actions=rr.Ball(DIM, 3.0),
        step=lambda rng, h, x, push: (-np.sum((x - push) ** 2, axis=1) - 1, x),
        reset=lambda rng, n: rng.uniform(-1, 1, (n, DIM)),
    )
    result = rr.solve(KEY, sim, method=QUICK)
    assert result.value.mean == pytest.approx(-2, rel=0.02) and result.steps <= sim.default_budget


@pytest.mark.slow
def test_an_endless_problem_with_limits_matches_brock_and_mirman_in_float32():
    """Consumption is a fixed share of output. Its utility is -inf at the lower limit."""
    power, discount = 0.4, 0.999

    def grow(key, h, output, eaten):
        return jnp.log(eaten[0]), 100 * (output - eaten[0]) ** power * jax.random.lognormal(
            key, 0.1
        )

    with jax.enable_x64(False):
        sim = rr.Simulator(
            discount=discount,
            actions=rr.Box(0, 1e6),
            step=grow,
            reset=lambda key: 1000.0,
            limits=lambda h, output: (0, output),
        )
        result = rr.solve(KEY, sim, method=QUICK)
        assert result.policy(0, 1200.0)[0] == pytest.approx(1200 * (1 - power * discount), rel=0.03)
        assert result.predicted == pytest.approx(float(result.value.mean), rel=0.01)


@pytest.mark.slow
def test_whole_orders_along_a_chain_match_clark_and_scarf():
    problem = rr.envs.serial_chain((2, 1), holding=(1, 0.5), demand="poisson")
    result = rr.solve(KEY, problem.simulator, method=dataclasses.replace(QUICK, width=16))
    assert problem.value(result.policy, KEY, 8).mean > 1.01 * problem.optimal_return
    order = result.policy(0, (jnp.array([-20, 0]), jnp.array([3])))
    assert jnp.issubdtype(order.dtype, jnp.integer) and order[0] == 3
