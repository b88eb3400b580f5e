"""`solve` on many problems."""

import dataclasses
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrl_recover as rr
from jaxrl_recover.solving.search import Search
from jaxrl_recover.solving.swept import Call, batched
from jaxrl_recover.sweeping import lockstep
from tests.support import KEY, compilations

GOALS = jnp.array([-2.0, 0.0, 2.0])


def walk(goal):
    """Four steps of -1, 0 or 1 from 0, each paid by its distance from the goal."""

    def distance(place, target):
        return jnp.abs(jnp.asarray(place, float) - target)

    def step(key, h, place, move):
        return -distance(place + move, goal), place + move

    return rr.Simulator(
        horizon=4,
        actions=rr.Finite([-1, 0, 1]),
        step=step,
        reset=lambda key: 0,
        terminal=lambda h, place: distance(place, goal) > 3,
        allowed=lambda h, place: distance(place + jnp.array([-1, 0, 1]), 0) <= jnp.abs(goal) + 1,
    )


def solve_walk(key, goal, **options):
    return rr.solve(key, walk(goal), **options)


def entry(results, index):
    return jax.tree.map(lambda leaf: leaf[index], results)


@pytest.fixture(scope="module")
def results():
    return rr.sweep(KEY, solve_walk, GOALS)


@pytest.fixture
def searches(monkeypatch):
    """The simulators that were searched, and not recalled."""
    seen, run = [], Search.run
    monkeypatch.setattr(Search, "run", lambda self: seen.append(self.sim) or run(self))
    return seen


@pytest.mark.key
def test_tables_stack_and_each_comes_out_whole(results):
    assert (results.status == rr.Status.APPROXIMATE).all() and results.method == "Tabular"
    assert {len(leaf) for leaf in jax.tree.leaves(results)} == {3}
    np.testing.assert_allclose([results.value.mean, results.bound.mean], [[-1, 0, -1]] * 2)
    answers = jax.vmap(lambda it: (it.policy(0, 0), it.q(3, 0, 1)))(results)
    np.testing.assert_allclose(answers, [[-1, 0, 1], [-3, -1, -1]])
    assert rr.evaluate(KEY, walk(2.0), entry(results, 2).policy, 2).mean == -1
    assert entry(results, 2).table(3).set_index("state").action[1] == 1
    with pytest.raises(TypeError, match="stack of policies"):
        results.policy(0, 0)


@pytest.mark.slow
def test_policies_of_different_shapes_stack_too(results):
    def solve(key, horizon):
        return rr.solve(key, dataclasses.replace(walk(GOALS[2]), horizon=int(horizon)))

    mixed = rr.sweep(KEY, solve, [4, 1, 4])
    assert [entry(mixed, it).policy.horizon for it in range(3)] == [4, 1, 4]
    np.testing.assert_allclose(jax.vmap(lambda it: it.q(0, 0, -1))(mixed), [-6, -3, -6])


@pytest.mark.slow
def test_a_stack_saves_and_so_does_one_of_it(results, tmp_path):
    rr.save(tmp_path / "all", results)
    loaded = rr.load(tmp_path / "all", simulator=[walk(it) for it in GOALS])
    assert [entry(loaded, it).policy(0, 0) for it in range(3)] == [-1, 0, 1]
    rr.save(tmp_path / "one", entry(results, 2))
    assert rr.load(tmp_path / "one", allowed=walk(2.0).allowed).policy(1, 1) == 1


def test_other_values_of_the_parameters_compile_nothing(results):
    with compilations() as names:
        mirrored = rr.sweep(KEY, solve_walk, np.array([2.25, 0.25, -2.25]))
    np.testing.assert_allclose(mirrored.value.mean, [-2, -1, -2])
    assert names == []


