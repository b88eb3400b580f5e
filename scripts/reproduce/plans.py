"""What the five columns of Table 1 share: a plan's errors, and the labels that bring them down."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from matplotlib.axes import Axes

import jaxrl_recover as rr
from jaxrl_recover._jax import replace
from jaxrl_recover.envs.problem import StochasticProblem
from scripts.bench.planning import worst_q_error
from scripts.reproduce import scaling
from scripts.reproduce.study import Study
from scripts.reproduce.verdicts import Bound, short

HORIZON = 3
MAX_LABELS = 2**17
STARTS = 256


@dataclasses.dataclass(frozen=True)
class Setting:
    """A builder in `rr.envs` with its options, and a planner with its own."""

    builder: str
    labels: str | None = "rollout"  # None plans online.
    options: tuple[tuple[str, Any], ...] = ()
    method: str = "auto"

    def solve(self, seed: int, dim: int, family: rr.Family, count: int) -> tuple[Any, rr.Plan]:
        problem_key, key = jax.random.split(jax.random.key(seed))
        build = getattr(rr.envs, self.builder)
        problem = build(problem_key, dim, horizon=HORIZON, **dict(self.options))
        planner = partial(rr.plan, labels=self.labels, method=self.method)
        planner = planner if self.labels else rr.plan_online
        return problem, planner(key, problem.simulator, family, samples=count)


class Method(NamedTuple):
    """A family, and where the search for its number of labels starts and how it steps.

    Attributes:
        guess: d -> labels. It saves compilations, and only its shape matters after the first d.
        bound: What the paper says of the labels' exponent in d.
        changes: To the setting.
    """

    name: str
    family: rr.Family
    dims: Sequence[int]
    guess: Callable[[int], float]
    color: str
    bound: Bound | None = None
    ratio: float = 2
    changes: tuple[tuple[str, Any], ...] = ()

    def within(self, setting: Setting) -> Setting:
        return dataclasses.replace(setting, **dict(self.changes))


class Errors(NamedTuple):
    """Of several plans: the mean suboptimality, the median Q error, and which are optimal."""

    suboptimality: float
    q: float
    optimal: np.ndarray


class Target(NamedTuple):
    error: Literal["suboptimality", "q"]
    size: float
    seeds: range
    most: int = MAX_LABELS

    def __str__(self) -> str:
        return f"{'a Q error' if self.error == 'q' else 'a suboptimality'} of {self.size:.2g}"


def suboptimality(problem: rr.envs.Problem, policy: Any, many_starts: bool = False) -> jax.Array:
    """The optimal return less the policy's, with no sampling error from transitions."""
    if isinstance(problem, StochasticProblem):
        return problem.optimal_return - problem.value(policy)
    sim, key = problem.simulator, jax.random.key(0)
    if not many_starts:
        return problem.optimal_return - rr.evaluate(key, sim, policy, episodes=1).mean
    sim = replace(sim, reset=Partial(_tanh_start, jnp.zeros(sim.dim)))
    best, ours = (
        rr.evaluate(key, sim, it, episodes=STARTS).mean for it in (problem.optimal_policy, policy)
    )
    return best - ours


def _tanh_start(like: jax.Array, key: jax.Array) -> jax.Array:
    return jnp.tanh(jax.random.normal(key, like.shape))


_worst_q_error = jax.jit(worst_q_error)


def errors(setting: Setting, family: rr.Family, dim: int, count: int, seeds: range) -> list:
    """Each plan's suboptimality and Q error."""
    # From its one start, `tanh_mdp` asks for three choices, which a poor Q often gets right.
    many_starts = setting.builder == "tanh_mdp"
    solved = (setting.solve(seed, dim, family, count) for seed in seeds)
    return [
        [
            float(suboptimality(problem, plan.policy, many_starts)),
            float(_worst_q_error(jax.random.key(0), problem, plan)),
        ]
        for problem, plan in solved
    ]


def measure(
    study: Study, setting: Setting, method: Method, dim: int, count: int, seeds: range
) -> Errors:
    found = study.measure(errors, method.within(setting), method.family, dim, count, seeds)
    losses, q = np.where(np.isnan(found), np.inf, found).T
    return Errors(np.maximum(losses, 0).mean(), np.median(q), losses < 1e-9)


class Need(NamedTuple):
    """The labels that reach a target.

    Attributes:
        errors: At the fewest labels that met it. None if none did.
        lapse: If some labels met it and the most tried did not, those numbers in words.
    """

    labels: scaling.Estimate = scaling.Estimate()
    errors: Errors | None = None
    lapse: str = ""


def labels_needed(
    study: Study, setting: Setting, method: Method, dim: int, target: Target, guess: float
) -> Need:
    at = partial(measure, study, setting, method, dim, seeds=target.seeds)
    # On one ladder of sizes, runs share their compiled programs.
    guess = method.ratio ** round(math.log(guess, method.ratio))
    limit = min(target.most, 17 * guess)
    tried = scaling.explore(
        lambda count: getattr(at(count), target.error), target.size, guess, method.ratio, limit
    )
    met = sorted(count for count, error in tried.items() if error <= target.size)
    if not met:
        return Need()
    lapse = f"Met at {' and '.join(map(short, met))}, missed at {short(max(tried))}"
    return Need(scaling.crossing(tried, target.size), at(met[0]), lapse * (met[-1] < max(tried)))


def judge_needs(
    study: Study,
    axes: Axes,
    method: Method,
    xs: Sequence[float],
    need: Callable[[float, float], Need],
    guess: Callable[[float], float],
    bound: Bound | None,
) -> None:
    """Draw and judge `need(x, guess)`. `xs` get harder, so none follows one with no answer."""
    needs, correction, found = [], 1.0, Need()
    for x in xs:
        found = need(x, correction * guess(x))
        if math.isinf(found.labels.value):
            break
        needs.append(found)
        correction = found.labels.value / guess(x)
    estimates = [it.labels for it in needs] + [scaling.Estimate()] * (len(xs) - len(needs))
    erratic = xs[len(needs)] if found.lapse else None
    law = scaling.show_power_law(
        study, axes, xs, estimates, method.name, erratic, color=method.color
    )
    cells = dict.fromkeys(("Labels", "Suboptimality", "Q error"), "")
    if needs:
        ends, last = needs[:: max(len(needs) - 1, 1)], needs[-1].errors
        labels = " to ".join(short(round(it.labels.value)) for it in ends)
        labels += f". At {short(erratic)}: {found.lapse}" if found.lapse else ""
        cells = {"Labels": labels} | error_cells(last)
    elif found.lapse:
        cells = {"Labels": found.lapse} | error_cells(found.errors)
    study.judge_exponent(method.name, law, bound, cells)


def error_cells(found: Errors) -> dict[str, str]:
    loss, q = (f"{round(it, 9):.2g}" for it in found[:2])  # Round-off shows as 0.
    return {"Suboptimality": loss, "Q error": q}


def against_dimension(
    study: Study, axes: Axes, setting: Setting, methods: Sequence[Method], target: Target, on: str
) -> None:
    study.table(f"Labels a level against d, {on}, to {target}:")
    title = f"{on.replace('`', '').capitalize()},\nto {target}"
    axes.set(title=title, xlabel="d", ylabel="Labels a level")
    for method in (it for it in methods if it.dims):

        def need(dim: int, guess: float, method: Method = method) -> Need:
            return labels_needed(study, setting, method, dim, target, guess)

        judge_needs(study, axes, method, method.dims, need, method.guess, method.bound)
