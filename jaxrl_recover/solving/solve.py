"""`solve`: choose a method, search for a policy, and give an account of the best."""

import contextlib
import math
import os
import sys
import time
from typing import Any

import jax
from tqdm import tqdm

from jaxrl_recover._jax import is_eager, one_blas_thread, raises_host_errors
from jaxrl_recover._warnings import warn
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.bounds.sequential_test import Findings, Goal, as_epsilon, warn_if_uncertified
from jaxrl_recover.inputs import FloatType, as_count, as_dtype, as_flag, as_key, check_positive
from jaxrl_recover.mdp.simulator import Policy, Simulator, check_simulator
from jaxrl_recover.mdp.snapshot import snapshot, snapshot_rule
from jaxrl_recover.solving.backward.method import Backward
from jaxrl_recover.solving.checkpointing import identify, inherit, pack_result, unpack_result
from jaxrl_recover.solving.choice import Choice, choose
from jaxrl_recover.solving.concavity import check_concave
from jaxrl_recover.solving.diagnose import Facts, diagnose, replay, steps_a_second
from jaxrl_recover.solving.judgement import judge
from jaxrl_recover.solving.method import Method, with_settings
from jaxrl_recover.solving.pathwise.method import Pathwise
from jaxrl_recover.solving.policy import RulePolicy
from jaxrl_recover.solving.result import SolveResult
from jaxrl_recover.solving.search import Position, Search
from jaxrl_recover.solving.selection import Best, EpisodeCounts, Referee, split_key
from jaxrl_recover.solving.swept import Reached, SweptProblem, swept_problem, within
from jaxrl_recover.status import RecoveryWarning
from jaxrl_recover.storage.checkpoint import Checkpoint

_RETRIES = 3  # Further rounds, each with more effort, while the gap is too wide.
_SECONDS_TO_JUDGE = 2.0
_SWEPT_EPISODES = 16  # By them a sweep's checkpoint knows each simulator.
# Any time limit is taken to pay for so many episodes: with `Backward`, and with gradients alone.
_LEAST_EPISODES = 100, 4000


