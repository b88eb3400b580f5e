"""Each entry point that runs under `jit` lowers for a GPU, which takes none to check."""

import inspect
import sys
from functools import partial
from types import FunctionType

import jax
import pytest

import jaxrl_recover as rr
from jaxrl_recover._jax import compiled, is_eager
from jaxrl_recover.sweeping.problems import Problems
from jaxrl_recover.sweeping.program import solve_chunk, trace
from tests.storage.released_2 import shelf
from tests.support import KEY, Linear, gaussian, samples

pytestmark = pytest.mark.slow

TEACHER, X, Y = samples(0, 4, 2, 50)


def recover(key, family, **options):
    fit = rr.recover(key, family, X, Y, **options)
    return fit, fit.model(X), fit.stderr(X), rr.parameter_error(fit.model, fit.model)


def plan(key, planner, build, family=None, **options):
    problem = build(key)
    sim = problem.simulator
    found = planner(key, sim, family or problem.family, **options)
    state = sim.reset(key)
    q = found.q(0, state, found.policy(0, state))
    return found, q, rr.evaluate(key, sim, found.policy)


JOBS = {
    "network": partial(recover, family=rr.TwoLayer(2), start=TEACHER),
    "robust network": partial(recover, family=rr.TwoLayer(2, "abs", bias=True), robust=True),
    "paper": partial(recover, family=rr.TwoLayer(2), method="paper"),
    "noisy paper": partial(recover, family=rr.TwoLayer(2), method="paper", noisy=True),
    "moments": partial(recover, family=rr.TwoLayer(2), method="moments"),
    "low rank": partial(recover, family=rr.LowRank((2, 3))),
    "ridge": partial(recover, family=rr.Ridge(2, 3)),
    "noisy polynomial": partial(recover, family=rr.Polynomial(2), noisy=True),
    "order 3": lambda key: rr.decompose(key, gaussian(0, 3, 3, 3), 2),
    "order 4": lambda key: rr.decompose(key, gaussian(0, 3, 3, 3, 3), 2),
    "plan": partial(plan, planner=rr.plan, build=rr.envs.budget_mdp),
    "online": partial(plan, planner=rr.plan_online, build=rr.envs.online_mdp),
    "regulator": partial(
        plan,
        planner=rr.plan,
        build=lambda key: rr.envs.laplacian(3, noise=0.1),
        family=rr.Ridge(2, 2),
        labels="backup",
    ),
}


def check_lowering(traced, has_products=True):
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products or not has_products
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []
    assert "callback" not in text


@pytest.mark.parametrize("job", JOBS)
def test_lowers_with_full_precision_products_and_no_callback(job):
    check_lowering(jax.jit(JOBS[job]).trace(KEY))


@pytest.mark.parametrize(("chunk", "family"), [(1, Linear()), (3, rr.TwoLayer(2))])
def test_a_chunk_of_a_sweep_lowers_likewise_with_the_users_own_products(chunk, family):
    def solve(key, weights):
        return rr.recover(key, family, X, X @ weights, search_rounds=1)

    problems = Problems(KEY, [gaussian(0, chunk, 4)])
    program = trace(solve, problems)
    solve = jax.jit(solve_chunk, static_argnums=0)
    check_lowering(solve.trace(program.operations, program.constants, problems.arrays))


@pytest.mark.filterwarnings("ignore:The result is in doubt")
@pytest.mark.parametrize(
    ("method", "expected"),
    [(rr.Tabular(), {"_step", "_play"}), (rr.Backward(width=4, samples=256), {"try_actions"})],
)
def test_each_stage_of_solve_lowers_likewise(method, expected, monkeypatch):
    """They are joined on the host, so each is lowered with the arguments of its first call."""
    stages, lowered = compiled()(abs).__code__, {}

    def is_stage(function):
        return getattr(function, "__code__", None) is stages

    def lowering(stage):
        def call(*arguments, **named):
            if is_eager() and stage not in lowered:
                lowered[stage] = jax.jit(lambda: stage(*arguments, **named))
            return stage(*arguments, **named)

        return call

    for module in [it for name, it in sys.modules.items() if name.startswith("jaxrl_recover.")]:
        for name, it in list(vars(module).items()):
            # The check of a stage's shapes may be wrapped around it.
            if isinstance(it, FunctionType) and is_stage(inspect.unwrap(it, stop=is_stage)):
                monkeypatch.setattr(module, name, lowering(it))
    rr.solve(KEY, shelf(), method=method, budget=None if method == rr.Tabular() else 100_000)
    assert expected <= {it.__name__ for it in lowered}
    for program in lowered.values():
        check_lowering(program.trace(), has_products=False)


def test_a_step_of_pathwise_lowers_likewise():
    sim, method = rr.envs.savings_goal().simulator, rr.Pathwise(width=4, batch=12)
    state = method.init(KEY, sim, None)
    check_lowering(jax.jit(lambda key: method.step(key, sim, state)).trace(KEY))
