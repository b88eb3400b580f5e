import dataclasses
import subprocess
import sys
from collections import namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxrl_recover as rr
from jaxrl_recover.sweeping import program
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import solve_chunk
from tests.planning import drift
from tests.support import KEY, Line, Linear, by_precision, compilations, gaussian
from tests.sweeping.spread import run

X, WEIGHTS = gaussian(0, 11, 20, 3), gaussian(1, 11, 3)
Y = np.einsum("pnd,pd->pn", X, WEIGHTS)


def echo(key, value):
    return {"ok": jnp.bool_(True), "value": value, "key": key}


def climb(key, need, search_rounds=None):
    """It is solved in `need` rounds, and never if that is above 9."""
    limit = search_rounds or 9
    return {"ok": need <= limit, "limit": limit, "draw": jax.random.uniform(key)}


@pytest.fixture
def calls(monkeypatch):
    """The size of each chunk that is run."""
    sizes = []

    def spy(operations, constants, arrays):
        sizes.append(len(arrays[0]))
        return solve_chunk(operations, constants, arrays)

    monkeypatch.setattr(program, "solve_chunk", spy)
    return sizes


@pytest.mark.parametrize(
    "chunk", [pytest.param(None, marks=pytest.mark.slow), pytest.param(4, marks=pytest.mark.key)]
)
def test_recovers_every_problem_in_order(chunk):
    fits = rr.sweep(KEY, rr.recover, Linear(), jnp.asarray(X), jnp.asarray(Y), chunk=chunk)
    assert fits.status.tolist() == [rr.Status.EXACT] * 11
    np.testing.assert_allclose(fits.model.weights, WEIGHTS, atol=by_precision(1e-12, 1e-5))


@pytest.mark.slow
def test_plans_come_back_as_a_batch_of_plans(tmp_path):
    solve = partial(rr.sweep, jax.random.split(KEY, 3), partial(rr.plan, family=Linear()))
    sims = [drift.drift()] * 3
    solve(sims, checkpoint=tmp_path / "run")
    plans = solve(sims, checkpoint=tmp_path / "run")
    assert plans.ok.tolist() == [True] * 3
    last = jax.tree.map(lambda leaf: leaf[2], plans)
    np.testing.assert_allclose([fit.model.weights for fit in last.fits], drift.WEIGHTS, atol=1e-9)
    assert rr.evaluate(KEY, sims[2], last.policy, episodes=1).mean == pytest.approx(drift.OPTIMUM)


@pytest.mark.usefixtures("unchecked")
def test_bad_problems_spoil_no_others_and_give_one_warning():
    y = Y.copy()
    y[2, 0], y[7] = np.nan, gaussian(2, 20)
    with pytest.warns(rr.RecoveryWarning, match="2 of 11 results are not ok, first at 2") as caught:
        fits = rr.sweep(KEY, rr.recover, Linear(), X, y, chunk=4)
    assert [warning.filename for warning in caught] == [__file__]
    assert fits.status[np.array([2, 7])].tolist() == [rr.Status.NON_FINITE, rr.Status.MISFIT]
    np.testing.assert_allclose(fits.model.weights[fits.ok], np.delete(WEIGHTS, [2, 7], 0))


@pytest.mark.parametrize("chunk", [1, 2, 5, 10**9])
def test_keys_do_not_depend_on_the_chunk(chunk):
    found = rr.sweep(KEY, echo, range(7), chunk=chunk)
    assert (found["key"] == jax.random.split(KEY, 7)).all()
    assert found["value"].tolist() == list(range(7))


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_draws_from_any_kind_of_key_do_not_depend_on_the_chunk(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 5)
    for chunk in (2, 3):
        found = rr.sweep(keys, climb, 1, chunk=chunk)["draw"]
        assert found.tolist() == [float(jax.random.uniform(key)) for key in keys]


@pytest.mark.parametrize("make", [jax.random.key, jax.random.PRNGKey])
@pytest.mark.parametrize("collect", [list, jnp.stack])
def test_takes_one_key_a_problem(make, collect):
    found = rr.sweep(collect([make(3), make(5)]), echo, 0.5)
    assert (found["key"] == jnp.stack([jax.random.key(3), jax.random.key(5)])).all()
    assert found["value"].tolist() == [0.5, 0.5]


@pytest.mark.parametrize(
    "convert",
    [list, np.ndarray.tolist, jnp.asarray, pd.DataFrame, np.asfortranarray, np.float32],
)
def test_takes_ordinary_arguments(convert):
    found = rr.sweep(KEY, echo, convert(WEIGHTS), chunk=4)["value"]
    np.testing.assert_array_equal(found, np.asarray(convert(WEIGHTS)), strict=True)


