"""Files that version 0.1.0 wrote must open, or resume, for good.

They are in tests/data/released, where write.py made them from the calls that are defined here.
"""

import hashlib
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import jaxrl_recover as rr
from tests.planning.drift import OPTIMUM, drift, step
from tests.storage.old_files import copy_of, resume

DATA = Path(__file__).parent / "data" / "released"
KEY = jax.random.key(0)

# A frozen stream, rounded so that every label is exact: a sweep knows its arguments by their bits.
X, FRESH = np.round(256 * np.random.RandomState(0).normal(size=(2, 200, 3))) / 256
NOISE = np.random.RandomState(1).normal(size=200) / 100
W = np.array([[1, 0.5, -1], [0.25, -1, 0.5]])
SCALES = np.array([1.0, 2.0, 3.0])


def network(x):
    return np.maximum(x @ W.T, 0) @ [1, -1]


def biased_network(x):
    return np.abs(x @ W.T + [0.5, -0.25]) @ [1, -1] + 2


def quadratic(x):
    return (x @ W.T) ** 2 @ [1, -1]


def powers(x):
    return (x @ W[0]) ** 2 - (x @ W[1]) ** 3


def ridge(x):
    return (x @ W[0]) ** 2 + x @ W[0] + 1


# The family, the truth, and how near to it a fit must be. A baseline promises nothing.
FITS = {
    "two_layer": (rr.TwoLayer(2), network, 1e-8),
    "two_layer_bias": (rr.TwoLayer(2, "abs", bias=True), biased_network, 1e-8),
    "low_rank": (rr.LowRank((2, 3)), powers, 1e-8),
    "ridge": (rr.Ridge(1, 2), ridge, 1e-8),
    "polynomial": (rr.Polynomial(2), quadratic, 1e-8),
    "noisy": (rr.Polynomial(2), quadratic, 0.05),
    "lifted": (rr.baselines.Lifted(2), quadratic, 1e-8),
    "random_features": (rr.baselines.RandomFeatures(5), network, np.inf),
    "adam_network": (rr.baselines.AdamNetwork(2, steps=20), network, np.inf),
}


def noisy_step(key, *arguments):
    reward, following = step(key, *arguments)
    return reward + 0.05 * jax.random.normal(key), following


def run(name):
    """A planner that waits for its `checkpoint`, its simulator, and the optimal return."""
    if name == "network":
        known = rr.envs.budget_mdp(KEY, 4, 2, 2)
        sim = known.simulator
        return partial(rr.plan, KEY, sim, known.family), sim, float(known.optimal_return)
    planner, sim = {
        "linear": (rr.plan, drift()),
        "online": (partial(rr.plan_online, explore_prefix=True), drift()),
        "epsilon": (
            partial(rr.plan, epsilon=0.5, budget=100_000),
            drift(step=noisy_step, stochastic=True),
        ),
    }[name]
    return partial(planner, KEY, sim, rr.Polynomial(1, homogeneous=True)), sim, OPTIMUM


def square(key, scale):
    return {"ok": jnp.isfinite(scale), "square": scale**2}


def sweep(name, **options):
    if name == "own":
        return rr.sweep(KEY, square, SCALES, chunk=1, **options)
    family, truth, _ = FITS[name]
    xs, ys = np.stack([X] * len(SCALES)), np.outer(SCALES, truth(X))
    return rr.sweep(KEY, rr.recover, family, xs, ys, chunk=1, **options)


def marked_copy(name, folder, section, leaf, rows, mark):
    """The file in its own format, with a mark on finished work that a fresh start would lack."""
    with safetensors.safe_open(DATA / f"{name}.safetensors", "numpy") as file:
        metadata = file.metadata()
    arrays = safetensors.numpy.load_file(DATA / f"{name}.safetensors")
    arrays[json.loads(metadata["tree"])["dict"][section]["dict"][leaf]["array"]][rows] = mark
    digest = hashlib.sha256(metadata["tree"].encode())
    for number, array in sorted(arrays.items()):
        digest.update(f"{number}{array.dtype.name}{array.shape}".encode() + array.tobytes())
    safetensors.numpy.save_file(arrays, folder / name, metadata | {"sha256": digest.hexdigest()})
    return folder / name


