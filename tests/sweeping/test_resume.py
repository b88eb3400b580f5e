import contextlib
import shutil
import threading
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.storage import identity
from jaxrl_recover.sweeping import program
from jaxrl_recover.sweeping.program import solve_chunk
from tests.planning.drift import OPTIMUM, WEIGHTS
from tests.support import KEY
from tests.sweeping.released import SCALES, SIMULATORS, SWEEPS, push

DATA = Path(__file__).parents[1] / "data"
NEED = np.array([1, 5, 1, 1, 4, 1, 1, 3, 1, 1])


def climb(key, need, search_rounds=None, gain=2.0):
    return {"ok": need <= (search_rounds or 9), "value": gain * need, "key": key}


@pytest.fixture
def interrupt(monkeypatch):
    """Stop after some chunks, and list what each chunk's problems need."""

    monkeypatch.setattr(program, "host_threads", lambda device: 1)  # So that they come in order.

    def arrange(after=None):
        seen = []

        def solve(operations, constants, arrays):
            if len(seen) == after:
                raise KeyboardInterrupt
            seen.append(arrays[1].tolist())
            return solve_chunk(operations, constants, arrays)

        monkeypatch.setattr(program, "solve_chunk", solve)
        return seen

    return arrange


@pytest.mark.parametrize(
    ("after", "chunk", "rest"),
    [
        (2, 4, [[1, 1, 1, 1], [5], [4], [3]]),
        (2, 1, [[5], [4], [3], [1], [1]]),
        (4, 4, [[4], [3]]),
    ],
)
def test_resumes_with_only_what_is_left(after, chunk, rest, interrupt, tmp_path, capsys):
    run = partial(rr.sweep, KEY, climb, NEED, first_rounds=2, checkpoint=tmp_path / "run")
    interrupt(after)
    with pytest.raises(KeyboardInterrupt):
        run(chunk=4)
    for expected in (rest, []):
        seen = interrupt()
        found = run(chunk=chunk, progress=True)
        assert seen == expected
        assert found["ok"].all()
        assert (found["key"] == jax.random.split(KEY, 10)).all()
        np.testing.assert_array_equal(found["value"], 2 * NEED)
        assert "10/10" in capsys.readouterr().err


def test_a_chunk_that_is_under_way_when_another_fails_is_kept(monkeypatch, tmp_path):
    begun, failed = threading.Event(), threading.Event()

    def solve(operations, constants, arrays):
        if (number := int(arrays[1][0])) == 1:
            begun.set()
            assert failed.wait(60)
        elif number == 2:
            assert begun.wait(60)  # Only a second thread can have begun it.
            failed.set()
            raise OSError("lost")
        return solve_chunk(operations, constants, arrays)

    monkeypatch.setattr(program, "host_threads", lambda device: 2)
    monkeypatch.setattr(program, "solve_chunk", solve)
    with pytest.raises(OSError, match="lost"):
        rr.sweep(KEY, climb, range(3), chunk=1, checkpoint=tmp_path / "run")
    saved = rr.load(tmp_path / "run")
    assert saved["stages"].tolist() == [2, 2, 0]
    assert saved["results"]["['value']"].tolist() == [0, 2, 0]


def test_a_failure_is_final_and_is_reported_again(interrupt, tmp_path):
    for expected in ([[1], [12]], []):
        seen = interrupt()
        with pytest.warns(rr.RecoveryWarning, match="1 of 2"):
            found = rr.sweep(KEY, climb, [1, 12], chunk=1, checkpoint=tmp_path / "run")
        assert (seen, found["ok"].tolist()) == (expected, [True, False])


@pytest.mark.parametrize(
    ("key", "gain", "need", "cause"),
    [
        (jax.random.key(1), np.ones(2), NEED, "other keys"),
        (KEY, np.ones(2), NEED[:4], "another number"),
        (KEY, np.ones(2), NEED[::-1], "other arguments"),
        (KEY, np.array([1.0, 2.0]), NEED, "another function"),
        (KEY, 1.0, NEED, "another function"),
    ],
)
def test_another_runs_file_is_refused_and_kept(key, gain, need, cause, tmp_path):
    path = tmp_path / "run"
    rr.sweep(KEY, partial(climb, gain=np.ones(2)), NEED, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=cause):
        rr.sweep(key, partial(climb, gain=gain), need, checkpoint=path)
    assert path.read_bytes() == before


def test_a_number_deep_in_the_function_makes_it_another(tmp_path):
    def run(gain):
        function = jax.jit(partial(climb, gain=gain))
        return rr.sweep(KEY, function, NEED, chunk=1, checkpoint=tmp_path / "run")["value"]

    np.testing.assert_array_equal(run(3.0), run(3.0))
    with pytest.raises(ValueError, match="another function"):
        run(3.0 + 1e-15)


