"""The results of `solve`, `solve_logged` and `certify`."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Integer

from jaxrl_recover._jax import is_traced, pytree, static
from jaxrl_recover.inputs import Numbers
from jaxrl_recover.mdp.evaluate import Value, format_value
from jaxrl_recover.mdp.simulator import State
from jaxrl_recover.solving.doubts import Doubt
from jaxrl_recover.solving.listing import Visited, list_states
from jaxrl_recover.status import RecoveryError, Status, is_ok
from jaxrl_recover.storage.files import register

if TYPE_CHECKING:
    from pandas import DataFrame


@pytree
class Certificate:
    """How good a policy is, and how much better the best one can be.

    Attributes:
        value: The policy's return, on episodes that nothing was fitted on.
        bound: An upper bound on the optimal return, or None.
        gap: `bound - value`. The two share their episodes, so its error is less than either's.
        no_bound: Why `bound` and `gap` are None, if they are.
        looks: A row for each measurement of the gap: the steps so far, the value and the bound.
        steps: Simulator steps, all told.
        status: `CERTIFIED` or `APPROXIMATE`.
        smallest_chance: A rarer outcome of a step or a start may have gone unseen, and no figure
            allows for it. It is 0 if nothing is random, and NaN if it is not known.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> isinstance(result, rr.Certificate), bool(result.bound.mean >= result.value.mean)
        (True, True)
    """

    value: Value
    bound: Value | None
    gap: Value | None
    no_bound: str | None = static()
    looks: Float[Array, "looks 3"]
    steps: int
    status: Int[Array, ""]
    _: dataclasses.KW_ONLY
    smallest_chance: Float[Array, ""] | float = math.nan

    @property
    def ok(self) -> Bool[Array, "*batch"]:
        """Whether the policy is certified to be near optimal. A measured value is no proof."""
        return is_ok(self.status)

    def check(self) -> None:
        """Raise `RecoveryError`, with the cause, unless the result is `ok`."""
        if not np.all(self.ok):
            raise RecoveryError(f"{Status(int(self.status)).message}\n{self}")

    def __repr__(self) -> str:
        if not isinstance(self.status, jax.Array) or is_traced(self.status) or self.status.ndim:
            return type(self).__name__
        lines = [f"{name:11}{text}" for name, text in self._rows().items()]
        return "\n".join([f"{Status(int(self.status)).name} policy", *lines])

    def _rows(self) -> dict[str, str]:
        """Return the lines that printing shows, each under its label."""
        rows = {"value": format_value(self.value), "bound": f"none: {self.no_bound}"}
        if self.bound is not None and self.gap is not None:
            size = abs(float(self.value.mean))
            share = f" ({float(self.gap.mean) / size:.2%} of the value)" if size else ""
            rows |= {"bound": format_value(self.bound), "gap": format_value(self.gap, 3) + share}
        if self.smallest_chance > 0:
            rows["sees"] = f"chances down to about {float(self.smallest_chance):.1g}"
        return rows | ({"steps": f"{int(self.steps):,}"} if self.steps else {})


@pytree
class SolveResult(Certificate):
    """A policy, with all that a `Certificate` says of it.

    Attributes:
        policy: (h, state) -> action. It takes one state, or a batch as an array, a pytree or a
            data frame. It is pure, runs under `jit` and `vmap`, and never steps.
        predicted: The return that the policy's own Q expected. It is NaN for a rule that you gave.
        pass_values: The return after each pass, on the episodes that chose the best.
        region: A low, the median and a high value of each observed entry, where the
            policy goes. `rr.plot` draws that region.
        method: The name of the method that gave the policy, or "start" for a rule that you gave.
        doubt_flags: `doubts` as the bits of an integer, which stack under `sweep`. 0 is none.
        visited: The states of up to 100 of the episodes, for `table`.

    Examples:
        >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
        >>> result = rr.solve(key, shop.simulator, budget=3_000_000)
        >>> result.policy(0, [1, 1]).shape, rr.Status(int(result.status)).name
        ((), 'APPROXIMATE')
    """

    policy: Any
    predicted: Float[Array, ""]
    pass_values: Float[Array, " passes"]
    region: Float[Array, "3 entries"]
    _: dataclasses.KW_ONLY
    method: str = static(default="Backward")
    doubt_flags: Int[Array, ""] | int = 0
    visited: Visited | None = None

    __repr__ = Certificate.__repr__  # A dataclass would write its own.

    @property
    def doubts(self) -> tuple[str, ...]:
        """Reasons to distrust the result, each with a remedy. For a stack, those of any entry."""
        flags = Doubt(int(np.bitwise_or.reduce(np.asarray(self.doubt_flags), axis=None)))
        return tuple(doubt.message for doubt in flags)

    def q(
        self, h: int | Integer[Array, ""], state: State, action: Numbers
    ) -> Float[Array, "*batch"]:
        """Return the estimated Q, which the policy's action maximises.

        `state` and `action` are each one, or a batch. Two batches are paired row by row.
        """
        return self.policy.q(h, state, action)

    def table(self, h: int = 0, states: Any = None) -> "DataFrame":
        """Return a data frame of states on level `h`, with their actions and estimated values.

        With no `states`, it lists the live states of a table, or else those that up to 100
        episodes visited, or a sample of the log. If new states kept appearing up to the horizon,
        a table lists only those that can occur by level `h`. One that reads the simulator's
        `observe` lists what that gives. It needs pandas.

        Examples:
            >>> shop = rr.envs.lost_sales(demand=1, horizon=4, largest_order=2, start=1)
            >>> list(rr.solve(key, shop.simulator).table(0))
            ['state[0]', 'state[1]', 'action', 'value']
        """
        if is_traced(self) or np.ndim(self.status):
            raise ValueError(
                "table takes one result, outside jit and vmap. From a stack, take one with "
                "jax.tree.map(lambda leaf: leaf[0], results)."
            )
        return list_states(self.policy, self.visited, h, states)

    def _rows(self) -> dict[str, str]:
        rows = super()._rows()
        first = {"value": rows["value"], "predicted": f"{float(self.predicted):.6g}"}
        if np.isnan(self.predicted):
            del first["predicted"]
        doubts = {"doubts": f"\n{'':11}".join(self.doubts)} if self.doubts else {}
        return first | rows | {"method": self.method} | doubts


@pytree
class LoggedResult(SolveResult):
    """A `SolveResult` whose value is an estimate from held-out transitions.

    Attributes:
        thin: Marks the logged rows near which some action was hardly tried, so that the policy
            may miss a better one. `policy.coverage(observation)` gives the counts anywhere.

    Examples:
        >>> rng = np.random.default_rng(0)
        >>> places, pushes = rng.uniform(-3, 3, 2000), rng.integers(-1, 2, 2000)
        >>> after, ended = np.clip(places + pushes, -3, 3), np.zeros(2000, bool)
        >>> log = places, pushes, -abs(after), after, ended
        >>> result = rr.solve_logged(key, *log, discount=0.5, width=12)
        >>> result.thin.shape, bool(result.ok)
        ((2000,), False)
    """

    thin: Bool[Array, " n"]

    __repr__ = Certificate.__repr__

    def _rows(self) -> dict[str, str]:
        rows, share = super()._rows(), np.mean(np.asarray(self.thin))
        rows["value"] += ", estimated on held-out transitions"
        return rows | {"thin": f"{share:.1%} of the logged states have an action hardly tried"}


for _saved in (Certificate, SolveResult, LoggedResult):
    register(_saved, f"rr.{_saved.__name__}")
