"""How a plan moves with its simulator's parameters.

The backward pass is run again on the same random draws, with each level's fit and each argmax
followed from its known answer.
"""

from functools import partial

import jax
import jax.numpy as jnp

from jaxrl_recover._jax import Anew, PyTree, compiled, is_eager, replace, reversible
from jaxrl_recover.mdp.simulator import Simulator, find_signature
from jaxrl_recover.mdp.snapshot import calls
from jaxrl_recover.mdp.traced import Lift, traced
from jaxrl_recover.numerics.arrays import choose, flatten_floats, nonzero, take
from jaxrl_recover.numerics.implicit import require, undefined
from jaxrl_recover.planning.backward import Settings, level_samples, set_level
from jaxrl_recover.planning.labels import Record
from jaxrl_recover.planning.policy import stack_by_family
from jaxrl_recover.planning.rehearsal import play_own_episodes
from jaxrl_recover.planning.result import Plan, describe_failure
from jaxrl_recover.planning.samplers import draw_query
from jaxrl_recover.recovery.derivatives import follow_fit
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.heads import unheaded

# The search for a jump: its steps, how far each parameter moves beside its size, and its halvings.
_TRIALS, _REACH, _HALVINGS = 4096, 0.2, 14
_JUMPS = (
    "step or reset jumps as a parameter changes, as a draw from bernoulli(key, p) does in p. A "
    "derivative holds the random draws fixed, and would miss that. Return the expected reward, "
    "make the draw continuous, or take finite differences."
)


def with_closures_as_leaves(sim: Simulator, dtype: PyTree) -> Simulator:
    """Return a snapshot whose leaves hold the traced values that its functions close over."""
    if is_eager():
        return sim
    lifted = {
        name: traced(name, partial(function), *arguments, lift=Lift.ARRAYS)
        for name, (function, arguments) in calls(sim, find_signature(sim, dtype)).items()
        if isinstance(getattr(function, "func", None), Anew)
    }
    return replace(sim, **lifted)


@compiled("settings")
def follow_plan(
    plan: Plan, sim: Simulator, level_key: jax.Array, rehearsal_key: jax.Array, settings: Settings
) -> Plan:
    """Return the plan, which holds no simulator, as a function of the leaves of `sim`."""
    policy, schedule = replace(plan.policy, sim=sim), settings.schedule
    stacks = stack_by_family([replace(fit, model=None) for fit in plan.fits], schedule)
    known = [replace(it, model=model) for it, model in zip(stacks, policy.models, strict=True)]
    record = Record(*[jnp.ones(sim.horizon, bool)] * len(Record._fields))

    @jax.checkpoint  # Otherwise a gradient would hold every level's episodes at once.
    def level(models: PyTree, h: jax.Array) -> tuple[PyTree, PyTree]:
        def under(index: int) -> tuple[PyTree, PyTree]:
            later = replace(policy, models=models)
            x, labels, witness = level_samples(level_key, later, h, record, settings, index)
            fit = follow_fit(settings.families[index], take(known[index], h), x, labels.values)
            stack = set_level(models[index], h, fit.model)
            return (*models[:index], stack, *models[index + 1 :]), (fit.residual, witness)

        return policy.for_level(h, under)

    with reversible():
        levels = jnp.arange(sim.horizon, dtype=jnp.int32)
        models, (residuals, witnesses) = jax.lax.scan(level, policy.models, levels, reverse=True)
        value, predicted = play_own_episodes(
            rehearsal_key, replace(policy, models=models), record, settings.prefix is not None
        )
    errors = undefined([fit.uncertainty for fit in plan.fits], models)
    fits = tuple(
        unheaded(Fit(take(models[index], h), fit.status, residuals[h], fit.queries, errors[h]))
        for h, (index, fit) in enumerate(zip(schedule, plan.fits, strict=True))
    )
    policy = replace(plan.policy, models=models)
    return replace(
        plan, policy=policy, fits=fits, witnesses=witnesses, value=value, predicted=predicted
    )


def vet_plan(plan: Plan, sim: Simulator, moving: Simulator) -> jax.Array:
    """Return whether it has a derivative in the leaves that `moving` marks, or if known, raise."""
    if sim.sequential:
        raise TypeError("a sequential simulator's episodes cannot be replayed for a derivative")
    plan = replace(plan, policy=replace(plan.policy, sim=sim))
    sound = require(plan.ok, lambda: describe_failure(plan))
    marks = tuple(jax.tree.leaves((moving.step, moving.reset)))
    if any(marks):
        sound &= require(~has_jump(sim, marks, plan.policy.dtype), lambda: _JUMPS)
    return sound


@compiled("marks", "dtype", level=1)
def has_jump(sim: Simulator, marks: tuple[bool, ...], dtype: PyTree) -> jax.Array:
    """Whether an outcome, under a fixed key, is discontinuous in the marked leaves.

    Each trial bisects a random line through them, and keeps the half with the larger change.
    Only a jump does not shrink with the interval.
    """
    signature, (leaves, structure) = (
        find_signature(sim, dtype),
        jax.tree.flatten((sim.step, sim.reset)),
    )

    def trial(key: jax.Array) -> jax.Array:
        level_key, query_key, action_key, step_key, reset_key, line_key = jax.random.split(key, 6)
        h = jax.random.randint(level_key, (), 0, sim.horizon, jnp.int32)
        if sim.locate is None and sim.probe is None:
            at = sim.reset(query_key), sim.actions.sample(action_key, dtype)
        else:
            at = draw_query(query_key, sim, signature, h, homogeneous=False)[:2]
        vector, rebuild = flatten_floats(
            [it for it, mark in zip(leaves, marks, strict=True) if mark]
        )
        line = (
            _REACH * nonzero(vector) * jax.random.uniform(line_key, vector.shape, vector.dtype, -1)
        )

        def outcome(place: jax.Array) -> jax.Array:
            moved = iter(rebuild(vector + place * line))
            parts = [next(moved) if mark else it for it, mark in zip(leaves, marks, strict=True)]
            step, reset = jax.tree.unflatten(structure, parts)
            found = jax.tree.leaves((step(step_key, h, *at), reset(reset_key)))
            numbers = [it for it in map(jnp.asarray, found) if not _is_key(it)]
            return jnp.concatenate([it.ravel().astype(vector.dtype) for it in numbers])

        def halve(_: jax.Array, ends: PyTree) -> PyTree:
            low, high = ends
            middle = (place := (low[0] + high[0]) / 2), outcome(place)
            left = jnp.abs(middle[1] - low[1]).sum() > jnp.abs(high[1] - middle[1]).sum()
            return choose(left, (low, middle), (middle, high))

        places = jnp.array([-1, 1], vector.dtype)
        first = jax.lax.map(outcome, places)
        ends = tuple(take((places, first), side) for side in (0, 1))
        (_, low), (_, high) = jax.lax.fori_loop(0, _HALVINGS, halve, ends)
        round_off = 100 * jnp.finfo(dtype).eps * jnp.abs(first).sum()
        return jnp.abs(high - low).sum() > jnp.abs(first[1] - first[0]).sum() / 16 + round_off

    return jax.lax.map(trial, jax.random.split(jax.random.key(0), _TRIALS), batch_size=256).any()


def _is_key(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
