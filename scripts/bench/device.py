"""What only a large device shows: its share of memory bandwidth, stalls, and large problems.

Everything is in float32, and seconds are warm unless a part says otherwise.
"""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

import jaxrl_recover as rr
from jaxrl_recover._jax import replace
from jaxrl_recover.networks.data import NetworkData
from jaxrl_recover.networks.descent import conjugate_descent
from jaxrl_recover.numerics.whitening import whiten
from scripts.bench import harness, speed
from scripts.bench.harness import FIRST_SEED, print_header, print_row, timed, warm
from scripts.bench.peers.specialists import Basis, least_squares_monte_carlo
from scripts.bench.teachers import sample_teacher

_BLOCKS = 48


@partial(jax.jit, static_argnums=(1, 2))
def _inputs(key: jax.Array, count: int, dim: int) -> jax.Array:
    """A block at a time, since the random bits of the whole would not fit beside it."""
    draw = partial(jax.random.normal, shape=(count // _BLOCKS, dim))
    return jax.lax.map(draw, jax.random.split(key, _BLOCKS)).reshape(count, dim)


def bandwidth(dim: int = 16_384, width: int = 16) -> None:
    """From 3dk samples. A step of the refinement reads them twice, and their sum reads them once.

    Adam is tuned at a d of at most 256, and begins no start after 20 times our seconds.
    """
    adam = speed.tuned("optax Adam", min(dim, 256), width, trials=2)
    key, teacher_key, input_key = jax.random.split(jax.random.key(FIRST_SEED), 3)
    teacher, x = rr.envs.teacher(teacher_key, dim, width), _inputs(input_key, 3 * dim * width, dim)
    y, read = teacher(x), warm(jax.jit(jnp.sum), x)[1]
    fit, seconds = warm(rr.recover, key, rr.TwoLayer(width), x, y)
    task = NetworkData(x, y, whiten(x, affine=False), teacher.act)
    descent, descending = warm(conjugate_descent, task, replace(teacher, w=1.2 * teacher.w), False)
    share = (2 * int(descent.steps) + 1) * read / descending
    dataclasses.replace(adam, window=0, starts=1)(key, teacher.v, x, y)  # It compiles.
    peer = timed(dataclasses.replace(adam, seconds=20 * seconds), key, teacher.v, x, y)
    print(f"The inputs hold {x.nbytes / 1e9:.2g} GB, and their sum reads", end=" ")
    print(f"{x.nbytes / read / 1e9:.0f} GB/s. The refinement reaches {share:.0%} of that.")
    print_header("d", "k", "Method", "Weight error", "Seconds", "In reads of the inputs")
    for name, (model, spent) in {
        f"`rr.recover`, ok={fit.ok}": (fit.model, seconds),
        "Adam": peer,
    }.items():
        error = f"{rr.parameter_error(model, teacher):.0e}"
        print_row(dim, width, name, error, f"{spent:.2f}", f"{spent / read:.0f}")


def plan(dim: int = 4096, width: int = 4) -> None:
    """The peer is the same planner, on as many labels, with a wider network that Adam trains."""
    key = jax.random.key(FIRST_SEED)
    problem = rr.envs.budget_mdp(key, dim, width, 5)
    sim, samples = problem.simulator, problem.family.default_samples(dim)
    families = {"`rr.TwoLayer`": problem.family}
    families |= {
        f"Adam at {it}": rr.baselines.AdamNetwork(2 * width, rate=it) for it in (0.005, 0.02)
    }
    print_header("d", "k", "Family", "`ok`", "Return error", "Seconds")
    for name, family in families.items():
        found, seconds = warm(partial(rr.plan, samples=samples), key, sim, family)
        error = 1 - rr.evaluate(key, sim, found.policy, episodes=1).mean / problem.optimal_return
        print_row(dim, width, name, found.ok, f"{abs(error):.0e}", f"{seconds:.2f}")


def regulator(dim: int = 1000, budget: int | None = None) -> None:
    """The peer is Riccati's recursion on the host, which is told the matrices. Seconds are cold."""
    key, score_key = jax.random.split(jax.random.key(FIRST_SEED))
    problem, riccati = timed(rr.envs.noisy_lqr, key, dim, max(dim // 10, 4))
    result, seconds = timed(rr.solve, key, problem.simulator, budget=budget)
    loss = problem.value(result.policy, score_key).mean / problem.optimal_return - 1
    print_header("States", "Method", "Loss", "Seconds")
    print_row(dim, "`rr.solve`", f"{loss:.2%}", f"{seconds:.1f}")
    print_row(dim, "Riccati", 0, f"{riccati:.1f}")


def stalls(dim: int = 1024, width: int = 8) -> None:
    """Under `jit` the same work never waits for the host."""
    key, _, x, y = sample_teacher(FIRST_SEED, dim, width, 4 * dim * width, "float32")
    problem = rr.envs.budget_mdp(key, dim, width, 5)
    calls = {
        "`recover`": (lambda key, x, y: rr.recover(key, problem.family, x, y), key, x, y),
        "`plan`": (lambda key, sim: rr.plan(key, sim, problem.family), key, problem.simulator),
    }
    print_header("Call", "d", "k", "`ok`", "Eager seconds", "Under `jit`", "Ratio")
    for name, (call, *arguments) in calls.items():
        (result, eager), (_, whole) = warm(call, *arguments), warm(jax.jit(call), *arguments)
        times = f"{eager:.3f}", f"{whole:.3f}", f"{eager / whole:.2f}"
        print_row(name, dim, width, result.ok, *times)


def max_call(dim: int = 500, budget: int | None = None) -> None:
    """Both policies are scored on the same fresh episodes. The peer runs on the host."""
    option, (key, score_key) = (
        rr.envs.max_call(dim),
        jax.random.split(jax.random.key(FIRST_SEED)),
    )
    result, ours = warm(partial(rr.solve, budget=budget), key, option.simulator)
    basis = Basis(min(dim, 3), 3)
    (policy, *_), theirs = timed(least_squares_monte_carlo, option, basis, 0)
    print_header("Max-call, d", "Method", "Value", "Seconds")
    for name, rule, seconds in (
        ("`rr.solve`", result.policy, ours),
        ("Least-squares Monte Carlo", policy, theirs),
    ):
        value = rr.evaluate(score_key, option.simulator, rule, 2**18)
        print_row(dim, name, f"{value.mean:.3f} ± {value.stderr:.3f}", f"{seconds:.1f}")


if __name__ == "__main__":
    harness.run(bandwidth, plan, regulator, stalls, max_call)
