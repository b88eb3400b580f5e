"""What each heuristic of `rr.Backward` is worth: it is switched off, on problems new to it.

The problems' states lie on lattices, so `rr.Tabular` gives their optimal policies. A loss is
measured against those on paired episodes, in percent of the optimum's lead over the best
constant action.
Networks and samples are small, to keep this quick. Results are kept as they come, and a second
run resumes.
"""

import dataclasses
import json
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from jaxrl_recover.mdp.evaluate import play
from jaxrl_recover.solving.selection import score
from scripts.bench import harness
from scripts.bench.harness import RESULTS, print_header, print_row, write

_EPISODES = 2048


def lander() -> rr.Simulator:
    """Touch down slowly, soon and on little fuel."""

    def step(key: jax.Array, h: jax.Array, state: jax.Array, thrust: jax.Array) -> Any:
        speed = jnp.clip(state[1] + thrust - 1, -24, 8)
        height = jnp.minimum(state[0] + speed, 400)
        touchdown = jnp.where(speed >= -2, 60.0, 2.0 * speed)
        return jnp.where(height <= 0, touchdown, 0) - 0.3 * thrust - 0.5, jnp.stack([height, speed])

    def reset(key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (2,), jnp.array([100, -6]), jnp.array([300, 3]))

    actions = rr.Finite(jnp.array([0, 1, 2]))
    return rr.Simulator(
        horizon=40, actions=actions, step=step, reset=reset, terminal=lambda h, s: s[0] <= 0
    )


def orbit() -> rr.Simulator:
    """Bring a drifting satellite's phase to one of two slots, and keep it there."""
    unit = 2 * np.pi / 256

    def step(key: jax.Array, h: jax.Array, state: jax.Array, burn: jax.Array) -> Any:
        drift = jnp.clip(state[1] + burn, -20, 20)
        phase = (jnp.round(state[0] / unit) + drift) % 256 * unit
        earned = jnp.cos(phase) + 0.6 * jnp.cos(2 * phase) - 0.5 * jnp.abs(burn)
        return earned, jnp.stack([phase, drift])

    def reset(key: jax.Array) -> jax.Array:
        place = jax.random.randint(key, (2,), jnp.array([0, -20]), jnp.array([256, 21]))
        return place * jnp.array([unit, 1])

    return rr.Simulator(
        horizon=100, actions=rr.Finite(jnp.array([-1.0, 0.0, 1.0])), step=step, reset=reset
    )


def rooms() -> rr.Simulator:
    """Walk round a wall to the far corner, where each step is paid."""
    moves = jnp.array([[1, 0], [-1, 0], [0, 1], [0, -1]])

    def step(key: jax.Array, h: jax.Array, cell: jax.Array, move: jax.Array) -> Any:
        target = jnp.clip(cell + moves[move], 0, 23)
        target = jnp.where((target[0] == 12) & (target[1] < 19), cell, target)
        return 1.0 * ((target[0] > 19) & (target[1] < 8)), target

    def reset(key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (2,), 0, jnp.array([12, 24]))

    return rr.Simulator(horizon=64, actions=rr.Finite(jnp.arange(4)), step=step, reset=reset)


def machines() -> rr.Simulator:
    """A line runs as badly as its most worn machine. One may be replaced in each period."""

    def step(key: jax.Array, h: jax.Array, wear: jax.Array, chosen: jax.Array) -> Any:
        kept = jnp.where(jnp.arange(4) == chosen, 0, wear)
        worn = kept + jax.random.bernoulli(key, jnp.array([0.3, 0.4, 0.5, 0.7]))
        return -1.0 * wear.max() - 3.0 * (chosen < 4), jnp.minimum(worn, 9)

    def reset(key: jax.Array) -> jax.Array:
        return jax.random.randint(key, (4,), 0, 10)

    return rr.Simulator(horizon=20, actions=rr.Finite(jnp.arange(5)), step=step, reset=reset)


def reservoir() -> rr.Simulator:
    """Release water at a changing price, with skewed inflows. A huge fine forbids overdrawing."""

    def step(key: jax.Array, h: jax.Array, state: jax.Array, release: jax.Array) -> Any:
        (water, price), draws = state, jax.random.normal(key, (2,))
        inflow = jnp.minimum(jnp.round(4 * jnp.exp(draws[0])), 60).astype(int)
        change = jnp.clip(jnp.round(draws[1]), -2, 2).astype(int)
        earned = jnp.where(release > water, -1e6, 1.3**price * release**0.8)
        water = jnp.clip(water - release, 0, 100) + inflow
        return earned, jnp.stack([jnp.minimum(water, 100), jnp.clip(price + change, 0, 10)])

    actions = rr.Finite(jnp.array([0, 4, 8, 16, 24]))
    return rr.Simulator(
        horizon=16, actions=actions, step=step, reset=lambda key: jnp.array([30, 5])
    )


