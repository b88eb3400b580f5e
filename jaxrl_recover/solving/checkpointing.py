"""What a checkpoint of `solve` holds of a run: its identity, and its best policy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrl_recover._jax import replace
from jaxrl_recover.mdp.simulator import Simulator
from jaxrl_recover.mdp.snapshot import operations
from jaxrl_recover.numerics.arrays import as_plain_array
from jaxrl_recover.solving.backward.method import Backward
from jaxrl_recover.solving.diagnose import Facts, short_episodes
from jaxrl_recover.solving.method import Method, setting_names
from jaxrl_recover.solving.old_checkpoint import best_old_policy
from jaxrl_recover.solving.policy import Reader, RulePolicy
from jaxrl_recover.solving.result import SolveResult
from jaxrl_recover.solving.selection import PolicyCandidate, PolicyEvaluator
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.files import Fields
from jaxrl_recover.storage.identity import Identity, software

# A method's `dtype` is known from the simulator, and its `patience` may follow the budget.
_IGNORED_SETTINGS = "dtype", "patience"
# Where traced operations cannot identify a simulator, this many short episodes do.
_PROBE_EPISODES, _SWEPT_PROBE_EPISODES = 256, 16


def identify(
    key: jax.Array,
    sim: Simulator,
    facts: Facts,
    methods: Sequence[Method],
    start: PolicyCandidate | None,
    budget: int | None,
    swept: bool = False,
) -> Identity:
    """Return what a checkpoint must match for this run to resume from it.

    A sweep's checkpoint holds an identity for each problem, so a `swept` one has fewer probes.
    """
    dtype = facts.signature.dtype
    settings: dict[str, object] = {"key": as_plain_array(key).tolist(), "dtype": dtype.name}
    settings |= {name: getattr(sim, name) for name in ("horizon", "discount", "average")}
    settings["method"] = [type(method).__name__ for method in methods]
    settings["start"] = start is not None
    for method in methods:
        names = [name for name in setting_names(method) if name not in _IGNORED_SETTINGS]
        settings |= {name: repr(getattr(method, name)) for name in names}
    count = (_SWEPT_PROBE_EPISODES if swept else _PROBE_EPISODES) // (8 if facts.on_host else 1)
    answers = [*short_episodes(key, np.int32(0), sim, dtype, count), *jax.tree.leaves(sim.actions)]
    answers += [] if start is None else [start.returns]
    code = operations(sim, dtype, unused=("features", "locate"))
    return Identity(settings, answers, budget, code, software())


def pack_candidate(candidate: PolicyCandidate | None) -> Fields | None:
    """Return what can be saved of a candidate. A rule given as `start` is code, and is left out."""
    if candidate is None:
        return None
    if not isinstance(policy := candidate.policy, RulePolicy):
        return candidate._asdict()
    rule = None if candidate.method == "start" else policy.rule
    return candidate._asdict() | {"policy": {"rule": rule, "critic": policy.critic}}


def unpack_candidate(
    saved: Fields | None, evaluator: PolicyEvaluator, start: PolicyCandidate | None
) -> PolicyCandidate | None:
    """Rebuild a saved candidate, with the rule of `start` and the simulator's layout of a state."""
    if saved is None:
        return None
    layout = Reader.of(evaluator.sim, evaluator.signature).layout

    def rebuild(policy: Any) -> Any:
        if policy is None:
            return None
        if isinstance(policy, dict):
            rule = start.policy if policy["rule"] is None and start else policy["rule"]
            return replace(evaluator.as_learned(rule), critic=rebuild(policy["critic"]))
        return jax.device_put(replace(policy, reader=replace(policy.reader, layout=layout)))

    return PolicyCandidate(**saved | {"policy": rebuild(saved["policy"])})


def pack_result(result: SolveResult) -> Fields:
    """Return what a sweep's checkpoint saves of a result."""
    best = pack_candidate(PolicyCandidate(result.policy, result.method))
    return {"result": replace(result, policy=None), "best": best}


def unpack_result(
    saved: Fields, evaluator: PolicyEvaluator, start: PolicyCandidate | None
) -> SolveResult:
    """Rebuild a result from what `pack_result` returned."""
    best = unpack_candidate(saved["best"], evaluator, start)
    return replace(saved["result"], policy=best and best.policy)


def take_old_policy(
    store: Checkpoint, sim: Simulator, facts: Facts, key: jax.Array, budget: int | None
) -> tuple[PolicyCandidate | None, int]:
    """Return the best policy and the steps of a checkpoint in format 2, and forget the rest."""
    if not store.is_old_solve:
        return None, 0
    found = best_old_policy(store, sim, facts.signature, key, budget)
    store.forget()
    if found is None:
        return None, 0
    policy, steps = found
    return PolicyCandidate(policy, Backward.__name__), steps
