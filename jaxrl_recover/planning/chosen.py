"""One level under `design="chosen"`: its labels are the oracle that `extract` queries."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover.planning.backward import Stages
from jaxrl_recover.planning.doubt import jittered_parameters
from jaxrl_recover.planning.labels import Record, features_of, first_witness
from jaxrl_recover.planning.level import Progress, policy_so_far, with_level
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


def chosen_stages(
    key: jax.Array, blank: GreedyPolicy, settings: Settings, index: int
) -> Stages[Progress]:
    """They run on the host, and labels are drawn only as the fit asks for them."""

    def label(state: Progress, h: jax.Array) -> _Labeller:
        return _Labeller(key, policy_so_far(blank, state), h, state.record, settings, index)

    def fit(state: Progress, h: jax.Array, data: _Labeller) -> Fit:
        return extract_and_check(data.fit_key, settings.families[index], data.oracle)

    def store(state: Progress, h: jax.Array, data: _Labeller, fit: Fit) -> Progress:
        sampled = data.record.sampled.at[h].set(data.steps > 0 or data.oracle.queries == 0)
        state = state._replace(record=data.record._replace(sampled=sampled))
        direction = np.sin(np.arange(1.0, blank.sim.dim + 1))[None]
        point = shortened(direction, data.oracle.typical_length()).astype(settings.dtype)
        return _finish(data.finish_key, data.policy, h, state, index, fit, data.steps, point)

    return Stages(label, fit, store)


class _Labeller:
    """Level h as an oracle, with the steps and the record of all that it has been asked."""

    def __init__(
        self,
        key: jax.Array,
        policy: GreedyPolicy,
        h: jax.Array,
        record: Record,
        settings: Settings,
        index: int,
    ) -> None:
        self._key, self.fit_key, self.finish_key = jax.random.split(jax.random.fold_in(key, h), 3)
        self._h, self._kind = h, settings.labels
        self.policy, self.record, self.steps = policy, record, 0
        sim, most = policy.sim, settings.samples[index]
        self.oracle = Oracle(self._answer, sim.dim, settings.dtype, 1.0, float(sim.radius), most)

    def _answer(self, x: np.ndarray) -> np.ndarray:
        values = []
        while len(x):
            size = next(size for size in _BATCH_SIZES if size <= len(x))
            where = self._key, self.policy, self._h
            batch, used, self.record = _label(*where, x[:size], self.record, self._kind)
            x, self.steps = x[size:], self.steps + int(used)
            values.append(np.asarray(batch))
        return np.concatenate(values)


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
