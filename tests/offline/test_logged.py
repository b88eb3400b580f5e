import jax
import numpy as np
import pandas as pd
import pytest

import jaxrl_recover as rr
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


def test_episodes_that_end_by_choice_bring_no_fear_of_ending():
    """Stopping at place p earns 1 + 0.13 p, and going on leads to the next place."""
    places, stops = np.divmod(np.random.default_rng(0).integers(12, size=4000), 2)
    log = places, 2 * stops, stops * (1 + 0.13 * places), (places + 1) % 6, stops
    found = rr.solve_logged(KEY, *log, discount=0.92, width=8)
    worth = [max(0.92**k * (1 + 0.13 * (p + k)) for k in range(6 - p)) for p in range(6)]
    best = [found.q(0, place, found.policy(0, place)) for place in range(6)]
    np.testing.assert_allclose(best, worth, rtol=0.005)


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