def test_other_files_are_refused_and_kept(tmp_path):
    rr.save(tmp_path / "family", rr.TwoLayer(2))
    (tmp_path / "notes").write_text("notes")
    for name, cause in ("family", "something else"), ("notes", "unusable"):
        before = (tmp_path / name).read_bytes()
        with pytest.raises(ValueError, match=cause):
            rr.sweep(KEY, climb, NEED, checkpoint=tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


def test_an_unwritable_path_fails_before_the_work(interrupt, tmp_path):
    seen = interrupt()
    with pytest.raises(FileNotFoundError, match="does not exist"):
        rr.sweep(KEY, climb, NEED, checkpoint=tmp_path / "missing" / "run")
    with pytest.raises(IsADirectoryError):
        rr.sweep(KEY, climb, NEED, checkpoint=tmp_path)
    assert not seen


def later_release(monkeypatch):
    monkeypatch.setattr(identity, "_SOURCE", "later")


def test_a_later_release_knows_a_function_by_its_results(interrupt, tmp_path, monkeypatch):
    def reworked(key, need):
        return climb(key, need) | {"value": jnp.sqrt(4.0 * need**2) + 1e-12}

    run = partial(rr.sweep, KEY, chunk=1, checkpoint=tmp_path / "run")
    interrupt(6)
    with pytest.raises(KeyboardInterrupt):
        run(climb, NEED)
    later_release(monkeypatch)
    for chunks in (4 + 4, 0):  # Four to recognise it, and the four that are left.
        seen = interrupt()
        found = run(reworked, NEED)["value"]
        assert len(seen) == chunks
        assert (found == 2 * NEED).tolist() == [True] * 6 + [False] * 4


@pytest.mark.parametrize(
    "changes",
    [
        lambda need: {"value": 2.0 * need + 1e-4 * (need == 3)},
        lambda need: {"ok": need > 9},
        lambda need: {"value": jnp.float32(2 * need)},
        lambda need: {"further": need},
    ],
)
def test_a_later_release_still_refuses_another_function(changes, tmp_path, monkeypatch):
    path = tmp_path / "run"
    rr.sweep(KEY, climb, [1, 2, 3], checkpoint=path)
    before = path.read_bytes()
    later_release(monkeypatch)
    with pytest.raises(ValueError, match="another function"):
        rr.sweep(
            KEY, lambda key, need: climb(key, need) | changes(need), [1, 2, 3], checkpoint=path
        )
    assert path.read_bytes() == before


@pytest.mark.parametrize(("order", "gain", "same"), [([1, 0], 1, True), ([0, 1], 1.01, False)])
def test_fits_are_compared_as_functions(order, gain, same, tmp_path, monkeypatch):
    def fit(key, w, order=(0, 1), gain=1):
        network = rr.Network(np.array([1, -1])[list(order)], gain * w[np.array(order)])
        return rr.Fit(network, jnp.int32(rr.Status.EXACT), jnp.zeros(()), jnp.int32(9))

    run = partial(rr.sweep, KEY, checkpoint=tmp_path / "run")
    w = np.arange(12.0).reshape(2, 2, 3)
    run(fit, w)
    later_release(monkeypatch)
    with contextlib.nullcontext() if same else pytest.raises(ValueError, match="another function"):
        np.testing.assert_array_equal(run(partial(fit, order=order, gain=gain), w).model.w, w)


def released_file(name, folder):
    return Path(shutil.copy(DATA / f"sweep_{name}_1.safetensors", folder))


@pytest.mark.slow
def test_a_version_1_sweep_of_plans_resumes_and_keeps_its_plans(interrupt, tmp_path):
    path = released_file("plans", tmp_path)
    for chunks in (2 + 1, 0):  # Two to recognise the function, and then the one that is left.
        seen = interrupt()
        plans = SWEEPS["plans"](checkpoint=path)
        assert len(seen) == chunks and plans.ok.all()
        found = np.stack([fit.model.coefficients for fit in plans.fits], axis=1)
        np.testing.assert_allclose(found, np.multiply.outer(SCALES, WEIGHTS), atol=1e-12)
        np.testing.assert_allclose(plans.value.mean, [np.nan, np.nan, 3 * OPTIMUM])


def test_a_version_1_sweep_of_simulators_resumes(tmp_path):
    found = SWEEPS["returns"](checkpoint=released_file("returns", tmp_path))
    # One push costs 1.5, and earns 1 on each of the three levels after it.
    np.testing.assert_allclose(found["return"], np.multiply(SCALES, 3 - 1.5))


@pytest.mark.filterwarnings("ignore::jaxrl_recover.RecoveryWarning")
@pytest.mark.parametrize("name", ["tensors", "bandits", "policies", "noisy"])
@pytest.mark.slow
def test_a_version_1_sweep_of_each_algorithm_resumes_and_keeps_its_results(name, tmp_path):
    path = released_file(name, tmp_path)
    before = rr.load(path)
    SWEEPS[name](checkpoint=path)
    after = rr.load(path)
    assert before["stages"][2] == 0 and after["stages"][2] >= 2
    for leaf, values in before["results"].items():
        np.testing.assert_array_equal(after["results"][leaf][:2], values[:2])


@pytest.mark.usefixtures("unchecked")
@pytest.mark.slow
def test_a_version_1_sweep_whose_problems_shared_their_draws_resumes(tmp_path):
    path = released_file("host", tmp_path)
    before = rr.load(path)["results"]["['return']"]
    with pytest.warns(UserWarning, match="random draws depended on its chunks") as caught:
        found = SWEEPS["host"](checkpoint=path)["return"]
    assert Path(caught[0].filename).name == "released.py"
    assert found.tolist() == [*before[:2].tolist(), SWEEPS["host"]()["return"][2]]


@pytest.mark.filterwarnings("ignore:float64 was asked")
@pytest.mark.slow
def test_a_version_1_sweep_is_not_rounded_to_float32(tmp_path):
    path = released_file("tensors", tmp_path)
    before = path.read_bytes()
    with jax.enable_x64(False), pytest.raises(ValueError, match="float type"):
        SWEEPS["tensors"](checkpoint=path)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("returns", lambda key, sim: push(key, sim) | {"return": push(key, sim)["return"] + 1}),
        ("returns", lambda key, sim: {"ok": True, "return": 1.5 * sim.step.args[0] ** 2}),
        ("plans", push),
    ],
)
def test_a_version_1_sweep_of_another_function_is_refused_and_kept(name, function, tmp_path):
    path = released_file(name, tmp_path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="another function"):
        rr.sweep(KEY, function, SIMULATORS, checkpoint=path)
    assert path.read_bytes() == before
