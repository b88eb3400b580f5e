"""The main jobs from end to end, with a printed report."""

import time
from typing import Literal

import jax

from jaxrl_recover import envs
from jaxrl_recover._jax import replace
from jaxrl_recover.mdp.evaluate import evaluate
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.planning.plan import plan
from jaxrl_recover.solving.solve import solve
from jaxrl_recover.status import Status

_ZIPKIN_COST = 4.40  # Zipkin's optimal long-run cost per period, at lead 2 and penalty 4.


def demo_solve(seed: int = 0) -> bool:
    """Solve a shop, a Bermudan max-call and a supply chain, from their simulators alone.

    Args:
        seed: Draws the episodes and the networks.
    """

    def show(title: str, sim: Simulator, known: float | None, source: str) -> bool:
        print(title, flush=True)
        started = time.perf_counter()
        result = solve(jax.random.key(seed), sim)
        print(f"{result}\nseconds    {time.perf_counter() - started:.1f}")
        print(f"known      {known:.6g} ({source})\n")
        return not result.doubts

    shop, option = envs.lost_sales(lead=2, penalty=4, capacity=40), envs.max_call(5)
    chain = envs.serial_chain()
    endless = replace(shop.simulator, horizon=None, average=True)
    cases = (
        ("Lost sales over 40 periods.", shop.simulator, shop.optimal_return, "exact"),
        ("The same shop, for each period of an endless run.", endless, -_ZIPKIN_COST, "Zipkin"),
        (
            "A max-call on 5 assets.",
            option.simulator,
            option.lower,
            "Becker, Cheridito and Jentzen",
        ),
        ("A chain of four stages.", chain.simulator, chain.optimal_return, "Clark and Scarf"),
    )
    return all([show(*case) for case in cases])


def demo(
    dim: int = 32,
    width: int = 3,
    horizon: int = 5,
    seed: int = 0,
    samples: int | None = None,
    problem: Literal["budget", "tanh"] = "budget",
) -> bool:
    """Learn an optimal policy by recovering one two-layer Q-network a level, in float64.

    Args:
        dim: The length d of the feature vector.
        width: The number k of hidden units.
        horizon: The number H of levels.
        seed: Draws the problem and the queries.
        samples: The labels on each level. By default the family chooses.
        problem: "budget" has a box of actions, and "tanh" a finite set.
    """
    with jax.enable_x64(True):
        problem_key, plan_key, run_key = jax.random.split(jax.random.key(seed), 3)
        build = envs.budget_mdp if problem == "budget" else envs.tanh_mdp
        known = build(problem_key, dim, width, horizon)
        print(f"The {problem} MDP with d = {dim}, k = {width}, H = {horizon}, in float64.")
        print("The first level takes longest: it compiles the program for all.", flush=True)
        started = time.perf_counter()
        learned = plan(plan_key, known.simulator, known.family, samples=samples, progress=True)
        seconds = time.perf_counter() - started

        print(f"\n{'level':>5}  {'status':<15}  {'residual':>8}  {'labels':>7}  argmax")
        for h, fit in enumerate(learned.fits):
            status = Status(int(learned.status[h])).name
            argmax = "exact" if learned.exact_argmax[h] else "ascent"
            print(f"{h:>5}  {status:<15}  {fit.residual:>8.1e}  {fit.queries:>7}  {argmax}")
        print(f"\n{learned.queries} labels from {learned.steps} steps, in {seconds:.1f} s\n")
        value = evaluate(run_key, known.simulator, learned.policy, episodes=1)
        print(f"learned return  {value.mean:.10g}")
        print(f"optimal return  {known.optimal_return:.10g}")
        print(f"myopic return   {known.myopic_return:.10g}")
        return bool(learned.ok)