def test_stacks_a_list_of_pytrees():
    found = rr.sweep(KEY, echo, [{"line": Line(row), "size": 2.0 * row[0]} for row in WEIGHTS])
    np.testing.assert_array_equal(found["value"]["line"].weights, WEIGHTS)
    np.testing.assert_array_equal(found["value"]["size"], 2 * WEIGHTS[:, 0])


@pytest.mark.parametrize("count", [0, 1])
def test_no_problem_or_one(count, tmp_path):
    for _ in range(2):
        arguments = Linear(), X[:count], Y[:count]
        fits = rr.sweep(KEY, rr.recover, *arguments, checkpoint=tmp_path / "run")
        np.testing.assert_allclose(fits.model.weights, WEIGHTS[:count], strict=True)


@pytest.mark.usefixtures("unchecked")
def test_float64_without_x64_warns_once():
    with jax.enable_x64(False), pytest.warns(UserWarning, match="float64 was asked") as caught:
        assert rr.sweep(KEY, echo, WEIGHTS)["value"].dtype == np.float32
    assert [warning.filename for warning in caught] == [__file__]


def test_only_unfinished_problems_run_again_and_in_smaller_chunks(calls, capsys):
    need = np.ones(40, int)
    need[[3, 17, 38]] = 5, 12, 3
    with pytest.warns(rr.RecoveryWarning, match="1 of 40"):
        found = rr.sweep(KEY, climb, need, chunk=16, first_rounds=2, progress=True)
    assert calls == [16, 16, 16, 2, 2]
    np.testing.assert_array_equal(found["limit"], np.where(need > 2, 9, 2))
    np.testing.assert_array_equal(found["ok"], need <= 9)
    np.testing.assert_array_equal(
        found["draw"], jax.vmap(jax.random.uniform)(jax.random.split(KEY, 40))
    )
    assert "40/40" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("function", "options", "limit"),
    [
        (climb, {"chunk": 1}, 9),
        (climb, {"chunk": 2, "first_rounds": None}, 9),
        (partial(climb, search_rounds=4), {"chunk": 2}, 4),
    ],
)
def test_one_pass_where_a_second_is_not_wanted(function, options, limit):
    assert rr.sweep(KEY, function, [1, 3], **options)["limit"].tolist() == [limit, limit]


def test_a_family_with_the_plain_fit_and_unrefined_estimates_runs_once(calls):
    @dataclasses.dataclass(frozen=True)
    class Direct(Linear):
        def fit(self, key, x, y, *, noisy, method, tolerance):
            return rr.Estimate(Line(jnp.linalg.solve(x.T @ x, y @ x)), None)

    fits = rr.sweep(KEY, rr.recover, Direct(), X, Y, chunk=16)
    assert calls == [16]
    assert fits.status.tolist() == [rr.Status.UNREFINED] * 11
    np.testing.assert_allclose(fits.model.weights, WEIGHTS)


def test_new_data_compile_nothing_and_changed_code_is_noticed():
    offsets, power = np.arange(3.0), 2

    def function(key, row):
        return echo(
            key, jax.lax.fori_loop(0, 1, lambda _, z: jax.nn.relu(z) ** power, row + offsets)
        )

    rr.sweep(KEY, function, WEIGHTS, chunk=4)
    offsets = -offsets
    with compilations() as compiled:
        found = rr.sweep(jax.random.key(1), partial(function), 2 * WEIGHTS[:2], chunk=4)["value"]
    assert "solve_chunk" not in compiled
    np.testing.assert_allclose(found, np.maximum(2 * WEIGHTS[:2] + offsets, 0) ** 2)
    power = 3
    found = rr.sweep(KEY, function, WEIGHTS, chunk=4)["value"]
    np.testing.assert_allclose(found, np.maximum(WEIGHTS + offsets, 0) ** 3)


@pytest.mark.parametrize(("chunk", "threads"), [(1, 2), (2, 1)])
def test_a_cpu_overlaps_only_single_problems(chunk, threads, monkeypatch):
    """XLA's CPU threads can deadlock on batched factorisations that overlap."""
    seen, in_chunks = [], program.in_chunks
    monkeypatch.setattr(program, "host_threads", lambda device: 2)
    monkeypatch.setattr(
        program, "in_chunks", lambda *args: seen.append(args[3]) or in_chunks(*args)
    )
    assert rr.sweep(KEY, echo, range(7), chunk=chunk)["value"].tolist() == list(range(7))
    assert list(map(len, seen)) == [threads]


def test_chunks_are_halved_until_they_fit(monkeypatch):
    def cramped(operations, constants, arrays):
        if len(arrays[0]) > room:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return solve_chunk(operations, constants, arrays)

    monkeypatch.setattr(program, "solve_chunk", cramped)
    room = 3
    assert rr.sweep(KEY, echo, range(9), chunk=8)["value"].tolist() == list(range(9))
    room = 0
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)Out of memory.*fewer samples"):
        rr.sweep(KEY, echo, range(9), chunk=8)


