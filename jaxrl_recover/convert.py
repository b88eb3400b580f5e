"""Networks to and from Flax, Equinox, scikit-learn and PyTorch, each imported only when needed.

One hidden layer is a `Network`, and two are a `DeepNetwork`. Weights are copied and keep their
float type, except that half precision becomes float32. With one output, ours return (n,) where
Flax, Equinox and PyTorch return (n, 1). Those three take columns by position, in the order of
`network.columns`.
"""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jaxtyping import Array, Shaped

from jaxrl_recover.inputs import Columns, as_numbers, working_dtype
from jaxrl_recover.networks.activations import (
    Activation,
    ActivationLike,
    Smooth,
    as_activation,
    leaky_relu,
)
from jaxrl_recover.networks.model import DeepNetwork, Network

__all__ = [
    "from_equinox",
    "from_flax",
    "from_sklearn",
    "from_torch",
    "to_equinox",
    "to_flax",
    "to_linen",
    "to_sklearn",
    "to_torch",
]

AnyNetwork: TypeAlias = Network | DeepNetwork

_SKLEARN_ACTIVATIONS = {"relu": "relu", "tanh": "tanh", "logistic": "sigmoid"}
# Each of ours, with the class in `torch.nn` and the settings under which the two are equal.
_TORCH_ACTIVATIONS: tuple[tuple[Any, str, dict[str, Any]], ...] = (
    ("relu", "ReLU", {}),
    ("tanh", "Tanh", {}),
    ("sigmoid", "Sigmoid", {}),
    ("silu", "SiLU", {}),
    ("gelu", "GELU", {"approximate": "tanh"}),
    ("gelu_exact", "GELU", {"approximate": "none"}),
    # PyTorch's is linear above the threshold. That is off by 2e-9 at its default of 20.
    ("softplus", "Softplus", {"beta": 1, "threshold": 40}),
    ("softplus", "Softplus", {"beta": 1, "threshold": 20}),
    (jax.nn.elu, "ELU", {"alpha": 1}),
    (jax.nn.selu, "SELU", {}),
    (jax.nn.mish, "Mish", {}),
)


class _Layer(NamedTuple):
    """The map x -> x @ kernel + bias. The bias may be None."""

    kernel: Shaped[Array, "inputs outputs"] | Any
    bias: Shaped[Array, " outputs"] | Any


def from_flax(
    model: Any, activation: ActivationLike | None = None, *, layers: Sequence[str] | None = None
) -> AnyNetwork:
    """Convert a Flax network: an NNX module, a bound Linen module, or Linen's variables.

    A `Sequential` shows its activation, and its dropout is left out. Anything else shows only its
    weights, and is taken to be dense layers with `activation` between them and none at the end.

    Args:
        model: The module, or its variables with or without the outer "params".
        activation: As for `TwoLayer`. Flax's `gelu` is "gelu".
        layers: The dense layers' names from input to output, such as `["torso/Dense_0", "value"]`.
            Give them if the model has other weights too, or the shapes fit in several orders.

    Examples:
        >>> from flax import linen
        >>> module = linen.Sequential([linen.Dense(8), linen.tanh, linen.Dense(1)])
        >>> variables = module.init(key, jnp.ones(3))
        >>> rr.convert.from_flax(variables, "tanh").w.shape
        (8, 3)
    """
    from flax import linen, nnx

    def params(model: Any) -> Mapping[Any, Any]:
        if isinstance(model, nnx.Module):
            return nnx.to_pure_dict(nnx.state(model, nnx.Param))
        if isinstance(model, linen.Module) and model.scope is not None:
            model = model.variables
        if not isinstance(model, Mapping):
            raise TypeError(
                "model must be an NNX module, Linen's variables or module.bind(variables); "
                f"got {type(model).__name__}"
            )
        return model.get("params", model)

    if isinstance(model, linen.Sequential | nnx.Sequential) and layers is None:
        steps = [step for step in model.layers if not isinstance(step, linen.Dropout | nnx.Dropout)]
        between = _activations(steps, (linen.Dense, nnx.Linear))
        model, activation = (
            dict(enumerate(map(params, steps[::2]))),
            activation or _the_same(between),
        )
    weights = _flattened(params(model))
    return _network(_dense_layers(weights, "/", "kernel", layers), activation)


