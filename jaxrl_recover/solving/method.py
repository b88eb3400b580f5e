"""What `solve` asks of a method, and what passes between the two."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Float

from jaxrl_recover._jax import PyTree
from jaxrl_recover.mdp.simulator import Policy, Simulator


class Score(NamedTuple):
    """How a method's policy did on the episodes that compare policies.

    Attributes:
        mean: Its mean return.
        deviation: The standard deviation of its returns.
        gain: Its mean lead over the best earlier policy, or infinity if there was none.
        stderr: The standard error of `gain`.
    """

    mean: float
    deviation: float
    gain: float
    stderr: float


class MethodState(NamedTuple):
    """All that a method carries from one step to the next.

    Attributes:
        work: The method's own pytree. A checkpoint holds its leaves, so its structure must be the
            same after every step. The shapes may change.
        steps: The simulator steps that the method has taken since `init` was called.
        share: About how much of its work is done, from 0 to 1, for the progress bar.
        ready: The last step finished new policies, which `solve` should now compare with the best.
        preferred: The new policies come from better data than the method's earlier ones, so they
            replace those unless they are clearly worse.
        done: The method has nothing more to try.
        bounds: Independent samples, one a row. The first column's mean is an upper bound on the
            optimum, and the second's is the value of the policy that is `ready`. A third may count
            each sample's random keys, and a fourth give the largest size of a reward. A retry then
            gets the same keys, and is dropped if it has seen less. With None `solve` looks for a
            bound itself, and a string says why there can be none.
        doubt_flags: The method's own doubts, as in a result. With any, `solve` tries the next too.
        best: The best policy so far, from any method, or None. `solve` sets it.
        scores: A `Score` for each time that the method was `ready`. `solve` sets them.

    Examples:
        >>> rr.MethodState(work=jnp.zeros(3))._replace(steps=100, ready=True).done
        False
    """

    work: PyTree
    steps: int = 0
    share: float = 0.0
    ready: bool = False
    preferred: bool = False
    done: bool = False
    bounds: Float[np.ndarray, "samples columns"] | str | None = None
    best: Policy | None = None
    scores: tuple[Score, ...] = ()
    doubt_flags: int = 0


class SampleCoverage(NamedTuple):
    """What the samples of a method's own bound have seen. Zeros say that it is not known."""

    draws: float = 0.0
    largest_reward: float = 0.0

    @classmethod
    def of(cls, bounds: Float[np.ndarray, "samples columns"] | str | None) -> "SampleCoverage":
        """Read the optional columns of `MethodState.bounds`."""
        if not isinstance(bounds, np.ndarray):
            return cls()
        return cls(float(bounds[:, 2:3].sum()), float(bounds[:, 3:4].max(initial=0)))

    def includes(self, earlier: "SampleCoverage") -> bool:
        """Return whether there is no sign that an outcome of the earlier samples was missed.

        On the host the same keys may give other outcomes, so a larger sample can lack one.
        """
        return self.draws >= earlier.draws and 2 * self.largest_reward >= earlier.largest_reward


@runtime_checkable
class Method(Protocol):
    """A way to find policies: a frozen dataclass whose fields are its settings.

    `solve` calls `init` and then `step`, until the method is done, its policies stop improving,
    or time or budget ends. It compares, measures and saves the policies itself. If the dataclass
    has a field `budget`, `dtype` or `effort`, `solve` fills it in: with the steps that the method
    may take, the float type, and the number of earlier runs whose gap was too wide.

    Examples:
        >>> class Idle:
        ...     def init(self, key, sim, start):
        ...         return rr.MethodState(work=())
        ...     def step(self, key, sim, state):
        ...         return state._replace(ready=True, done=True)
        ...     def policies(self, sim, state):
        ...         return [lambda h, state: 0]
        >>> isinstance(Idle(), rr.Method)
        True
    """

    def init(self, key: jax.Array, sim: Simulator, start: Policy | None) -> MethodState:
        """Return the first state, which depends on the arguments alone, or raise `Unsuitable`."""

    def step(self, key: jax.Array, sim: Simulator, state: MethodState) -> MethodState:
        """Do about a second of work. The key is new at each step. It may raise `Unsuitable`."""

    def policies(self, sim: Simulator, state: MethodState) -> Sequence[Policy]:
        """Return the policies to compare: when `ready`, or what there is when time runs out."""


class Unsuitable(ValueError):
    """A method cannot serve this problem, so `solve` tries the next. The message says why.

    Attributes:
        steps: The simulator steps that the method took in all.
        least_budget: The budget with which it could, if that is all it lacks.

    Examples:
        >>> rr.Unsuitable("the actions are continuous").steps
        0
    """

    def __init__(self, message: str, steps: int = 0, least_budget: int | None = None) -> None:
        super().__init__(message)
        self.steps, self.least_budget = steps, least_budget


def nothing_to_solve() -> ValueError:
    """Return the error for a problem whose start states are all terminal."""
    return ValueError("every state that reset gives is terminal, so there is nothing to solve")


def setting_names(method: Any) -> list[str]:
    """Return the names of a method's settings, which are its fields if it is a dataclass."""
    if not dataclasses.is_dataclass(method):
        return []
    return [field.name for field in dataclasses.fields(method)]


def with_settings(method: Any, **settings: object) -> Method:
    """Return the method with those of the settings that it has, and that are not None."""
    names = setting_names(method)
    changes = {name: new for name, new in settings.items() if name in names and new is not None}
    return dataclasses.replace(method, **changes) if changes else method
