"""Large problems in float32: their time and peak memory, and how both grow."""

import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness, speed
from scripts.bench.harness import (
    FIRST_SEED,
    cold,
    peak_bytes,
    print_header,
    print_row,
    share,
    timed,
    warm,
)
from scripts.bench.teachers import is_exact, sample_teacher

Call = Literal["solve", "pathwise", "plan"]
BASE_SIZES = {
    "solve": {"samples": 2048, "horizon": 10, "actions": 8},
    "pathwise": {"states": 20, "horizon": 20, "actions": 4},
    "plan": {"samples": 16_384, "horizon": 20, "actions": 30},
}
_ROWS_AT_ONCE, _DECISIONS = 256, 4096


def memory(
    array: tuple[int, int, int] = (2048, 8, 4), file: tuple[int, int, int] = (8192, 4, 5)
) -> None:
    """Measure the peak memory of one recovery, each in a process of its own.

    Args:
        array: d, k and n / dk, for inputs that are one array.
        file: The same for inputs in chunks of a temporary file. The default's holds 5.4 GB.
    """
    titles = "Exact and `ok`", "Data, GB", "Peak memory, GB", "Seconds, compilation included"
    print_header("Inputs", "d", "k", "n", *titles)
    print_row("An array", *cold(_recover_once, False, *array))
    print_row("Chunks of a file", *cold(_recover_once, True, *file))


def _recover_once(from_file: bool, dim: int, width: int, multiple: int) -> tuple[str, ...]:
    key, teacher_key, input_key = jax.random.split(jax.random.key(FIRST_SEED), 3)
    teacher, count = rr.envs.teacher(teacher_key, dim, width), multiple * dim * width
    with tempfile.TemporaryDirectory() as folder:
        if from_file:
            x = rr.Chunks.from_array(_gaussian_file(Path(folder) / "x", count, dim))
        else:
            x = rr.Chunks.from_key(input_key, count, dim).map(lambda rows: rows)
        fit, seconds = timed(rr.recover, key, rr.TwoLayer(width), x, teacher(x))
    gigabytes = [f"{size / 1e9:.2f}" for size in (4 * count * dim, peak_bytes())]
    exact = share([fit.ok and is_exact(fit.model, teacher)])
    return f"{dim:,}", str(width), f"{count:,}", exact, *gigabytes, f"{seconds:.0f}"


def _gaussian_file(path: Path, count: int, dim: int) -> np.memmap:
    rng = np.random.default_rng(FIRST_SEED)
    with path.open("wb") as file:
        for start in range(0, count, _ROWS_AT_ONCE):
            rng.standard_normal((min(_ROWS_AT_ONCE, count - start), dim), "float32").tofile(file)
    return np.memmap(path, "float32", "r", shape=(count, dim))


def recovery(trials: int = 5, dim: int = 200, width: int = 8) -> None:
    """Time `recover` on ten times the samples, and then in ten times the dimension."""
    print_header(
        "d", "n", "Exact and `ok`", "Median seconds, warm", "Over the first row", "In gradients"
    )
    sizes = (dim, 4), (dim, 40), (10 * dim, 4)
    shapes = [(size, multiple * size * width) for size, multiple in sizes]

    def attempt(seed: int, size: int, count: int) -> tuple[bool, float, float]:
        key, teacher, x, y = sample_teacher(seed, size, width, count, "float32")
        fit, seconds = timed(rr.recover, key, rr.TwoLayer(width), x, y)
        exact = fit.ok and is_exact(fit.model, teacher)
        return exact, seconds, seconds / speed.gradient_seconds(x, y, width)

    # Seed 0 compiles. The sizes take turns, so that a slow spell of the machine hits all.
    seeds = [0, *harness.seeds(trials)]
    exact, seconds, work = np.transpose(
        [[attempt(seed, *shape) for shape in shapes] for seed in seeds][1:]
    )
    medians = np.median(seconds, axis=1)
    for (size, count), flags, median, spent in zip(shapes, exact, medians, work, strict=True):
        times = f"{median:.3f}", f"{median / medians[0]:.1f}", f"{np.median(spent):.0f}"
        print_row(f"{size:,}", f"{count:,}", share(flags), *times)


