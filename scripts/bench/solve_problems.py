"""The problems on which `rr.solve` is measured, each with a precise score and a reference.

    benchmark = PROBLEMS["max_call_5"]()
    result = rr.solve(key, benchmark.simulator)
    score = benchmark.score(result.policy, jax.random.key(1))
    score.mean >= benchmark.target

Nothing here is given to the solver but `simulator`.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

import jaxrl_recover as rr
from jaxrl_recover.envs.exact import ExactModel, TableProblem, point_mass_law
from jaxrl_recover.envs.options import Option
from jaxrl_recover.envs.problem import poisson_sales
from jaxrl_recover.mdp.simulator import Policy, as_policy, is_terminal
from scripts.bench import grid_dp
from scripts.bench.grid_dp import DoubleIntegrator, Pendulum

UNEQUAL_VOLATILITIES = np.linspace(0.08, 0.4, 5)
# The median return of least-squares Monte Carlo there, from peers/specialists.py: a lower bound.
UNEQUAL_REFERENCE = 37.854
_PATHS, _CHUNK = 2**18, 2**13


class Score(NamedTuple):
    """A policy's mean return. The error is 0 where it is exact, or on the reference's starts."""

    mean: float
    stderr: float = 0.0


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Higher is better throughout, so a cost is a negative return.

    Attributes:
        simulator: All that the solver sees.
        score: (policy, key) -> its `Score`.
        reference: The best return that is known.
        target: The return to reach.
        seconds: The time to reach it in, on two cores with compilation included.
        problem: What `rr.envs` returned, for the peers.
    """

    simulator: rr.Simulator
    score: Callable[[Policy, jax.Array], Score]
    reference: float
    target: float
    seconds: float = 60
    problem: Any = None


def _within(reference: float, share: float) -> tuple[float, float]:
    return reference, reference - share * abs(reference)


def max_call(dim: int, reference: float | None = None, **constants: Any) -> Benchmark:
    option = rr.envs.max_call(dim, **constants)
    goal = _within(option.lower or reference, 0.002)
    score = partial(_score_max_call, option)
    return Benchmark(option.simulator, score, *goal, 12, option)


