"""Whether a problem that is solved again comes out as a checkpoint has it."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxrl_recover._jax import PyTree
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.decompose import Decomposition
from jaxrl_recover.recovery.family import parameter_error
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.verdict import promised_error
from jaxrl_recover.solving.result import Certificate, SolveResult
from jaxrl_recover.solving.stacked import is_policy
from jaxrl_recover.status import Status
from jaxrl_recover.viol.results import PolicyRun, Run

_REPLAYS, _EARLY_EPISODES = 4, 3
# Solvers stop short of round-off on noisy labels: by up to this share of the residual.
_SHARE_OF_RESIDUAL = 0.1
_LOOSE = 1e-3  # Likewise, where no residual is at hand.
_LEARNED = 0.02  # Two runs of `solve` may differ by this share of their value.


def spread(finished: np.ndarray) -> np.ndarray:
    """Return the few problems to solve again."""
    return finished[np.linspace(0, len(finished) - 1, min(_REPLAYS, len(finished))).astype(int)]


def trust(excuse: str | None, stacklevel: int) -> bool:
    """Return whether results that were not repeated have an excuse, and warn if so."""
    if excuse is not None:
        warnings.warn(
            f"the checkpoint's {excuse} cannot be repeated. They are kept, since its keys, its "
            "arguments and the shapes of its results are this sweep's. If the function has "
            "changed, give another path.",
            stacklevel=stacklevel,
        )
    return excuse is not None


def agree(saved: PyTree, found: PyTree) -> bool:
    """Whether two results say the same, though another search may have reached them."""

    def is_whole(node: object) -> bool:
        known = isinstance(node, Plan | Fit | Decomposition | Run | PolicyRun | Certificate)
        return known or is_policy(node) or hasattr(node, "parameter_error")

    def same(old: PyTree, new: PyTree) -> bool:
        if isinstance(new, Plan):  # A later release may check the same fits more strictly.
            return agree(old.fits, new.fits)
        if isinstance(new, Fit | Decomposition) and not (_has_answer(old) and _has_answer(new)):
            return _has_answer(old) == _has_answer(new)  # A failed search may end anywhere.
        if isinstance(new, Fit):
            error = parameter_error(new.model, old.model)
            return bool((error <= _slack(old.residual)) & (old.queries == new.queries))
        if isinstance(new, Decomposition):  # It does not say which order its tensor had.
            slack = _slack(old.residual)
            return any(_close(_form(old, order), _form(new, order), slack) for order in (3, 4))
        if isinstance(new, Certificate):  # Another policy may be as good.
            chance = 4 * np.nan_to_num(np.hypot(old.value.stderr, new.value.stderr))
            return bool(np.isclose(old.value.mean, new.value.mean, _LEARNED, chance))
        if is_policy(new):
            return True
        if isinstance(new, Run):  # Round-off changes the way there.
            return _close(old.reward, new.reward, _LOOSE)
        if isinstance(new, PolicyRun):  # It grows from one episode to the next.
            return _close(old.returns[:_EARLY_EPISODES], new.returns[:_EARLY_EPISODES], _LOOSE)
        if is_whole(new):
            return bool(parameter_error(new, old) <= _LOOSE)
        if not jnp.issubdtype(new.dtype, jnp.inexact):
            return bool(jnp.all(old == new))
        return _close(old, new, promised_error(jnp.promote_types(new.real.dtype, jnp.float32)))

    return all(map(same, *(jax.tree.leaves(it, is_whole) for it in (saved, found))))


def conflict(saved: PyTree, found: PyTree) -> bool:
    """Whether two results of `solve` must be of different problems, however each was found."""

    def exceeds(result: SolveResult, other: SolveResult) -> bool:
        if other.bound is None:
            return False
        chance = 4 * np.nan_to_num(np.hypot(result.value.stderr, other.bound.stderr))
        slack = chance + _LEARNED * np.abs(result.value.mean) + _LOOSE
        return bool(np.any(result.value.mean > other.bound.mean + slack))

    def differ(old: PyTree, new: PyTree) -> bool:
        if not isinstance(new, SolveResult):
            return False
        same_actions = agree(old.policy.action_set, new.policy.action_set)
        same_horizon = old.policy.horizon == new.policy.horizon
        return exceeds(old, new) or exceeds(new, old) or not (same_actions and same_horizon)

    parts = (
        jax.tree.leaves(it, lambda node: isinstance(node, SolveResult)) for it in (saved, found)
    )
    return any(map(differ, *parts))


def _has_answer(result: Fit | Decomposition) -> bool:
    return bool(result.ok) or int(result.status) == Status.UNREFINED


def _slack(residual: jax.Array) -> float:
    return promised_error(residual.dtype) + _SHARE_OF_RESIDUAL * float(residual)


def _form(parts: Decomposition, order: int) -> np.ndarray:
    """The tensor's values at fixed points, which do not depend on the order of the terms."""
    weights, factors = np.asarray(parts.weights), np.asarray(parts.factors)
    points = np.random.default_rng(0).normal(size=(factors.shape[1], 16))
    return weights @ (factors @ points) ** order


def _close(old: ArrayLike, new: ArrayLike, slack: float) -> bool:
    """Sizes below 1 count as 1, since an error near round-off has no digits in common."""
    old, new = np.asarray(old), np.asarray(new)
    size = np.max(np.abs(old), initial=1, where=np.isfinite(old))
    return np.allclose(old, new, rtol=0, atol=slack * size, equal_nan=True)
