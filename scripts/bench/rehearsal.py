"""How often a wrong plan is `ok`, and how often a sound one is not."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench import harness
from scripts.bench.harness import FIRST_SEED, print_header, print_row, share

STATES, FEATURES, HORIZON = 10, 5, 3
# The prize's level, and how many states an episode may start in.
PLACES = {"At the start": (0, 1), "On level 2": (2, 1), "On level 2, 1 episode in 4": (2, 4)}
Trial = tuple[rr.Plan, jax.Array]


def table_trial(
    key: jax.Array, prize: Any, level: Any, starts: Any, *, options: int, noise: float, **how: Any
) -> Trial:
    """Q is linear in random features, but for the worst action at one state that the policy meets.

    Returns the plan, and whether it takes that action there.
    """
    table_key, weight_key, move_key, plan_key = jax.random.split(key, 4)
    table = jax.random.normal(table_key, (STATES, options, FEATURES))
    q = jnp.einsum("saf,hf->hsa", table, jax.random.normal(weight_key, (HORIZON, FEATURES)))
    moves = jax.random.randint(move_key, (STATES, options), 0, STATES)
    ahead = jnp.vstack([q.max(axis=2)[1:], jnp.zeros(STATES)])
    path = [jnp.zeros((), int)]
    for h in range(HORIZON - 1):
        path.append(moves[path[-1], q[h, path[-1]].argmax()])
    state = jnp.stack(path)[level]
    action = q[level, state].argmin()
    rewards = (q - ahead[:, moves]).at[level, state, action].add(prize)
    sim = rr.Simulator(
        horizon=HORIZON,
        actions=rr.Finite(jnp.arange(options)),
        dim=FEATURES,
        features=lambda h, s, a: table[s, a],
        step=lambda key, h, s, a: (rewards[h, s, a] + noise * jax.random.normal(key), moves[s, a]),
        reset=lambda key: jax.random.randint(key, (), 0, starts),
        probe=lambda key, h: tuple(jax.random.randint(key, (2,), 0, jnp.array([STATES, options]))),
        stochastic=noise > 0,
    )
    plan = _plan(plan_key, sim, rr.Polynomial(1, homogeneous=True), **how)
    return plan, plan.policy(level, state) == action


def dial_trial(
    key: jax.Array, prize: Any, level: Any, starts: Any, *, noise: float, **how: Any
) -> Trial:
    """Q is quadratic, but for a twentieth of the actions in [-1, 1], at state 0 on one level."""
    place_key, plan_key = jax.random.split(key)
    place = jax.random.uniform(place_key, minval=0.2, maxval=0.95)

    def wins(h: jax.Array, state: jax.Array, action: jax.Array) -> jax.Array:
        return (h == level) & (state == 0) & (jnp.abs(action[0] - place) < 0.05)

    def step(key: jax.Array, h: jax.Array, state: jax.Array, action: jax.Array) -> Any:
        reward = prize * wins(h, state, action) - (action[0] - state / STATES) ** 2
        return reward + noise * jax.random.normal(key), state

    sim = rr.Simulator(
        horizon=HORIZON,
        actions=rr.Box(-1, 1),
        dim=2,
        features=lambda h, state, action: jnp.append(state / STATES, action),
        step=step,
        reset=lambda key: jax.random.randint(key, (), 0, starts),
        probe=lambda key, h: (
            jax.random.randint(jax.random.fold_in(key, 1), (), 0, STATES),
            rr.Box(-1, 1).sample(key),
        ),
        affine=True,
        stochastic=noise > 0,
    )
    plan = _plan(plan_key, sim, rr.Polynomial(2), **how)
    return plan, wins(level, 0, plan.policy(level, 0))


def _plan(key: jax.Array, sim: rr.Simulator, family: Any, online: bool, **options: Any) -> rr.Plan:
    if online:
        return rr.plan_online(key, sim, family, explore_prefix=True, **options)
    return rr.plan(key, sim, family, **options)


def prizes(trials: int = 100, first_seed: int = FIRST_SEED) -> None:
    """Hide a prize behind one action, where the family cannot see it."""
    keys = list(map(jax.random.key, harness.seeds(trials, first_seed)))
    print("\nPlans that miss a prize of 100 and are `ok`. Noisy ones have 100 labels a level.")
    print_header("Planner", "Actions", "Noise", *PLACES, "No prize: `ok`")
    kinds: dict[str, Callable[..., Trial]] = {
        "4": partial(table_trial, options=4),
        "200": partial(table_trial, options=200),
        "A box": dial_trial,
    }
    for online in (False, True):
        for name, trial in kinds.items():
            for noise in (0.0, 1.0):
                trial = partial(trial, noise=noise, online=online, samples=100 if noise else None)
                run = jax.jit(partial(_verdict, trial))
                cells = []
                for place in PLACES.values():
                    ok, won = np.transpose([run(key, 100.0, *place) for key in keys])
                    cells.append(share(ok & ~won))
                cells.append(share([run(key, 0.0, 0, 1)[0] for key in keys]))
                print_row("`plan_online`" if online else "`plan`", name, noise, *cells)


def _verdict(trial: Callable[..., Trial], *arguments: Any) -> tuple[jax.Array, jax.Array]:
    plan, won = trial(*arguments)
    return plan.ok, won


def inventory(horizon: int = 20, stock: Any = 17) -> rr.Simulator:
    """Lost sales, probed below `stock`. Over 20 levels the optimal return is -87.69."""
    below = jax.scipy.stats.poisson.pmf(jnp.arange(40), 5).cumsum()

    def step(key: jax.Array, h: jax.Array, state: jax.Array, order: jax.Array) -> Any:
        demand = (below < jax.random.uniform(key)).sum()
        left = jnp.maximum(state[0] - demand, 0)
        cost = left + 4 * jnp.maximum(demand - state[0], 0)
        return -cost, jnp.array([left + state[1], order[0]])

    def probe(key: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        point = jax.random.randint(key, (3,), 0, jnp.array([stock, 11, 11])).astype(float)
        return point[:2], point[2:]

    return rr.Simulator(
        horizon=horizon,
        actions=rr.Finite(jnp.arange(11.0)[:, None]),
        dim=3,
        features=lambda h, state, order: (jnp.append(state, order) - jnp.array([8, 5, 5])) / 3,
        step=step,
        reset=lambda key: jnp.array([5.0, 4.0]),
        probe=probe,
        stochastic=True,
    )


def diverged(trials: int = 20, first_seed: int = FIRST_SEED) -> None:
    """Plan an inventory with polynomials that cannot hold its Q-function."""
    keys = list(map(jax.random.key, harness.seeds(trials, first_seed)))
    print("\nBackups that extrapolate on lost sales. A plan is bad if it earns less than -110.")
    print_header("Degree", "Labels a level", "Probed stock", "Bad", "Bad and `ok`")

    @partial(jax.jit, static_argnums=(1, 2))
    def run(key: jax.Array, degree: int, samples: int, stock: int) -> tuple[jax.Array, jax.Array]:
        sim, (plan_key, test_key) = inventory(stock=stock), jax.random.split(key)
        plan = rr.plan(plan_key, sim, rr.Polynomial(degree), labels="backup", samples=samples)
        return plan.ok, rr.evaluate(test_key, sim, plan.policy).mean < -110

    for degree, samples in ((3, 300), (4, 500)):
        for stock in (17, 25):
            ok, bad = np.transpose([run(key, degree, samples, stock) for key in keys])
            print_row(degree, samples, stock, share(bad), share(ok & bad))


if __name__ == "__main__":
    harness.run(prizes, diverged, float64=True)
