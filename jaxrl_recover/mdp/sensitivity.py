"""Refusing the derivatives of `evaluate` that would be wrong.

JAX differentiates each episode with its noise fixed. The mean of those derivatives is that of the
value only if the returns are continuous in the parameter. The operations often show that they are.
Otherwise episodes are replayed at nearby values of the parameter, in search of a jump.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Key

from jaxrl_recover._jax import PyTree, compiled, is_traced, pytree, replace, static
from jaxrl_recover.actions import Box, Finite, Integers
from jaxrl_recover.mdp.continuity import Dependence, propagate
from jaxrl_recover.mdp.noise import reads_first, trace_flat
from jaxrl_recover.mdp.rollouts import Episodes, advance, begin_at_reset, permitted
from jaxrl_recover.mdp.simulator import LEVEL, Policy, Signature, Simulator, conform
from jaxrl_recover.mdp.snapshot import is_solved_policy
from jaxrl_recover.numerics.arrays import Tree, flatten_floats, is_float, nonzero, take
from jaxrl_recover.numerics.implicit import closure_converted, differentiable

_JUMPS = (
    "the derivative would be wrong, because an episode's return jumps as a parameter changes. The "
    "parameter sets the chances of a discrete draw, as in poisson(key, rate), or it moves a "
    "comparison or a rounding in step, reset, terminal or the policy. A derivative holds the draws "
    "fixed, and misses such jumps. Take a paired difference instead: call rr.evaluate with one key "
    "at two values of the parameter, or for a parameter of the policy, give both to rr.compare."
)


@dataclasses.dataclass(frozen=True)
class JumpSearch:
    """The settings of the search for an episode whose return jumps.

    Attributes:
        reach: How far a parameter moves each way, as a share of its size.
        least_steps: The search plays the caller's number of episodes, or enough for these steps.
        cells: Each round divides an episode's interval into so many, and keeps the roughest.
        suspects: After the first round, only the roughest so many episodes go on.
        rounds: How many rounds follow the first.
        smallest_jump: As a share of how much one step's reward changes over the whole reach.
    """

    reach: float = 0.1
    least_steps: int = 2**14
    cells: int = 4
    suspects: int = 64
    rounds: int = 11
    smallest_jump: float = 0.02


class _Progress(NamedTuple):
    """One episode so far. Each `Episodes` is a batch of one."""

    moved: Episodes
    unmoved: Episodes | None  # The same episode at the given parameters, if actions follow it.
    magnitude: Float[Array, ""]  # The sum of the rewards' sizes, which sets their round-off.


@pytree
class _ClosedLoop:
    """A simulator and a policy, as functions whose leaves hold every traced value that they read.

    With `linearised`, the policy is replaced by its tangent at the states of the unmoved episode.
    """

    start: Callable[[Key[Array, ""]], Episodes]
    act: Callable[[tuple[jax.Array, Episodes]], jax.Array]
    step: Callable[[tuple[jax.Array, jax.Array, Episodes, jax.Array]], Episodes]
    horizon: int = static()
    discrete: bool = static()
    linearised: bool = static(default=False)

    @classmethod
    def of(cls, sim: Simulator, signature: Signature, policy: Policy) -> "_ClosedLoop":
        def start(key: Key[Array, ""]) -> Episodes:
            return begin_at_reset(key, sim, signature, 1)

        def act(at: tuple[jax.Array, Episodes]) -> jax.Array:
            action = policy(at[0], take(at[1].states, 0))
            return conform("policy's action", action, signature.action)

        def step(at: tuple[jax.Array, jax.Array, Episodes, jax.Array]) -> Episodes:
            key, h, episode, action = at
            if isinstance(sim.actions, Box):
                action = sim.actions.project(action).astype(action.dtype)
            actions = permitted(sim, h, episode.states, action[None])
            return advance(key, sim, signature, h, episode, actions, since=0)

        key = jax.eval_shape(jax.random.key, 0)
        episode = jax.eval_shape(start, key)
        action = jax.eval_shape(act, (LEVEL, episode))
        return cls(
            closure_converted(start, key),
            closure_converted(act, (LEVEL, episode)),
            closure_converted(step, (key, LEVEL, episode, action)),
            sim.horizon,
            isinstance(sim.actions, Finite | Integers),
        )

    def parameters(self, moving: tuple[bool, ...]) -> list[jax.Array]:
        """Return the leaves that are being differentiated."""
        return [leaf for leaf, moves in zip(jax.tree.leaves(self), moving, strict=True) if moves]

    def at(self, moving: tuple[bool, ...], parameters: list[jax.Array]) -> "_ClosedLoop":
        """Return a copy with other values of the leaves that are being differentiated."""
        (leaves, structure), given = jax.tree.flatten(self), iter(parameters)
        pairs = zip(leaves, moving, strict=True)
        return jax.tree.unflatten(
            structure, [next(given) if moves else leaf for leaf, moves in pairs]
        )

    def begin(self, moved: "_ClosedLoop", key: Key[Array, ""]) -> _Progress:
        """Start an episode of `moved`, which is this loop at other parameters."""
        episode = moved.start(key)
        return _Progress(episode, self.start(key) if self.linearised else None, episode.returns[0])

    def proceed(
        self, moved: "_ClosedLoop", key: Key[Array, ""], h: Int[Array, ""], progress: _Progress
    ) -> _Progress:
        """Take level h's step in an episode of `moved`."""
        episode, unmoved, magnitude = progress
        if unmoved is None:
            action = moved.act((h, episode))
        else:
            action = held = self.act((h, unmoved))
            if not self.discrete:
                action += self._change_of_action(h, unmoved, episode)
            unmoved = self.step((key, h, unmoved, held))
        after = moved.step((key, h, episode, action))
        return _Progress(after, unmoved, magnitude + jnp.abs(after.returns - episode.returns)[0])

    def _change_of_action(self, h: Int[Array, ""], unmoved: Episodes, moved: Episodes) -> jax.Array:
        origin, rebuild = flatten_floats(unmoved.states)

        def act(floats: jax.Array) -> jax.Array:
            return self.act((h, unmoved._replace(states=rebuild(floats))))

        return jax.jvp(act, (origin,), (flatten_floats(moved.states)[0] - origin,))[1]


