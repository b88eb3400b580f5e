"""`compare`: several policies on the same episodes, and their paired differences."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from jaxrl_recover._jax import is_traced, pytree, raises_host_errors, static
from jaxrl_recover.actions import ActionSet, Finite, Integers
from jaxrl_recover.inputs import as_count, as_key, common_dtype
from jaxrl_recover.mdp.evaluate import Value, check_and_play, format_value, value_of, whole_returns
from jaxrl_recover.mdp.frames import data_frame
from jaxrl_recover.mdp.simulator import Policy, Simulator, check_simulator
from jaxrl_recover.storage.files import register

if TYPE_CHECKING:
    from pandas import DataFrame

_QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95
_ALL_PAIRS = 5  # With more policies, only the best is printed against each other.


@pytree
class Comparison:
    """The returns of several policies on the same episodes. Print it for a summary.

    Attributes:
        names: The policies' names, in the order given.
        returns: Each policy's return in each episode.

    Examples:
        >>> found = rr.Comparison(("ours", "rule"), jnp.array([[1.0, 5, 9], [0, 3, 9]]))
        >>> print(found)
        3 episodes  value     5%  25%  50%  75%  95%
        ours        5 ± 2.3  1.4    3    5    7  8.6
        rule        4 ± 2.6  0.3  1.5    3    6  8.4
        <BLANKLINE>
        paired       difference  better  worse
        ours - rule  1 ± 0.58       67%     0%
    """

    names: tuple[str, ...] = static()
    returns: Float[Array, "*batch policies episodes"]

    @property
    def values(self) -> dict[str, Value]:
        """Return each policy's mean return and standard error, as `evaluate` gives them."""
        return {name: value_of(self._returns_of(name)) for name in self.names}

    def difference(self, first: str, second: str) -> Value:
        """Return how much more `first` earns than `second`, with the error of the paired sample."""
        return value_of(self._returns_of(first) - self._returns_of(second))

    def quantiles(self, shares: float | Sequence[float] = _QUANTILES) -> dict[str, jax.Array]:
        """Return these quantiles of each policy's returns. The shares are from 0 to 1."""
        if not is_traced(shares) and not np.all(np.abs(np.asarray(shares) - 0.5) <= 0.5):
            raise ValueError(f"shares must be from 0 to 1, got {shares}")
        at = jnp.asarray(shares, common_dtype(self.returns, 1.0))
        return {name: jnp.quantile(self._returns_of(name), at, axis=-1) for name in self.names}

    def frame(self) -> "DataFrame":
        """Return the returns, with a row for each episode and a column for each policy."""
        if is_traced(self) or self.returns.ndim != 2:
            raise ValueError("frame takes one comparison, outside jit and vmap")
        columns = dict(zip(self.names, np.asarray(self.returns), strict=True))
        return data_frame(columns).rename_axis("episode")

    def _returns_of(self, name: str) -> jax.Array:
        if str(name) not in self.names:
            raise KeyError(f"no policy is named {name!r}; there are {list(self.names)}")
        return self.returns[..., self.names.index(str(name)), :]

    def __repr__(self) -> str:
        if is_traced(self) or getattr(self.returns, "ndim", 0) != 2:
            return f"Comparison{self.names}"
        returns, values = dict(zip(self.names, np.asarray(self.returns), strict=True)), self.values
        rows = [[f"{self.returns.shape[1]:,} episodes", "value", *map("{:.0%}".format, _QUANTILES)]]
        for name, own in returns.items():
            quantiles = (f"{value:.5g}" for value in np.quantile(own, _QUANTILES))
            rows.append([name, format_value(values[name]), *quantiles])
        ranked = sorted(self.names, key=lambda name: -np.nan_to_num(values[name].mean, nan=-np.inf))
        most = None if len(ranked) <= _ALL_PAIRS else len(ranked) - 1
        pairs = [["paired", "difference", "better", "worse"]]
        for first, second in itertools.islice(itertools.combinations(ranked, 2), most):
            wins = returns[first] > returns[second], returns[first] < returns[second]
            shares = (f"{won.mean():.0%}" for won in wins)
            pairs.append(
                [f"{first} - {second}", format_value(self.difference(first, second), 4), *shares]
            )
        return "\n\n".join(_aligned(table) for table in (rows, pairs) if len(table) > 1)


