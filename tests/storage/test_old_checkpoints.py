"""A checkpoint that `solve` wrote in format 2 gives up its best policy, and only to its problem."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.mdp.simulator import find_signature
from jaxrl_recover.solving.method import Unsuitable
from jaxrl_recover.solving.old_checkpoint import best_old_policy
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.old_features import likely_features
from jaxrl_recover.storage.old_solve import OldSolve
from tests.storage import released_2 as calls
from tests.storage.old_files import assert_acts_alike, copy_of
from tests.storage.released_2 import DATA, KEY, OPTIONS, PROBLEMS

pytestmark = pytest.mark.filterwarnings("ignore:The result is in doubt")


def path_of(name):
    return DATA / f"checkpoint_{name}.safetensors"


def best_policy(name, sim, key=KEY):
    store = Checkpoint(path_of(name), "solving checkpoint")
    assert store.is_old_solve
    return best_old_policy(store, sim, find_signature(sim, jax.numpy.zeros(()).dtype), key, None)


@pytest.mark.parametrize("name", PROBLEMS)
@pytest.mark.slow
def test_the_best_policy_acts_as_it_did(name):
    make, states, x64 = PROBLEMS[name]
    with jax.enable_x64(x64):
        sim = make()
        saved = rr.load(DATA / f"solve_{name}.safetensors", simulator=sim)
        policy, steps = best_policy(name, sim)
        assert {it: getattr(policy.features, it) for it in saved["view"]} == saved["view"]
        assert_acts_alike(calls.record(policy, sim, states), saved["checkpoint's behaviour"])
        before = rr.load(path_of(name))["position"]["steps"]
    assert before < steps < 1.3 * before


def test_there_is_no_policy_until_a_pass_has_ended():
    assert best_policy("first_pass", calls.shelf()) is None


@pytest.mark.slow
def test_other_draws_than_the_saved_ones_still_recognise_the_simulator(monkeypatch):
    monkeypatch.setattr(OldSolve, "episode_keys", lambda old, key: [jax.random.split(key)])
    assert best_policy("table", calls.shelf())[0].features.listed == (1,)
    with pytest.raises(ValueError, match="another simulator"):
        best_policy("table", calls.shelf(price=4.0))


@pytest.mark.parametrize(
    ("key", "changes", "cause"),
    [
        (1, {}, "key was"),
        (0, {"horizon": 5}, "horizon was 4, and is now 5"),
        (0, {"horizon": None, "discount": 0.5}, "horizon was 4, and is now None"),
        (0, {"discount": 0.9}, "discount was 1.0"),
        (0, {"actions": rr.Finite([0, 1, 3])}, "other actions"),
        (0, {"observe": None}, "another simulator"),
        (0, {"step": calls.shelf(price=3.02).step}, "another simulator"),
    ],
)
@pytest.mark.slow
def test_another_problem_is_refused(key, changes, cause):
    with pytest.raises(ValueError, match=f"{cause}.*left as it was"):
        best_policy("table", dataclasses.replace(calls.shelf(), **changes), jax.random.key(key))


@functools.cache
def old_value():
    return rr.evaluate(KEY, calls.shelf(), best_policy("table", calls.shelf())[0], 4000)


def assert_at_least_as_good(result, sim):
    old, new = old_value(), rr.evaluate(KEY, sim, result.policy, 4000)
    assert new.mean >= old.mean - 2 * old.stderr


@pytest.mark.slow
def test_solve_resumes_from_the_best_policy_and_then_from_its_own_file(tmp_path):
    path, sim = copy_of("checkpoint_table", tmp_path), calls.shelf()
    with pytest.raises(ValueError, match="another simulator"):
        rr.solve(KEY, calls.shelf(price=4.0), **OPTIONS, checkpoint=path)
    with pytest.raises(ValueError, match="larger budget"):
        rr.solve(KEY, sim, **OPTIONS | {"budget": 90_000}, checkpoint=path)
    assert path.read_bytes() == path_of("table").read_bytes()

    spent = rr.load(path)["position"]["steps"]
    result = rr.solve(KEY, sim, **OPTIONS, checkpoint=path)
    assert spent < result.steps <= OPTIONS["budget"] and result.method == "Backward"
    assert_at_least_as_good(result, sim)
    first = rr.load(path, simulator=sim)["position"]["warm_start"]["policy"]
    np.testing.assert_array_equal(first.levels.knee, best_policy("table", sim)[0].levels.knee)
    again = rr.solve(KEY, sim, **OPTIONS, checkpoint=path)
    assert (again.value.mean, again.steps) == (result.value.mean, result.steps)


class Unaffordable(rr.Backward):
    def init(self, key, sim, start):
        raise Unsuitable("what is left of the budget pays for no pass")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("first_pass", OPTIONS),
        ("table", {"budget": 3_000_000}),
        ("table", OPTIONS | {"samples": 4096}),
        ("table", {"budget": 100_000, "method": Unaffordable()}),
        ("table", {"budget": 100_000, "method": Unaffordable(), "start": lambda h, state: 0}),
    ],
)
def test_solve_takes_an_old_file_with_other_options(name, options, tmp_path):
    sim, path = calls.shelf(), copy_of(f"checkpoint_{name}", tmp_path)
    result = rr.solve(KEY, sim, **options, checkpoint=path)
    assert result.steps <= options["budget"]
    assert_at_least_as_good(result, sim)


@pytest.mark.slow
def test_an_endless_problem_with_continuous_actions_resumes(tmp_path):
    path = copy_of("checkpoint_endless", tmp_path)
    result = rr.solve(KEY, calls.puck(), **OPTIONS | {"budget": 400_000}, checkpoint=path)
    old = rr.evaluate(KEY, calls.puck(), best_policy("endless", calls.puck())[0])
    assert rr.evaluate(KEY, calls.puck(), result.policy).mean >= old.mean - old.stderr
    assert result.steps <= 400_000


def test_an_entry_that_looks_idle_in_the_saved_episodes_may_have_varied():
    seen = np.random.default_rng(0).normal(size=(4, 64, 3)) * [0, 1, 1] + [5, 0, -9]
    arrays = {"tags": np.zeros(0), "table": None, "scale": np.ones(3)}
    for centre, plain in (([5, 0, -9], (0, 1, 2)), ([0, -9, 5], (1, 2, 0))):
        assert likely_features(arrays | {"centre": np.array(centre)}, seen)[0]["plain"] == plain
