"""A plan as saved fields, and back. The simulator is code, so `load` is given it again."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import compiled, raises_host_errors, replace
from jaxrl_recover.numerics.arrays import as_plain_array, cast_floats, restore_like
from jaxrl_recover.planning.checkpoint import same_answers
from jaxrl_recover.planning.evaluate import Value
from jaxrl_recover.planning.labels import Witness
from jaxrl_recover.planning.policy import GreedyPolicy, schedule_families, stack_by_family
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.planning.simulator import (
    Simulator,
    check_features,
    check_simulator,
    find_signature,
)
from jaxrl_recover.storage.files import CODECS, Codec

_AS_THEY_ARE = (
    "fits",
    "status",
    "exact_argmax",
    "finite_rewards",
    "level_queries",
    "level_steps",
    "error_estimate",
    "prefix",
    "value",
    "predicted",
    "objections",
    "level_check_steps",
)


def _to_fields(plan: Plan) -> dict[str, Any]:
    policy = plan.policy
    return {
        **{name: getattr(plan, name) for name in _AS_THEY_ARE},
        "families": [policy.families[index] for index in policy.schedule],
        "key": policy.key,
        "witnesses": jax.tree.map(as_plain_array, plan.witnesses)._asdict(),
        "affine": policy.sim.affine,
        "actions": [type(policy.sim.actions).__name__, *jax.tree.leaves(policy.sim.actions)],
    }


@raises_host_errors
def _from_fields(fields: dict[str, Any], sim: Any) -> Plan:
    if sim is None:
        raise ValueError(
            "the file holds a plan, which needs load(path, simulator=sim). For several plans, "
            "the simulators may be in a dict, list or tuple of the same form as the file's."
        )
    check_simulator(sim, "simulator")
    check_features(sim, "a saved plan")
    witnesses = Witness(**fields["witnesses"])
    *batch, horizon, dim = witnesses.x.shape
    if "value" not in fields:
        fields = _from_version_1(fields, jnp.full(batch, jnp.nan, witnesses.x.dtype))
    if (sim.horizon, sim.dim) != (horizon, dim):
        raise ValueError(
            f"simulator must have the plan's horizon and dim, {horizon} and {dim}; "
            f"got {sim.horizon} and {sim.dim}"
        )
    if sim.affine != fields["affine"]:
        raise ValueError(f"simulator must have affine={fields['affine']}, as the plan's had")
    sim = cast_floats(sim, witnesses.x.dtype)
    if fields["prefix"] is not None:
        sim = replace(sim, locate=None, probe=None)
    if batch and jnp.ndim(sim.radius) == 0:  # One simulator for a whole batch of plans.
        sim = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (*batch, *jnp.shape(leaf))), sim)
    families, schedule = schedule_families(fields["families"])
    replay, stack = _replay, partial(stack_by_family, schedule=schedule)
    for _ in batch:
        replay, stack = jax.vmap(replay), jax.vmap(stack)

    kind, *bounds = fields["actions"]
    if kind != type(sim.actions).__name__ or not same_answers(bounds, jax.tree.leaves(sim.actions)):
        raise ValueError(f"simulator must have the plan's actions, got {sim.actions}")
    replayed = replay(sim, witnesses)
    if not same_answers([witnesses.x], [replayed.x]):
        raise ValueError("simulator must have the plan's features, but this one's differ")
    models = stack([fit.model for fit in fields["fits"]])
    policy = GreedyPolicy(sim, models, fields["key"], families, schedule, witnesses.x.dtype)
    witnesses = replayed._replace(x=witnesses.x)
    return Plan(policy, witnesses=witnesses, **{name: fields[name] for name in _AS_THEY_ARE})


def _from_version_1(fields: dict[str, Any], unknown: jax.Array) -> dict[str, Any]:
    """Its return was not measured. It gets a new plan's shapes, so that the two can be stacked."""
    zeros = jnp.zeros_like(fields["status"])
    measured = {"value": Value(unknown, unknown), "predicted": unknown}
    return fields | measured | {"objections": zeros, "level_check_steps": zeros}


@compiled()
def _replay(sim: Simulator, saved: Witness) -> Witness:
    """The saved queries, with the features that this simulator gives them."""
    signature = find_signature(sim, saved.x.dtype)
    likes, structure = jax.tree.flatten(signature.state)
    state = list(map(restore_like, saved.state, likes))
    shapes = [[leaf.shape[1:] for leaf in (*state, saved.action)]]
    shapes.append([like.shape for like in (*likes, signature.action)])
    if len(saved.state) != len(likes) or shapes[0] != shapes[1]:
        raise ValueError("simulator must have states and actions shaped like the plan's")
    levels = jnp.arange(sim.horizon, dtype=jnp.int32)
    queries = levels, jax.tree.unflatten(structure, state), saved.action
    x = jax.lax.map(lambda query: sim.features(*query), queries)
    return Witness(state, saved.action, x.astype(saved.x.dtype))


CODECS["rr.Plan"] = Codec(Plan, _to_fields, _from_fields)
