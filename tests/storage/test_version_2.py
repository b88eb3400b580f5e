"""Results and sweeps that were saved in format 2 must open, or resume, for good."""

import dataclasses
import json

import jax
import numpy as np
import pytest
import safetensors

import jaxrl_recover as rr
from jaxrl_recover.storage import identity
from tests.storage import released_2 as calls
from tests.storage.old_files import assert_acts_alike, copy_of, resume
from tests.storage.released_2 import DATA, GOALS, KEY, PROBLEMS

# These budgets are tiny, and the files are under test, not the new policies.
pytestmark = pytest.mark.filterwarnings("ignore:The result is in doubt")


def assert_survives(result, path, **given):
    """Saved anew, it is the same pytree, and the file names none of the classes in its policy."""
    rr.save(path, result)
    again = rr.load(path, **given)
    for (at, new), (was_at, old) in zip(
        *map(jax.tree.leaves_with_path, (again, result)), strict=True
    ):
        assert at == was_at
        np.testing.assert_array_equal(new, old, strict=True)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata()["version"] == "3"
        policy = json.loads(file.metadata()["tree"])["fields"]["policy"]["fields"]
    assert [name for name, node in policy.items() if '"class"' in json.dumps(node)] == [
        "reader",
        "actions",
    ]
    return again


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_result_of_solve_acts_as_it_did(name, tmp_path):
    make, states, x64 = PROBLEMS[name]
    with jax.enable_x64(x64):
        sim = make()
        saved = rr.load(DATA / f"solve_{name}.safetensors", simulator=sim)
        result = saved["result"]
        assert "APPROXIMATE" in repr(result)
        assert (result.method, result.doubts) == ("Backward", ())
        for it in (result, assert_survives(result, tmp_path / "new", simulator=sim)):
            assert_acts_alike(calls.record(it.policy, sim, states), saved["behaviour"])


def test_a_policy_still_asks_for_the_code_that_it_needs():
    with pytest.raises(ValueError, match=r"observe=\.\.\., allowed=\.\.\."):
        rr.load(DATA / "solve_table.safetensors")


def test_a_logged_result_acts_as_it_did(tmp_path):
    saved = rr.load(DATA / "logged.safetensors")
    result = saved["result"]
    assert isinstance(result, rr.LoggedResult) and result.thin.shape == (400,)
    assert (result.method, result.doubts) == ("solve_logged", ())
    for it in (result, assert_survives(result, tmp_path / "new")):
        assert_acts_alike(calls.record_logged(it.policy), saved["behaviour"])


@pytest.mark.slow
def test_a_stack_of_results_acts_as_it_did(tmp_path):
    saved = rr.load(DATA / "stacked.safetensors")
    results = saved["result"]
    assert {len(leaf) for leaf in jax.tree.leaves(results)} == {len(GOALS)}
    np.testing.assert_array_equal(results.doubt_flags, np.zeros(3, np.int32), strict=True)
    for it in (results, assert_survives(results, tmp_path / "new")):
        assert_acts_alike(calls.record_stack(it.policy), saved["behaviour"])


def test_a_certificate_opens():
    certificate = rr.load(DATA / "certificate.safetensors")["result"]
    # Standing still costs 2 a step, and the best policy pays 1 in all.
    found = [it.mean for it in (certificate.value, certificate.bound, certificate.gap)]
    np.testing.assert_allclose(found, [-8, -1, 7], atol=1e-3)


@pytest.mark.slow
def test_a_half_finished_sweep_of_solve_resumes(tmp_path):
    results = resume(
        "sweep_solve",
        tmp_path,
        lambda path: rr.sweep(KEY, calls.solve_walk, GOALS, checkpoint=path),
    )
    np.testing.assert_allclose(results.value.mean, [-1, 0, -1], atol=1e-6)
    assert results.doubt_flags[:2].tolist() == [0, 0]
    assert jax.vmap(lambda it: it.policy(0, 0))(results).tolist() == [-1, 0, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
def test_a_sweep_of_solve_that_cannot_be_repeated_resumes_with_a_warning(tmp_path, monkeypatch):
    def summarise(key, goal):  # As if this release took other steps, whether or not it does.
        summary = calls.summarise_walk(key, goal)
        return summary | {"steps": summary["steps"] / 2}

    def finish(path):
        with pytest.warns(UserWarning, match="earlier solve.*cannot be repeated") as caught:
            results = rr.sweep(KEY, summarise, GOALS, checkpoint=path)
        assert {it.filename for it in caught if "repeated" in str(it.message)} == {__file__}
        return results

    first = resume("sweep_summaries", tmp_path, finish)
    # The file is now of format 3, and must still open under the next release.
    monkeypatch.setattr(identity, "_SOURCE", "later")
    later = finish(tmp_path / "sweep_summaries.safetensors")
    np.testing.assert_array_equal(later["steps"], first["steps"])


def solve_other_walk(**changes):
    def solve(key, goal):
        return rr.solve(key, dataclasses.replace(calls.walk(goal), **changes), **calls.OPTIONS)

    return solve


@pytest.mark.parametrize(
    ("key", "function", "cause"),
    [
        (jax.random.key(1), calls.solve_walk, "other keys"),
        (KEY, calls.summarise_walk, "another function"),
        (KEY, solve_other_walk(horizon=5), "another function"),
        # This one beats the saved bound.
        (KEY, lambda key, goal: calls.solve_walk(key, goal + 1), "another function"),
        (KEY, solve_other_walk(actions=rr.Finite([1, 0, -1])), "another function"),
    ],
)
@pytest.mark.slow
def test_another_sweep_of_solve_is_refused_and_kept(key, function, cause, tmp_path):
    path = copy_of("sweep_solve", tmp_path)
    with pytest.raises(ValueError, match=cause):
        rr.sweep(key, function, GOALS, checkpoint=path)
    assert path.read_bytes() == (DATA / path.name).read_bytes()