def refuse_wrong_derivatives(
    results: Tree, sim: Simulator, signature: Signature, policy: Policy, episodes: int
) -> Tree:
    """Return what the episodes gave. A derivative that would miss a jump raises `ValueError`.

    Under `jit` and `vmap` that derivative is NaN. `sim` is a snapshot with a horizon.
    """

    def follow(_: Tree, results: Tree, loop: _ClosedLoop) -> Tree:
        # A NaN must also reach a parameter on which the results have no derivative at all.
        zero = 0 * sum(
            jnp.sum(leaf).astype(float) for leaf in jax.tree.leaves(loop) if is_float(leaf)
        )
        return jax.tree.map(
            lambda leaf: leaf + jnp.asarray(zero, leaf.dtype) if is_float(leaf) else leaf, results
        )

    def vet(_: Tree, arguments: tuple[Any, ...], marks: tuple[Any, ...]) -> Any:
        loop, moving = arguments[1], tuple(jax.tree.leaves(marks[1]))
        # Where a solved policy changes its choice, both choices are worth the same.
        held = solved and not any(jax.tree.leaves(marks[1].act))
        if not any(moving) or not _may_jump(loop, moving) or not _is_random(loop):
            return True
        if held and not _may_jump(loop := replace(loop, linearised=True), moving):
            return True
        jumps = sequential or _finds_jump(loop, moving, episodes, JumpSearch())
        if not is_traced(jumps) and jumps:
            raise ValueError(_JUMPS)
        return jnp.logical_not(jumps)

    solved, sequential = is_solved_policy(policy), sim.sequential
    loop = _ClosedLoop.of(sim, signature, policy)
    if not is_traced(loop):
        return results
    return differentiable(lambda results, loop: results, follow, results, loop, vet=vet)


def _is_random(loop: _ClosedLoop) -> bool:
    """Return whether the key matters. If not, the one episode's derivative is the value's."""

    def first_step(key: Key[Array, ""]) -> _Progress:
        return loop.proceed(loop, key, jnp.int32(0), loop.begin(loop, key))

    return reads_first(first_step, jax.eval_shape(jax.random.key, 0))