def assert_optimal(plan, sim, optimum):
    assert plan.ok
    value = rr.evaluate(KEY, sim, plan.policy, episodes=100)
    assert float(value.mean) == pytest.approx(optimum, abs=0.05 if sim.stochastic else 1e-8)


@jax.jit
def predict(model):
    return model(FRESH)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_of_each_family_opens(name):
    saved = rr.load(DATA / "fits.safetensors")[name]
    (family, truth, tolerance), fit = FITS[name], saved["fit"]
    assert saved["family"] == family
    assert (rr.Status(int(fit.status)).name, bool(fit.ok)) == (saved["status"], saved["ok"])
    assert fit.queries == len(X)
    predictions = np.asarray(predict(fit.model))
    np.testing.assert_allclose(predictions[:8], saved["predictions"], atol=1e-12)
    assert np.abs(predictions - truth(FRESH)).max() < tolerance
    if name == "noisy":
        np.testing.assert_allclose(fit.stderr(FRESH[:8]), saved["stderr"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "online", "epsilon", "network"])
def test_a_plan_opens(name):
    _, sim, optimum = run(name)
    saved = rr.load(DATA / f"plan_{name}.safetensors", simulator=sim)
    plan = saved["plan"]
    assert_optimal(plan, sim, optimum)
    assert (plan.queries, plan.steps) == (saved["queries"], saved["steps"])
    start = sim.reset(KEY)
    assert float(plan.q(0, start, plan.policy(0, start))) == pytest.approx(saved["q"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "online", "epsilon", "network"])
def test_a_half_finished_plan_resumes(name, tmp_path):
    planner, sim, optimum = run(name)
    last, mark = sim.horizon - 1, 10**8
    path = marked_copy(f"checkpoint_{name}", tmp_path, "levels", ".steps", last, mark)
    plan = planner(checkpoint=path)
    assert_optimal(plan, sim, optimum)
    assert np.flatnonzero(plan.level_steps >= mark).tolist() == [last]


@pytest.mark.slow
def test_a_half_finished_plan_of_format_2_resumes(tmp_path):
    """It is here because it runs the programs that the test above has compiled."""
    planner, sim, optimum = run("linear")
    assert_optimal(planner(checkpoint=copy_of("checkpoint_linear", tmp_path)), sim, optimum)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["polynomial", "two_layer"])
def test_a_half_finished_sweep_of_fits_resumes(name, tmp_path):
    mark = 1.25e-15
    path = marked_copy(f"sweep_{name}", tmp_path, "results", ".residual", slice(2), mark)
    assert rr.load(path)["stages"].tolist() == [2, 2, 0]
    fits = sweep(name, checkpoint=path)
    assert fits.ok.all() and (fits.residual == mark).tolist() == [True, True, False]
    found = jax.vmap(predict)(fits.model)
    np.testing.assert_allclose(found, np.outer(SCALES, FITS[name][1](FRESH)), atol=1e-8)
    assert rr.load(path)["stages"].tolist() == [2, 2, 2]


@pytest.mark.slow
def test_a_half_finished_sweep_of_fits_of_format_2_resumes(tmp_path):
    fits = resume("sweep_polynomial", tmp_path, lambda path: sweep("polynomial", checkpoint=path))
    assert fits.ok.all()


def test_a_half_finished_sweep_of_a_users_function_resumes(tmp_path):
    path = marked_copy("sweep_own", tmp_path, "results", "['square']", 0, 1 + 1e-15)
    assert sweep("own", checkpoint=path)["square"].tolist() == [1 + 1e-15, 4, 9]