def to_flax(network: AnyNetwork) -> Any:
    """Return the network as a `flax.nnx.Sequential`. `to_linen` gives Flax's older form.

    Examples:
        >>> module = rr.convert.to_flax(rr.Network([1, -1], [[1, 0], [0, 2]]))
        >>> module(jnp.array([3.0, 1.0])).tolist()
        [1.0]
    """
    from flax import nnx

    def linear(layer: _Layer) -> nnx.Linear:
        kernel, bias = layer
        options: dict[str, Any] = {"use_bias": bias is not None, "param_dtype": kernel.dtype}
        made = nnx.eval_shape(lambda: nnx.Linear(*kernel.shape, **options, rngs=nnx.Rngs(0)))
        made.kernel = nnx.Param(kernel)
        if bias is not None:
            made.bias = nnx.Param(bias)
        return made

    return nnx.Sequential(*_joined([*map(linear, _layers(network))], _function(network)))


def to_linen(network: AnyNetwork) -> tuple[Any, dict[str, Any]]:
    """Return the network as a `flax.linen.Sequential` and its variables.

    Examples:
        >>> module, variables = rr.convert.to_linen(rr.Network([1, -1], [[1, 0], [0, 2]]))
        >>> module.apply(variables, jnp.array([3.0, 1.0])).tolist()
        [1.0]
    """
    from flax import linen

    dense, params = [], {}
    for index, (kernel, bias) in enumerate(_layers(network)):
        dense.append(linen.Dense(kernel.shape[1], bias is not None, param_dtype=kernel.dtype))
        params[f"layers_{2 * index}"] = {"kernel": kernel} | (
            {} if bias is None else {"bias": bias}
        )
    return linen.Sequential(_joined(dense, _function(network))), {"params": params}


def from_equinox(model: Any) -> AnyNetwork:
    """Convert an `equinox.nn.MLP`, or a `Sequential` of `Linear` and `Lambda` layers.

    Examples:
        >>> import equinox as eqx
        >>> mlp = eqx.nn.MLP(3, "scalar", 8, depth=1, key=key)
        >>> rr.convert.from_equinox(mlp).w.shape
        (8, 3)
    """
    from equinox import nn

    if isinstance(model, nn.Sequential):
        steps = [step for step in model.layers if not isinstance(step, nn.Dropout | nn.Identity)]
        between = [getattr(step, "fn", step) for step in _activations(steps, nn.Linear)]
        linears, activation = steps[::2], _the_same(between)
    elif isinstance(model, nn.MLP):
        if jax.make_jaxpr(model.final_activation)(0.0).eqns:
            raise ValueError("the MLP has a final_activation, and our last layer is linear")
        linears, activation = list(model.layers), model.activation
    else:
        raise TypeError(f"model must be an MLP or a Sequential, got {type(model).__name__}")
    return _network([_Layer(step.weight.T, step.bias) for step in linears], activation)


def to_equinox(network: AnyNetwork) -> Any:
    """Return the network as an `equinox.nn.Sequential`, which takes one input at a time.

    Examples:
        >>> module = rr.convert.to_equinox(rr.Network([1, -1], [[1, 0], [0, 2]]))
        >>> module(jnp.array([3.0, 1.0])).tolist()
        [1.0]
    """
    import equinox as eqx

    def linear(layer: _Layer) -> eqx.nn.Linear:
        kernel, bias = layer
        blank = eqx.filter_eval_shape(
            eqx.nn.Linear, *kernel.shape, use_bias=bias is not None, key=jax.random.key(0)
        )
        return jax.tree.unflatten(jax.tree.structure(blank), jax.tree.leaves((kernel.T, bias)))

    linears = [*map(linear, _layers(network))]
    return eqx.nn.Sequential(_joined(linears, eqx.nn.Lambda(_function(network))))


