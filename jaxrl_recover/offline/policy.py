"""The policy that `solve_logged` returns, and what is saved of it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxrl_recover._jax import compiled, pytree, static
from jaxrl_recover.actions import Finite
from jaxrl_recover.inputs import Columns, Numbers, check_aligned, column_names, match_columns
from jaxrl_recover.mdp.answers import answer
from jaxrl_recover.mdp.faults import Faults, is_broken, is_outside
from jaxrl_recover.mdp.layout import action_layout
from jaxrl_recover.mdp.reading import Batch, as_array, is_series, labels_of, read, read_numbers
from jaxrl_recover.mdp.simulator import State, as_level, conform
from jaxrl_recover.offline.behaviour import Behaviour
from jaxrl_recover.offline.coverage import LogCoverage, supports
from jaxrl_recover.solving.backward import schema
from jaxrl_recover.solving.backward.features import Features
from jaxrl_recover.solving.backward.values import Regressor
from jaxrl_recover.solving.policy import Reader
from jaxrl_recover.storage.files import CODECS, Codec, Fields

_RAREST = 0.02  # Of an even share. An action that the log takes less often is not supported.


class Pessimism(NamedTuple):
    """What is taken off the network's Q, by the cell of the coverage that a state is in."""

    stderr: Float[Array, " cells"]  # Of Q, for an action that the log always takes.
    unsupported: Float[Array, " cells"]  # What Q expects to gain after leaving the logged states.
    bounds: Float[Array, "2"]  # The lowest and highest return that the logged rewards allow.
    copies: Bool[Array, ""]  # No action counts as better than the log's usual one.

    def scores(
        self, q: Float[Array, "K n"], rarity: Float[Array, "K n"], cells: Int[Array, " n"]
    ) -> Float[Array, "K n"]:
        """Return a lower confidence bound on each action's Q, less a term that all share."""
        stderr = self.stderr[cells]
        scores = jnp.where(jnp.isinf(rarity), -jnp.inf, q - stderr * rarity)
        usual = jnp.max(q, axis=0, where=rarity == 0, initial=-jnp.inf)
        return jnp.where(self.copies & (rarity > 0), jnp.minimum(scores, usual - stderr), scores)


@pytree
class LoggedPolicy:
    """(h, observation) -> the supported action of the highest Q. It is the same for every h.

    It takes one observation or a batch, and a frame of one row is one observation. If it was
    learned from data frames, it reads frames, series and dicts by name. An observation that is
    not finite, and for `q` an action that the log lacks, raise `ValueError`. If traced, they give
    NaN, or for integer actions a value outside the set.
    """

    reader: Reader
    features: Features
    actions: Finite
    codes: Float[Array, "K c"]  # What the network sees of each action.
    network: Regressor
    support: LogCoverage
    behaviour: Behaviour | None  # None if the log took all actions alike.
    pessimism: Pessimism | None  # None in a file of version 2.
    columns: Columns | None = static()
    action_columns: Columns | None = static()

    horizon = None

    def __call__(self, h: int | jax.Array, observation: State) -> jax.Array:
        return answer(_act, self, as_level(h, None), self.read(observation)[1])

    def q(self, h: int | jax.Array, observation: State, action: Numbers) -> jax.Array:
        """Return the Q that the log supports, which is lowest for an action not tried nearby."""
        check_aligned(observation=observation, action=action)
        layout = action_layout(self.actions, self.reader.dtype)
        if self.action_columns is not None or column_names(action) is None:
            if not (self.action_columns and labels_of(action)):
                action = as_array("action", action)
            found, shape = _by_name("action", action, self.action_columns, layout.size)
            action = as_array("action", found).reshape(shape + layout.like.shape)
        return answer(_q, self, as_level(h, None), self.read(observation)[1], read(layout, action))

    def coverage(self, observation: State) -> Int[Array, "*batch K"]:
        """Return the count of nearby transitions with each of `actions.array`, or 0 far away."""
        return answer(_coverage, self, jnp.int32(0), self.read(observation)[1])

    def read(self, observation: State) -> tuple["LoggedPolicy", Batch]:
        """Return a user's observations, with the policy that takes them."""
        return self, _by_name("observation", observation, self.columns, self.reader.entries)

    def all_q(self, x: Float[Array, "inputs n"]) -> Float[Array, "K n"]:
        """Return the network's Q of every action in each state."""
        return jax.lax.map(lambda code: self.network(join_inputs(x, code[None]))[0], self.codes)

    def rarity(self, x: Float[Array, "inputs n"], cells: Int[Array, " n"]) -> Float[Array, "K n"]:
        """Return how many more standard errors each action's Q has than the usual action's.

        It is infinite for an action that the log does not support.
        """
        supported = supports(self.support.counts[cells].T)
        if self.behaviour is None:
            return jnp.where(supported, 0.0, jnp.inf).astype(x.dtype)
        chances = self.behaviour.chances(x)
        usual, supported = chances.max(axis=0), supported & (chances * len(chances) >= _RAREST)
        rarity = jnp.where(supported, chances**-0.5 - usual**-0.5, jnp.inf)
        return jnp.where(chances == usual, 0, rarity).astype(x.dtype)

    def scores(self, x: Float[Array, "inputs n"]) -> Float[Array, "K n"]:
        """Return each action's pessimistic Q. The policy takes the action with the highest."""
        cells = self.support.cells(x)[0]
        q, rarity = self.all_q(x), self.rarity(x, cells)
        return q - rarity if self.pessimism is None else self.pessimism.scores(q, rarity, cells)

    def input(self, h: jax.Array, observation: State) -> tuple[Float[Array, "inputs 1"], Faults]:
        """Return the features of one observation, and what is wrong with it."""
        batch = self.reader.one(observation)
        seen = self.reader.observations(h, batch)
        return self.features(seen), Faults(state=is_broken(batch, seen))


