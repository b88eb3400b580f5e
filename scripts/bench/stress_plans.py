"""Awkward table MDPs for `plan` and `plan_online`, and each plan's exact loss."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxrl_recover as rr
from scripts.bench.stress_fits import STANDARD_ERRORS, Outcome, draw, frame, generator
from scripts.bench.teachers import WRONG_ABOVE

STATES, OPTIONS, FEATURES, HORIZON = 40, 4, 4, 3
PLAN_KINDS = ("plain", "prize on the path", "prize anywhere", "slight misfit", "gross misfit")
_NOISE = 0.1


class PlanSetting(NamedTuple):
    """What is fixed at compile time."""

    family: rr.TwoLayer | rr.Polynomial
    dtype: str
    online: bool = False
    noisy: bool = False

    group = "Plans"
    kinds = PLAN_KINDS

    def attempt(self, kind: str, inputs: str, seed: int) -> Outcome:
        """Right means optimal, to within what the fits' promised errors allow."""
        rng = generator(self, kind, inputs, seed)
        origin, units = frame(rng, inputs, FEATURES, self.dtype)
        z = draw(rng, inputs, STATES * OPTIONS, FEATURES).reshape(STATES, OPTIONS, FEATURES)
        table, moves = (
            (origin + units * z).astype(self.dtype),
            rng.integers(STATES, size=z.shape[:2]),
        )
        q = np.stack([self._level(rng, (table - origin) / units) for _ in range(HORIZON)])
        ahead = np.vstack([q.max(axis=2)[1:], np.zeros(STATES)])
        rewards = (q - ahead[:, moves] + _fault(rng, kind, q, moves)).astype(self.dtype)
        ok, actions, stderr = _plan(jax.random.key(seed), self, table, moves, rewards)
        best = earned = np.zeros(STATES)
        for paid, taken in zip(rewards[::-1], np.asarray(actions)[::-1], strict=True):
            best = (paid + best[moves]).max(axis=1)
            earned = (paid + earned[moves])[np.arange(STATES), taken]
        size, loss = np.sqrt(np.mean(q**2)), best[0] - earned[0]
        each = STANDARD_ERRORS * float(stderr) if self.noisy else WRONG_ABOVE[self.dtype] * size
        return Outcome(bool(ok), bool(loss <= 2 * HORIZON * each), float(loss / size))

    def _level(self, rng: np.random.Generator, z: np.ndarray) -> np.ndarray:
        """A member of the family."""
        inner = z @ rng.normal(size=(FEATURES, 2)) / FEATURES**0.5 + rng.uniform(-1, 1, 2)
        units = np.maximum(inner, 0) if isinstance(self.family, rr.TwoLayer) else inner
        return units @ rng.choice([-1, 1], 2)


PLAN_SETTINGS = [
    PlanSetting(rr.Polynomial(1), "float64"),
    PlanSetting(rr.Polynomial(1), "float32"),
    PlanSetting(rr.Polynomial(1), "float64", online=True),
    PlanSetting(rr.Polynomial(1), "float64", noisy=True),
    PlanSetting(rr.TwoLayer(2, bias=True), "float64"),
    PlanSetting(rr.TwoLayer(2, bias=True), "float32"),
]


def _fault(rng: np.random.Generator, kind: str, q: np.ndarray, moves: np.ndarray) -> np.ndarray:
    """What is added to the rewards. Episodes start in state 0."""
    if kind.endswith("misfit"):
        return (1 if kind == "gross misfit" else 10 ** rng.uniform(-8, -1)) * rng.normal(
            size=q.shape
        )
    fault, level, state = np.zeros_like(q), rng.integers(HORIZON), 0
    for h in range(level):
        action = q[h, state].argmax() if kind == "prize on the path" else rng.integers(OPTIONS)
        state = moves[state, action]
    fault[level, state, rng.integers(OPTIONS)] = 0 if kind == "plain" else 100
    return fault


@partial(jax.jit, static_argnums=1)
def _plan(
    key: jax.Array, setting: PlanSetting, table: jax.Array, moves: jax.Array, rewards: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Whether it is `ok`, its action on each level and state, and its worst RMS standard error."""

    def step(key: jax.Array, h: jax.Array, state: jax.Array, action: jax.Array) -> tuple:
        noise = setting.noisy * _NOISE * jax.random.normal(key, dtype=rewards.dtype)
        return rewards[h, state, action] + noise, moves[state, action]

    sim = rr.Simulator(
        horizon=HORIZON,
        actions=rr.Finite(jnp.arange(OPTIONS)),
        dim=FEATURES,
        features=lambda h, state, action: table[state, action],
        step=step,
        reset=lambda key: jnp.zeros((), moves.dtype),
        probe=lambda key, h: tuple(jax.random.randint(key, (2,), 0, jnp.array([STATES, OPTIONS]))),
        stochastic=setting.noisy,
    )
    planner = partial(rr.plan_online, explore_prefix=True) if setting.online else rr.plan
    plan = planner(key, sim, setting.family, samples=200 if setting.noisy else None)
    act = jax.vmap(jax.vmap(plan.policy, (None, 0)), (0, None))
    x = table.reshape(-1, FEATURES)
    stderr = [jnp.mean(fit.stderr(x) ** 2) ** 0.5 if setting.noisy else 0.0 for fit in plan.fits]
    return plan.ok, act(jnp.arange(HORIZON), jnp.arange(STATES)), jnp.array(stderr).max()