def from_sklearn(model: Any) -> AnyNetwork:
    """Convert a fitted `MLPRegressor`. The names of its features become `columns`.

    An `MLPClassifier` gives its logits, and a regressor with `loss="poisson"` the logarithm of its
    predictions. A `Pipeline` is refused: convert `pipeline[-1]`, and call the result on
    `pipeline[:-1].transform(x)`.

    Examples:
        >>> from sklearn.neural_network import MLPRegressor
        >>> x = np.eye(3)
        >>> trained = MLPRegressor(hidden_layer_sizes=(8,)).partial_fit(x, [1, 2, 3])
        >>> np.allclose(rr.convert.from_sklearn(trained)(x), trained.predict(x), atol=1e-5)
        True
    """
    from sklearn.neural_network import MLPClassifier, MLPRegressor
    from sklearn.pipeline import Pipeline
    from sklearn.utils.validation import check_is_fitted

    if isinstance(model, Pipeline):
        raise TypeError(
            "a Pipeline is more than a network. Convert pipeline[-1], and call the result on "
            "pipeline[:-1].transform(x)."
        )
    if not isinstance(model, MLPRegressor | MLPClassifier):
        raise TypeError(
            f"model must be an MLPRegressor or an MLPClassifier, got {type(model).__name__}"
        )
    check_is_fitted(model)
    if model.activation not in _SKLEARN_ACTIVATIONS:
        raise ValueError(f"with activation={model.activation!r} the model is linear, not a network")
    names = getattr(model, "feature_names_in_", None)
    return _network(
        [*map(_Layer, model.coefs_, model.intercepts_)],
        _SKLEARN_ACTIVATIONS[model.activation],
        None if names is None else tuple(map(str, names)),
    )


def to_sklearn(network: AnyNetwork) -> Any:
    """Return the network as a fitted `MLPRegressor`, which `partial_fit` can train further.

    Its activation must be "relu", "tanh" or "sigmoid". Missing biases become zeros, and `columns`
    become `feature_names_in_`.

    Examples:
        >>> rr.convert.to_sklearn(rr.Network([1, -1], [[1, 0], [0, 2]])).predict([[3, 1]]).tolist()
        [1.0]
    """
    from sklearn.neural_network import MLPRegressor

    layers = _layers(network)
    names = {as_activation(ours): theirs for theirs, ours in _SKLEARN_ACTIVATIONS.items()}
    if network.act not in names:
        raise ValueError(f"scikit-learn has no {network.act}, only {', '.join(map(str, names))}")
    *hidden, outputs = (layer.kernel.shape[1] for layer in layers)
    model = MLPRegressor(hidden_layer_sizes=tuple(hidden), activation=names[network.act])
    model.coefs_ = [np.array(layer.kernel) for layer in layers]
    model.intercepts_ = [np.array(_bias_or_zeros(layer)) for layer in layers]
    model.n_features_in_, model.n_outputs_ = network.w.shape[1], outputs
    model.n_layers_, model.out_activation_ = len(layers) + 1, "identity"
    model.n_iter_, model.t_, model.loss_curve_, model.best_loss_ = 0, 0, [], np.inf
    if network.columns is not None:
        model.feature_names_in_ = np.array(network.columns, object)
    return model


def from_torch(
    model: Any, activation: ActivationLike | None = None, *, layers: Sequence[str] | None = None
) -> AnyNetwork:
    """Convert a PyTorch module, or its state dict. A dict of NumPy arrays needs no PyTorch.

    A `Sequential` shows its activation, and its dropout is left out. Anything else shows only its
    weights, and is taken to be linear layers with `activation` between them and none at the end.

    Args:
        model: The module or the state dict.
        activation: As for `TwoLayer`, or a module such as `torch.nn.GELU()`. That one is
            "gelu_exact". The name "gelu" is refused, since it means another function in JAX.
        layers: The linear layers' names from input to output, such as `["torso.0", "value"]`.
            Give them if the model has other weights too, or the shapes fit in several orders.

    Examples:
        >>> state = {"0.weight": np.eye(2), "0.bias": np.zeros(2), "2.weight": np.ones((1, 2))}
        >>> float(rr.convert.from_torch(state, "relu")([3, -1]))
        3.0
    """
    if isinstance(activation, str) and activation == "gelu":
        raise ValueError(
            'activation="gelu" is ambiguous here. Give "gelu_exact" for torch.nn.GELU(), or '
            'jax.nn.gelu for torch.nn.GELU("tanh").'
        )
    if hasattr(activation, "state_dict"):
        activation = _from_torch_activation(activation)
    if hasattr(model, "state_dict"):
        from torch import nn

        if isinstance(model, nn.Sequential) and layers is None:
            steps = [part for part in model if not isinstance(part, nn.Dropout | nn.Identity)]
            between = _activations(steps, nn.Linear)
            activation = activation or _the_same([*map(_from_torch_activation, between)])
            named = model.named_modules(remove_duplicate=False)
            layers = [name for name, part in named if isinstance(part, nn.Linear)]
        model = model.state_dict()
    if not isinstance(model, Mapping):
        raise TypeError(f"model must be a module or a state dict, got {type(model).__name__}")
    weights = {name: _from_tensor(part) for name, part in model.items()}
    return _network(_dense_layers(weights, ".", "weight", layers), activation)