def _by_name(name: str, value: Any, columns: Columns | None, count: int) -> Batch:
    """Return rows of `count` numbers, in the order of `columns`."""
    if count == 1 and is_series(value) and (columns or [None])[0] not in labels_of(value):
        value = value.to_numpy()  # It is the one column, and not a row.
    matched = match_columns(name, value, columns)
    in_order = columns is not None and column_names(matched) is not None
    found = read_numbers(name, as_array(name, matched) if in_order else matched, count)
    if column_names(value) is not None and found.shape == (1,):
        return Batch(found.tree[0], ())
    return found


def join_inputs(
    x: Float[Array, "inputs n"], codes: Float[Array, "#n c"]
) -> Float[Array, "inputs+c n"]:
    """Return the network's inputs: the states, and under them the codes of 1 or n actions."""
    return jnp.vstack([x, jnp.broadcast_to(codes.T, (codes.shape[1], x.shape[1]))])


@compiled()
def _act(policy: LoggedPolicy, h: jax.Array, observation: State) -> tuple[jax.Array, Faults]:
    x, faults = policy.input(h, observation)
    action = policy.actions.array[policy.scores(x)[:, 0].argmax()]
    return faults.mark(action, policy.actions), faults


@compiled()
def _q(
    policy: LoggedPolicy, h: jax.Array, observation: State, action: Numbers
) -> tuple[jax.Array, Faults]:
    action = jnp.asarray(action)
    row = policy.actions.nearest(conform("action", action, policy.actions.array[0]))
    x, faults = policy.input(h, observation)
    faults = faults._replace(action=is_outside(policy.actions, action))
    if (pessimism := policy.pessimism) is None:
        return faults.mark(policy.all_q(x)[row, 0]), faults
    cells, far = policy.support.cells(x)
    value = jnp.where(far, -jnp.inf, policy.scores(x)[row] - pessimism.unsupported[cells])
    return faults.mark(jnp.clip(value[0], *pessimism.bounds)), faults


@compiled()
def _coverage(policy: LoggedPolicy, h: jax.Array, observation: State) -> tuple[jax.Array, Faults]:
    x, faults = policy.input(h, observation)
    return jnp.where(faults.state, 0, policy.support.nearby(x)[:, 0]), faults


def _to_fields(policy: LoggedPolicy) -> Fields:
    """Return what is saved. The names belong to the file format, as docs/saving.md lists."""
    behaviour, pessimism = policy.behaviour, policy.pessimism
    return {
        "reader": policy.reader,
        "features": schema.features_to_fields(policy.features),
        "actions": policy.actions,
        "codes": policy.codes,
        "network": schema.network_to_fields(policy.network),
        **policy.support._asdict(),
        "behaviour": behaviour
        and behaviour._asdict() | {"network": schema.network_to_fields(behaviour.network)},
        "pessimism": pessimism and pessimism._asdict(),
        "columns": policy.columns,
        "action_columns": policy.action_columns,
    }


def _from_fields(fields: Fields, _: object) -> LoggedPolicy:
    behaviour, pessimism = fields.get("behaviour"), fields.get("pessimism")
    return LoggedPolicy(
        reader=fields["reader"],
        features=schema.features_from_fields(fields["features"]),
        actions=fields["actions"],
        codes=fields["codes"],
        network=schema.network_from_fields(fields["network"]),
        support=LogCoverage(fields["anchors"], fields["reach"], fields["counts"]),
        behaviour=behaviour
        and Behaviour(**behaviour | {"network": schema.network_from_fields(behaviour["network"])}),
        pessimism=pessimism and Pessimism(**pessimism),
        columns=fields.get("columns"),
        action_columns=fields.get("action_columns"),
    )


CODECS["rr.LoggedPolicy"] = Codec(LoggedPolicy, _to_fields, _from_fields)
