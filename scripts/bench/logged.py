"""`rr.solve_logged` on logs of random, expert and mixed play, beside a peer.

On random play the peer is fitted Q-iteration with extra trees (Ernst, Geurts and Wehenkel 2005).
Its leaf size is the best of `LEAVES`, by true score on a log of its own. On other logs the peer
copies the nearest logged action. Results are kept as they come, so a run resumes.
"""

import itertools
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import gymnasium
import jax
import numpy as np
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.neighbors import KNeighborsClassifier

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import kept, print_header, print_row, timed

LEAVES, TREES, ITERATIONS = (5, 20, 80), 10, 50
# A log's rows, and the share of them in which a fixed rule acts. The others are random.
PLAYS = {"random": (100_000, 0.0), "mixed": (20_000, 0.5), "expert": (10_000, 1.0)}
Act = Callable[[np.ndarray], np.ndarray]
"""(n, m) observations -> (n,) actions"""


class Log(NamedTuple):
    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: np.ndarray
    terminals: np.ndarray


class LoggedProblem(NamedTuple):
    record: Callable[[int], Log]
    score: Callable[[Act], float]
    discount: float
    best: float


def lost_sales(rows: int, share: float) -> LoggedProblem:
    """Lead 2 and penalty 4, logged in runs of 40 periods. The rule is a base stock of 16.

    The score is exact.
    """
    problem = rr.envs.lost_sales(horizon=None, discount=0.95)

    def record(seed: int) -> Log:
        rng, state, steps = np.random.default_rng(seed), np.full((rows // 40, 2), 5), []
        ruled = np.arange(len(state)) < share * len(state)
        for _ in range(40):
            order, left = (
                rng.integers(14, size=len(state)),
                state[:, 0] - rng.poisson(5, len(state)),
            )
            order = np.where(ruled, (16 - state.sum(axis=1)).clip(0, 13), order)
            after = np.column_stack([np.maximum(left, 0) + state[:, 1], order])
            steps.append((state, order, -np.maximum(left, -4 * left), after, left != left))
            state = after
        return Log(*(np.concatenate(np.stack(it, axis=1)) for it in zip(*steps, strict=True)))

    def score(act: Act) -> float:
        table = jax.numpy.asarray(act(np.argwhere(np.ones((400, 14)))).reshape(400, 14))
        return problem.value(lambda h, state: table[state[0].clip(max=399), state[1]])

    return LoggedProblem(record, score, 0.95, problem.optimal_return)


def cartpole(rows: int, share: float) -> LoggedProblem:
    """Gymnasium's. The rule never falls. The score is the mean length of 100 episodes."""

    def record(seed: int) -> Log:
        env, rng, steps = gymnasium.make("CartPole-v1"), np.random.default_rng(seed), []
        seen = env.reset(seed=seed)[0]
        for row, random in enumerate(rng.integers(2, size=rows)):
            action = int(seen @ [0.1, 0.5, 10, 2] > 0) if row < share * rows else random
            after, reward, ended, cut, _ = env.step(action)
            steps.append((seen, action, reward, after, ended))
            seen = env.reset()[0] if ended or cut else after
        return Log(*map(np.array, zip(*steps, strict=True)))

    def score(act: Act) -> float:
        envs = gymnasium.make_vec("CartPole-v1", 100)
        seen, live, total = envs.reset(seed=0)[0], np.ones(100, bool), 0
        while live.any():
            total += live.sum()
            seen, _, ended, cut, _ = envs.step(np.asarray(act(seen)))
            live &= ~(ended | cut)
        return total / 100

    return LoggedProblem(record, score, 0.99, 500)


def ours(seed: int, log: Log, discount: float) -> tuple[Act, dict[str, float]]:
    result = rr.solve_logged(jax.random.key(seed), *log, discount=discount)
    act = jax.jit(jax.vmap(lambda seen: result.policy(0, seen)))
    return act, {"value": float(result.value.mean), "stderr": float(result.value.stderr)}


def extra_trees(seed: int, log: Log, discount: float, leaf: int) -> tuple[Act, dict[str, float]]:
    """One forest for each action."""
    taken = [log.actions == action for action in np.unique(log.actions)]
    distinct, back = np.unique(log.next_observations, axis=0, return_inverse=True)
    labels, forests = log.rewards, []

    def q(seen: np.ndarray) -> np.ndarray:
        return np.array([forest.predict(seen) for forest in forests])

    for _ in range(ITERATIONS):
        forests = [
            ExtraTreesRegressor(TREES, min_samples_leaf=leaf, random_state=seed).fit(
                log.observations[it], labels[it]
            )
            for it in taken
        ]
        labels = log.rewards + discount * ~log.terminals * q(distinct).max(axis=0)[back.ravel()]
    return lambda seen: q(seen).argmax(axis=0), {}


def nearest_action(seed: int, log: Log, discount: float) -> tuple[Act, dict[str, float]]:
    return KNeighborsClassifier(1).fit(log.observations, log.actions).predict, {}


def _kept(
    name: str, task: LoggedProblem, learn: Callable[..., Any], seed: int, *options: int
) -> dict[str, float]:
    def measure() -> dict[str, float]:
        (act, said), seconds = timed(learn, seed, task.record(seed), task.discount, *options)
        return {"score": float(task.score(act)), "seconds": seconds, **said}

    return kept(f"logged/{name}.{learn.__name__}.{'.'.join(map(str, (seed, *options)))}", measure)


def main(
    names: Sequence[str] = ("lost_sales", "cartpole"),
    plays: Sequence[str] = tuple(PLAYS),
    seeds: int = 5,
    peer_seeds: int = 3,
) -> None:
    """Report each problem under each kind of play, on `seeds` logs, or `peer_seeds` for a peer."""
    print_header("Problem", "Method", "Best possible", "Median", "Worst", "Seconds", "Its estimate")
    for problem, play in itertools.product(names, plays):
        task = {"lost_sales": lost_sales, "cartpole": cartpole}[problem](*PLAYS[play])
        name = f"{problem}_{play}"
        runs = {"`solve_logged`": [_kept(name, task, ours, seed) for seed in harness.seeds(seeds)]}
        if peer_seeds and play != "random":
            runs["Nearest logged action"] = [
                _kept(name, task, nearest_action, seed) for seed in harness.seeds(peer_seeds)
            ]
        elif peer_seeds:
            tuned = {leaf: _kept(name, task, extra_trees, 0, leaf)["score"] for leaf in LEAVES}
            leaf = max(tuned, key=tuned.__getitem__)
            runs[f"Extra trees, leaves of {leaf}"] = [
                _kept(name, task, extra_trees, seed, leaf) for seed in harness.seeds(peer_seeds)
            ]
        for method, records in runs.items():
            middle = {it: statistics.median(one[it] for one in records) for it in records[0]}
            said = f"{middle['value']:.4g} ± {middle['stderr']:.2g}" if "value" in middle else ""
            scores = task.best, middle["score"], min(it["score"] for it in records)
            print_row(
                name, method, *(f"{it:.5g}" for it in scores), f"{middle['seconds']:.0f}", said
            )


if __name__ == "__main__":
    harness.run(main, packages=("scikit-learn",))