def to_torch(network: AnyNetwork) -> Any:
    """Return the network as a `torch.nn.Sequential` on the CPU.

    Examples:
        >>> rr.convert.to_torch(rr.Network([1, -1], np.eye(2)))[1]  # doctest: +SKIP
        ReLU()
    """
    import torch

    def linear(layer: _Layer) -> torch.nn.Linear:
        kernel, bias = layer
        # On the "meta" device it draws no random numbers, so the user's seeds are undisturbed.
        made = torch.nn.Linear(*kernel.shape, bias=bias is not None, device="meta")
        made.weight = torch.nn.Parameter(torch.from_numpy(np.array(kernel.T)))
        if bias is not None:
            made.bias = torch.nn.Parameter(torch.from_numpy(np.array(bias)))
        return made

    linears = [*map(linear, _layers(network))]
    name, settings = _to_torch_activation(network.act)
    return torch.nn.Sequential(*_joined(linears, getattr(torch.nn, name)(**settings)))


def _from_tensor(value: Any) -> Any:
    if not hasattr(value, "detach"):
        return value
    # NumPy has no bfloat16.
    return (value.float() if value.element_size() < 4 else value).numpy(force=True)


def _from_torch_activation(module: Any) -> Any:
    from torch import nn

    if type(module) is nn.LeakyReLU:
        return leaky_relu(module.negative_slope)
    for ours, name, settings in _TORCH_ACTIVATIONS:
        if type(module) is getattr(nn, name) and settings.items() <= vars(module).items():
            return ours
    raise ValueError(f"{module} is not a known activation. Give it in JAX, as activation=.")


