"""How many chosen queries `extract` needs, counted outside the library."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.accuracy import train_on_digits
from scripts.bench.harness import FIRST_SEED, print_header, print_row, share, timed
from scripts.bench.teachers import EXACT_WEIGHT_ERROR, WRONG_ABOVE

Group = Literal["relu", "large", "activations", "polynomials", "float32"]
FAULTS = ("faint", "parallel", "opposite", "rare", "spare", "extra", "rare extra", "radius")
OUTCOMES = ("Right and `ok`", "Right, not `ok`", "Wrong, not `ok`", "Wrong and `ok`")
_AWKWARD_DIM, _AWKWARD_WIDTH = 100, 3


class Case(NamedTuple):
    title: str
    family: Any
    dim: int
    teacher: Callable[[int], Any]
    dtype: str = "float64"


class CountingOracle:
    """An oracle that keeps its own count."""

    def __init__(self, function: Callable[[np.ndarray], Any]) -> None:
        self.function, self.queries, self.calls = function, 0, 0

    def __call__(self, x: np.ndarray) -> Any:
        self.queries, self.calls = self.queries + len(x), self.calls + 1
        return self.function(x)


def teachers(
    trials: int = 20, first_seed: int = FIRST_SEED, groups: tuple[Group, ...] = get_args(Group)
) -> None:
    """Extract networks and polynomials. Times are medians, and include the oracle's own."""
    titles = "Exact and `ok`", "Median error", "Worst", "Queries / D", "Most", "Calls", "Seconds"
    print_header("Teacher", "d", *titles)
    for group in groups:
        for case in cases(group):
            measure(case, harness.seeds(trials, first_seed))
            jax.clear_caches()


def cases(group: Group) -> Iterator[Case]:
    if group == "relu":
        yield network(1000, 8)
        yield network(1000, 8, live_columns=20)
        yield network(784, 32)
    if group == "large":
        yield network(10_000, 8)
    if group == "activations":
        for activation in ("relu", "squared_relu", "abs", rr.leaky_relu(0.2), rr.monomial(3)):
            yield network(1000, 4, activation, bias=True)
    if group == "polynomials":
        yield from (low_rank(500, (degree,) * 4) for degree in (3, 4))
        yield ridge(200, 3, 3)
    if group == "float32":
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
        oracle = CountingOracle(lambda x, teacher=teacher: teacher(x.astype(case.dtype)))
        fit, seconds = timed(rr.extract, jax.random.key(seed), case.family, oracle, case.dim)
        error = rr.parameter_error(fit.model, teacher)
        cost = oracle.queries / case.family.dimension(case.dim)
        rows.append((fit.ok, error, cost, oracle.calls, seconds))
    ok, errors, costs, calls, seconds = np.transpose(rows)
    print_row(
        case.title + ", float32" * (case.dtype == "float32"),
        f"{case.dim:,}",
        share((ok > 0) & (errors < EXACT_WEIGHT_ERROR[case.dtype])),
        *(f"{it:.0e}" for it in (np.median(errors), errors.max())),
        *(f"{it:.3f}" for it in (np.median(costs), costs.max())),
        f"{np.median(calls):.0f}",
        f"{np.median(seconds):.2g}",
    )


def digits(trials: int = 20, first_seed: int = FIRST_SEED, width: int = 8) -> None:
    """Extract a network that scikit-learn trained on its digits, through its `predict`."""
    seeds = harness.seeds(trials, first_seed)
    rows = []
    for seed in seeds:
        images, trained = train_on_digits(seed, width)
        oracle, family = CountingOracle(trained.predict), rr.TwoLayer(width, bias=True)
        fit = rr.extract(jax.random.key(seed), family, oracle, images.shape[1])
        gap = np.max(np.abs(fit.model(images) - trained.predict(images)))
        rows.append((fit.ok & (gap < 1e-8), gap, oracle.queries))
    agree, gaps, queries = np.transpose(rows)
    print_header("`ok` and agrees to 1e-8", "Largest gap on the images", "Median queries")
    print_row(share(agree), f"{gaps.max():.0e}", f"{np.median(queries):,.0f}")