@raises_host_errors
def compare(
    key: PRNGKeyArray, sim: Simulator, policies: Mapping[str, Policy | Any], episodes: int = 1000
) -> Comparison:
    """Run several policies on the same starts and noise, so that luck cancels in a difference.

    Each meets the episodes that `evaluate` and `simulate` give for this key. A policy that was
    made for other actions than the simulator's raises `ValueError`. It runs under `jit` and `vmap`.

    Args:
        key: A JAX random key.
        sim: Any simulator that `evaluate` takes.
        policies: By name. Each is (h, state) -> action, or a result that has a `policy`.
        episodes: For each policy.

    Examples:
        >>> problem = rr.envs.lqr(1, 1, 1, 1, horizon=2, start=[1])
        >>> policies = {"best": problem.optimal_policy, "rash": lambda h, state: -state}
        >>> found = rr.compare(key, problem.simulator, policies)
        >>> round(float(found.difference("best", "rash").mean), 3)
        0.5
    """
    check_simulator(sim)
    key, episodes = as_key(key), as_count("episodes", episodes)
    if not isinstance(policies, Mapping) or not policies:
        raise TypeError(
            'policies must be a dict by name, such as {"ours": result.policy, "rule": rule}; '
            f"got {policies!r:.200}"
        )
    named = {str(name): policy for name, policy in policies.items()}
    if len(named) < len(policies):
        raise ValueError(f"the policies' names must differ as text, got {list(policies)}")
    for name, policy in named.items():
        own = getattr(getattr(policy, "policy", policy), "action_set", None)
        _check_actions(name, own, sim.actions)
    returns = []
    for name, policy in named.items():
        try:
            returns.append(whole_returns(check_and_play(key, sim, policy, episodes)))
        except (TypeError, ValueError) as error:
            error.add_note(f"Raised while compare played {name!r}.")
            raise
    return Comparison(tuple(named), jnp.stack(returns))


def _check_actions(name: str, own: ActionSet | None, actions: ActionSet) -> None:
    if not isinstance(own, ActionSet) or is_traced((own, actions)) or _are_same(own, actions):
        return
    raise ValueError(
        f"the policies must share the simulator's actions, {_described(actions)}, but {name!r} was "
        f"made for {_described(own)}. Solve it for these. If all its actions are among them, you "
        "may give `lambda h, state: policy(h, state)` instead."
    )


def _are_same(first: ActionSet, second: ActionSet) -> bool:
    """Return whether two sets are equal, up to round-off, order and enumerated `Integers`."""

    def numbers(actions: ActionSet, other: ActionSet) -> tuple[type, list[Any]]:
        listed = isinstance(other, Finite) and len(other.array)
        if isinstance(actions, Finite) or (
            isinstance(actions, Integers) and actions.size == listed
        ):
            with jax.ensure_compile_time_eval():
                rows = actions.array if isinstance(actions, Finite) else actions.rows()
            return Finite, [np.unique(rows, axis=0)]
        return type(actions), _fields(actions)

    (kind, ours), (other, theirs) = numbers(first, second), numbers(second, first)
    return kind is other and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-6, atol=0)
        for a, b in zip(ours, theirs, strict=True)
    )


def _fields(actions: Any) -> list[np.ndarray]:
    return [
        np.asarray(getattr(actions, field.name))
        for field in dataclasses.fields(actions)
        if field.init
    ]


def _described(actions: ActionSet) -> str:
    texts = (np.array2string(array, separator=", ", threshold=12) for array in _fields(actions))
    return " ".join(f"{type(actions).__name__}({', '.join(texts)})".split())


def _aligned(rows: list[list[str]]) -> str:
    """Return a table as text, with its first two columns to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    sides = itertools.chain("<<", itertools.repeat(">"))
    pattern = "  ".join(f"{{:{side}{width}}}" for width, side in zip(widths, sides, strict=False))
    return "\n".join(pattern.format(*row) for row in rows)


register(Comparison, "rr.Comparison")