def _to_torch_activation(activation: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(activation, Activation) and activation.degree == 1 and activation.leak:
        return "LeakyReLU", {"negative_slope": float(activation.leak)}
    for ours, name, settings in _TORCH_ACTIVATIONS:
        if as_activation(ours) == activation:
            return name, settings
    raise ValueError(f"no module of torch.nn is known to equal the activation {activation}")


def _activations(steps: Sequence[Any], dense: type | tuple[type, ...]) -> Sequence[Any]:
    """Return the steps between a `Sequential`'s dense layers, with which they must alternate."""
    if [isinstance(step, dense) for step in steps] != [True, False] * (len(steps) // 2) + [True]:
        names = ", ".join(getattr(step, "__name__", type(step).__name__) for step in steps)
        raise ValueError(
            "a Sequential must start and end with a dense layer, and have one activation between "
            f"each two; got {names}"
        )
    _check_depth(len(steps) // 2)
    return steps[1::2]


def _the_same(activations: Sequence[Any]) -> Any:
    """Return the one activation that all the hidden layers share."""
    first, last = (as_activation(activations[index]) for index in (0, -1))
    if first != last:
        raise ValueError(f"the hidden layers must have one activation, got {first} and {last}")
    return activations[0]


def _check_depth(hidden: int) -> None:
    if hidden not in (1, 2):
        raise ValueError(f"the network must have one or two hidden layers, got {max(hidden, 0)}")


def _flattened(tree: Mapping[Any, Any]) -> dict[str, Any]:
    """Return the arrays of nested dicts by their paths, such as "torso/Dense_0/kernel"."""
    flat: dict[str, Any] = {}
    for name, node in tree.items():
        if isinstance(node, Mapping):
            flat |= {f"{name}/{path}": leaf for path, leaf in _flattened(node).items()}
        else:  # Flax boxes a weight that has a partitioning.
            flat[str(name)] = getattr(node, "value", node)
    return flat


def _dense_layers(
    weights: Mapping[str, Any], separator: str, matrix: str, names: Sequence[str] | None
) -> list[_Layer]:
    """Return the layers from input to output. A "kernel" is (in, out), and a "weight" (out, in)."""
    found, others = {}, set(weights)
    for path, value in weights.items():
        if path.rpartition(separator)[2] == matrix and np.ndim(value) == 2:
            kernel, bias = as_numbers(path, value), path.removesuffix(matrix) + "bias"
            layer = _Layer(kernel if matrix == "kernel" else kernel.T, weights.get(bias))
            found[path.rpartition(separator)[0]] = layer
            others -= {path, bias}
    if names is None:
        if others:
            raise ValueError(
                f"the model holds {sorted(others)!s:.200}, which belong to no dense layer. "
                f"To leave them out, give layers= from {list(found)}."
            )
        _check_depth(len(found) - 1)
        names = _order(found)
    if isinstance(names, str) or not set(names) <= set(found):
        raise ValueError(f"layers must be a list of names from {list(found)}, got {names!r}")
    return [found[name] for name in names]


def _order(layers: Mapping[str, _Layer]) -> Sequence[str]:
    """Return the layers' names from input to output, by their numbers or else their shapes.

    Their order in a dict shows nothing: JAX sorts its keys, and Linen numbers layers as built.
    """
    # Only a Sequential's names, such as "2" or "layers_2", show the order of the calls.
    places = {name: re.fullmatch(r"(?:layers[_/])?(\d+)", name) for name in layers}
    numbers = {name: int(place[1]) for name, place in places.items() if place}
    if len(numbers) == len(layers):
        return sorted(layers, key=numbers.__getitem__)
    orders = [
        order
        for order in itertools.permutations(layers)
        if _chain([layers[name] for name in order])
    ]
    if len(orders) != 1:
        shapes = {name: layer.kernel.shape for name, layer in layers.items()}
        raise ValueError(
            f"layers of (inputs, outputs) {shapes} fit together in {len(orders)} orders. "
            "Give their names from input to output, as layers=."
        )
    return orders[0]


def _chain(layers: Sequence[_Layer]) -> bool:
    """Return whether each layer takes as many inputs as the one before it gives."""
    return all(a.kernel.shape[1:] == b.kernel.shape[:1] for a, b in itertools.pairwise(layers))


def _network(
    layers: Sequence[_Layer], activation: Any, columns: Columns | None = None
) -> AnyNetwork:
    """Return our network with copies of these layers' weights."""
    _check_depth(len(layers) - 1)
    if not _chain(layers):
        shapes = [layer.kernel.shape for layer in layers]
        raise ValueError(f"layers of (inputs, outputs) {shapes} do not fit together")
    if activation is None:
        raise TypeError('weights do not show the activation: give one, such as activation="relu"')
    dtype = working_dtype(*(layer.kernel.dtype for layer in layers))

    # JAX may share a NumPy array's memory, which further training would change. `astype` copies.
    def copied(part: Any) -> Any:
        return None if part is None else as_numbers("a weight", part).astype(dtype)

    *first, hidden, last = (_Layer(*map(copied, layer)) for layer in layers)
    parts = last.kernel, hidden.kernel.T, hidden.bias, last.bias, activation
    if not first:
        return Network(*parts, columns=columns)
    top = Network(*parts)
    return DeepNetwork(first[0].kernel.T, _bias_or_zeros(first[0]), top, columns=columns)


def _layers(network: AnyNetwork) -> list[_Layer]:
    """Return the dense layers of one of our networks, from input to output."""
    if not isinstance(network, Network | DeepNetwork):
        raise TypeError(
            "network must be a Network or a DeepNetwork, such as fit.model; "
            f"got {type(network).__name__}"
        )
    if network.w.ndim != 2:
        raise ValueError("network is a batch of networks: convert one at a time")
    first = _Layer(network.w.T, network.b)
    if isinstance(network, DeepNetwork):
        return [first, *_layers(network.top)]
    offset = None if network.c is None else network.c.reshape(-1)
    return [first, _Layer(network.v.reshape(len(network.w), -1), offset)]


def _function(network: AnyNetwork) -> Callable[[jax.Array], jax.Array]:
    """Return the activation, as JAX's own function if it has a name there."""
    if network.act == as_activation("relu"):
        return jax.nn.relu
    return network.act.function if type(network.act) is Smooth else network.act


def _bias_or_zeros(layer: _Layer) -> Any:
    kernel, bias = layer
    return np.zeros(kernel.shape[1], kernel.dtype) if bias is None else bias


def _joined(layers: Sequence[Any], activation: Any) -> list[Any]:
    """Return the layers with the activation between each two."""
    return [step for layer in layers for step in (activation, layer)][1:]
