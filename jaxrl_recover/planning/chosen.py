"""One level under `design="chosen"`: its labels are the oracle that `extract` queries."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.planning.doubt import jittered_parameters
from jaxrl_recover.planning.labels import Record, features_of, first_witness
from jaxrl_recover.planning.level import Progress, greedy_policy, with_level
from jaxrl_recover.planning.policy import GreedyPolicy
from jaxrl_recover.planning.probes import label_queries, locate_query
from jaxrl_recover.planning.settings import Settings
from jaxrl_recover.planning.signature import find_signature
from jaxrl_recover.planning.simulator import Simulator
from jaxrl_recover.recovery.extraction import extract_and_check
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.oracle import Oracle, shortened
from jaxrl_recover.tracing import compiled

# Any number of queries is a sum of these, so none is padding and few programs are compiled.
_BATCH_SIZES = (256, 16, 1)


def check_choosable(sim: Simulator, method: str, has_target: bool) -> None:
    for broken, cause in (
        (
            sim.stochastic,
            "exact labels, but the simulator is stochastic: differences magnify noise",
        ),
        (sim.locate is None, "the simulator's locate, to reach the features that it chooses"),
        (method != "auto", f'method="auto", got {method!r}'),
        (has_target, "no epsilon or gap, since its labels are exact"),
    ):
        if broken:
            raise ValueError(f'design="chosen" needs {cause}. Use design="random".')


def extract_level(
    key: jax.Array,
    policy_key: jax.Array,
    sim: Simulator,
    h: jax.Array,
    state: Progress,
    settings: Settings,
) -> Progress:
    """As `plan_level`, from the host. `settings.samples` is the most labels that it may use."""
    label_key, fit_key, finish_key = jax.random.split(jax.random.fold_in(key, h), 3)
    policy, index = greedy_policy(policy_key, sim, state, settings), settings.schedule[int(h)]
    record, steps = state.record, 0

    def label(x: np.ndarray) -> np.ndarray:
        nonlocal record, steps
        values = []
        while len(x):
            size = next(size for size in _BATCH_SIZES if size <= len(x))
            batch, used, record = _label(label_key, policy, h, x[:size], record, settings.labels)
            x, steps = x[size:], steps + int(used)
            values.append(np.asarray(batch))
        return np.concatenate(values)

    oracle = Oracle(label, sim.dim, settings.dtype, 1.0, float(sim.radius), settings.samples[index])
    fit = extract_and_check(fit_key, settings.families[index], oracle)
    record = record._replace(sampled=record.sampled.at[h].set(steps > 0 or oracle.queries == 0))
    point = shortened(np.sin(np.arange(1.0, sim.dim + 1))[None], oracle.typical_length())
    state = state._replace(record=record)
    return _finish(finish_key, policy, h, state, index, fit, steps, point.astype(settings.dtype))


@compiled("kind")
def _label(
    key: jax.Array, policy: GreedyPolicy, h: jax.Array, x: Any, record: Record, kind: str
) -> tuple[jax.Array, jax.Array, Record]:
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = jax.vmap(partial(locate_query, policy.sim, signature, h))(x)
    labels = label_queries(key, policy, signature, h, states, actions, kind, record)
    return labels.values, labels.steps, labels.record


@compiled("index")
def _finish(
    key: jax.Array,
    policy: GreedyPolicy,
    h: jax.Array,
    state: Progress,
    index: int,
    fit: Fit,
    steps: Any,
    x: Any,
) -> Progress:
    signature = find_signature(policy.sim, policy.dtype)
    states, actions = jax.vmap(partial(locate_query, policy.sim, signature, h))(x)
    witness = first_witness(states, actions, features_of(policy, h, states, actions))
    doubts = partial(jittered_parameters, fit=fit)
    return with_level(key, policy, h, state, index, fit, jnp.int32(steps), witness, doubts)
