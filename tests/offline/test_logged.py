import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl_recover as rr
from jaxrl_recover.offline.logged import FittedQSettings, learn_from_log
from jaxrl_recover.offline.transitions import Log, episode_starts, read_log
from scripts.bench.decisions import Table
from tests.support import KEY

TABLE = Table.random(1, 6, 3, None)._replace(discount=0.7)
BEST = (TABLE.rewards + 0.7 * TABLE.moves @ TABLE.values()[0]).argmax(axis=1)
SUPPORTED = np.ones((6, 3), bool)
SUPPORTED[2, BEST[2]] = False


def log(count=4000):
    """The best action in state 2 is never tried."""
    rng = np.random.default_rng(0)
    states = rng.integers(6, size=count)
    actions = np.argmax(rng.uniform(size=(count, 3)) * SUPPORTED[states], axis=1)
    following = np.sum(rng.uniform(size=(count, 1)) > TABLE.moves[states, actions].cumsum(1), 1)
    columns = states, actions, TABLE.rewards[states, actions], following, np.zeros(count, bool)
    names = "observations", "actions", "rewards", "next_observations", "terminals"
    return pd.DataFrame(dict(zip(names, columns, strict=True)))


@pytest.fixture(scope="module")
def result():
    return rr.solve_logged(KEY, **dict(log().items()), discount=0.7, starts=[0], width=16)


@pytest.mark.key
def test_the_policy_is_the_best_that_the_log_supports(result):
    best = TABLE._replace(allowed=SUPPORTED).values()[0]
    np.testing.assert_allclose(TABLE.values(result.policy)[0], best, rtol=0.01)
    assert abs(result.value.mean - best[0]) < 4 * result.value.stderr < 0.2
    assert result.q(0, 0, result.policy(0, 0)) == pytest.approx(best[0], abs=0.1)
    assert not result.ok and result.bound is None


def test_thin_coverage_is_reported(result):
    np.testing.assert_array_equal(result.thin, log().observations == 2)
    counts = jax.vmap(result.policy.coverage)(np.array([0, 1, 2, 3, 4, 5, 50]))
    np.testing.assert_array_equal(counts > 0, [*SUPPORTED, [False] * 3])
    assert "of the logged states have an action hardly tried" in repr(result)


def test_it_saves_and_loads_with_nothing_else(result, tmp_path):
    rr.save(tmp_path / "result", result)
    loaded = rr.load(tmp_path / "result")
    assert repr(loaded) == repr(result) and loaded.q(0, 3, 1) == result.q(0, 3, 1)


@pytest.mark.slow
def test_episodes_that_end_by_choice_bring_no_fear_of_ending():
    """Stopping at place p earns 1 + 0.13 p, and going on leads to the next place."""
    places, stops = np.divmod(np.random.default_rng(0).integers(12, size=4000), 2)
    log = places, 2 * stops, stops * (1 + 0.13 * places), (places + 1) % 6, stops
    found = rr.solve_logged(KEY, *log, discount=0.92, width=8)
    worth = [max(0.92**k * (1 + 0.13 * (p + k)) for k in range(6 - p)) for p in range(6)]
    best = [found.q(0, place, found.policy(0, place)) for place in range(6)]
    np.testing.assert_allclose(best, worth, rtol=0.005)


@pytest.mark.parametrize(
    ("places", "following", "ended", "begins"),
    [
        ([0, 1, 2, 5, 6, 7], [1, 2, 3, 6, 7, 8], [0, 0, 0, 0, 0, 0], [0, 3]),
        ([0, 1, 2, 5, 6, 7], [1, 2, 5, 6, 7, 0], [0, 0, 1, 0, 0, 1], [0, 3]),
        ([0, 0, 1, 0, 0, 1], [9, 1, 9, 9, 1, 9], [1, 0, 1, 1, 0, 1], [0, 1, 3, 4]),
        ([2, 0, 6, 1, 7, 5], [3, 1, 7, 2, 8, 6], [0, 0, 0, 0, 1, 0], range(6)),
    ],
    ids=["time limit", "reset at once", "short episodes", "shuffled"],
)
def test_the_episodes_starts_are_found(places, following, ended, begins):
    seen, after, zeros = np.c_[places], np.c_[following], np.zeros(6)
    found = episode_starts(Log(seen, zeros, zeros, after, np.array(ended, bool)))
    assert np.flatnonzero(found).tolist() == list(begins)


def test_an_action_that_was_never_tried_is_given_the_lowest_return(result):
    lowest = min(log().rewards.min(), 0) / 0.3
    assert result.q(0, 2, BEST[2]) == result.q(0, 50, 0) == pytest.approx(lowest)


@pytest.mark.slow
def test_a_call_with_no_answer_raises_or_gives_none(result):
    for call in (result.policy, lambda _, it: result.policy.coverage(it)):
        with pytest.raises(ValueError, match="NaN or infinite"):
            call(0, np.nan)
    with pytest.raises(ValueError, match="must be one of actions"):
        result.q(0, 1, 3)
    assert jax.jit(result.policy)(0, np.nan) not in (0, 1, 2)
    assert np.isnan(jax.jit(result.q)(0, 1, 3))


SKU = 20240101  # float32 cannot tell it from its neighbours.


@pytest.fixture(scope="module")
def expert():
    """It steers a wobble to 0 and never falls, so all rewards are alike and Q is flat."""
    rng = np.random.default_rng(0)
    seen = [rng.normal(size=(10, 2)) / 4]
    for _ in range(100):
        seen.append(wobble(seen[-1], seen[-1].sum(axis=1) > 0) + rng.normal(size=(10, 2)) / 50)
    now, after = (
        pd.DataFrame(np.concatenate(np.stack(it, axis=1)), columns=["tilt", "spin"])
        for it in (seen[:-1], seen[1:])
    )
    pushes = (SKU + 1.0 * (now.tilt + now.spin > 0)).tolist()
    rest = np.ones(1000), after[["spin", "tilt"]], np.zeros(1000, bool)
    with jax.enable_x64(False):
        return rr.solve_logged(KEY, now, pushes, *rest, discount=0.5, width=4)


