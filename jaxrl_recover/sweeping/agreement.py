"""Whether a problem that is solved again comes out as a checkpoint has it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Int

from jaxrl_recover._jax import PyTree
from jaxrl_recover._warnings import warn
from jaxrl_recover.planning.result import Plan
from jaxrl_recover.recovery.decompose import Decomposition
from jaxrl_recover.recovery.family import parameter_error
from jaxrl_recover.recovery.fit import Fit
from jaxrl_recover.recovery.verdict import promised_error
from jaxrl_recover.solving.result import Certificate, SolveResult
from jaxrl_recover.solving.stacked import is_policy
from jaxrl_recover.status import Status
from jaxrl_recover.viol.results import PolicyRun, Run

_RERUNS = 4  # So many finished problems are solved again.
_EARLY_EPISODES = 3  # Round-off grows with each episode of a run, so only these are compared.
# Solvers stop short of round-off on noisy labels: by up to this share of the residual.
_SHARE_OF_RESIDUAL = 0.1
_LOOSE_TOLERANCE = 1e-3  # The tolerance for results that have no residual.
_SOLVE_TOLERANCE = 0.02  # Two runs of `solve` may differ by this share of their value.


def sample_to_rerun(finished: Int[np.ndarray, " finished"]) -> Int[np.ndarray, " few"]:
    """Return a few of the finished problems, evenly spaced, to solve again."""
    return finished[np.linspace(0, len(finished) - 1, min(_RERUNS, len(finished))).astype(int)]


def warn_unrepeatable(what: str) -> None:
    """Warn that a checkpoint's results are kept, though for a known reason they did not recur."""
    warn(
        f"the checkpoint's {what} cannot be repeated. They are kept, since its keys, its "
        "arguments and the shapes of its results are this sweep's. If the function has "
        "changed, give another path."
    )


def agree(saved: PyTree, found: PyTree) -> bool:
    """Return whether two results say the same, though another search may have reached them."""

    def compares_whole(node: object) -> bool:
        known = isinstance(node, Plan | Fit | Decomposition | Run | PolicyRun | Certificate)
        return known or is_policy(node) or hasattr(node, "parameter_error")

    def same(old: PyTree, new: PyTree) -> bool:
        if isinstance(new, Plan):  # A later release may check the same fits more strictly.
            return agree(old.fits, new.fits)
        if isinstance(new, Fit | Decomposition) and not (_has_answer(old) and _has_answer(new)):
            return _has_answer(old) == _has_answer(new)  # A failed search may end anywhere.
        if isinstance(new, Fit):
            error = parameter_error(new.model, old.model)
            return bool((error <= _tolerance(old.residual)) & (old.queries == new.queries))
        if isinstance(new, Decomposition):  # It does not say which order its tensor had.
            tolerance = _tolerance(old.residual)
            return any(
                _close(_tensor_values(old, order), _tensor_values(new, order), tolerance)
                for order in (3, 4)
            )
        if isinstance(new, Certificate):  # Another policy may be as good.
            chance = 4 * np.nan_to_num(np.hypot(old.value.stderr, new.value.stderr))
            return bool(np.isclose(old.value.mean, new.value.mean, _SOLVE_TOLERANCE, chance))
        if is_policy(new):
            return True
        if isinstance(new, Run):  # Round-off changes the way there.
            return _close(old.reward, new.reward, _LOOSE_TOLERANCE)
        if isinstance(new, PolicyRun):
            return _close(
                old.returns[:_EARLY_EPISODES], new.returns[:_EARLY_EPISODES], _LOOSE_TOLERANCE
            )
        if compares_whole(new):
            return bool(parameter_error(new, old) <= _LOOSE_TOLERANCE)
        if not jnp.issubdtype(new.dtype, jnp.inexact):
            return bool(jnp.all(old == new))
        return _close(old, new, promised_error(np.promote_types(new.real.dtype, np.float32)))

    return all(map(same, *(jax.tree.leaves(tree, compares_whole) for tree in (saved, found))))


def conflict(saved: PyTree, found: PyTree) -> bool:
    """Return whether two results of `solve` must be of different problems, by any method."""

    def exceeds(result: SolveResult, other: SolveResult) -> bool:
        if other.bound is None:
            return False
        chance = 4 * np.nan_to_num(np.hypot(result.value.stderr, other.bound.stderr))
        tolerance = chance + _SOLVE_TOLERANCE * np.abs(result.value.mean) + _LOOSE_TOLERANCE
        return bool(np.any(result.value.mean > other.bound.mean + tolerance))

    def differ(old: PyTree, new: PyTree) -> bool:
        if not isinstance(new, SolveResult):
            return False
        same_actions = agree(old.policy.action_set, new.policy.action_set)
        same_horizon = old.policy.horizon == new.policy.horizon
        return exceeds(old, new) or exceeds(new, old) or not (same_actions and same_horizon)

    def results_in(tree: PyTree) -> list[PyTree]:
        return jax.tree.leaves(tree, lambda node: isinstance(node, SolveResult))

    return any(map(differ, results_in(saved), results_in(found)))


def _has_answer(result: Fit | Decomposition) -> bool:
    return bool(result.ok) or int(result.status) == Status.UNREFINED


def _tolerance(residual: jax.Array) -> float:
    return promised_error(residual.dtype) + _SHARE_OF_RESIDUAL * float(residual)


def _tensor_values(parts: Decomposition, order: int) -> np.ndarray:
    """Return the tensor's values at fixed points, which do not depend on the order of the terms."""
    weights, factors = np.asarray(parts.weights), np.asarray(parts.factors)
    points = np.random.default_rng(0).normal(size=(factors.shape[1], 16))
    return weights @ (factors @ points) ** order


def _close(old: ArrayLike, new: ArrayLike, tolerance: float) -> bool:
    """Compare relative to the old size, or to 1 if larger, since round-off has no fixed digits."""
    old, new = np.asarray(old), np.asarray(new)
    size = np.max(np.abs(old), initial=1, where=np.isfinite(old))
    return np.allclose(old, new, rtol=0, atol=tolerance * size, equal_nan=True)