def _score_max_call(option: Option, policy: Policy, key: jax.Array) -> Score:
    """The mean payoff, less the part that is explained by hedges whose own mean is zero."""
    policy = as_policy(policy)
    chunks = [_hedged_paths(it, option, policy) for it in jax.random.split(key, _PATHS // _CHUNK)]
    payoffs, hedges = (np.concatenate(part).astype(float) for part in zip(*chunks, strict=True))
    centred = hedges - hedges.mean(axis=0)
    weights = np.linalg.lstsq(centred.T @ centred, centred.T @ payoffs)[0]
    rest = payoffs - hedges @ weights
    return Score(float(rest.mean()), float(rest.std() / len(rest) ** 0.5))


@jax.jit
def _hedged_paths(key: jax.Array, option: Option, policy: Policy) -> Any:
    sim, (_, volatility, dividend, strike, rate, interval) = option.simulator, option.market
    spread = volatility * jnp.sqrt(interval)
    drift = (rate - dividend) * interval - spread**2 / 2

    def level(state: rr.envs.OptionState, inputs: Any) -> Any:
        h, key = inputs
        reward, following = sim.step(key, h, state, policy(h, state))
        z = (jnp.log(following.prices / state.prices) - drift) / spread
        # Each hedge holds mostly the leading assets, more sharply so with less time left.
        contenders = jnp.log(jnp.append(state.prices, strike))
        widths = jnp.array([0.1, 0.3, 0.7])[:, None] * spread.mean() * jnp.sqrt(sim.horizon - h)
        shares = jax.nn.softmax(contenders / widths)[:, :-1]
        held = shares * state.prices
        gains = jnp.exp(spread * z - spread**2 / 2) - 1
        curved = (held * (1 - shares)) @ (spread * (z**2 - 1))
        crossed = (shares @ z) * (held @ z) - jnp.sum(shares * held * z**2, axis=1)
        hedges = jnp.concatenate([held @ gains, curved, crossed])
        return following, (reward, jnp.where(following.exercised, 0, hedges))

    def path(key: jax.Array) -> Any:
        inputs = jnp.arange(sim.horizon, dtype=jnp.int32), jax.random.split(key, sim.horizon)
        rewards, hedges = jax.lax.scan(level, sim.reset(key), inputs)[1]
        return rewards.sum(), hedges[:-1].ravel()

    return jax.vmap(path)(jax.random.split(key, _CHUNK))


def _exact(problem: Any, reference: float, share: float, seconds: float) -> Benchmark:
    def score(policy: Policy, key: jax.Array) -> Score:
        return Score(problem.value(policy))

    return Benchmark(problem.simulator, score, *_within(reference, share), seconds, problem)


def put(spot: float) -> Benchmark:
    option = rr.envs.bermudan_put(spot)
    return _exact(option, option.lower, 0.002, 12)


def _table(build: Callable[[], Any], share: float, seconds: float) -> Benchmark:
    problem = build()
    return _exact(problem, problem.optimal_return, share, seconds)


def lost_sales(lead: int, penalty: float, capacity: int | None = None) -> Benchmark:
    build = partial(rr.envs.lost_sales, lead, penalty, capacity=capacity)
    return _table(build, 1e-4, 5 if lead <= 2 else 15)


def shop() -> TableProblem:
    """The README's."""

    def step(key: jax.Array, day: jax.Array, stock: jax.Array, order: jax.Array) -> Any:
        sold = jnp.minimum(stock, jax.random.poisson(key, 3.0))
        return 4 * sold - order - 0.5 * (stock - sold), stock - sold + order

    def tabulate() -> ExactModel:
        stock, orders = np.arange(2 + 10 * 6 + 1, dtype=np.int32), np.arange(7)
        left = poisson_sales(3, len(stock))
        kept = left @ stock
        rewards = (4 * (stock - kept) - 0.5 * kept)[:, None] - orders
        # What passes the last row is dropped, since ten days cannot reach it.
        law = np.stack([left @ np.eye(len(stock), k=order) for order in orders], axis=1)
        law = sparse.csr_array(law.reshape(-1, len(stock)))
        return ExactModel(stock, point_mass_law(2, len(stock)), rewards, law)

    sim = rr.Simulator(horizon=10, actions=rr.Finite(range(7)), step=step, reset=lambda key: 2)
    return TableProblem(sim, tabulate)


def toy_text(name: str, horizon: int) -> TableProblem:
    """The answers come from the table `P` of a second environment."""
    import gymnasium

    env = gymnasium.make(name).unwrapped

    def tabulate() -> ExactModel:
        count, choices = len(env.P), int(env.action_space.n)
        rewards, law = np.zeros((count, choices)), np.zeros((count, choices, count))
        for pair in np.ndindex(count, choices):
            for chance, following, reward, ended in env.P[pair[0]][pair[1]]:
                rewards[pair] += chance * reward
                law[*pair, following] += chance * (not ended)
        vectors = np.arange(count, dtype=float)[:, None]
        states = rr.envs.GymState(vectors, np.zeros(count, bool), np.zeros(count, np.int32))
        law = sparse.csr_array(law.reshape(-1, count))
        return ExactModel(states, env.initial_state_distrib, rewards, law)

    sim = rr.envs.from_gymnasium(gymnasium.make(name), horizon=horizon, restore=True)
    return TableProblem(sim, tabulate)


def _against_grid(
    sim: rr.Simulator, system: grid_dp.System, state_at: Callable[[jax.Array], Any]
) -> Benchmark:
    """Scored from the starts of grid DP. `state_at` turns one of those into a state of `sim`."""

    def score(policy: Policy, key: jax.Array) -> Score:
        states = jax.vmap(state_at)(jnp.asarray(grid_dp.starts(system)))
        return Score(float(np.mean(_returns(key, sim, as_policy(policy), states), dtype=float)))

    share = 0.05 if isinstance(system, Pendulum) else 0.01
    return Benchmark(sim, score, *_within(grid_dp.reference(system)["played"], share))


@jax.jit
def _returns(key: jax.Array, sim: rr.Simulator, policy: Policy, states: Any) -> jax.Array:
    def level(state: Any, h: jax.Array) -> Any:
        action = policy(h, state)
        reward, following = sim.step(key, h, state, action)
        reward = jnp.where(is_terminal(sim, h, state), 0, reward)
        return following, jnp.where(sim.actions.contains(action), reward, jnp.nan)

    levels = jnp.arange(sim.horizon, dtype=jnp.int32)
    return jax.vmap(lambda state: jax.lax.scan(level, state, levels)[1].sum())(states)


def _torques(system: grid_dp.System) -> rr.Finite | rr.Box:
    if getattr(system, "torques", None):
        return rr.Finite(jnp.asarray(system.actions(0))[:, None])
    return rr.Box(-system.limit, system.limit)


def by_hand(system: grid_dp.System, wrapped: bool = False) -> Benchmark:
    """As a user would write it: the state is two numbers, and there is no `observe`."""

    def step(key: jax.Array, h: jax.Array, state: jax.Array, action: jax.Array) -> Any:
        reward, first, second = system.step(jnp, *state, action[0])
        return reward, jnp.stack([grid_dp.wrap(first) if wrapped else first, second])

    def reset(key: jax.Array) -> jax.Array:
        return jax.random.uniform(key, (2,), minval=-1) * jnp.array(system.start_bounds)

    sim = rr.Simulator(horizon=system.horizon, actions=_torques(system), step=step, reset=reset)
    return _against_grid(sim, system, lambda start: start)


def _gymnax(name: str, **options: Any) -> rr.Simulator:
    import gymnax

    return rr.envs.from_gymnax(*gymnax.make(name), stochastic=False, **options)


def _gymnasium(name: str) -> rr.Simulator:
    import gymnasium

    return rr.envs.from_gymnasium(gymnasium.make(name), restore=True)


def gymnax_pendulum(torques: int | None) -> Benchmark:
    system = Pendulum(torques=torques)
    sim = _gymnax("Pendulum-v1", actions=_torques(system) if torques else None)

    def state_at(start: jax.Array) -> rr.envs.GymnaxState:
        angle, speed = start
        state = sim.reset(jax.random.key(0))
        return state._replace(
            observation=jnp.stack([jnp.cos(angle), jnp.sin(angle), speed]),
            env_state=state.env_state.replace(theta=angle, theta_dot=speed),
        )

    return _against_grid(sim, system, state_at)


def gymnasium_pendulum() -> Benchmark:
    def state_at(start: jax.Array) -> rr.envs.GymState:
        return rr.envs.GymState(start.astype(jnp.float32), jnp.bool_(False), jnp.int32(0))

    return _against_grid(_gymnasium("Pendulum-v1"), Pendulum(), state_at)


# The reference and the target. MountainCar's reference is grid DP's, and Acrobot's RL Zoo's best.
_CLASSIC = {"MountainCar-v0": (-98.0, -103), "Acrobot-v1": (-69.1, -78), "CartPole-v1": (500, 500)}


def classic(adapter: Callable[[str], rr.Simulator], name: str) -> Benchmark:
    sim = adapter(name)

    def score(policy: Policy, key: jax.Array) -> Score:
        value = rr.evaluate(key, sim, policy, 2000 if adapter is _gymnax else 500)
        return Score(float(value.mean), float(value.stderr))

    return Benchmark(sim, score, *_CLASSIC[name])


_LOST_SALES = {
    f"lost_sales_{lead}_{penalty}": partial(lost_sales, lead, penalty)
    for lead in (2, 4)
    for penalty in (4, 9, 39)
}

TABLES: dict[str, Callable[[], Benchmark]] = {
    "shop": partial(_table, shop, 1e-4, 4),
    "car_rental": partial(_table, rr.envs.car_rental, 1e-4, 10),
    "bus_engine": partial(_table, rr.envs.bus_engine, 1e-4, 10),
    "perishable": partial(_table, rr.envs.perishable_stock, 1e-4, 10),
    **_LOST_SALES,
    "lost_sales_4_9_capped": partial(lost_sales, 4, 9, 40),
    "taxi": partial(_table, partial(toy_text, "Taxi-v4", 20), 5e-3, 20),
    "frozen_lake": partial(_table, partial(toy_text, "FrozenLake8x8-v1", 100), 5e-3, 20),
    "cliff_walking": partial(_table, partial(toy_text, "CliffWalking-v1", 20), 5e-3, 20),
    "dual_sourcing": partial(_table, rr.envs.dual_sourcing, 5e-4, 20),
    "criss_cross": partial(_table, rr.envs.criss_cross, 5e-4, 20),
}

PROBLEMS: dict[str, Callable[[], Benchmark]] = {
    **{f"max_call_{dim}": partial(max_call, dim) for dim in (2, 5, 10, 50)},
    **{f"put_{spot}": partial(put, spot) for spot in (36, 40, 44)},
    **_LOST_SALES,
    "pendulum_5": partial(gymnax_pendulum, 5),
    "pendulum_box": partial(gymnax_pendulum, None),
    "mountain_car": partial(classic, _gymnax, "MountainCar-v0"),
    "acrobot": partial(classic, _gymnax, "Acrobot-v1"),
    "cartpole": partial(classic, _gymnax, "CartPole-v1"),
    "double_integrator": partial(by_hand, DoubleIntegrator()),
}

VARIANTS: dict[str, Callable[[], Benchmark]] = {
    "gym_pendulum": gymnasium_pendulum,
    "gym_mountain_car": partial(classic, _gymnasium, "MountainCar-v0"),
    "gym_acrobot": partial(classic, _gymnasium, "Acrobot-v1"),
    "gym_cartpole": partial(classic, _gymnasium, "CartPole-v1"),
    "pendulum_wrapped": partial(by_hand, Pendulum(torques=5), wrapped=True),
    "pendulum_unwrapped": partial(by_hand, Pendulum(torques=5)),
    "pendulum_heavy": partial(by_hand, Pendulum(mass=1.5, torques=5), wrapped=True),
    "max_call_unequal": partial(max_call, 5, UNEQUAL_REFERENCE, volatility=UNEQUAL_VOLATILITIES),
    "lost_sales_3_19": partial(lost_sales, 3, 19),
}
