"""Random networks, and MDPs whose rewards are built backwards to make them the optimal Q."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.tree_util import Partial
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Float, Int, Real

from jaxrl_recover._jax import compiled, replace
from jaxrl_recover.actions import Finite
from jaxrl_recover.envs.problem import Problem, StochasticProblem, checked_action, start_at
from jaxrl_recover.inputs import FloatType, Scalar, as_count, as_dtype, as_key, check_positive
from jaxrl_recover.mdp.simulator import Policy, Simulator
from jaxrl_recover.networks.activations import ActivationLike
from jaxrl_recover.networks.family import TwoLayer
from jaxrl_recover.networks.model import Network
from jaxrl_recover.numerics.arrays import take, zeros_like_result

_TANH_STARTS = 16  # The start is the best of these.
_STATES, _ACTIONS = 6, 4  # Of `gap_mdp`.
_DRAWS = 64  # The most tries for an instance, or for one state's features.


def teacher(
    key: jax.Array,
    dim: int,
    width: int,
    *,
    kappa: float = 2.0,
    activation: ActivationLike = "relu",
    bias: bool = False,
    outputs: int | None = None,
    dtype: FloatType = None,
) -> Network:
    """Return the standard teacher of Zhong et al. (2017), with random signs v.

    w = U diag(linspace(1, kappa)) V^T, for random U and V with orthonormal columns. With
    `bias`, b and c are Gaussian, with deviations of half a row's length and 1. With `outputs`, v is
    standard Gaussian.

    Examples:
        >>> teacher = rr.envs.teacher(key, 4, 2)
        >>> teacher.w.shape, teacher(jnp.ones((80, 4))).shape
        ((2, 4), (80,))

    References:
        Zhong, Song, Jain, Bartlett and Dhillon, "Recovery Guarantees for One-hidden-layer Neural
        Networks" (2017).
    """
    dim, width, dtype = as_count("dim", dim), as_count("width", width), as_dtype(dtype)
    check_positive("kappa", kappa)
    left_key, right_key, sign_key, bias_key, offset_key = jax.random.split(as_key(key), 5)
    rank = min(dim, width)
    left = jax.random.orthogonal(left_key, width, dtype=dtype, m=rank)
    right = jax.random.orthogonal(right_key, dim, dtype=dtype, m=rank)
    w = jnp.matmul(left * jnp.linspace(1, kappa, rank, dtype=dtype), right.T, precision="highest")
    heads = () if outputs is None else (as_count("outputs", outputs),)
    v = (jax.random.normal if heads else jax.random.rademacher)(sign_key, (width, *heads), dtype)
    network = replace(Network(v, w, activation=activation), v=v)  # One output keeps its axis.
    if not bias:
        return network
    b = jax.random.normal(bias_key, (width,), dtype) * jnp.linalg.norm(w, axis=1) / 2
    return replace(network, b=b, c=jax.random.normal(offset_key, heads, dtype))


class _TanhModel(NamedTuple):
    networks: Network  # A stack of H: the optimal Q-functions.
    mixing: Float[Array, "d d"]  # F
    actions: Float[Array, "actions d"]


def tanh_mdp(
    key: jax.Array,
    dim: int = 8,
    width: int = 3,
    horizon: int = 5,
    *,
    num_actions: int = 8,
    activation: ActivationLike = "relu",
    bias: bool = False,
    dtype: FloatType = None,
) -> Problem:
    """Return an MDP with a few Gaussian actions, features x = s + a and next state tanh(F x).

    Each level has a standard teacher f_h, and the reward f_h(x) - max_a f_{h+1}(s' + a) makes
    it the optimal Q-function. The first unit of each is positive and the start is the best of
    several, so that the optimal return is not simply the 0 of all units being off.

    Examples:
        >>> problem = rr.envs.tanh_mdp(key, dim=6, horizon=3)
        >>> problem.family.width, problem.simulator.dim, problem.optimal_return.shape
        (3, 6, ())

    References:
        Huang et al. (2021), Algorithm 1.
    """
    family = TwoLayer(width, activation, bias)
    sizes = as_count("dim", dim), as_count("horizon", horizon), as_count("num_actions", num_actions)
    return _build_tanh(as_key(key), family, *sizes, as_dtype(dtype))


@compiled("family", "dim", "horizon", "num_actions", "dtype")
def _build_tanh(
    key: jax.Array, family: TwoLayer, dim: int, horizon: int, num_actions: int, dtype: DTypeLike
) -> Problem:
    network_key, mixing_key, action_key, start_key = jax.random.split(key, 4)

    def network(key: jax.Array) -> Network:
        drawn = teacher(
            key, dim, family.width, activation=family.activation, bias=family.bias, dtype=dtype
        )
        return replace(drawn, v=drawn.v.at[0].set(1))

    model = _TanhModel(
        jax.vmap(network)(jax.random.split(network_key, horizon)),
        jax.random.normal(mixing_key, (dim, dim), dtype) / dim**0.5,
        jax.random.normal(action_key, (num_actions, dim), dtype),
    )
    starts = jnp.tanh(jax.random.normal(start_key, (_TANH_STARTS, dim), dtype))
    values = _tanh_q(model, 0, starts[:, None], model.actions).max(axis=1)
    start = starts[jnp.argmax(values)]

    def myopic_step(state: jax.Array, h: jax.Array) -> tuple[jax.Array, jax.Array]:
        return _tanh_step(model, key, h, state, _act_myopically(model, h, state))[::-1]

    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Finite(model.actions),
        features=Partial(_tanh_features),
        step=Partial(_tanh_step, model),
        reset=start_at(start),
        locate=Partial(_tanh_locate, model.actions[0]),
        affine=True,
    )
    return Problem(
        simulator,
        family,
        q=Partial(_tanh_q, model),
        optimal_policy=Partial(_act_optimally, model),
        myopic_policy=Partial(_act_myopically, model),
        optimal_return=values.max(),
        myopic_return=jax.lax.scan(myopic_step, start, jnp.arange(horizon))[1].sum(),
    )


def _tanh_features(h: ArrayLike, state: jax.Array, action: jax.Array) -> jax.Array:
    return state + action


def _tanh_q(model: _TanhModel, h: ArrayLike, state: jax.Array, action: jax.Array) -> jax.Array:
    return take(model.networks, h)(state + action)


@compiled()
def _tanh_step(
    model: _TanhModel,
    key: jax.Array | None,
    h: jax.Array,
    state: Real[Array, " d"],
    action: Real[Array, " d"],
) -> tuple[Float[Array, ""], Float[Array, " d"]]:
    last = len(model.networks.v) - 1
    following = jnp.tanh(model.mixing @ (state + action))
    future = _tanh_q(model, jnp.minimum(h + 1, last), following, model.actions).max()
    return _tanh_q(model, h, state, action) - jnp.where(h < last, future, 0), following


def _tanh_locate(action: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    return x - action, action


def _act_optimally(model: _TanhModel, h: jax.Array, state: Real[Array, " d"]) -> Float[Array, " d"]:
    return model.actions[jnp.argmax(_tanh_q(model, h, state, model.actions))]


def _act_myopically(
    model: _TanhModel, h: jax.Array, state: Real[Array, " d"]
) -> Float[Array, " d"]:
    rewards, _ = jax.vmap(lambda action: _tanh_step(model, None, h, state, action))(model.actions)
    return model.actions[jnp.argmax(rewards)]


class GapState(NamedTuple):
    decision: Int[Array, ""]  # Which decision state, or -1 for a probe state.
    point: Float[Array, " d"]  # A probe state's features under every action.


class _GapModel(NamedTuple):
    networks: Network  # A stack of H: the optimal Q-functions.
    table: Float[Array, "H 6 4 d"]  # The decision states' features.
    logits: Float[Array, "6 d"]  # L
    later: Float[Array, "H 6"]  # V*_{h+1} of each decision state.


def gap_mdp(
    key: jax.Array,
    dim: int = 8,
    width: int = 3,
    horizon: int = 5,
    *,
    gap: float = 0.3,
    dtype: FloatType = None,
) -> StochasticProblem:
    """Return an MDP with six states and four actions, whose best beats the next by `gap`.

    Episodes start in a uniform decision state and move to state j with probability
    softmax(L x)_j. The reward f_h(x) - E[V*_{h+1}] makes a standard teacher f_h the optimal
    Q-function. `locate` gives probe states, which no episode reaches. The instance is redrawn
    until the myopic policy is not optimal, unless the horizon is 1. Algorithm 6 applies.

    Examples:
        >>> problem = rr.envs.gap_mdp(key, dim=6, horizon=3)
        >>> problem.family.width, problem.simulator.dim, problem.optimal_return.shape
        (3, 6, ())

    References:
        Huang et al. (2021), Algorithm 6.
    """
    sizes = as_count("dim", dim), as_count("width", width), as_count("horizon", horizon)
    check_positive("gap", gap, finite=True)
    return _build_gap(as_key(key), gap, *sizes, as_dtype(dtype))


@compiled("dim", "width", "horizon", "dtype")
def _build_gap(
    key: jax.Array, gap: Scalar, dim: int, width: int, horizon: int, dtype: DTypeLike
) -> StochasticProblem:
    gap = jnp.asarray(gap, dtype)

    def redraw(drawn: tuple[int, _GapModel | None]) -> tuple[int, _GapModel]:
        attempt_key = jax.random.fold_in(key, drawn[0])
        return drawn[0] + 1, _draw_gap_model(attempt_key, gap, dim, width, horizon, dtype)

    def too_easy(drawn: tuple[int, _GapModel]) -> jax.Array:
        optimal, myopic = _best_choices(drawn[1])
        return jnp.all(optimal == myopic) & (drawn[0] < _DRAWS)

    # In a model of zeros the myopic policy is optimal, so the loop makes the first draw too.
    _, model = jax.lax.while_loop(too_easy, redraw, zeros_like_result(redraw, (0, None)))
    optimal, myopic = (Partial(_look_up, choices) for choices in _best_choices(model))
    simulator = Simulator(
        horizon=horizon,
        dim=dim,
        actions=Finite(jnp.arange(_ACTIONS, dtype=jnp.int32)),
        features=Partial(_gap_features, model.table),
        step=Partial(_gap_step, model),
        reset=Partial(_gap_reset, jnp.zeros(dim, dtype)),
        locate=Partial(_gap_locate),
        stochastic=True,
    )
    return StochasticProblem(
        simulator,
        TwoLayer(width),
        q=Partial(_gap_q, model),
        optimal_policy=optimal,
        myopic_policy=myopic,
        optimal_return=take(model.networks, 0)(model.table[0]).max(axis=1).mean(),
        myopic_return=_policy_return(model, myopic),
        policy_return=Partial(_policy_return, model),
    )


def _draw_gap_model(
    key: jax.Array, gap: jax.Array, dim: int, width: int, horizon: int, dtype: DTypeLike
) -> _GapModel:
    level_key, logit_key = jax.random.split(key)

    def level(key: jax.Array) -> tuple[Network, jax.Array, jax.Array]:
        network_key, table_key = jax.random.split(key)
        network = teacher(network_key, dim, width, dtype=dtype)
        rows = jax.random.normal(table_key, (_STATES, _DRAWS, _ACTIONS, dim), dtype)
        values = jnp.sort(network(rows), axis=-1)
        margins = values[..., -1] - values[..., -2]
        # The first draw with a wide enough margin. Failing that, the best, scaled up.
        kept = jnp.arange(_STATES), jnp.argmax(jnp.minimum(margins, gap), axis=1)
        stretch = jnp.where(margins[kept] < gap, 1.001 * gap / margins[kept], 1)
        table = stretch[:, None, None] * rows[kept]
        return network, table, network(table).max(axis=1)

    networks, table, values = jax.lax.map(level, jax.random.split(level_key, horizon))
    logits = 2 * jax.random.normal(logit_key, (_STATES, dim), dtype) / dim**0.5
    return _GapModel(networks, table, logits, jnp.roll(values, -1, axis=0).at[-1].set(0))


def _outcome(
    model: _GapModel, h: ArrayLike, x: Float[Array, "*batch d"]
) -> tuple[Float[Array, "*batch"], Float[Array, "*batch 6"]]:
    """Return the reward and the chance of each next state, given the features."""
    chances = jax.nn.softmax(x @ model.logits.T)
    return take(model.networks, h)(x) - chances @ model.later[h], chances


def _best_choices(model: _GapModel) -> tuple[Int[Array, "H 6"], Int[Array, "H 6"]]:
    """Return the optimal and the myopic action of each level and decision state."""

    def on_level(h: jax.Array) -> tuple[jax.Array, jax.Array]:
        q, rewards = take(model.networks, h)(model.table[h]), _outcome(model, h, model.table[h])[0]
        return jnp.argmax(q, axis=1).astype(jnp.int32), jnp.argmax(rewards, 1).astype(jnp.int32)

    return jax.vmap(on_level)(jnp.arange(len(model.table)))


def _policy_return(model: _GapModel, policy: Policy) -> Float[Array, ""]:
    """Return a policy's value, by dynamic programming over the decision states."""
    indices = jnp.arange(_STATES, dtype=jnp.int32)
    states = GapState(indices, jnp.zeros_like(model.logits))

    def back(later: jax.Array, h: jax.Array) -> tuple[jax.Array, None]:
        actions = jax.vmap(lambda state: checked_action(policy, h, state, indices[0]))(states)
        x = jax.vmap(_gap_features, (None, None, 0, 0))(model.table, h, states, actions)
        rewards, chances = _outcome(model, h, x)
        return rewards + chances @ later, None

    levels = jnp.arange(len(model.table), dtype=jnp.int32)
    return jax.lax.scan(back, model.later[-1], levels, reverse=True)[0].mean()


def _gap_features(
    table: Float[Array, "H 6 4 d"], h: ArrayLike, state: GapState, action: ArrayLike
) -> Float[Array, " d"]:
    # What is not an action has NaN features, where indexing would take the nearest one's.
    listed = table[h, state.decision, jnp.asarray(action, jnp.int32)]
    valid = jnp.any(action == jnp.arange(_ACTIONS, dtype=jnp.result_type(action)))
    listed = jnp.where(valid, listed, jnp.nan)
    return jnp.where(state.decision < 0, state.point, listed)


@compiled()
def _gap_step(
    model: _GapModel, key: jax.Array, h: ArrayLike, state: GapState, action: jax.Array
) -> tuple[jax.Array, GapState]:
    reward, chances = _outcome(model, h, _gap_features(model.table, h, state, action))
    index = jax.random.choice(key, _STATES, p=chances).astype(jnp.int32)
    return reward, GapState(index, jnp.zeros_like(state.point))


def _gap_reset(origin: jax.Array, key: jax.Array) -> GapState:
    return GapState(jax.random.randint(key, (), 0, _STATES, jnp.int32), origin)


def _gap_locate(h: ArrayLike, x: jax.Array) -> tuple[GapState, jax.Array]:
    return GapState(jnp.int32(-1), x), jnp.int32(0)


def _gap_q(model: _GapModel, h: ArrayLike, state: GapState, action: ArrayLike) -> jax.Array:
    return take(model.networks, h)(_gap_features(model.table, h, state, action))


def _look_up(choices: jax.Array, h: ArrayLike, state: GapState) -> jax.Array:
    return choices[h, state.decision]
