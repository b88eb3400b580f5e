"""ViOL for bandits, with a reward function or through ask and tell."""

from typing import Any

import jax
import numpy as np

from jaxrl_recover.inputs import as_count, as_flag, as_key, as_numbers, check_function
from jaxrl_recover.tracing import is_traced
from jaxrl_recover.viol.audit import Audit
from jaxrl_recover.viol.learner import Learner, as_learner
from jaxrl_recover.viol.queries import Asker, answer, in_type, tell
from jaxrl_recover.viol.region import Region, as_start, check_region
from jaxrl_recover.viol.rounds import Round, Viol
from jaxrl_recover.viol.run import Run, warn_unless_ok
from jaxrl_recover.viol.settings import as_clip, check_share, check_step, float_type
from jaxrl_recover.viol.virtual import Reward


def bandit(
    key: jax.Array,
    reward: Reward,
    learner: Learner,
    actions: Region,
    *,
    rounds: int,
    curvature: bool = False,
    start: Any = None,
    step: Any = 0.05,
    clip: Any = None,
    tolerance: Any = 0.01,
    dtype: Any = None,
) -> Run:
    """Find a local maximum of a deterministic reward, by ViOL (Dong, Yang and Ma, 2021).

    Round t plays a_t, the maximiser of the learner's mean reward. The learner then suffers

        e(a_t)^2 + e(a_{t-1})^2 + <grad e(a_{t-1}), u>^2,   e = eta(theta, .) - reward,

    with a Gaussian u and a finite difference. A round costs 2 queries, or 4 with `curvature`.
    After 8 rounds or more, 8 further queries check the answer.

    Args:
        key: A JAX random key.
        reward: action (d,) -> scalar. It is evaluated only in `actions`, and never
            differentiated. Outside `jit` and `vmap`, a plain function is called from Python
            with NumPy arrays, and a pytree such as a `Partial` is compiled into the loop.
        learner: An online learner whose class holds the reward.
        actions: `Ball`, `Box` or `Unbounded`.
        rounds: How many actions to play.
        curvature: Add (u^T hessian e(a_{t-1}) v)^2 to the loss, which leads off saddles.
        start: The first action. None is the centre of the set.
        step: A probe's length, in radii of the ball or half-sides of the box.
        clip: The size at which errors in a slope and in a curvature are clipped: one number
            for both, or a pair. None clips nothing.
        tolerance: What the check allows, as a share of the reward gained in the run.
        dtype: None is the coarsest float type in `learner`, `actions` and `start`.
    """
    check_function("reward", reward)
    settings = rounds, curvature, start, step, clip, tolerance, dtype
    viol, state = _begin(key, learner, actions, *settings)
    run: Run = answer(*viol.audit(answer(viol, state, reward)), reward).run
    warn_unless_ok(run)
    return run


class AskTell:
    """`bandit` for rewards that come from elsewhere. It takes the same arguments but `reward`.

    while not search.done:
        search.tell([measure(action) for action in search.ask()])
    run = search.result()
    """

    def __init__(
        self,
        key: jax.Array,
        learner: Learner,
        actions: Region,
        *,
        rounds: int,
        curvature: bool = False,
        start: Any = None,
        step: Any = 0.05,
        clip: Any = None,
        tolerance: Any = 0.01,
        dtype: Any = None,
    ) -> None:
        settings = rounds, curvature, start, step, clip, tolerance, dtype
        self._viol, state = _begin(key, learner, actions, *settings)
        if is_traced(state):
            raise TypeError("AskTell cannot run under jit or vmap; rr.viol.bandit can")
        self._asker: Asker = self._viol
        self._state: Round | Audit = state
        self._asked = False

    @property
    def done(self) -> bool:
        """Whether the rounds and the check are over, or a fault has stopped them."""
        return not self._state.asking

    def ask(self) -> np.ndarray:
        """The actions to evaluate, one a row. Until `tell`, asking again gives the same ones."""
        if self.done:
            raise RuntimeError("the run is over, so there is nothing to ask; see result()")
        self._asked = True
        return np.array(self._state.points)

    def tell(self, rewards: Any) -> None:
        """Give the rewards of the rows of `ask()`, in order. An error changes nothing."""
        if not self._asked:
            raise RuntimeError("no actions await their rewards: call ask() before each tell()")
        points = self._state.points
        if any(entry is None for entry in jax.tree.leaves(rewards, lambda node: node is None)):
            raise TypeError("rewards must be numbers, but one is None")
        rewards = as_numbers("rewards", rewards)
        if rewards.shape not in ((len(points),), (len(points), 1)):
            raise ValueError(
                f"rewards must hold one number for each of the {len(points)} actions asked for, "
                f"got shape {rewards.shape}"
            )
        asker = self._asker
        state = tell(asker, self._state, in_type(rewards, points.dtype).ravel())
        if isinstance(state, Round) and not state.asking:
            asker, state = self._viol.audit(state)
        self._asker, self._state, self._asked = asker, state, False

    def result(self) -> Run:
        """The run so far. Once it is done, one that is not `ok` gives a warning."""
        if isinstance(self._state, Round):
            return self._viol.report(self._state)
        if self.done:
            warn_unless_ok(self._state.run)
        return self._state.run

    def __repr__(self) -> str:
        run = self._state.run
        return f"AskTell(rounds={run.rounds}/{len(run.rewards)}, queries={run.queries})"


def _begin(
    key: Any,
    learner: Any,
    actions: Any,
    rounds: Any,
    curvature: Any,
    start: Any,
    step: Any,
    clip: Any,
    tolerance: Any,
    dtype: Any,
) -> tuple[Viol, Round]:
    key, learner = as_key(key), as_learner(learner)
    check_region("actions", actions)
    start = as_start(start, actions)
    check_step(step, actions)
    check_share("tolerance", tolerance)
    viol = Viol(
        learner,
        actions,
        step,
        as_clip(clip),
        tolerance,
        as_count("rounds", rounds),
        as_flag("curvature", curvature),
        float_type(dtype, learner, actions, start),
    )
    return viol, viol.begin(key, start)
