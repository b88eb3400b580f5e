"""`Plan`, the result of planning: how it explains itself, and how it is saved."""

from dataclasses import KW_ONLY
from dataclasses import fields as fields_of
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, is_traced, pytree, raises_host_errors, replace, static
from jaxrl_recover.actions import cast_inwards
from jaxrl_recover.mdp.evaluate import Value
from jaxrl_recover.mdp.simulator import (
    Simulator,
    State,
    check_features,
    check_simulator,
    find_signature,
)
from jaxrl_recover.mdp.snapshot import snapshot
from jaxrl_recover.numerics.arrays import as_plain_array, restore_like
from jaxrl_recover.planning.heads import with_action_numbers
from jaxrl_recover.planning.labels import Witness
from jaxrl_recover.planning.objections import Objection
from jaxrl_recover.planning.policy import GreedyPolicy, schedule_families, stack_by_family
from jaxrl_recover.recovery.causes import too_few_samples
from jaxrl_recover.recovery.fit import Fit, explain
from jaxrl_recover.recovery.heads import Headed, Heads
from jaxrl_recover.status import RecoveryError, Status, can_be_shown, is_ok, status_names
from jaxrl_recover.storage.files import CODECS, Codec, Fields
from jaxrl_recover.storage.identity import same_answers

Count: TypeAlias = Array | np.ndarray
"""A total over the levels: NumPy's int64 unless it is traced."""

_MOST_ROWS = 8  # Of a printed plan.
_NAN_REWARD = (
    "NON_FINITE: step returned a reward that is NaN or infinite at this level. "
    "Correct it, or keep the queries away from there with probe or radius."
)
_ALL_TERMINAL = (
    "UNDERDETERMINED: every query was a terminal state, though episodes do reach this level. "
    "Keep the queries among live states, with probe or radius."
)
_OBJECTIONS = {
    Objection.POLICY_ACTION: "not the states that the policy reaches from reset",
    Objection.OTHER_ACTION: (
        "not another action at a state that the policy reaches, so the policy may miss a reward"
    ),
    Objection.TOTAL_RETURN: "not the policy's return: the levels' errors add up",
    Objection.BETTER_SEQUENCE: (
        "a constant, extreme or random sequence of actions earns more, "
        "so the policy misses a reward"
    ),
}
_COVER = (
    "locate is asked for standard Gaussian features, so rescale them, or give more samples, a "
    "probe that covers those states and actions, and a family that holds Q there."
)
_COVER_ONLINE = "Give more samples, explore_prefix=True, and a family that holds Q there."
_OR_SOLVE = "If no family does, use rr.solve, which needs none."
_NOT_AFFINE = (
    "BAD_SIMULATOR: affine=True, but features are not affine in the action. Pass affine=False."
)
_OUT_OF_RANGE = (
    "BAD_SIMULATOR: an exactly recovered value lies outside value_range, which must hold them all. "
    "Under jit or vmap, locate, probe, affine or stochastic may be at fault instead."
)
_UNREACHED = {
    "fixed": (
        "UNDERDETERMINED: the episodes that reach this level by one fixed sequence of actions do "
        "not pin Q down at the other states and actions that can be met there. Pass "
        "explore_prefix=True, give more samples, or use plan if the simulator can be probed."
    ),
    "random": (
        "UNDERDETERMINED: the episodes that reach this level by random actions do not pin Q down "
        "at the other states and actions that can be met there. Give more samples, use a smaller "
        "family, or use plan if the simulator can be probed."
    ),
}