def test_the_default_chunk_on_an_accelerator_fits_its_memory():
    def function(key, row):
        return echo(key, jnp.linalg.norm(jnp.outer(row, row) @ jnp.outer(row, row)))

    problems = Problems(KEY, [np.ones((300, 100))])
    traced = program.trace(function, problems)

    def size(room, count=1):
        stats = {"bytes_limit": room + 10**9, "bytes_in_use": 10**9}
        device = SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
        return program.chunk_size(None, traced, problems, [device] * count)

    assert [size(1), size(10**12), size(10**12, count=4)] == [1, 512, 128]
    matrices = 3 * 8 * 100 * 100  # The bytes that one problem needs, in no argument or result.
    assert 10**6 < size(3 * 10**7) * matrices < 3 * 10**7


@pytest.mark.slow
def test_four_devices_share_the_work_and_agree_with_one(tmp_path):
    command = sys.executable, "-m", "tests.sweeping.spread", tmp_path
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=600)
    found = rr.load(tmp_path / "found")
    assert found["devices"] == [0, 1, 2, 3]
    np.testing.assert_array_equal(found["values"], run())
    # Another process, with other devices and chunks, takes the file for its own.
    np.testing.assert_array_equal(found["values"], run(chunk=3, checkpoint=tmp_path / "run"))


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((0, echo, X), {}, TypeError, "key must be"),
        ((KEY, Linear(), X), {}, TypeError, "function must be callable"),
        ((KEY, echo, 3), {}, ValueError, "how many problems"),
        ((KEY, echo, X, Y[:3]), {}, ValueError, "argument 1 must have one entry a problem, 11"),
        ((KEY, echo, Line(np.ones(()))), {}, ValueError, "argument 0.weights .* no axis"),
        ((KEY, echo, [X[0], X[1, :5]]), {}, ValueError, "one structure and shape"),
        ((KEY, echo, [[1, 2], [3]]), {}, TypeError, "rectangular"),
        ((KEY, echo, np.array(["a"])), {}, TypeError, "real numbers"),
        ((KEY, lambda key, x: x, X), {}, TypeError, "`ok` is one bool"),
        ((KEY, lambda key, x: {"ok": x > 0}, X), {}, TypeError, "`ok` is one bool"),
        ((KEY, rr.recover, Linear(), X[0], Y[0, :, None]), {}, ValueError, "x must have shape"),
        ((KEY, echo, X), {"chunk": 0}, ValueError, "chunk"),
        ((KEY, echo, X), {"first_rounds": 0}, ValueError, "first_rounds"),
        ((KEY, echo, X), {"devices": 2}, TypeError, "devices must list"),
        ((KEY, echo, X), {"checkpoint": True}, TypeError, "checkpoint must be a path"),
    ],
)
def test_bad_input_is_explained(arguments, options, error, message):
    with pytest.raises(error, match=message):
        rr.sweep(*arguments, **options)


def test_refuses_to_run_under_jit():
    with pytest.raises(TypeError, match="driven from the host"):
        jax.jit(lambda: rr.sweep(KEY, echo, X))()


def test_integers_that_would_wrap_are_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="beyond 32 bits"):
        rr.sweep(KEY, lambda key, count: {"ok": count > 0}, [3 * 10**9, 5])
    with jax.enable_x64(False), pytest.raises(ValueError, match="beyond 32 bits"):
        rr.Finite([3 * 10**9, 5])


def test_simulators_with_code_of_their_own_cannot_be_stacked():
    with pytest.raises(ValueError, match="Build each problem inside"):
        rr.sweep(KEY, rr.plan, [drift.drift(step=drift.step) for _ in range(2)], rr.Polynomial(1))


def test_a_list_of_named_tuple_families_is_shared():
    class Sized(namedtuple("Sized", "width")):
        dimension = init = None

    def count(key, families):
        return {"ok": True, "zeros": jnp.zeros(families[1].width)}

    assert rr.sweep(jax.random.split(KEY), count, [Sized(1), Sized(3)])["zeros"].shape == (2, 3)


@pytest.mark.slow
def test_a_baseline_run_is_no_failure():
    ascend = partial(rr.baselines.zero_order_ascent, reward=jnp.sum, actions=rr.Ball(2), rounds=2)
    assert np.all(rr.sweep(jax.random.split(KEY), ascend).status == rr.Status.UNREFINED)


def test_randomness_from_outside_the_key_is_refused_and_other_functions_are_traced_once():
    keys, rng, traces = jax.random.split(KEY, 3), np.random.default_rng(0), []
    for draw in (np.random.normal, rng.normal):
        with pytest.raises(ValueError, match=r"^function gives different results"):
            rr.sweep(keys, lambda key, draw=draw: {"ok": jnp.bool_(True), "x": draw()})
    rr.sweep(keys, lambda key: traces.append(key) or {"ok": jnp.bool_(True)})
    assert len(traces) == 1
