"""What only a large device shows: its share of memory bandwidth, stalls, and a wide option."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import tyro

import jaxrl_recover as rr
from jaxrl_recover.networks.relaxed import empty_relaxed
from jaxrl_recover.networks.search import descend, widen
from jaxrl_recover.networks.task import Task
from jaxrl_recover.numerics.whitening import whiten
from scripts.bench import common
from scripts.bench.solve_peers import Basis, least_squares_monte_carlo

_BLOCKS, _STEPS = 48, 10


def warm(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    common.timed(function, *arguments)
    return common.timed(function, *arguments)


@partial(jax.jit, static_argnums=(1, 2))
def _inputs(key: jax.Array, count: int, dim: int) -> jax.Array:
    """A block at a time, since the random bits of the whole would not fit beside it."""
    draw = partial(jax.random.normal, shape=(count // _BLOCKS, dim))
    return jax.lax.map(draw, jax.random.split(key, _BLOCKS)).reshape(count, dim)


def bandwidth(dim: int, width: int) -> None:
    """From 3dk samples. A step of the search reads them twice, and their sum reads them once."""
    key, teacher_key, input_key = jax.random.split(jax.random.key(common.FIRST_SEED), 3)
    teacher, x = rr.envs.teacher(teacher_key, dim, width), _inputs(input_key, 3 * dim * width, dim)
    y, read = teacher(x), warm(jax.jit(jnp.sum), x)[1]
    fit, seconds = warm(rr.recover, key, rr.TwoLayer(width), x, y)
    exact = fit.ok and rr.parameter_error(fit.model, teacher) < common.EXACT_WEIGHT_ERROR["float32"]
    task = Task(x, y / y.std(), whiten(x, affine=False), teacher.act)
    step = warm(descend, task, *widen(key, 0, task, empty_relaxed(task, width)), _STEPS)[1] / _STEPS
    titles = "Exact and `ok`", "Seconds", "In reads", "GB/s of a sum", "The search's share of that"
    common.print_header("d", "k", "Data, GB", *titles)
    cells = f"{seconds:.2f}", f"{seconds / read:.0f}", f"{x.nbytes / read / 1e9:.0f}"
    common.print_row(dim, width, f"{x.nbytes / 1e9:.2g}", exact, *cells, f"{2 * read / step:.0%}")


def stalls(dim: int, width: int) -> None:
    """Under `jit` the same work never waits for the host."""
    key, _, x, y = common.sample_teacher(common.FIRST_SEED, dim, width, 4 * dim * width, "float32")
    problem = rr.envs.budget_mdp(key, dim, width, 5)
    calls = {
        "`recover`": (lambda key, x, y: rr.recover(key, problem.family, x, y), key, x, y),
        "`plan`": (lambda key, sim: rr.plan(key, sim, problem.family), key, problem.simulator),
    }
    common.print_header("Call", "d", "k", "`ok`", "Eager seconds", "Under `jit`", "Ratio")
    for name, (call, *arguments) in calls.items():
        (result, eager), (_, whole) = warm(call, *arguments), warm(jax.jit(call), *arguments)
        times = f"{eager:.3f}", f"{whole:.3f}", f"{eager / whole:.2f}"
        common.print_row(name, dim, width, result.ok, *times)


def max_call(dim: int, budget: int | None) -> None:
    """Both policies are scored on the same fresh episodes. The peer runs on the host."""
    option, (key, score_key) = (
        rr.envs.max_call(dim),
        jax.random.split(jax.random.key(common.FIRST_SEED)),
    )
    result, ours = warm(partial(rr.solve, budget=budget), key, option.simulator)
    basis = Basis(min(dim, 3), 3)
    (policy, *_), theirs = common.timed(least_squares_monte_carlo, option, basis, 0)
    common.print_header("Max-call, d", "Method", "Value", "Seconds")
    for name, rule, seconds in (
        ("`rr.solve`", result.policy, ours),
        ("Least-squares Monte Carlo", policy, theirs),
    ):
        value = rr.evaluate(score_key, option.simulator, rule, 2**18)
        common.print_row(dim, name, f"{value.mean:.3f} ± {value.stderr:.3f}", f"{seconds:.1f}")


def main(
    part: Literal["bandwidth", "stalls", "max_call"],
    /,
    dim: int,
    width: int = 16,
    budget: int | None = None,
) -> None:
    """Run one part, in float32. Seconds are warm."""
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    parts = {"bandwidth": bandwidth, "stalls": stalls, "max_call": max_call}
    parts[part](dim, budget if part == "max_call" else width)


if __name__ == "__main__":
    tyro.cli(main)