@pytree
class Plan:
    """A policy, and the verdict on each level. Under `vmap`, every array has the batch axis.

    Printing it gives a table of the levels, or of a long plan's first and last.

    Attributes:
        policy: The greedy policy, (h, state) -> action.
        fits: One `Fit` for each level.
        status: Each level's `Status`. It is the fit's, unless the argmax, the simulator or the
            budget failed, or episodes from `reset` contradict the fit.
        exact_argmax: False on levels whose actions come from ascent, and may not be the best.
        finite_rewards: False on levels where `step` returned a reward that is not finite.
        level_queries: The labels drawn for each level.
        level_steps: The simulator steps spent on each level's labels and error estimate.
        witnesses: A query from each level, by which `load` recognises the simulator.
        error_estimate: The bound on the suboptimality with `epsilon`, or on the Q error with `gap`.
        prefix: How an online plan reached its levels: by "fixed" or by "random" actions.
        value: The policy's return, on episodes from `reset` that nothing was fitted on.
        predicted: The return that the plan's own Q expected of those episodes.
        objections: Each level's `Objection`, which explains a `MISFIT` whose fit is `ok`.
        level_check_steps: The simulator steps spent on each level on checking the simulator and
            this policy.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> plan = rr.plan(key, problem.simulator, rr.Polynomial(2))
        >>> plan.status.tolist(), round(float(plan.value.mean), 3)
        ([0, 0], -1.5)
    """

    _: KW_ONLY
    policy: GreedyPolicy
    fits: tuple[Fit, ...]
    status: Int[Array, "*batch horizon"]
    exact_argmax: Bool[Array, "*batch horizon"]
    finite_rewards: Bool[Array, "*batch horizon"]
    level_queries: Int[Array, "*batch horizon"]
    level_steps: Int[Array, "*batch horizon"]
    witnesses: Witness
    error_estimate: Float[Array, "*batch"] | None = None
    prefix: str | None = static(default=None)
    value: Value
    predicted: Float[Array, "*batch"]
    objections: Int[Array, "*batch horizon"]
    level_check_steps: Int[Array, "*batch horizon"]

    def q(self, h: Int[ArrayLike, ""], state: State, action: ArrayLike) -> Float[Array, "*batch"]:
        """Return the estimated Q on level h, of a state and an action or of batches."""
        return self.policy.q(h, state, action)

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether every level is `EXACT` or `NOISY`."""
        return is_ok(self.status).all(axis=-1)

    @property
    def queries(self) -> Count:
        """The number of labels, over all levels."""
        return _total(self.level_queries)

    @property
    def steps(self) -> Count:
        """The simulator steps spent on labels, over all levels."""
        return _total(self.level_steps)

    @property
    def check_steps(self) -> Count:
        """The simulator steps spent on checks, which `steps` leaves out."""
        return _total(self.level_check_steps)

    def check(self) -> None:
        """Raise `RecoveryError`, with the level, cause and remedy, unless the plan is `ok`."""
        if not np.all(self.ok):
            raise RecoveryError(describe_failure(self))

    def __repr__(self) -> str:
        if not can_be_shown(self.status):
            return f"Plan of {len(self.fits)} levels"
        if self.status.ndim > 1:
            levels = status_names(self.status)
            return f"Batch of {self.ok.size} plans, {int(self.ok.sum())} ok. Levels: {levels}"
        closing = _describe_value(self, ()) if self.ok else describe_failure(self)
        return "\n".join(filter(None, [_headline(self), *_table(self), closing]))


def describe_failure(plan: Plan) -> str:
    """Explain the last level that failed, which was planned first and which the others build on."""
    index = tuple(np.argwhere(~np.asarray(plan.ok))[0].tolist())
    statuses, finite = np.asarray(plan.status[index]), np.asarray(plan.finite_rewards[index])
    spent, parts = statuses == Status.BUDGET_SPENT, []
    if levels := np.flatnonzero(~np.asarray(is_ok(plan.status[index])) & ~spent).tolist():
        h = levels[-1] if finite.all() else int(np.flatnonzero(~finite)[-1])
        listed = levels if len(levels) <= 10 else f"[{levels[0]}, ..., {levels[-1]}]"
        verdict = "is unjudged" if np.all(statuses == Status.UNREFINED) else "failed"
        parts.append(
            f"{f'Plan {index} of the batch' if index else 'The plan'} {verdict} at level(s) "
            f"{listed}. Level {h} is {_cause(plan, index, h)} "
            f"(relative residual {float(plan.fits[h].residual[index]):.2g})"
        )
    if spent.any():
        parts.append(Status.BUDGET_SPENT.message)
    if plan.error_estimate is not None:
        error, labels = float(plan.error_estimate[index]), plan.queries[index]
        parts.append(f"After {labels:,} labels, the error estimate stands at {error:.3g}.")
    return " ".join(filter(None, [*parts, _describe_value(plan, index)]))


def _describe_value(plan: Plan, index: tuple[int, ...]) -> str:
    """Return a sentence on the return of the plan at `index` of a batch, if it was measured."""
    if np.isnan(plan.value.mean[index]):
        return ""
    mean, stderr, predicted = (
        float(it[index]) for it in (plan.value.mean, plan.value.stderr, plan.predicted)
    )
    return f"The policy earns {mean:.6g} +- {stderr:.2g}, and its Q predicts {predicted:.6g}."


def _cause(plan: Plan, index: tuple[int, ...], h: int) -> str:
    """Return the cause and the remedy of level h's failure, in the plan at `index` of a batch."""
    status = Status(int(plan.status[index][h]))
    if not plan.finite_rewards[index][h]:
        return _NAN_REWARD
    noisy = plan.fits[h].uncertainty is not None
    family = plan.policy.families[plan.policy.schedule[h]]
    if status == Status.UNDERDETERMINED:
        dim, count = plan.witnesses.x.shape[-1], int(plan.fits[h].queries[index])
        if cause := too_few_samples(family, dim, count, noisy=noisy):
            return cause
    if status == Status.UNDERDETERMINED and plan.prefix is not None:
        return _UNREACHED[plan.prefix]
    if status == Status.UNDERDETERMINED and plan.level_steps[index][h] == 0:
        return _ALL_TERMINAL
    if status == Status.MISFIT and plan.fits[h].ok[index]:
        number = int(plan.objections[index][h])
        objection = _OBJECTIONS[Objection(number or Objection.POLICY_ACTION)]
        remedy = _COVER if plan.prefix is None else _COVER_ONLINE
        return f"MISFIT: Q fits the queries, but {objection}. {remedy} {_OR_SOLVE}"
    if status == Status.BAD_SIMULATOR and plan.prefix is not None:
        return _NOT_AFFINE
    if status == Status.BAD_SIMULATOR and plan.policy.sim.value_range is not None:
        return _OUT_OF_RANGE
    cause = explain(status, noisy=noisy)
    return f"{cause} If no family holds Q, use rr.solve." if status == Status.MISFIT else cause