def _may_jump(loop: _ClosedLoop, moving: tuple[bool, ...]) -> bool:
    """Return whether a parameter reaches the return through an operation that can jump."""

    def begin(parameters: list[jax.Array], key: Key[Array, ""]) -> _Progress:
        return loop.begin(loop.at(moving, parameters), key)

    def proceed(parameters: list[jax.Array], key: Key[Array, ""], *at: Any) -> _Progress:
        return loop.proceed(loop.at(moving, parameters), key, *at)

    fixed = loop.parameters(moving), jax.eval_shape(jax.random.key, 0)
    progress = jax.eval_shape(begin, *fixed)
    given = [Dependence.CONTINUOUS] * sum(moving) + [Dependence.NONE]
    step = trace_flat(proceed, *fixed, LEVEL, progress)[0]
    earlier, found = None, propagate(trace_flat(begin, *fixed)[0], given)
    while found != earlier:
        later = propagate(step, [*given, Dependence.NONE, *found])
        earlier, found = found, list(map(max, found, later))
    return jax.tree.unflatten(jax.tree.structure(progress), found).magnitude == Dependence.MAY_JUMP


@compiled("moving", "episodes", "settings", level=1)
def _finds_jump(
    loop: _ClosedLoop, moving: tuple[bool, ...], episodes: int, settings: JumpSearch
) -> Bool[Array, ""]:
    """Return whether the return of some episode jumps, along a random line through the parameters.

    A cell's roughness is how far its middle lies from the mean of its ends. That is half of any
    jump within it, whereas the part due to a curve or a kink shrinks with the cell.
    """
    origin, rebuild = flatten_floats(loop.parameters(moving))

    def play(number: jax.Array, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        line_key, reset_key, key = jax.random.split(
            jax.random.fold_in(jax.random.key(0), number), 3
        )
        line = jax.random.rademacher(line_key, origin.shape, origin.dtype) * nonzero(origin)
        moved = loop.at(moving, rebuild(origin + place * line))
        end = jax.lax.fori_loop(
            jnp.int32(0),
            jnp.int32(loop.horizon),
            lambda h, progress: loop.proceed(moved, key, h, progress),
            loop.begin(moved, reset_key),
        )
        return end.moved.returns[0], end.magnitude

    def zoom(numbers: Int[Array, " n"], low: Float[Array, " n"], width: Any) -> PyTree:
        """Return each episode's roughest cell and its roughness, and what all places gave."""
        offsets = width * jnp.linspace(0, 1, 2 * settings.cells + 1, dtype=origin.dtype)
        returns, magnitudes = jax.lax.map(
            lambda offset: jax.vmap(play)(numbers, low + offset), offsets
        )
        roughness = jnp.abs(returns[1::2] - (returns[:-1:2] + returns[2::2]) / 2)
        roughness = jnp.where(jnp.isfinite(roughness), roughness, 0)
        roughest = low + offsets[2 * roughness.argmax(axis=0)]
        return roughest, roughness.max(axis=0), returns, magnitudes

    count = max(episodes, settings.least_steps // loop.horizon, settings.suspects)
    low, width = jnp.full(count, -settings.reach, origin.dtype), 2 * settings.reach
    low, roughness, returns, magnitudes = zoom(jnp.arange(count), low, width)
    roughness, suspects = jax.lax.top_k(roughness, settings.suspects)
    widths = width / settings.cells ** np.arange(1.0, settings.rounds + 1)
    (_, roughness), _ = jax.lax.scan(
        lambda cells, width: (zoom(suspects, cells[0], width)[:2], None),
        (low[suspects], roughness),
        jnp.asarray(widths, origin.dtype),
    )
    eps = max(float(jnp.finfo(array.dtype).eps) for array in (returns, *loop.parameters(moving)))
    noticeable = settings.smallest_jump * _spread(returns) / max(loop.horizon, 10)
    least = noticeable + 100 * eps * jnp.where(jnp.isfinite(magnitudes), magnitudes, 0).max(axis=0)
    # An episode's own scale may be small by chance, and the simulator's round-off is not.
    return jnp.any(2 * roughness > jnp.maximum(least[suspects], jnp.median(least)))


def _spread(returns: Float[Array, "places n"]) -> Float[Array, " n"]:
    """Return the range of each episode's finite returns."""
    finite = jnp.where(jnp.isfinite(returns), returns, jnp.nan)
    return jnp.nan_to_num(jnp.nanmax(finite, axis=0) - jnp.nanmin(finite, axis=0))
