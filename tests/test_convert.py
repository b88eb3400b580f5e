import subprocess
import sys

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest
from flax import linen, nnx
from sklearn.exceptions import NotFittedError
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxrl_recover as rr
from jaxrl_recover import convert
from tests.support import KEY, gaussian, predict, random_network

X = gaussian(0, 7, 3)
NETWORKS = {
    "one output": random_network(0, 3, 4, "tanh"),
    "no biases": random_network(1, 3, 4, "relu", bias=False),
    "as many outputs as inputs": random_network(2, 3, 4, "sigmoid", outputs=3),
    "two hidden layers": random_network(3, 3, (4, 4), "relu"),
}
each_network = pytest.mark.parametrize("network", NETWORKS.values(), ids=NETWORKS)


def assert_agree(network, theirs, tolerance=1e-12):
    ours = network(X)
    np.testing.assert_allclose(ours, np.asarray(theirs).reshape(ours.shape), atol=tolerance, rtol=0)


def assert_same(found, network):
    assert jax.tree.structure(found) == jax.tree.structure(network)
    jax.tree.map(np.testing.assert_array_equal, *map(jax.tree.leaves, (found, network)))


def state_dict(*sizes, names=("0", "2", "4", "6"), dtype=float):
    state = {}
    for seed, (name, inputs, outputs) in enumerate(zip(names, sizes, sizes[1:], strict=False)):
        state[f"{name}.weight"] = gaussian(seed, outputs, inputs).astype(dtype)
        state[f"{name}.bias"] = gaussian(seed + 9, outputs).astype(dtype)
    return state


@pytest.mark.slow
def test_no_other_library_is_imported_before_it_is_needed():
    code = "import sys, numpy as np, jaxrl_recover.convert as convert; "
    code += "convert.from_torch({'0.weight': np.eye(2), '2.weight': np.eye(2)}, 'relu'); "
    code += "assert not {'flax', 'equinox', 'sklearn', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@each_network
def test_flax_and_equinox_predict_the_same_and_give_the_network_back(network):
    module, (older, variables) = convert.to_flax(network), convert.to_linen(network)
    sequential = convert.to_equinox(network)
    for theirs in (module(X), older.apply(variables, X), jax.vmap(sequential)(X)):
        assert_agree(network, theirs)
    assert_same(convert.from_flax(module), network)
    assert_same(convert.from_flax(older.bind(variables)), network)
    assert_same(convert.from_equinox(sequential), network)


def test_linen_layers_are_ordered_by_shape_and_not_by_name():
    class Nested(linen.Module):
        @linen.compact
        def __call__(self, x):  # The output layer is built first, so it is Dense_0.
            boxed = linen.with_partitioning(linen.initializers.ones, (None, None))
            return linen.Dense(1, kernel_init=boxed)(linen.gelu(linen.Dense(4, use_bias=False)(x)))

    variables = jax.jit(Nested().init)(KEY, X)
    network = convert.from_flax(variables, "gelu")
    assert network.w.dtype == np.float32 and network.b is None
    assert_agree(network, Nested().apply(variables, X))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (nnx.gelu, "gelu"),
        (lambda z: nnx.gelu(z, approximate=False), "gelu_exact"),
        (nnx.leaky_relu, rr.leaky_relu(0.01)),
        (nnx.elu, jax.nn.elu),
    ],
)
def test_a_sequential_shows_its_activation(theirs, ours):
    first, _, last = convert.to_flax(NETWORKS["one output"]).layers
    module = nnx.Sequential(first, theirs, last)
    network = convert.from_flax(module)
    assert network.act == rr.TwoLayer(4, ours).act
    assert_agree(network, module(X))
    assert_agree(network, convert.to_flax(network)(X))


def test_an_nnx_module_gives_the_layers_that_are_named():
    class ActorCritic(nnx.Module):
        def __init__(self):
            self.torso, _, self.value = convert.to_flax(NETWORKS["one output"]).layers
            self.actor = convert.to_flax(NETWORKS["as many outputs as inputs"]).layers[2]

    found = convert.from_flax(ActorCritic(), "tanh", layers=["torso", "value"])
    assert_same(found, NETWORKS["one output"])


def test_what_flax_does_beyond_a_network_is_refused():
    first, tanh, last = convert.to_flax(NETWORKS["one output"]).layers
    with pytest.raises(ValueError, match="start and end with a dense layer"):
        convert.from_flax(nnx.Sequential(first, tanh, last, nnx.tanh))
    with pytest.raises(ValueError, match="one activation, got 'tanh' and 'relu'"):
        convert.from_flax(nnx.Sequential(first, tanh, last, nnx.relu, last))
    with pytest.raises(TypeError, match="bind"):
        convert.from_flax(convert.to_linen(NETWORKS["one output"])[0])
    with_dropout = nnx.Sequential(first, tanh, nnx.Dropout(0.5), last)
    assert_same(convert.from_flax(with_dropout), NETWORKS["one output"])


def test_an_equinox_mlp():
    mlp = eqx.nn.MLP(3, "scalar", 4, 1, jax.nn.softplus, use_final_bias=False, key=KEY)
    assert_agree(convert.from_equinox(mlp), jax.vmap(mlp)(X))
    with pytest.raises(ValueError, match="final_activation"):
        convert.from_equinox(eqx.tree_at(lambda it: it.final_activation, mlp, jax.nn.tanh))


