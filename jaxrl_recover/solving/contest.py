"""The passes of `solve` in turn: which policy is the best so far, when to stop, what is kept."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxrl_recover._jax import PyTree, replace
from jaxrl_recover.bounds.sequential_test import Look
from jaxrl_recover.mdp.backward import induct_backward
from jaxrl_recover.solving.backward.passes import (
    blank_policy,
    choose_style,
    lay_ground,
    make_stages,
    passes_agree,
    unguided_passes,
)
from jaxrl_recover.solving.backward.pilot import SURVEY_BATCHES, Pilot
from jaxrl_recover.solving.backward.policy import NetworkPolicy
from jaxrl_recover.solving.backward.sizes import Request, Sizes, plan_sizes
from jaxrl_recover.solving.backward.states import Player, Trajectories, with_random_episodes
from jaxrl_recover.solving.backward.values import Level
from jaxrl_recover.storage.checkpoint import Checkpoint

_CONFIRMING = 8  # Batches that must all earn the most, before a policy counts as perfect.


class Position(NamedTuple):
    """How far a run has come."""

    batch: int  # The first budget sets it for good, and with it the survey.
    budget: int | None  # Under which the present passes began.
    allowance: int | None  # What was left of it for them.
    earlier: tuple[float, ...] = ()  # The values of the passes under other allowances.
    values: tuple[float, ...] = ()  # Of the finished passes.
    done: int = 0  # Levels of the present pass.
    steps: int = 0
    settled: bool = False  # Further passes would be wasted.
    retries: int = 0  # Earlier policies whose gap was too wide,
    tests: int = 0  # the tests that they used up,
    looks: tuple[Look, ...] = ()  # and all their looks.


class _Best(NamedTuple):
    policy: NetworkPolicy
    returns: np.ndarray  # On the episodes that compare the passes.


@dataclasses.dataclass
class Contest:
    key: jax.Array
    request: Request
    player: Player
    found: Pilot
    random: Trajectories  # The survey's episodes.
    precision: np.dtype
    progress: bool
    store: Checkpoint
    position: Position

    @property
    def sizes(self) -> Sizes:
        return self._sizes_at(self.position)

    def extend(self, allowance: int | None, **changes: PyTree) -> bool:
        """Move to the start of further passes, if the allowance pays for one."""
        earlier = self.position.earlier + self.position.values
        changes |= {"budget": self.request.budget, "allowance": allowance, "earlier": earlier}
        start = self.position._replace(values=(), settled=False, **changes)
        try:
            self._sizes_at(start)
        except ValueError:
            return False
        self.position = start
        return True

    def run(self, champion: NetworkPolicy | None = None) -> NetworkPolicy:
        """The best policy, which may be the `champion` so far."""
        player, sizes, key = self.player, self.sizes, self.key
        if self.position.earlier:
            key = jax.random.fold_in(key, 2**20 + len(self.position.earlier))
        compare_key = jax.random.fold_in(key, len(sizes.draws))
        nothing = blank_policy(key, player, self.found.view, sizes, self.precision)
        player.steps, levels = self.position.steps, nothing.levels
        if champion is None:
            worst = np.full(sizes.comparing * player.batch, -np.inf, player.signature.dtype)
            kept = self.store.restore(_to_keep(_Best(nothing, worst), levels))
            best = _Best(replace(nothing, **kept["best"]), np.asarray(kept["returns"]))
            levels = kept["levels"]
        else:
            best = self._best_of(compare_key, [champion])
            self.position = self.position._replace(steps=player.steps)
        # An unwritable path fails before the work.
        self.store.write(self.position, _to_keep(best, levels))

        while len(self.position.values) < len(sizes.draws) and not self.position.settled:
            policy = self._one_pass(
                jax.random.fold_in(key, len(self.position.values)), best, levels
            )
            # Holding an action sharpens small advantages and biases large ones, so episodes decide.
            blends = (jnp.asarray(it, policy.blend.dtype) for it in sizes.blends)
            rival = self._best_of(compare_key, [replace(policy, blend=it) for it in blends])
            best = self._decide(compare_key, rival, best)
            self.store.write(self.position, _to_keep(best, policy.levels))
        return best.policy

    def _sizes_at(self, position: Position) -> Sizes:
        request = self.request._replace(budget=position.allowance, retries=position.retries)
        return plan_sizes(request, position.batch, self.found)

    def _one_pass(self, key: jax.Array, best: _Best, saved: Level) -> NetworkPolicy:
        player, found, sizes, position = self.player, self.found, self.sizes, self.position
        keys, number, trail = jax.random.split(key, 4), len(position.values), self.random
        horizon, passes = player.sim.horizon, len(sizes.draws)
        guided = position.retries > 0 or number >= unguided_passes(found, passes)
        if guided or sizes.exploring > SURVEY_BATCHES:
            # States that all levels share should be met as often as episodes meet them.
            guide, refill = best.policy if guided else None, not found.steady
            stray = 0.5 if found.noisy else 0.75  # Noise does some of the straying.
            trail = player.explore(keys[0], guide, sizes.exploring, stray, refill)
        if guided and found.noisy and player.sim.terminal is not None:
            trail = with_random_episodes(trail, self.random)
        ground = lay_ground(keys[1], trail, found.view, sizes, guided)
        policy = blank_policy(keys[2], player, ground.view, sizes, self.precision)
        style, draws = choose_style(found, horizon, passes, position.values), sizes.draws[number]
        stages = make_stages(keys[3], player, found, sizes, draws, style, ground, policy)
        if position.done:  # The steps above were taken again, and are counted once.
            player.steps, policy = position.steps, replace(policy, levels=saved)

        def write(levels: Level, done: int) -> None:
            now = position._replace(done=done, steps=player.steps)
            self.store.write(now, _to_keep(best, levels), if_due=True)

        levels = induct_backward(
            [stages],
            [0] * horizon,
            policy.levels,
            done=position.done,
            title=f"Solving, pass {number + 1} of {passes}" if self.progress else None,
            after_level=write,
        )
        return replace(policy, levels=levels)

    def _best_of(self, key: jax.Array, policies: list[NetworkPolicy]) -> _Best:
        rivals = map(_Best, policies, self.player.returns(key, policies, self.sizes.comparing)[0])
        return max(rivals, key=lambda rival: rival.returns.mean())

    def _decide(self, key: jax.Array, rival: _Best, best: _Best) -> _Best:
        """The better of a finished pass and the best before it. The position moves on."""
        position, draws, noisy = self.position, self.sizes.draws, self.found.noisy
        number, values = len(position.values), (*position.values, float(rival.returns.mean()))
        gain, doubt = _gain(rival, best) if number or position.earlier else (math.inf, 0.0)
        # Under noise a later pass has the better labels, so it wins unless it is clearly worse.
        margin = noisy * (2 if draws[number] > draws[number - 1] or position.retries else 1)
        best = rival if gain + margin * doubt >= 0 else best
        # One small gain may be luck, so the pass before must have gained little too.
        change = max(abs(gain), float(np.ptp(values[-3:])) / 2)
        settled = noisy and draws[number] == draws[-1] and change <= doubt
        if self._earns_the_most(best.returns):
            # A rare failure shows only in more episodes, for which a budget has no room.
            fresh = jax.random.fold_in(key, number), [best.policy], _CONFIRMING
            settled = bool(position.allowance) or self._earns_the_most(
                self.player.returns(*fresh)[0]
            )
        else:
            settled |= passes_agree(values, best.returns)
        self.position = position._replace(
            values=values, done=0, steps=self.player.steps, settled=settled
        )
        return best

    def _earns_the_most(self, returns: np.ndarray) -> bool:
        """Whether every step of every episode got the highest reward that was ever seen."""
        sim, top = self.player.sim, float(np.max(np.asarray(self.random.rewards)))
        most = top * np.sum(sim.discount ** np.arange(sim.horizon))
        return top > 0 and np.allclose(returns, most, rtol=1e-5, atol=0)


def _gain(later: _Best, earlier: _Best) -> tuple[float, float]:
    """On paired episodes, and two of its standard errors."""
    gains = later.returns - earlier.returns
    return float(gains.mean()), float(2 * gains.std() / math.sqrt(len(gains)))


def _to_keep(best: _Best, levels: Level) -> dict[str, PyTree]:
    """What was learned. The rest of a policy comes from the simulator."""
    learned = {name: getattr(best.policy, name) for name in ("view", "levels", "blend")}
    return {"best": learned, "returns": best.returns, "levels": levels}
