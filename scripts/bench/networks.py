"""Wide, smooth, deep and trained networks: `recover` beside Adam and L-BFGS on a wider student.

Everything is in float64, from Gaussian inputs. Results are kept as they come, so a run resumes.
"""

import itertools
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import scale

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import kept, print_header, print_row, share, timed
from scripts.compilation import release_programs_if_many

EXACT, WIDER = 1e-8, 4
# For each peer: Adam's highest rate or L-BFGS's memory, and the size of the first weights.
PEERS = {
    "L-BFGS": list(itertools.product((10, 40), (0.3, 1.0))),
    "Adam": list(itertools.product((0.003, 0.03), (0.3, 1.0))),
}
Net = rr.Network | rr.DeepNetwork


class Row(NamedTuple):
    teacher: Callable[[int], Net]
    samples: int  # A parameter.
    peer_seconds: float
    chosen: bool = False
    smaller: rr.Deep | None = None  # For a teacher out of reach. It gets one round, on one seed.


def planted(activation: str, dim: int, width: int, outputs: int | None, seed: int) -> Net:
    options = {"activation": activation, "bias": True, "outputs": outputs}
    return rr.envs.teacher(jax.random.key(seed), dim, width, **options)


def planted_deep(activation: str, seed: int) -> Net:
    """8-8-4-1, each layer a standard teacher's."""
    first = planted(activation, 8, 8, None, seed)
    return rr.DeepNetwork(first.w, first.b, planted(activation, 8, 4, None, 10**6 + seed))


def trained(table: str, activation: str, width: int, seed: int) -> Net:
    x, y = map(scale, getattr(datasets, f"load_{table}")(return_X_y=True))
    options = {"activation": activation, "max_iter": 500, "random_state": seed}
    model = MLPRegressor(hidden_layer_sizes=(width,), **options).fit(x, y)
    return rr.Network(model.coefs_[1], model.coefs_[0].T, *model.intercepts_, activation)


def agent(path: Path, activation: str, seed: int) -> Net:
    """Layer i of the file is `x @ Wi.T + bi`."""
    layers = {name: array.astype(float) for name, array in np.load(path).items()}
    last = len(layers) // 2 - 1
    v, w, b, c = (
        layers[f"{it}{last - back}"] for it, back in zip("WWbb", (0, 1, 1, 0), strict=True)
    )
    top = rr.Network(v.T, w, b, c, activation)
    return top if last == 1 else rr.DeepNetwork(layers["W0"], layers["b0"], top)


def list_rows(agents: Path | None) -> dict[str, Row]:
    rows = {}
    if agents is not None:
        rows["Pendulum agent"] = Row(
            partial(agent, agents / "zoo_ars_pendulum_pi.npz", "relu"), 30, 3
        )
    for name, (dim, width, outputs) in itertools.product(
        ("relu", "tanh"), ((4, 12, None), (8, 16, 4))
    ):
        teacher = partial(planted, name, dim, width, outputs)
        rows[f"{name} {dim}-{width}-{outputs or 1}"] = Row(teacher, 30, 3)
    for name in ("tanh", "sigmoid", "softplus", "gelu", "silu"):
        rows[f"{name} 20-5-1"] = Row(partial(planted, name, 20, 5, None), 10, 2)
    if agents is not None:
        critic = partial(agent, agents / "zoo_ppo_acrobot_v.npz", "tanh")
        rows["Acrobot critic"] = Row(critic, 2, 30, smaller=rr.Deep((12, 12)))
    tables = ("iris", 12), ("iris", 32), ("diabetes", 20), ("wine", 12), ("breast_cancer", 32)
    for (table, width), name in itertools.product(tables, ("tanh", "relu")):
        rows[f"{table} {name} {width}"] = Row(partial(trained, table, name, width), 40, 6)
    for name in ("tanh", "relu"):
        rows[f"Deep {name} 8-8-4-1"] = Row(partial(planted_deep, name), 40, 3)
    rows["tanh 50-200-1"] = Row(partial(planted, "tanh", 50, 200, None), 4, 30, chosen=True)
    return rows


def family_of(teacher: Net) -> rr.TwoLayer | rr.Deep:
    top = teacher.top if isinstance(teacher, rr.DeepNetwork) else teacher
    outputs = top.v.shape[1] if top.v.ndim == 2 else None
    if top is teacher:
        return rr.TwoLayer(len(top.w), top.activation, True, outputs)
    return rr.Deep((len(teacher.w), len(top.w)), top.activation, outputs)


_predict = jax.jit(lambda model, x: model(x))


def _samples(row: Row, teacher: Net, seed: int) -> tuple[np.ndarray, jax.Array]:
    dim = teacher.w.shape[1]
    count = row.samples * family_of(teacher).dimension(dim)
    x = np.random.default_rng([seed, 0]).normal(size=(count, dim))
    return x, jax.block_until_ready(_predict(teacher, x))


def _error(model: Net, teacher: Net, seed: int) -> float:
    fresh = np.random.default_rng([seed, 1]).normal(size=(20_000, teacher.w.shape[1]))
    found, expected = (_predict(it, fresh) for it in (model, teacher))
    return float(np.nan_to_num(np.linalg.norm(found - expected) / np.linalg.norm(expected), nan=1))