@each_network
def test_scikit_learn_predicts_the_same_and_trains_on(network):
    model = convert.to_sklearn(network)
    np.testing.assert_allclose(model.predict(X), predict(network, X), atol=1e-12)
    before = convert.from_sklearn(model)
    model.partial_fit(X, model.predict(X) + 1)
    assert_agree(before, predict(network, X))
    assert_agree(convert.from_sklearn(model), model.predict(X))
    assert 0 < np.abs(model.predict(X) - before(X)).max() < 0.2


def test_scikit_learn_keeps_the_names_of_columns():
    frame = pd.DataFrame(X, columns=["age", "mass", "height"])
    model = MLPRegressor(hidden_layer_sizes=(4,), random_state=0).partial_fit(frame, X[:, 0])
    network = convert.from_sklearn(model)
    np.testing.assert_allclose(network(frame[["mass", "height", "age"]]), model.predict(frame))
    np.testing.assert_allclose(convert.to_sklearn(network).predict(frame), model.predict(frame))


def test_a_classifier_gives_its_logits():
    model = MLPClassifier((4,), random_state=0).partial_fit(X, np.arange(7) % 3, classes=range(3))
    logits = convert.from_sklearn(model)(X)
    np.testing.assert_allclose(jax.nn.softmax(logits), model.predict_proba(X))


def test_what_scikit_learn_cannot_give_or_take():
    with pytest.raises(TypeError, match=r"pipeline\[-1\]"):
        convert.from_sklearn(make_pipeline(StandardScaler(), MLPRegressor()))
    with pytest.raises(NotFittedError):
        convert.from_sklearn(MLPRegressor())
    with pytest.raises(ValueError, match="linear"):
        convert.from_sklearn(MLPRegressor(activation="identity").partial_fit(X, X[:, 0]))
    with pytest.raises(ValueError, match="no 'gelu', only 'relu', 'tanh', 'sigmoid'"):
        convert.to_sklearn(random_network(0, 3, 4, "gelu"))
    with pytest.raises(TypeError, match=r"such as fit\.model"):
        convert.to_sklearn(rr.TwoLayer(3))


@pytest.mark.parametrize(("outputs", "names"), [(1, ("z", "a")), (3, ("2", "10"))])
def test_a_state_dict_of_arrays(outputs, names):
    state = state_dict(3, 4, outputs, names=names)
    w, b, v, c = state.values()
    network = convert.from_torch(dict(sorted(state.items())), "tanh")
    assert_agree(network, np.tanh(X @ w.T + b) @ v.T + c)


def test_float_types():
    for given, kept in ((np.float16, np.float32), (np.float32, np.float32), (float, float)):
        network = convert.from_torch(state_dict(3, 4, 1, dtype=given), "relu")
        assert network.w.dtype == convert.to_sklearn(network).coefs_[0].dtype == kept
    with jax.enable_x64(False), pytest.warns(UserWarning, match="jax_enable_x64"):
        convert.from_torch(state_dict(3, 4, 1), "relu")


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (state_dict(3, 1), {}, "one or two hidden layers, got 0"),
        (state_dict(3, 4, 4, 4, 1), {}, "one or two hidden layers, got 3"),
        (state_dict(1, 4, 1, names="ab"), {}, "in 2 orders"),
        (state_dict(3, 4, 1) | {"1.weight": np.ones(4)}, {}, "1.weight.*no dense layer"),
        (state_dict(3, 4, 1), {"layers": ["0", "1"]}, r"names from \['0', '2'\]"),
        (state_dict(3, 4, 1), {"layers": ["2", "0"]}, "do not fit together"),
        (state_dict(3, 4, 1), {"activation": None}, "do not show the activation"),
        (state_dict(3, 4, 1), {"activation": "gelu"}, "gelu_exact"),
        ("model.pt", {}, "a module or a state dict"),
    ],
)
def test_weights_that_are_not_plainly_a_network_are_refused(state, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert.from_torch(state, **{"activation": "relu"} | options)


@each_network
def test_pytorch_predicts_the_same_and_gives_the_network_back(network):
    torch = pytest.importorskip("torch")
    module = convert.to_torch(network)
    assert_agree(network, module(torch.from_numpy(X)).detach())
    found = convert.from_torch(module)
    with torch.no_grad():
        module[0].weight += 1
    assert_same(found, network)


def test_pytorchs_activations():
    torch = pytest.importorskip("torch")
    nn, x = torch.nn, torch.from_numpy(X)
    first, _, last = convert.to_torch(NETWORKS["one output"])
    known = [nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.2), nn.LeakyReLU(-1), nn.Softplus()]
    for activation in [*known, nn.SiLU(), nn.ELU(), nn.SELU(), nn.Mish(), nn.ReLU(inplace=True)]:
        module = nn.Sequential(first, activation, nn.Dropout(), last).eval()
        network = convert.from_torch(module)
        assert_agree(network, module(x).detach())
        assert_agree(network, convert.to_torch(network)(x).detach())
        assert_same(convert.from_torch(module.state_dict(), activation), network)
    assert convert.from_torch(module.bfloat16()).w.dtype == np.float32
    with pytest.raises(ValueError, match="not a known activation"):
        convert.from_torch(nn.Sequential(first, nn.Softplus(beta=2), last))
    with pytest.raises(ValueError, match="'squared_relu'"):
        convert.to_torch(random_network(0, 3, 4, "squared_relu"))