def _headline(plan: Plan) -> str:
    error = plan.error_estimate
    return (
        f"Plan, {'ok' if plan.ok else 'not ok'}: {plan.queries:,} labels, "
        f"{plan.steps:,} simulator steps"
        + ("" if error is None else f", error estimate {float(error):.3g}")
        + ("" if error is None or plan.exact_argmax.all() else " if ascent found the best actions")
    )


def _table(plan: Plan) -> list[str]:
    columns = {
        "level": range(len(plan.fits)),
        "status": [Status(status).name for status in plan.status.tolist()],
        "residual": [f"{float(fit.residual):.1e}" for fit in plan.fits],
        "labels": [f"{count:,}" for count in plan.level_queries.tolist()],
        "steps": [f"{count:,}" for count in plan.level_steps.tolist()],
        "argmax": ["exact" if exact else "inexact" for exact in plan.exact_argmax.tolist()],
    }
    cells = [[title, *map(str, values)] for title, values in columns.items()]
    padded = [[cell.rjust(max(map(len, column))) for cell in column] for column in cells]
    titles, *rows = ("  ".join(row) for row in zip(*padded, strict=True))
    if len(rows) > _MOST_ROWS:
        rows = [*rows[:2], f"  ...  in all, {status_names(plan.status)}", *rows[-2:]]
    return [titles, *rows]


def _total(counts: Int[Array, "*batch horizon"]) -> Count:
    # A long run's total can overflow int32, which is all that JAX has by default.
    return counts.sum(axis=-1) if is_traced(counts) else np.sum(np.asarray(counts, np.int64), -1)


_PLAIN_FIELDS = [it.name for it in fields_of(Plan) if it.name not in ("policy", "witnesses")]


def _to_fields(plan: Plan) -> Fields:
    """Return what a file holds of a plan. Of the simulator, it is only enough to recognise it."""
    policy = plan.policy
    return {
        **{name: getattr(plan, name) for name in _PLAIN_FIELDS},
        "families": [policy.families[index] for index in policy.schedule],
        "key": policy.key,
        "witnesses": jax.tree.map(as_plain_array, plan.witnesses)._asdict(),
        "affine": policy.sim.affine,
        "actions": [type(policy.sim.actions).__name__, *jax.tree.leaves(policy.sim.actions)],
    }


@raises_host_errors
def _from_fields(fields: Fields, sim: Any) -> Plan:
    """Return the saved plan, or raise `ValueError` if `sim` is not the simulator that it had."""
    if sim is None:
        raise ValueError(
            "the file holds a plan, which needs load(path, simulator=sim). For several plans, "
            "the simulators may be in a dict, list or tuple of the same form as the file's."
        )
    check_simulator(sim, "simulator")
    check_features(sim, "a saved plan")
    witnesses = Witness(**fields["witnesses"])
    *batch, horizon, dim = witnesses.x.shape
    if fields.get("value") is None:
        fields = _from_version_1(fields, jnp.full(batch, jnp.nan, witnesses.x.dtype))
    headed = isinstance(fields["families"][0], Heads)
    if (sim.horizon, sim.dim) != (horizon, dim - headed):
        raise ValueError(
            f"simulator must have the plan's horizon and dim, {horizon} and {dim - headed}; "
            f"got {sim.horizon} and {sim.dim}"
        )
    if sim.affine != fields["affine"] and not headed:
        raise ValueError(f"simulator must have affine={fields['affine']}, as the plan's had")
    sim = snapshot(cast_inwards(sim, witnesses.x.dtype), witnesses.x.dtype, kept=True)
    if headed:
        sim = with_action_numbers(sim, witnesses.x.dtype)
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
    models = stack([Headed(fit.model) if headed else fit.model for fit in fields["fits"]])
    policy = GreedyPolicy(sim, models, fields["key"], families, schedule, witnesses.x.dtype)
    witnesses = replayed._replace(x=witnesses.x)
    return Plan(
        policy=policy, witnesses=witnesses, **{name: fields[name] for name in _PLAIN_FIELDS}
    )


def _from_version_1(fields: Fields, unknown: Array) -> Fields:
    """Fill in what format 1 did not measure, in shapes that can be stacked with a new plan's."""
    zeros = jnp.zeros_like(fields["status"])
    measured = {"value": Value(unknown, unknown), "predicted": unknown}
    return fields | measured | {"objections": zeros, "level_check_steps": zeros}


@compiled()
def _replay(sim: Simulator, saved: Witness) -> Witness:
    """Return the saved queries, with the features that this simulator gives them."""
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