def plan(
    trials: int = 20,
    first_seed: int = FIRST_SEED,
    dim: int = 1000,
    width: int = 3,
    horizon: int = 10,
) -> None:
    """Plan `budget_mdp` with chosen queries."""
    seeds = harness.seeds(trials, first_seed)
    rows = []
    for seed in seeds:
        problem, key = (
            rr.envs.budget_mdp(jax.random.key(-seed), dim, width, horizon),
            jax.random.key(seed),
        )
        found, seconds = timed(rr.plan, key, problem.simulator, problem.family, design="chosen")
        value = rr.evaluate(key, problem.simulator, found.policy, episodes=2).mean
        error = abs(value / problem.optimal_return - 1)
        rows.append((found.ok, error, found.level_queries.max() / (dim * width), seconds))
    ok, errors, costs, seconds = np.transpose(rows)
    print_header("`ok`", "Worst return error", "Most labels on a level / dk", "Seconds")
    cells = f"{errors.max():.0e}", f"{costs.max():.3f}", f"{np.median(seconds):.2g}"
    print_row(share(ok), *cells)


def stress(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Extract awkward ReLU networks. Each fault's size is drawn over many orders of magnitude."""
    print_header("Fault", *OUTCOMES)
    seeds = harness.seeds(trials, first_seed)
    for kind in FAULTS:
        found = [outcome(seed, kind, dtype) for seed in seeds for dtype in WRONG_ABOVE]
        print_row(kind, *map(found.count, OUTCOMES))


def outcome(seed: int, kind: str, dtype: str) -> str:
    rng = np.random.default_rng([seed, FAULTS.index(kind)])
    v, w, b = awkward_teacher(rng, kind, np.finfo(dtype).eps)
    radius = 10 ** rng.uniform(-0.5, 1) if kind == "radius" else np.inf

    def teacher(x: Any) -> np.ndarray:
        return np.maximum(x @ w.T + b, 0) @ v + 0.5

    family = rr.TwoLayer(_AWKWARD_WIDTH, bias=True)
    fit = rr.extract(
        jax.random.key(seed), family, teacher, _AWKWARD_DIM, radius=radius, dtype=dtype
    )
    x = rng.normal(size=(20_000, _AWKWARD_DIM)) * min(1, 0.85 * radius / _AWKWARD_DIM**0.5)
    error = np.linalg.norm(fit.model(x) - teacher(x)) / np.linalg.norm(teacher(x))
    if error <= WRONG_ABOVE[dtype]:
        return OUTCOMES[0 if fit.ok else 1]
    return OUTCOMES[3 if fit.ok else 2]


def awkward_teacher(rng: np.random.Generator, kind: str, eps: float) -> tuple[np.ndarray, ...]:
    """Return v, w and b, with the fault in the last unit."""
    width = _AWKWARD_WIDTH + ("extra" in kind) - (kind == "spare")
    v, b = rng.choice([-1.0, 1.0], width), rng.normal(size=width) / 2
    w, size = rng.normal(size=(width, _AWKWARD_DIM)) / _AWKWARD_DIM**0.5, eps ** rng.uniform(0, 0.8)
    if kind in ("faint", "extra"):
        w[-1], b[-1] = size * w[-1], size * b[-1]
    if kind in ("parallel", "opposite"):
        side = 1 if kind == "parallel" else -1
        w[-1], b[-1] = side * w[0] / 2 + size * w[-1], side * b[0] / 2 + size * b[-1]
    if "rare" in kind:
        b[-1] = rng.choice([-1, 1]) * 10 ** rng.uniform(0.3, 1.7)
    return v, w, b


if __name__ == "__main__":
    harness.run(teachers, digits, plan, stress, packages=("scikit-learn",), float64=True)