@raises_host_errors
def solve(
    key: jax.Array,
    sim: Simulator,
    *,
    epsilon: float | None = None,
    budget: int | None = None,
    seconds: float | None = None,
    start: Policy | SolveResult | None = None,
    method: Method | None = None,
    width: int | None = None,
    samples: int | None = None,
    dtype: FloatType = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
) -> SolveResult:
    """Find a good policy for any simulator, measure it, and bound how much more the best earns.

    If the actions are few and the states can be enumerated, `Tabular` solves the problem exactly,
    and otherwise `Backward` fits small networks. `Pathwise` trains a policy for continuous actions.
    Without `epsilon` the result is
    `APPROXIMATE`, and if it has `doubts`, it warns. It is driven from the host, so it does not run
    under `jit` or `vmap`, though its policy does. `sweep` runs it on many problems.

    Args:
        key: A JAX random key.
        sim: It needs only `horizon`, `actions`, `step` and `reset`.
        epsilon: Spend more until `bound - value` is at most this at 95% confidence, which is
            `CERTIFIED`. If the budget ends first, or there is no bound, it warns.
        budget: The most simulator steps, all told. None is the simulator's `default_budget`,
            or else as many as the problem calls for.
        seconds: Return the best policy so far, measured, within a few seconds of this limit.
        start: A policy (h, state) -> action, or an earlier result. Methods explore around it, and
            it is the answer unless another policy does better on the same episodes.
        method: `rr.Tabular()`, `rr.Backward()`, `rr.Pathwise()` or your own. None chooses.
        width: The hidden units of each network. It is a setting of `Backward`, and chooses that.
        samples: The states that a level is fitted on. It too chooses `Backward`.
        dtype: float32 or float64. With None the simulator runs in its own types, and the
            networks in float32.
        progress: Show a progress bar. None shows one in a terminal or a notebook.
        checkpoint: A file that is written as the run goes. The same call resumes from it, with
            any `seconds`, and one with a larger `budget` goes on from its best policy.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator)
        >>> result.method, bool(np.isclose(shop.value(result.policy), shop.optimal_return))
        ('Tabular', True)

    References:
        Brown, Smith and Sun, "Information Relaxations and Duality in Stochastic Dynamic Programs"
        (2010).
    """
    deadline, key, epsilon = _deadline(seconds), as_key(key), as_epsilon(epsilon)
    swept = swept_problem()
    progress = (
        _is_interactive() and not swept if progress is None else as_flag("progress", progress)
    )
    check_simulator(sim)
    budget = sim.default_budget if budget is None else as_count("budget", budget)
    if dtype is not None:
        sim = cast_inwards(sim, as_dtype(dtype))
    given_method = with_settings(_given(method, width, samples), dtype=dtype)
    check_solvable(sim, "solve")
    if swept and swept.trial:
        raise Reached(sim, dtype)
    sim = snapshot(sim, as_dtype(dtype), swept=swept is not None)
    store = Checkpoint(checkpoint, "solving checkpoint", sim)
    replay_key, compare_key, search_key, judge_key = split_key(key, 4)
    count = 2 if budget and budget < 10_000 else 8
    facts, steps = replay(replay_key, sim, diagnose(sim, as_dtype(dtype)), count)
    steps += check_concave(replay_key, sim, facts, budget)
    choice = Choice([given_method]) if given_method else choose(replay_key, sim, facts, budget)
    methods, steps = [with_settings(it, dtype=dtype) for it in choice.methods], steps + choice.steps

    inherited, spent = inherit(store, sim, facts, key, budget)
    saved: Any = store.position(None)
    position, affordable = Position(**saved["position"]) if saved else None, budget
    if facts.on_host and math.isfinite(deadline):
        # Slow steps are planned for, since a large batch of them cannot be cut short.
        rate, timed = steps_a_second(replay_key, sim, facts, (budget or math.inf) / 50)
        done = position.steps + saved["state"]["steps"] if position else spent
        kinds = set(map(type, methods))
        least = _LEAST_EPISODES[Pathwise in kinds and Backward not in kinds] * (sim.horizon or 100)
        limit = done + max(rate * (deadline - time.monotonic()), least)
        affordable, steps = int(limit) if limit < (budget or math.inf) else budget, steps + timed
    position = position or _first_position(sim, facts, affordable, epsilon, spent, steps)
    referee = Referee(compare_key, sim, facts.signature, EpisodeCounts(*position.sizes))
    given = None if start is None else _as_best(start, referee)
    if store.path is not None:
        store.claim(identify(key, sim, facts, methods, given, budget))
    if swept and swept.solves is not None:
        identity = identify(key, sim, facts, methods, given, None, _SWEPT_EPISODES)
        identity.settings.update(epsilon=epsilon, budget=budget, concave=sim.concave)
        if recalled := swept.recall(identity, sim):
            return unpack_result(recalled, referee, given)
    # In a batch, a problem would wait for the others, and a host's steps would mix their draws.
    company = SweptProblem(batch=swept.batch) if swept and not (seconds or facts.on_host) else None
    best = referee.best_of([given, inherited]) if given and inherited else given or inherited
    searching = deadline - min(_SECONDS_TO_JUDGE, (seconds or 0) / 4)
    threads = contextlib.nullcontext() if facts.on_host else one_blas_thread()
    bar = tqdm(total=1, disable=not progress, bar_format="{l_bar}{bar}| {elapsed}")
    with threads, bar, within(company):
        search = Search(
            search_key,
            sim,
            methods,
            choice.contestants,
            referee,
            store,
            position,
            given,
            searching,
            bar,
            best,
            best,
        )
        if saved:
            search.resume(saved)
        result, found = _rounds(judge_key, search, facts, Goal(epsilon, affordable, True, deadline))
        bar.update(1 - bar.n)
    if swept and swept.solves is not None:
        swept.remember(identity, pack_result(result))
    warn_if_uncertified(result, epsilon, found, stacklevel=4)
    if result.doubts and (epsilon is None or found.certified):
        warn(f"The result is in doubt.\n{result}", RecoveryWarning)
    return result