def jumble() -> rr.Simulator:
    """A random table of 40 states, whose numbers are mere names."""
    rng = np.random.default_rng(0)
    rewards, successors = map(jnp.asarray, (rng.random((40, 3)), rng.integers(40, size=(40, 3, 2))))

    def step(key: jax.Array, h: jax.Array, state: jax.Array, action: jax.Array) -> Any:
        return rewards[state, action], successors[state, action, 1 * jax.random.bernoulli(key, 0.3)]

    return rr.Simulator(
        horizon=12, actions=rr.Finite(jnp.arange(3)), step=step, reset=lambda key: 0
    )


SURE: dict[str, Callable[[], rr.Simulator]] = {it.__name__: it for it in (lander, orbit, rooms)}
NOISY: dict[str, Callable[[], rr.Simulator]] = {
    it.__name__: it for it in (machines, reservoir, jumble)
}
PROBLEMS = SURE | NOISY
# Each setting, its value when off, and the problems on which it changes anything.
SWITCHES: dict[str, tuple[object, Sequence[str]]] = {
    "none": (None, list(PROBLEMS)),
    "slip": (0.0, list(SURE)),
    "features.angles": (False, ["orbit"]),
    "features.ranks": (False, ["machines"]),
    "features.indicators": (False, ["jumble"]),
    "states.persistence": (False, [*SURE, "machines", "reservoir"]),
    "states.thinning": (0.0, [*SURE, "machines", "reservoir"]),
    "backup.scenarios": (False, list(NOISY)),
    "backup.action_repeat": (False, list(SURE)),
    "regression.compression": (False, [*SURE, "machines", "reservoir"]),
    "regression.soften_ruin": (False, ["reservoir"]),
}


def switched_off(method: rr.Backward, switch: str) -> rr.Backward:
    if switch == "none":
        return method
    (part, _, name), off = switch.rpartition("."), SWITCHES[switch][0]
    changes: dict[str, Any] = {name: off}
    if part:
        changes = {part: dataclasses.replace(getattr(method, part), **changes)}
    return dataclasses.replace(method, **changes)


def returns(seed: int, sim: rr.Simulator, policy: Any) -> np.ndarray:
    return np.asarray(play(jax.random.key(seed), sim, policy, _EPISODES).returns)


def best_policy(seed: int, sim: rr.Simulator, method: rr.Backward) -> Any:
    """Search as `solve` does, without its measurement and bound."""
    key, best = jax.random.key(seed), None
    state = method.init(key, sim, None)
    while not state.done:
        state = method.step(key, sim, state)
        if state.ready:
            played = [(returns(1, sim, it), it) for it in method.policies(sim, state)]
            earned, policy = max(played, key=lambda it: it[0].mean())
            found = score(earned, best)
            if found.gain >= -2 * found.stderr * state.preferred:
                best, state = earned, state._replace(best=policy)
            state = state._replace(scores=(*state.scores, found))
    return state.best


def references(sim: rr.Simulator) -> dict[str, float]:
    """Return the mean returns of the optimal policy, and the best constant action's."""
    optimal = rr.solve(jax.random.key(0), sim, method=rr.Tabular()).policy
    constants = [jax.tree_util.Partial(_constant, it) for it in np.asarray(sim.actions.array)]
    constant = max(float(returns(2, sim, it).mean()) for it in constants)
    return {"optimal": float(returns(2, sim, optimal).mean()), "constant": constant}


def _constant(action: jax.Array, h: jax.Array, state: jax.Array) -> jax.Array:
    return action


def main(
    names: Sequence[str] = tuple(PROBLEMS), seeds: int = 3, path: Path = RESULTS / "ablation.json"
) -> None:
    """Measure what `path` lacks, and report.

    Args:
        names: The problems.
        seeds: How many, for each problem and switch.
        path: Where results are kept.
    """
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in names:
        sim = PROBLEMS[name]()
        method = rr.Backward(width=16, samples=1024, passes=4 if name in SURE else 2)
        if name not in results:
            results[name] = {**references(sim), "losses": {}}
        optimal, constant, losses = results[name].values()
        for switch in (it for it, (_, where) in SWITCHES.items() if name in where):
            for seed in range(len(losses.setdefault(switch, [])), seeds):
                earned = returns(2, sim, best_policy(seed, sim, switched_off(method, switch)))
                loss = 100 * (optimal - float(earned.mean())) / (optimal - constant)
                losses[switch].append(round(loss, 2))
                write(path, json.dumps(results, indent=1) + "\n")
    print_header("Switched off", *names)
    for switch in SWITCHES:
        found = (results[name]["losses"].get(switch) for name in names)
        print_row(switch, *(f"{statistics.mean(it):.2f}" if it else "" for it in found))


if __name__ == "__main__":
    harness.run(main)
