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
from jaxrl_recover.solving.selection import Best, Referee
from jaxrl_recover.storage.checkpoint import Checkpoint
from jaxrl_recover.storage.identity import Identity, software

_FREE = "dtype", "patience"  # One is known from the simulator, and one may follow the budget.
_PROBED_EPISODES = 256  # By them a checkpoint knows a simulator whose operations cannot tell.


def identify(
    key: jax.Array,
    sim: Simulator,
    facts: Facts,
    methods: Sequence[Method],
    start: Best | None,
    budget: int | None,
    episodes: int = _PROBED_EPISODES,
) -> Identity:
    dtype = facts.signature.dtype
    settings: dict[str, object] = {"key": as_plain_array(key).tolist(), "dtype": dtype.name}
    settings |= {it: getattr(sim, it) for it in ("horizon", "discount", "average")}
    settings |= {"method": [type(it).__name__ for it in methods], "start": start is not None}
    for method in methods:
        names = [it for it in setting_names(method) if it not in _FREE]
        settings |= {it: repr(getattr(method, it)) for it in names}
    count = episodes // (8 if facts.on_host else 1)
    answers = [*short_episodes(key, np.int32(0), sim, dtype, count), *jax.tree.leaves(sim.actions)]
    answers += [] if start is None else [start.returns]
    code = operations(sim, dtype, unused=("features", "locate"))
    return Identity(settings, answers, budget, code, software())


def pack(best: Best | None) -> dict[str, Any] | None:
    """Return what can be saved. A rule that was given as `start` is code, and is given again."""
    if best is None or not isinstance(policy := best.policy, RulePolicy):
        return None if best is None else best._asdict()
    rule = None if best.method == "start" else policy.rule
    return best._asdict() | {"policy": {"rule": rule, "critic": policy.critic}}


def unpack(saved: dict[str, Any] | None, referee: Referee, start: Best | None) -> Best | None:
    """Undo `pack`, and give the policy the simulator's layout of a state, which is not saved."""
    layout = Reader.of(referee.sim, referee.signature).layout

    def attached(policy: Any) -> Any:
        if isinstance(policy, dict):
            rule = start.policy if policy["rule"] is None and start else policy["rule"]
            return replace(referee.as_learned(rule), critic=attached(policy["critic"]))
        return policy and jax.device_put(
            replace(policy, reader=replace(policy.reader, layout=layout))
        )

    return None if saved is None else Best(**saved | {"policy": attached(saved["policy"])})


def pack_result(result: SolveResult) -> dict[str, Any]:
    return {
        "result": replace(result, policy=None),
        "best": pack(Best(result.policy, result.method)),
    }


def unpack_result(saved: dict[str, Any], referee: Referee, start: Best | None) -> SolveResult:
    best = unpack(saved["best"], referee, start)
    return replace(saved["result"], policy=best and best.policy)


def inherit(
    store: Checkpoint, sim: Simulator, facts: Facts, key: jax.Array, budget: int | None
) -> tuple[Best | None, int]:
    """Return the best policy and the steps of a checkpoint in format 2, which is then set aside."""
    if not store.is_old_solve:
        return None, 0
    found = best_old_policy(store, sim, facts.signature, key, budget)
    store.forget()
    return (None, 0) if found is None else (Best(found[0], Backward.__name__), found[1])
