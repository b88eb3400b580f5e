"""How many chosen queries `extract` needs, counted outside the library."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import tyro

import jaxrl_recover as rr
from scripts.bench import common
from scripts.bench.accuracy import train_on_digits

Part = Literal["relu", "large", "activations", "polynomials", "float32", "digits", "plan"]


class Case(NamedTuple):
    title: str
    family: Any
    dim: int
    teacher: Callable[[int], Any]
    dtype: str = "float64"


class Counter:
    """An oracle that keeps its own count."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        self.function, self.queries, self.calls = function, 0, 0

    def __call__(self, x: np.ndarray) -> Any:
        self.queries, self.calls = self.queries + len(x), self.calls + 1
        return self.function(x)


def main(
    trials: int = 20,
    first_seed: int = common.FIRST_SEED,
    parts: tuple[Part, ...] = Part.__args__,  # type: ignore[attr-defined]
) -> None:
    """Times are medians, and include the oracle's own."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", rr.RecoveryWarning)
    common.print_setting("scikit-learn")
    seeds = range(first_seed, first_seed + trials)
    titles = "Exact and `ok`", "Median error", "Worst", "Queries / D", "Most", "Calls", "Seconds"
    common.print_header("Teacher", "d", *titles)
    for part in parts:
        for case in cases(part):
            measure(case, seeds)
            jax.clear_caches()
    if "digits" in parts:
        digits(seeds)
    if "plan" in parts:
        plan(seeds)


def cases(part: Part) -> Iterator[Case]:
    if part == "relu":
        yield network(1000, 8)
        yield network(1000, 8, live_columns=20)
        yield network(784, 32)
    if part == "large":
        yield network(10_000, 8)
    if part == "activations":
        for activation in ("relu", "squared_relu", "abs", rr.leaky_relu(0.2), rr.monomial(3)):
            yield network(1000, 4, activation, bias=True)
    if part == "polynomials":
        yield from (low_rank(500, (degree,) * 4) for degree in (3, 4))
        yield ridge(200, 3, 3)
    if part == "float32":
        yield network(1000, 8, dtype="float32")
        yield network(1000, 4, bias=True, dtype="float32")
        yield low_rank(500, (4,) * 4, "float32")
        yield ridge(200, 3, 3, "float32")


def network(
    dim: int,
    width: int,
    activation: Any = "relu",
    bias: bool = False,
    live_columns: int | None = None,
    dtype: str = "float64",
) -> Case:
    def teacher(seed: int) -> rr.Network:
        options = {"activation": activation, "bias": bias, "dtype": dtype}
        small = rr.envs.teacher(jax.random.key(-seed), live_columns or dim, width, **options)
        columns = np.random.default_rng(seed).permutation(dim)[: live_columns or dim]
        w = jnp.zeros((width, dim), dtype).at[:, columns].set(small.w)
        return rr.Network(small.v, w, small.b, small.c, activation)

    title = f"`{activation}`, k = {width}" + ", biases" * bias
    title += f", {dim - live_columns} zero columns" if live_columns else ""
    return Case(title, rr.TwoLayer(width, activation, bias), dim, teacher, dtype)


def low_rank(dim: int, degrees: Sequence[int], dtype: str = "float64") -> Case:
    def teacher(seed: int) -> rr.PowerSum:
        rng, count = np.random.default_rng(seed), len(degrees)
        weights = rng.choice([-1, 1], count) * rng.uniform(0.5, 2, count)
        return rr.PowerSum(
            weights, (rng.normal(size=(count, dim)) / dim**0.5).astype(dtype), degrees
        )

    return Case(f"`LowRank({degrees})`", rr.LowRank(degrees), dim, teacher, dtype)


def ridge(dim: int, rank: int, degree: int, dtype: str = "float64") -> Case:
    def teacher(seed: int) -> rr.RidgePolynomial:
        rng = np.random.default_rng(seed)
        coefficients = rng.normal(size=rr.Polynomial(degree).dimension(rank))
        directions = np.linalg.qr(rng.normal(size=(dim, rank)))[0].T
        return rr.RidgePolynomial(coefficients, directions.astype(dtype), degree)

    return Case(f"`Ridge({rank}, {degree})`", rr.Ridge(rank, degree), dim, teacher, dtype)


def measure(case: Case, seeds: Sequence[int]) -> None:
    rows = []
    for seed in seeds:
        teacher = case.teacher(seed)
        oracle = Counter(lambda x, teacher=teacher: teacher(x.astype(case.dtype)))
        fit, seconds = common.timed(rr.extract, jax.random.key(seed), case.family, oracle, case.dim)
        error = rr.parameter_error(fit.model, teacher)
        cost = oracle.queries / case.family.dimension(case.dim)
        rows.append((fit.ok, error, cost, oracle.calls, seconds))
    ok, errors, costs, calls, seconds = np.transpose(rows)
    common.print_row(
        case.title + ", float32" * (case.dtype == "float32"),
        f"{case.dim:,}",
        common.share((ok > 0) & (errors < common.EXACT_WEIGHT_ERROR[case.dtype])),
        *(f"{it:.0e}" for it in (np.median(errors), errors.max())),
        *(f"{it:.3f}" for it in (np.median(costs), costs.max())),
        f"{np.median(calls):.0f}",
        f"{np.median(seconds):.2g}",
    )


def digits(seeds: Sequence[int], width: int = 8) -> None:
    rows = []
    for seed in seeds:
        images, trained = train_on_digits(seed, width)
        oracle, family = Counter(trained.predict), rr.TwoLayer(width, bias=True)
        fit = rr.extract(jax.random.key(seed), family, oracle, images.shape[1])
        gap = np.max(np.abs(fit.model(images) - trained.predict(images)))
        rows.append((fit.ok & (gap < 1e-8), gap, oracle.queries))
    agree, gaps, queries = np.transpose(rows)
    common.print_header("`ok` and agrees to 1e-8", "Largest gap on the images", "Median queries")
    common.print_row(common.share(agree), f"{gaps.max():.0e}", f"{np.median(queries):,.0f}")


def plan(seeds: Sequence[int], dim: int = 1000, width: int = 3, horizon: int = 10) -> None:
    rows = []
    for seed in seeds:
        problem, key = (
            rr.envs.budget_mdp(jax.random.key(-seed), dim, width, horizon),
            jax.random.key(seed),
        )
        found, seconds = common.timed(
            rr.plan, key, problem.simulator, problem.family, design="chosen"
        )
        value = rr.evaluate(key, problem.simulator, found.policy, episodes=2).mean
        error = abs(value / problem.optimal_return - 1)
        rows.append((found.ok, error, found.level_queries.max() / (dim * width), seconds))
    ok, errors, costs, seconds = np.transpose(rows)
    common.print_header("`ok`", "Worst return error", "Most labels on a level / dk", "Seconds")
    cells = f"{errors.max():.0e}", f"{costs.max():.3f}", f"{np.median(seconds):.2g}"
    common.print_row(common.share(ok), *cells)


if __name__ == "__main__":
    tyro.cli(main)