def ours(row: Row, seed: int) -> dict[str, float]:
    teacher, key = row.teacher(seed), jax.random.key(seed + 1)
    family, dim = row.smaller or family_of(teacher), teacher.w.shape[1]
    if row.chosen:
        fit, seconds = timed(rr.extract, key, family, partial(_predict, teacher), dim)
    else:
        samples, rounds = _samples(row, teacher, seed), 1 if row.smaller else None
        fit, seconds = timed(rr.recover, key, family, *samples, search_rounds=rounds)
    found = {"ok": bool(fit.ok), "error": _error(fit.model, teacher, seed), "seconds": seconds}
    return found | {"samples": int(fit.queries) / family.dimension(dim)}


def _student(teacher: Net, size: float, seed: int) -> Net:
    rng = np.random.default_rng([seed, 2])

    def layer(units: int, inputs: int) -> tuple[np.ndarray, np.ndarray]:
        return size * rng.normal(size=(units, inputs)) / inputs**0.5, size * rng.normal(
            size=units
        ) / 2

    top, first = (teacher.top, teacher) if isinstance(teacher, rr.DeepNetwork) else (teacher, None)
    units, inputs = WIDER * len(top.w), top.w.shape[1] * (1 if first is None else WIDER)
    v = size * rng.normal(size=(units, *top.v.shape[1:])) / units**0.5
    student = rr.Network(v, *layer(units, inputs), 0 * top.c, top.activation)
    return student if first is None else rr.DeepNetwork(*layer(inputs, first.w.shape[1]), student)


@partial(jax.jit, static_argnames="memory")
def _train(model: Net, state: Any, x: Any, y: Any, rate: float, steps: int, memory: int) -> Any:
    """Full-batch steps of L-BFGS, or with no `memory` of Adam."""

    def loss(model: Net) -> jax.Array:
        return jnp.mean((model(x) - y) ** 2)

    solver = optax.lbfgs(memory_size=memory) if memory else optax.adam(rate)

    def step(_: int, carry: Any) -> Any:
        model, state = carry
        if memory:
            value, grad = optax.value_and_grad_from_state(loss)(model, state=state)
            update, state = solver.update(grad, state, model, value=value, grad=grad, value_fn=loss)
        else:
            update, state = solver.update(jax.grad(loss)(model), state)
        return optax.apply_updates(model, update), state

    return jax.lax.fori_loop(0, steps, step, (model, state))


def peer(row: Row, name: str, setting: tuple, seconds: float, seed: int) -> dict[str, float]:
    """Adam's rate falls along a cosine, and each of its steps sees 1,024 samples."""
    teacher, memory, rng = (
        row.teacher(seed),
        setting[0] * (name == "L-BFGS"),
        np.random.default_rng(seed),
    )
    (x, y), model = _samples(row, teacher, seed), _student(teacher, setting[1], seed)
    y, state = (
        np.asarray(y),
        (optax.lbfgs(memory_size=int(memory)) if memory else optax.adam(1.0)).init(model),
    )
    spent = None
    while spent is None or spent < seconds:
        rows = slice(None) if memory else rng.integers(len(x), size=1024)
        rate = setting[0] * (1 + np.cos(np.pi * (spent or 0) / seconds)) / 2
        steps = 0 if spent is None else 3  # The first call compiles.
        (model, state), took = timed(
            _train, model, state, x[rows], y[rows], rate, steps, int(memory)
        )
        spent = 0.0 if spent is None else spent + took
    return {"error": _error(model, teacher, seed)}


def _peer_error(title: str, row: Row, name: str, seeds: int) -> str:
    def error(setting: tuple, seconds: float, seed: int) -> float:
        label = f"networks/{title}.{name}.{setting}.{seed}"
        return kept(label, peer, row, name, setting, seconds, seed)["error"]

    best = min(PEERS[name], key=lambda it: error(it, row.peer_seconds / 4, 0))
    errors = [error(best, row.peer_seconds, seed) for seed in harness.seeds(seeds)]
    return f"{min(errors):.0e}"


def main(
    only: Sequence[str] = ("",),
    seeds: int = 20,
    peer_seeds: int = 2,
    agents: Path | None = None,
) -> None:
    """Measure and report.

    Args:
        only: Run the rows whose names hold one of these.
        seeds: For each row.
        peer_seeds: The peers' error is the lowest over so many.
        agents: A folder with two agents of RL Baselines3 Zoo. Without it, their rows are skipped.
    """
    warnings.simplefilter("ignore")
    titles = (
        "Samples a parameter",
        "Exact",
        "Wrong and `ok`",
        "Median error",
        "Median seconds",
        "Most",
        "Peers' seconds",
    )
    print_header("Teacher", *titles, *PEERS)
    for title, row in list_rows(agents).items():
        if not any(part in title for part in only):
            continue
        wanted = harness.seeds(1 if row.smaller else seeds)
        runs = [kept(f"networks/{title}.{seed}", ours, row, seed) for seed in wanted]
        times = [it["seconds"] for it in runs[1:] or runs]
        print_row(
            title,
            f"{statistics.median(it['samples'] for it in runs):.0f}",
            share([it["ok"] and it["error"] < EXACT for it in runs]),
            sum(it["ok"] and it["error"] > 1e-6 for it in runs),
            f"{statistics.median(it['error'] for it in runs):.0e}",
            *(f"{statistics.median(times):.2f}", f"{max(times):.1f}", row.peer_seconds),
            *(_peer_error(title, row, name, peer_seeds) if peer_seeds else "" for name in PEERS),
        )
        release_programs_if_many()


if __name__ == "__main__":
    harness.run(main, packages=("optax", "scikit-learn"), float64=True)
