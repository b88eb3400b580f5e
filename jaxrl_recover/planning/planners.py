"""`plan` and `plan_online`: the public planners, and the checks of their arguments."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxrl_recover.host_errors import raises_host_errors
from jaxrl_recover.inputs import as_flag, as_key, check_choice
from jaxrl_recover.planning.chosen import check_choosable
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.rounds import Path, plan_in_rounds
from jaxrl_recover.planning.settings import make_settings
from jaxrl_recover.planning.simulator import Simulator, check_features, check_simulator
from jaxrl_recover.planning.targets import first_samples, make_target
from jaxrl_recover.recovery.family import Family
from jaxrl_recover.recovery.samples import METHODS
from jaxrl_recover.tracing import replace


@raises_host_errors
def plan(
    key: jax.Array,
    sim: Simulator,
    family: Family | Sequence[Family],
    *,
    samples: int | None = None,
    labels: str = "rollout",
    design: str = "random",
    method: str = "auto",
    epsilon: float | None = None,
    gap: float | None = None,
    budget: int | None = None,
    search_rounds: int | None = None,
    dtype: Any = None,
    progress: bool = False,
    checkpoint: Path | None = None,
) -> Plan:
    """Recover Q level by level, from the last to the first, and return the greedy policy.

    The policy is then played from `reset`, which gives `plan.value`. It is not `ok` if that return,
    or another action at a state that it visits, contradicts its Q.

    Without `epsilon`, `gap`, `checkpoint` or chosen queries it runs under `jit` and `vmap`,
    where failure shows only in `plan.status`. Called eagerly, it raises `ValueError` if the
    simulator contradicts its description, and gives a `RecoveryWarning` if the plan is not `ok`.

    Args:
        key: A JAX random key.
        sim: It needs `locate` or `probe`.
        family: Holds each level's Q-function. A list gives one family a level.
        samples: Labels a level. None asks the family for a number that works.
        labels: What is added to a query's reward: with "rollout", the return of the levels
            already planned, and with "backup", the next level's estimated value.
        design: "random" queries Gaussian features, or the simulator's `probe`. "chosen" has
            `extract` choose them, for about one label a parameter. It needs `locate` and a
            deterministic simulator, and `samples` is then a limit.
        method: Passed on to `recover`.
        epsilon: In place of `samples`, plan again with more labels until the policy's
            suboptimality is estimated to be at most this, at 95% confidence.
        gap: Likewise, until the Q error is at most a quarter of this, over all actions at
            states reached from `reset`.
        budget: The most labels that `epsilon` or `gap` may use, over all levels and rounds.
            The default is 2 million times the horizon.
        search_rounds: Passed on to `recover`, with the random design.
        dtype: float32 or float64. None is JAX's default.
        progress: Show a progress bar over the levels, when called eagerly.
        checkpoint: A file to write after each level. The same call resumes from it.
    """
    key = as_key(key)
    check_simulator(sim)
    check_features(sim, "plan")
    check_choice("labels", labels, ("rollout", "backup"))
    check_choice("design", design, ("random", "chosen"))
    check_choice("method", method, METHODS)
    if sim.sequential:
        raise ValueError(
            "plan must set the simulator's state, and this one is sequential. Use plan_online, "
            "or give the adapter get_state and set_state."
        )
    if design == "chosen":
        check_choosable(sim, method, has_target=any(it is not None for it in (epsilon, gap)))
        sim = replace(sim, probe=None)
    target = make_target(sim, samples, method, epsilon, gap, budget)
    options = {"method": method, "labels": labels, "design": design}
    sim, settings = make_settings(sim, family, samples, dtype, search_rounds, **options)
    if target is not None:
        settings = settings.with_samples(first_samples(target, sim, settings))
    return plan_in_rounds(key, sim, settings, target, as_flag("progress", progress), checkpoint)


@raises_host_errors
def plan_online(
    key: jax.Array,
    sim: Simulator,
    family: Family | Sequence[Family],
    *,
    samples: int | None = None,
    explore_prefix: bool = False,
    search_rounds: int | None = None,
    dtype: Any = None,
    progress: bool = False,
    checkpoint: Path | None = None,
) -> Plan:
    """Algorithm 5: plan from whole episodes, with only `reset` and `step`.

    Each label is one episode: some actions that reach the level, a random action there, and
    the planned policy after it. A level is judged on the features that can be reached there.
    Further episodes check the finished plan, and count in `plan.check_steps`.

    Args:
        samples: Episodes a level. None asks the family: 2D for a polynomial one.
        explore_prefix: Reach the level by fresh random actions in each episode, and not by
            one fixed sequence. It is needed when the features at one state do not determine Q.

    The rest is as in `plan`.
    """
    key = as_key(key)
    check_simulator(sim)
    check_features(sim, "plan_online")
    prefix = "random" if as_flag("explore_prefix", explore_prefix) else "fixed"
    sim = replace(sim, locate=None, probe=None)
    sim, settings = make_settings(sim, family, samples, dtype, search_rounds, prefix=prefix)
    return plan_in_rounds(key, sim, settings, None, as_flag("progress", progress), checkpoint)