def plan(dim: int = 512, width: int = 4, horizon: int = 20, trials: int = 3) -> None:
    """Time a plan on `budget_mdp`, with the default number of labels."""
    verdicts = "`ok`", "Return error", "Myopic return error"
    print_header("d", "k", "H", "Labels a level", *verdicts, "First call, seconds", "Warm")
    for seed in harness.seeds(trials):
        problem_key, plan_key, test_key = jax.random.split(jax.random.key(seed), 3)
        problem = rr.envs.budget_mdp(problem_key, dim, width, horizon)
        arguments = plan_key, problem.simulator, problem.family
        (found, first), (_, second) = (timed(rr.plan, *arguments) for _ in range(2))
        value = rr.evaluate(test_key, problem.simulator, found.policy, episodes=1).mean
        errors = (abs(it / problem.optimal_return - 1) for it in (value, problem.myopic_return))
        sizes = dim, width, horizon, f"{found.queries // horizon:,}"
        print_row(*sizes, found.ok, *map("{:.0e}".format, errors), f"{first:.1f}", f"{second:.1f}")


def growth(calls: Sequence[Call] = get_args(Call)) -> None:
    """Measure warm time and peak memory at ten times one size, and the time of a decision.

    Each size has a process of its own. Its memory is the whole peak, less that after the imports.
    """
    sizes = (f"10 x {name}: time, memory" for name in ("samples or states", "horizon", "actions"))
    print_header("Call", "Seconds", "MB", *sizes, "Microseconds a decision")
    for call in calls:
        base = BASE_SIZES[call]
        settings = [base, *(base | {name: 10 * size} for name, size in base.items())]
        (seconds, held, wait), *grown = (cold(_costs, call, *it.values()) for it in settings)
        ratios = (f"{time / seconds:.1f}, {peak / held:.1f}" for time, peak, _ in grown)
        print_row(f"`{call}`", f"{seconds:.2f}", f"{held:.0f}", *ratios, f"{wait:.2f}")


def _regulator(horizon: int, actions: int) -> rr.Simulator:
    """Return a noisy regulator, with a grid of pushes."""

    def step(key: jax.Array, h: jax.Array, x: jax.Array, push: jax.Array) -> tuple:
        return -(x @ x) - push**2, 0.7 * x + push + 0.1 * jax.random.normal(key, (2,))

    def reset(key: jax.Array) -> jax.Array:
        return jax.random.normal(key, (2,))

    pushes = rr.Finite(jnp.linspace(-1, 1, actions))
    return rr.Simulator(
        horizon=horizon,
        actions=pushes,
        step=step,
        reset=reset,
        features=lambda h, x, push: jnp.append(x, push),
        probe=lambda key, h: (reset(key), pushes.sample(jax.random.fold_in(key, 1))),
        stochastic=True,
    )


def _costs(call: Call, size: int, horizon: int, actions: int) -> tuple[float, float, float]:
    """Return the seconds, the megabytes, and the microseconds a state of a batch of decisions."""
    sim, key, before = _regulator(horizon, actions), jax.random.key(FIRST_SEED), peak_bytes()
    if call == "pathwise":
        sim = rr.envs.noisy_lqr(key, size, actions, horizon=horizon).simulator

    def solve() -> Any:
        if call == "pathwise":
            return rr.solve(key, sim, method=rr.Pathwise(cycles=2))
        if call == "solve":
            return rr.solve(key, sim, width=16, samples=size)
        return rr.plan(key, sim, rr.Polynomial(2), samples=size, labels="backup")

    result, seconds = warm(solve)
    megabytes = (peak_bytes() - before) / 2**20
    states = jax.vmap(sim.reset)(jax.random.split(key, _DECISIONS))
    decide = jax.jit(jax.vmap(result.policy, (None, 0)))
    waits = [timed(decide, 0, states)[1] for _ in range(9)]
    return seconds, megabytes, 1e6 * statistics.median(waits) / _DECISIONS


if __name__ == "__main__":
    harness.run(memory, recovery, plan, growth)