def wobble(states, left):
    tilt, spin = states.T
    return np.column_stack([tilt + 0.1 * spin, spin + 0.1 * tilt + 0.1 - 0.2 * left])


@pytest.mark.slow
@jax.enable_x64(False)
def test_an_expert_is_copied(expert):
    states = np.random.default_rng(1).normal(size=(20, 2)) / 8
    act = jax.jit(jax.vmap(expert.policy, (None, 0)))
    for _ in range(300):
        states = wobble(states, np.asarray(act(0, states)) - SKU)
    assert np.abs(states).max() < 0.3
    assert expert.value.mean == pytest.approx(2, abs=0.05)
    assert expert.q(0, [0.0, 0.1], SKU + 1.0) == pytest.approx(2, abs=0.05)
    assert expert.q(0, [0.0, 0.1], SKU) == 0


@pytest.mark.slow
@jax.enable_x64(False)
def test_columns_are_matched_by_name_also_after_loading(expert, tmp_path):
    rr.save(tmp_path / "expert", expert)
    row = {"spin": 0.1, "note": 9.0, "tilt": -0.02}
    for policy in (expert.policy, rr.load(tmp_path / "expert").policy):
        for seen in (row, pd.Series(row), pd.DataFrame([row])):
            assert int(policy(0, seen)) == SKU + 1
            assert policy.q(0, seen, SKU + 1) == policy.q(0, [-0.02, 0.1], SKU + 1)
            np.testing.assert_array_equal(policy.coverage(seen), policy.coverage([-0.02, 0.1]))
        with pytest.raises(ValueError, match=r"lacks the columns \['tilt'\]"):
            policy(0, {"spin": 0.1, "roll": 0.0})


@pytest.mark.slow
@jax.enable_x64(False)
def test_a_frame_is_a_batch(expert):
    seen = pd.DataFrame({"spin": [0.1, -0.1, 0.2], "note": list("abc"), "tilt": [0.0, 0.02, -0.1]})
    pushes, rows = [SKU + 1, SKU, SKU + 1], seen[["tilt", "spin"]].to_numpy()
    for given in (seen, rows, rows.tolist(), dict(seen.items())):
        assert expert.policy(0, given).tolist() == pushes
    each = [expert.q(0, row, push) for row, push in zip(rows, pushes, strict=True)]
    np.testing.assert_allclose(expert.q(0, seen, pd.Series(pushes, dtype=float)), each, rtol=1e-5)
    assert expert.policy.coverage(seen).shape == (3, 2)
    assert list(expert.table(0, seen)) == ["tilt", "spin", "action", "value"]


@pytest.mark.slow
def test_one_column_is_a_batch_and_the_table_lists_the_logged_states(result):
    found, each = result.table(), [result.policy(0, it) for it in range(6)]
    assert found.observation.tolist() == list(range(6)) and found.action.tolist() == each
    for given in (range(6), np.arange(6)[:, None], found.observation, found):
        assert result.policy(0, given).tolist() == each
    np.testing.assert_allclose(result.q(0, found, found), found.value)


@pytest.mark.slow
def test_a_table_is_copied_and_nothing_is_promised_beyond_its_end():
    """Each episode walks from 0 to 100, where time runs out, by actions that follow no pattern."""
    places, table = np.arange(1000) % 100, np.random.default_rng(0).integers(2, size=100)
    log = places, table[places], np.ones(1000), places + 1, np.zeros(1000, bool)
    found = rr.solve_logged(KEY, *log, discount=0.7, starts=[98], width=4)
    assert [found.policy(0, it) for it in range(100)] == table.tolist()
    assert found.value.mean == pytest.approx(1 + 0.7)
    assert found.q(0, 98, table[98]) == pytest.approx(1 + 0.7, abs=0.01)


@pytest.mark.slow
def test_q_has_the_tail_of_a_long_horizon():
    checked, settings = read_log(**dict(log().items())), FittedQSettings(iterations=(20, 20))
    found = learn_from_log(KEY, checked, 0.999, np.zeros((1, 1)), 16, settings)
    value = np.zeros(6)
    for _ in range(10_000):
        value = np.where(SUPPORTED, TABLE.rewards + 0.999 * TABLE.moves @ value, -np.inf).max(
            axis=1
        )
    assert found.q(0, 0, found.policy(0, 0)) == pytest.approx(value[0], rel=0.05)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": np.zeros(199)}, "observations 200, actions 200, rewards 199"),
        ({"rewards": np.where(np.arange(200) == 17, np.nan, 0)}, "rewards holds NaN .* row 17"),
        ({"next_observations": np.zeros((200, 2))}, r"must have shape \(200, 1\)"),
        ({"actions": np.arange(200) / 7}, "Round continuous ones"),
        ({"actions": log(200).actions[::-1]}, "index in different orders"),
        ({"terminals": np.arange(200)}, "true or false, got 2 in row 2"),
        ({"discount": 1}, "no logged episode ends"),
        ({"discount": 0}, r"in \(0, 1\]"),
        ({"starts": [np.nan]}, "starts must be finite"),
    ],
)
def test_a_bad_log_names_its_fault(changes, message):
    with pytest.raises(ValueError, match=message):
        rr.solve_logged(KEY, **dict(log(200).items()) | {"discount": 0.9} | changes)