@pytest.mark.slow
def test_a_sweep_resumes_with_only_what_is_left(results, searches, tmp_path):
    def fragile(key, goal):
        if goal > 1:  # Python may look at the values.
            raise OSError("lost")
        return solve_walk(key, goal)

    run = partial(rr.sweep, KEY, checkpoint=tmp_path / "sweep")
    with pytest.raises(OSError, match="problem 2 of the sweep"):
        run(fragile, GOALS)
    saved = rr.load(tmp_path / "sweep")
    assert saved["stages"].tolist() == [2, 2, 0]
    assert saved["results"][".value.mean"][:2].tolist() == [-1, 0]
    for _ in range(2):
        resumed = run(solve_walk, GOALS)
        assert len(searches) == 3
        jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (resumed, results)))
    assert entry(resumed, 1).q(0, 1, 1) == -np.inf  # It has its own problem's `allowed`.

    def doubled(key, goal):
        return {"ok": True, "value": 2 * solve_walk(key, goal).value.mean}

    assert run(doubled, GOALS)["value"].tolist() == [-2, 0, -2] and len(searches) == 3
    before = (tmp_path / "sweep").read_bytes()
    for other in (lambda key, goal: solve_walk(key, goal + 1e-3), partial(solve_walk, epsilon=1)):
        with pytest.raises(ValueError, match="another function"):
            run(other, GOALS)
    assert (tmp_path / "sweep").read_bytes() == before


def test_outputs_of_different_shapes_are_refused(results):
    def ragged(key, goal):
        return {"ok": True, "zeros": np.zeros(round(1 - solve_walk(key, goal).value.mean))}

    with pytest.raises(ValueError, match="same shapes and types for every problem"):
        rr.sweep(KEY, ragged, GOALS)


@pytest.mark.slow
def test_the_parameters_of_gymnax_may_vary():
    import gymnax  # It does not support the newest JAX, on which the key tests run too.

    env, params = gymnax.make("UmbrellaChain-bsuite")

    def solve(key, length):
        sim = rr.envs.from_gymnax(env, params.replace(chain_length=length), horizon=4)
        return rr.solve(key, sim)

    # Each step but the last pays 1 or -1 at random. The last pays 1 to the right first action.
    found = rr.sweep(KEY, solve, [2, 9])
    np.testing.assert_allclose(found.value.mean, [1, 0], atol=0.1)


def scaled(factor, value):
    return factor * value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "trains", "batches"), [(4, True, [3]), (3, True, []), (4, False, [])]
)
def test_by_default_a_cpu_batches_only_many_problems_that_train(
    count, trains, batches, monkeypatch
):
    sizes, vmapped, threads = [], lockstep._vmapped, set()

    def spy(function, settings, arguments):
        sizes.append(len(arguments[0]))
        return vmapped(function, settings, arguments)

    def function(key, goal):
        threads.add(threading.current_thread())
        ok = solve_walk(key, goal).value.mean < 1
        return {"ok": ok, "twice": batched(Call(scaled, (2,), (goal,))) if trains else 2 * goal}

    monkeypatch.setattr(lockstep, "_vmapped", spy)
    monkeypatch.setattr("jaxrl_recover.sweeping.sweep._SOLVES_ON_CPU", 3)
    goals = np.arange(count) / 2
    np.testing.assert_array_equal(rr.sweep(KEY, function, goals)["twice"], 2 * goals)
    assert sizes == batches
    assert len(threads) == 1 + sum(batches)


def test_when_one_task_fails_the_others_have_ended_before_its_error_is_raised():
    ended = []

    def task(number, batch):
        try:
            if number == 2:
                raise OSError("lost")
            batch(Call(scaled, (2,), (number,)))
        finally:
            ended.append(number)

    with pytest.raises(OSError, match="lost"):
        lockstep.Lockstep(4).run([partial(task, number) for number in range(4)])
    assert ended == [2, 0, 1]


def test_like_calls_share_a_batch_which_halves_until_it_fits(monkeypatch):
    sizes, vmapped, found = [], lockstep._vmapped, {}

    def cramped(function, settings, arguments):
        sizes.append(len(arguments[0]))
        if sizes[-1] > 4:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return vmapped(function, settings, arguments)

    def driver(number, batch):
        found[number] = batch(Call(scaled, (2 if number < 7 else -1,), (jnp.float32(number),)))

    monkeypatch.setattr(lockstep, "_vmapped", cramped)
    lockstep.Lockstep(8).run([partial(driver, it) for it in range(8)])
    assert sizes == [8, 4, 4]
    assert [found[it] for it in range(8)] == [0, 2, 4, 6, 8, 10, 12, -7]


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_other_transformations_are_refused(transform):
    with pytest.raises(TypeError, match=r"driven from the host.*rr\.sweep"):
        transform(partial(solve_walk, KEY))(GOALS if transform is jax.vmap else 1.0)