def _first_position(
    sim: Simulator, facts: Facts, budget: int | None, epsilon: float | None, spent: int, steps: int
) -> Position:
    """Steps that an inherited policy has `spent` count as a round, so the next may be skipped."""
    left = budget and max(budget - spent, 2)
    # With an epsilon, half of the budget is kept for the bound.
    allowance = left if epsilon is None or left is None else left // 2
    # Episodes take about a tenth of what they are sized for, and more of a small remainder.
    sizes = EpisodeCounts.of(
        sim, facts, allowance and budget and min(allowance * (4 if spent else 1), budget)
    )
    return Position(
        tuple(sizes), budget, allowance, round=int(spent > 0), steps=spent + steps, spent=spent
    )


def _rounds(
    key: jax.Array, search: Search, facts: Facts, goal: Goal
) -> tuple[SolveResult, Findings]:
    """Search and judge. Search again if the budget has grown, or while the gap is too wide."""
    search.run()
    grown = goal.epsilon is None and (goal.budget or math.inf) > (
        search.position.budget or math.inf
    )
    if grown and search.position.ended:
        search.extend(goal.budget, goal.budget and goal.budget - search.steps)
        search.run()
    while True:
        position = search.position
        search.bar.set_description("Measuring")
        improvable = position.ended and search.state is not None and position.effort < _RETRIES
        keys = split_key(key, position.round + 1)
        result, found = judge(keys[-1], search, facts, goal._replace(improvable=improvable))
        if not found.wants_better or time.monotonic() > search.deadline:
            return result, found
        # The bound's steps are counted with the referee's.
        search.referee.steps += found.steps - search.steps
        left = goal.allowance(found.steps, facts.signature) // 2
        search.extend(
            goal.budget, left, effort=position.effort + 1, tests=found.tests, looks=found.looks
        )
        search.run()


def check_solvable(sim: Simulator, caller: str) -> None:
    if not is_eager():
        raise TypeError(
            f"{caller} is driven from the host, so it cannot run under jit or vmap. "
            "For many problems, rr.sweep takes a function that calls solve."
        )
    if sim.sequential:
        raise ValueError(
            f"{caller} must set the simulator's state, to try every action there, and this one "
            "cannot be reset to a state. Give from_gymnasium restore=True, or get_state and "
            "set_state; or use plan_online."
        )


def _given(method: object, width: int | None, samples: int | None) -> Method | None:
    """Return the method that the arguments ask for, if any."""
    if method is not None and (isinstance(method, type) or not isinstance(method, Method)):
        raise TypeError(f"method must be one such as rr.Tabular() or rr.Backward(), got {method!r}")
    if width is not None or samples is not None:
        if not isinstance(method, Backward | None):
            raise ValueError(f"width and samples are settings of Backward, and not of {method!r}")
        return with_settings(method or Backward(), width=width, samples=samples)
    return method


def _deadline(seconds: float | None) -> float:
    if seconds is None:
        return math.inf
    check_positive("seconds", seconds)
    return time.monotonic() + float(seconds)


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or sys.stderr.isatty()


def _as_best(start: Any, referee: Referee) -> Best:
    policy = getattr(start, "policy", start)
    if not callable(policy):
        raise TypeError(
            f"start must be a policy (h, state) -> action or a result, got {start!r:.200}"
        )
    policy = referee.as_learned(snapshot_rule("start", policy, referee.signature, kept=True))
    name = "start" if isinstance(policy, RulePolicy) else getattr(start, "method", "start")
    try:
        return Best(policy, name, referee.returns(policy))
    except ValueError as error:
        error.add_note("Raised while solve played `start`.")
        raise
