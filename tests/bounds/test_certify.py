import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxrl_recover as rr
from scripts.bench.decisions import Table
from tests.planning.stopping import assert_same
from tests.support import KEY

pytestmark = pytest.mark.optimized
BUDGET = 3_000_000


def small_table(seed=0, **changes):
    """Each state but the first masks one action, whose reward is NaN."""
    table, allowed = Table.random(seed, 6, 3, 4), np.arange(6)[:, None] % 3 != np.arange(3)
    allowed[0] = True
    rewards = np.where(allowed, table.rewards, np.nan)
    return table._replace(rewards=rewards, allowed=allowed, **{"discount": 0.9, **changes})


def look_up(entries, h, state):
    return entries[h, state]


def tabulated(entries):
    return Partial(look_up, jnp.asarray(entries))


FIRST_ALLOWED = tabulated(np.tile([0, 0, 0, 1, 0, 0], (4, 1)))


def certify(table, values, policy=FIRST_ALLOWED, key=KEY, **options):
    values = tabulated(values[:4])
    return rr.certify(key, table.simulator, policy, values=values, budget=BUDGET, **options)


@pytest.mark.parametrize("endless", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("no_rare_search")
def test_true_values_give_the_optimum_and_the_policys_own_return(endless):
    table = small_table(horizon=None, discount=0.6) if endless else small_table()
    values = table.values()
    values = values[[0] * 4] if endless else values
    found, earned = certify(table, values), table.values(FIRST_ALLOWED)[0, 0]
    assert abs(found.bound.mean - values[0, 0]) < 3 * found.bound.stderr + 0.01 < 0.1
    assert abs(found.value.mean - earned) < 3 * found.value.stderr < 0.01
    assert found.gap.mean == pytest.approx(found.bound.mean - found.value.mean)
    assert found.status == rr.Status.APPROXIMATE and found.steps <= BUDGET


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("spoil", ["zero", "negated", "noisy"])
@pytest.mark.usefixtures("no_rare_search")
def test_the_bound_holds_when_the_values_are_poor_on_purpose(seed, spoil):
    table = small_table(seed)
    true = table.values()
    noise = 3 * np.random.default_rng(seed).normal(size=true.shape)
    found = certify(table, {"zero": 0 * true, "negated": -true, "noisy": true + noise}[spoil])
    assert found.bound.mean > true[0, 0] - 2 * found.bound.stderr
    assert abs(found.value.mean - table.values(FIRST_ALLOWED)[0, 0]) < 4 * found.value.stderr


@pytest.mark.parametrize(
    "seed", [pytest.param(it, marks=pytest.mark.slow if it else pytest.mark.key) for it in range(6)]
)
@pytest.mark.usefixtures("no_rare_search")
def test_a_policy_is_certified_above_its_true_loss_and_not_below(seed):
    table, key = small_table(seed), jax.random.key(seed)
    true = table.values()
    loss = true[0, 0] - table.values(FIRST_ALLOWED)[0, 0]
    assert certify(table, true, key=key, epsilon=loss + 0.2).status == rr.Status.CERTIFIED == 11
    with pytest.warns(rr.RecoveryWarning, match="could not be certified"):
        refused = certify(table, true, key=key, epsilon=0.98 * loss)
    assert not refused.ok and refused.steps <= BUDGET and refused.gap.mean > 0.8 * loss


def walk(**changes):
    def step(key, h, place, move):
        return jnp.sin(3.0 * place + h) - 0.1 * move, place + move

    fields = {"horizon": 6, "actions": rr.Finite([-1, 0, 2]), "step": step}
    return rr.Simulator(**fields | {"reset": lambda key: 0} | changes)


@pytest.mark.slow
def test_a_loss_that_round_off_hides_is_not_certified():
    sim = walk(horizon=1, step=lambda key, h, place, move: (1.0 * move, place))
    with pytest.warns(rr.RecoveryWarning, match="could not be certified"):
        assert not certify_standing_still(sim, values=lambda h, state: 1e18, epsilon=1).ok


def certify_standing_still(sim, action=0, **options):
    policy, values = (lambda h, state: action), (lambda h, state: 0.0)
    return rr.certify(KEY, sim, policy, **{"values": values, "budget": 10**7, **options})


def test_without_noise_the_bound_is_the_best_of_all_sequences():
    moves = np.array(list(itertools.product([-1, 0, 2], repeat=6)))
    returns = np.sum(np.sin(3.0 * (moves.cumsum(1) - moves) + np.arange(6)) - 0.1 * moves, axis=1)
    found = certify_standing_still(walk())
    assert found.bound.mean == pytest.approx(returns.max())
    assert found.value.mean == pytest.approx(np.sin(np.arange(6)).sum())


@pytest.mark.parametrize(
    ("changes", "action", "cause"),
    [
        ({"actions": rr.Box(-1, 1), "step": lambda k, h, s, a: (a[0], s)}, [0.0], "continuous"),
        ({"horizon": 12, "step": lambda k, h, s, a: (0.0, 4 * s + a)}, 0, "too many to try"),
    ],
)
@pytest.mark.slow
def test_with_no_exact_inner_maximum_there_is_no_bound(changes, action, cause):
    with pytest.warns(rr.RecoveryWarning, match=cause):
        found = certify_standing_still(walk(**changes), action, epsilon=100)
    assert found.bound is found.gap is None and not found.ok and cause in found.no_bound


def test_randomness_from_outside_the_key_is_refused():
    rng = np.random.default_rng(0)
    while_traced = walk(step=lambda key, h, state, action: (rng.normal() * action, state))
    while_run = rr.envs.from_numpy(
        horizon=2,
        actions=rr.Finite([0, 1]),
        step=lambda own, h, states, actions: (np.random.default_rng().random(len(states)), states),
        reset=lambda own, n: np.zeros(n),
    )
    for sim in (while_traced, while_run):
        with pytest.raises(ValueError, match="randomness does not come from its key"):
            certify_standing_still(sim)


@pytest.fixture(scope="module", params=[rr.Tabular(), rr.Backward()], ids=["table", "networks"])
def solved(request):
    table = small_table()
    return table, rr.solve(
        KEY, table.simulator, epsilon=0.05, budget=2 * BUDGET, method=request.param
    )


@pytest.mark.slow
def test_solve_certifies_a_policy_that_keeps_to_the_mask(solved):
    table, result = solved
    best, earned = table.values()[0, 0], table.values(result.policy)[0, 0]
    result.check()
    assert result.status == rr.Status.CERTIFIED and best - earned < 0.01  # NaN if it is masked.
    assert result.bound.mean - result.value.mean < 0.05
    assert result.bound.mean + 3 * result.bound.stderr > best
    assert result.q(1, 4, 1) == -np.inf and result.predicted == pytest.approx(earned, abs=0.05)
    assert [line.split()[0] for line in repr(result).splitlines()] == [
        *("CERTIFIED", "value", "predicted", "bound", "gap", "sees", "steps", "method")
    ]


@pytest.mark.parametrize("method", [rr.Tabular(draws=1024), rr.Backward()], ids=["table", "nets"])
@pytest.mark.slow
@pytest.mark.usefixtures("no_rare_search")
def test_a_gap_out_of_reach_spends_more_and_resumes_to_the_same_result(method, tmp_path):
    def step(key, h, state, action):  # Only a tie leaves a table's gap open.
        return 1.0 * (jax.random.randint(key, (), -1, 3) == action) - ((action == 0) != h), state

    sim = walk(horizon=2, step=step) if isinstance(method, rr.Tabular) else small_table().simulator
    options = {"epsilon": 1e-6, "budget": 2 * BUDGET, "method": method}
    with pytest.warns(rr.RecoveryWarning, match="could not be certified"):
        first, again = (rr.solve(KEY, sim, **options, checkpoint=tmp_path / "run") for _ in "12")
    assert first.status == rr.Status.APPROXIMATE and first.gap.mean < 0.05
    assert len(first.looks) > 1 and first.steps <= 2 * BUDGET
    plain = rr.solve(KEY, sim, budget=2 * BUDGET, method=method)
    assert first.method == "Tabular" or plain.steps < first.steps
    assert_same(again, first)


@pytest.mark.slow
def test_a_saved_policy_asks_for_its_mask_by_name(solved, tmp_path):
    (table, result), path = solved, tmp_path / "result"
    rr.save(path, result)
    with pytest.raises(ValueError, match=r"load\(path, allowed=\.\.\.\)"):
        rr.load(path)
    loaded = rr.load(path, allowed=table.simulator.allowed)
    assert repr(loaded) == repr(result)
    np.testing.assert_array_equal(table.values(loaded.policy), table.values(result.policy))


@pytest.mark.slow
def test_a_state_with_nothing_allowed_is_named(solved):
    table, result = solved
    stuck = table._replace(allowed=table.allowed & (np.arange(6) != 2)[:, None]).simulator
    with pytest.raises(ValueError, match=r"permits no action at level 1, in the state 2"):
        rr.solve(KEY, stuck, epsilon=0.05, budget=2 * BUDGET)
    with pytest.raises(ValueError, match="permits no action at level 1"):
        rr.evaluate(KEY, stuck, FIRST_ALLOWED)
    reader = dataclasses.replace(result.policy.reader, allowed=stuck.allowed)
    with pytest.raises(ValueError, match="permits no action at level 3"):
        dataclasses.replace(result.policy, reader=reader)(3, 2)
    with pytest.raises(ValueError, match="an action that allowed masks, at level 1"):
        rr.evaluate(KEY, table.simulator, tabulated(0 * FIRST_ALLOWED.args[0]))


@pytest.mark.slow
def test_pictures_show_the_policy_its_value_and_the_interim_tests(solved):
    table, result = solved
    actions, values = (
        np.asarray(draw(result).collections[0].get_array()).T
        for draw in (rr.plot.policy, rr.plot.value)
    )
    assert actions[2].tolist() == [result.policy(2, state) for state in range(6)]
    np.testing.assert_allclose(values[1:], table.values()[1:], atol=0.15)
    ax = rr.plot.progress(result)
    assert rr.plot.progress(result, ax) is ax
    np.testing.assert_array_equal(ax.lines[-1].get_ydata(), result.looks[:, 2])
    with pytest.raises(ValueError, match="entries below 1"):
        rr.plot.policy(result, x=3)


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, rr.Backward()], ids=["table", "networks"])
@pytest.mark.usefixtures("no_rare_search")
def test_an_endless_problem_gets_a_stationary_policy(method):
    table = small_table(3, horizon=None, discount=0.7)
    result = rr.solve(KEY, table.simulator, epsilon=0.1, budget=10 * BUDGET, method=method)
    earned = table.values(result.policy)[0]
    np.testing.assert_allclose(earned, table.values()[0], rtol=0.005)
    assert result.ok and abs(result.value.mean - earned[0]) < 4 * result.value.stderr
    assert result.policy.horizon is None and result.policy(10**6, 1) == result.policy(0, 1)
